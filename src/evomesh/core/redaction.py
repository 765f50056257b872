"""Taking secrets out of text and of JSON values: those that are known, and those that are recognised."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from evomesh.core import secret_patterns as patterns
from evomesh.core.secret_patterns import REDACTED, Kind, Span

_MIN_LENGTH = 7  # of a secret that is looked for everywhere


class Redactor:
    def __init__(self, environment: Mapping[str, str], known: Iterable[str] = ()) -> None:
        """The values of variables that are named like secrets count as known, unless they are plain words."""
        named = (value for name, value in environment.items() if _holds_a_secret(name, value))
        self.known = frozenset(value for value in (*named, *known) if len(value) > _MIN_LENGTH)

    def clean(self, value: Any) -> Any:
        """Redact each secret where it is found, and its other occurrences too unless it could be an ordinary word."""
        return self.clean_and_count(value)[0]

    def without_known(self, value: Any) -> Any:
        """Redact only the known secrets. This is for text that is still to be scored or trained on."""
        present = [secret for secret in self.known if any(secret in text for text, _ in _texts(value))]
        if not present:
            return value
        search = _Search(present)
        return _rewritten(value, lambda text, _: _marked(text, _merged(search.spans(str(text)))))

    def clean_and_count(self, value: Any) -> tuple[Any, int]:
        """Also returns the number of places that were changed."""
        texts = set(_texts(value))
        named = {text for text, kind in texts if kind and patterns.is_secret(kind, text)}
        whole = "\n".join(text for text, _ in texts)
        known = {secret for secret in self.known if secret in whole}
        found = {text: patterns.find(text) for text, _ in texts} if patterns.may_hold_secret(whole) else {}
        secrets = {text[start:end] for text, spans in found.items() for start, end in spans}
        secrets.update(map(patterns.without_scheme, named))
        if not (known or secrets):
            return value, 0

        distinctive = {secret for secret in secrets if patterns.looks_random(secret) or len(secret) >= 16}
        search = _Search(known | distinctive)
        count = 0

        def rewrite(item: str | int, kind: Kind | None) -> str | int:
            nonlocal count
            text = str(item)
            is_named = kind and patterns.is_secret(kind, text)
            spans = [(0, len(text))] if is_named else _merged([*found.get(text, ()), *search.spans(text)])
            count += len(spans)
            return _marked(item, spans)

        return _rewritten(value, rewrite), count


class _Search:
    """Finds many texts in one pass."""

    def __init__(self, wanted: Collection[str]) -> None:
        self._wanted = set(wanted)
        self._lengths: defaultdict[str, set[int]] = defaultdict(set)  # by prefix
        for text in wanted:
            self._lengths[text[:_MIN_LENGTH]].add(len(text))

    def spans(self, text: str) -> Iterator[Span]:
        for start in range(len(text) - _MIN_LENGTH + 1):
            for length in self._lengths.get(text[start : start + _MIN_LENGTH], ()):
                if start + length <= len(text) and text[start : start + length] in self._wanted:
                    yield start, start + length


def _holds_a_secret(name: str, value: str) -> bool:
    kind = patterns.kind_of(name)
    if kind is None or name == "PWD" or patterns.is_plain_word(value):
        return False
    return patterns.is_secret("key" if name.upper().endswith(("TOKEN", "SECRET")) else kind, value)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _marked(item: str | int, spans: list[Span]) -> str | int:
    if not spans:
        return item
    text = str(item)
    starts = [0, *(end for _, end in spans)]
    ends = [*(start for start, _ in spans), len(text)]
    return REDACTED.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _is_text(value: Any, kind: Kind | None) -> bool:
    """A password may be a number."""
    return isinstance(value, str) or (type(value) is int and kind in ("password", "key"))


def _texts(value: Any, kind: Kind | None = None) -> Iterator[tuple[str, Kind | None]]:
    """Every text in the value, with the kind of secret that its name suggests."""
    if _is_text(value, kind):
        yield str(value), kind
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, kind)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield str(key), None
            yield from _texts(item, _kind_in(value, key))


def _rewritten(value: Any, rewrite: Callable[[str | int, Kind | None], str | int], kind: Kind | None = None) -> Any:
    if _is_text(value, kind):
        return rewrite(value, kind)
    if isinstance(value, list):
        return [_rewritten(item, rewrite, kind) for item in value]
    if isinstance(value, dict):
        return {rewrite(key, None): _rewritten(item, rewrite, _kind_in(value, key)) for key, item in value.items()}
    return value


def _kind_in(parent: dict[Any, Any], key: Any) -> Kind | None:
    """The key names the value, except as in {"name": "DB_PASSWORD", "value": …}."""
    name = parent.get("name", parent.get("key", key)) if key == "value" else key
    return patterns.kind_of(str(name)[-30:])
