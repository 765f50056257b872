"""Taking secrets out of text: known values, the shapes of common keys, and values named as secrets."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evomesh.trajectories.record import Branch, Trajectory

MARK = "[REDACTED]"

_WITH_TEXT = [name for name in Trajectory.model_fields if name not in ("split", "ending", "sampled_ids", "logprobs")]
# Under the first names any value is a secret. The others are ordinary words too, so their value must look like one.
_SURE = r"(?:api|access|private|secret|service|role|supabase)[_ -]?key|pass(?:word|wd|phrase)|_secret|authorization"
_UNSURE = r"secret|credentials?|(?<!eos_|bos_|pad_|unk_)token"
_NAMED = re.compile(rf"(?:(?P<sure>{_SURE})|{_UNSURE})$", re.IGNORECASE)
_PLACEHOLDERS = {"string", "password", "required", "optional", MARK.lower()}

# Where a word may begin: also after an escape, as in JSON that a tool returned or in a URL.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_SCHEME = r"(?:(?:bearer|basic|token) )?"
_ASSIGNED = (
    rf"(?i)(?:(?P<sure>{_SURE})|{_UNSURE})"
    r"""(?:[\\"'*]{0,3}[ \t]{0,8}[:=]\**[ \t]{0,8}|(?<=--password) |(?<=--api-key) |(?<=--token) )"""
    rf"""(?:\\?["']{_SCHEME}(?P<quoted>[^\s"'\\,)][^"'\\\n]{{5,}})"""
    # Without quotes it takes a digit to tell a secret from the next word of a sentence.
    rf"""|{_SCHEME}(?=[^\s"'\\,(\[]{{0,200}}\d)(?P<bare>(?:(?!&\w+=)[^\s"'\\,()\[\]{{}}<>]){{5,}}[\w=!]))"""
)
# Each comes with lower-case words, one of which a match must hold: looking for those is many times as fast.
_SHAPES = [
    (hints, re.compile(pattern, re.ASCII))
    for hints, pattern in (
        (("hf_",), rf"{_START}hf_[A-Za-z0-9]{{20,}}"),
        (("sk-", "k_live_", "k_test_"), rf"{_START}(?:sk-|[sr]k_(?:live|test)_)(?=[\w-]{{0,200}}[0-9A-Z])[\w-]{{16,}}"),
        (("akia", "asia"), rf"{_START}A[KS]IA[0-9A-Z]{{16}}\b"),
        (("aiza",), rf"{_START}AIza[\w-]{{35}}"),
        (("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"), rf"{_START}(?:gh[pousr]|github_pat)_\w{{30,}}"),
        (
            ("xox", "glpat-", "sb_secret_", "sbp_", "gsk_"),
            rf"{_START}(?:xox[a-z]-|glpat-|sb_secret_|sbp_|gsk_)[\w-]{{16,}}",
        ),
        (("eyj",), rf"{_START}eyJ[\w-]{{8,2000}}+\.eyJ[\w-]{{8,}}+\.[\w-]*"),
        (("private key",), r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]{0,30}-----|$)"),
        (("://",), r"""://[^\s/:@"',]{0,200}:(?P<bare>[^\s/@"',]{1,500})@"""),
        (("bearer ",), r"[Bb]earer (?P<bare>(?=[\w.~+/-]{1,200}\d)[\w.~+/-]{12,}=*)"),
        (("key", "secret", "pass", "credential", "token", "authorization"), _ASSIGNED),
    )
]


class Redactor:
    def __init__(self, environment: Mapping[str, str], known: Iterable[str] = ()) -> None:
        """The values of variables that are named like secrets count as known."""
        named = (value for name, value in environment.items() if _NAMED.search(name) or name.endswith("_KEY"))
        self._known = {value for value in (*named, *known) if len(value) >= 8}

    def clean(self, value: Any) -> Any:
        """A secret goes where it is found, and wherever else it stands in the value unless it may be a plain word."""
        texts, found = list[str](), set[str]()
        _gather(value, texts, found)
        whole = "\n".join(texts)
        lowered, known = whole.lower(), {one for one in self._known if one in whole}
        shapes = [pattern for hints, pattern in _SHAPES if any(hint in lowered for hint in hints)]
        spans = ((text, _secret_in(match)) for shape in shapes for text in texts for match in shape.finditer(text))
        found.update(text[slice(*span)] for text, span in spans if span)
        if not (found or known):
            return value
        everywhere = sorted(known | set(filter(_looks_random, found)), key=len, reverse=True)

        def rewrite(text: str) -> str:
            for secret in everywhere:
                text = text.replace(secret, MARK)
            for shape in shapes:
                text = shape.sub(_marked, text)
            return text

        return _rewritten(value, rewrite)

    def trajectory(self, trajectory: Trajectory) -> Trajectory:
        """Token ids would spell a secret out again, so an episode that held one loses them."""
        values = list(trajectory.model_dump(include=set(_WITH_TEXT)).values())
        if (cleaned := self.clean(values)) is values:
            return trajectory
        changed = dict(zip(_WITH_TEXT, cleaned, strict=True))
        changed["branches"] = [Branch.model_construct(**branch) for branch in changed["branches"]]
        return without_tokens(trajectory.model_copy(update=changed))


def without_tokens(trajectory: Trajectory) -> Trajectory:
    return trajectory.model_copy(update={"sampled_ids": [], "logprobs": []})


def _looks_random(text: str) -> bool:
    return len(text) >= 16 or (len(text) >= 7 and any(map(str.isdigit, text)))


def _fits(name: re.Match[str], value: str) -> bool:
    return len(value) >= 6 and value.lower() not in _PLACEHOLDERS if name["sure"] else _looks_random(value)


def _secret_in(match: re.Match[str]) -> tuple[int, int] | None:
    group = match.lastgroup or 0
    return None if "sure" in match.re.groupindex and not _fits(match, match[group]) else match.span(group)


def _marked(match: re.Match[str]) -> str:
    span, text = _secret_in(match), match.string
    return text[match.start() : span[0]] + MARK + text[span[1] : match.end()] if span else match[0]


def _is_named_secret(key: str, item: Any) -> bool:
    name = type(item) in (str, int) and key not in ("role", "content") and _NAMED.search(key)
    return bool(name and _fits(name, str(item)) and (name["sure"] or isinstance(item, str)))


def _gather(value: Any, texts: list[str], found: set[str]) -> None:
    if isinstance(value, str):
        texts.append(value)
    elif isinstance(value, list):
        for item in value:
            _gather(item, texts, found)
    elif isinstance(value, dict):
        for key, item in value.items():
            texts.append(key)
            if _is_named_secret(key, item):
                found.add(re.sub(f"(?i)^{_SCHEME}", "", str(item)))
            _gather(item, texts, found)


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {
            rewrite(key): MARK if _is_named_secret(key, item) else _rewritten(item, rewrite)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_rewritten(item, rewrite) for item in value]
    return rewrite(value) if isinstance(value, str) else value
