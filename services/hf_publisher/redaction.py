"""Taking secrets out of what is published: known values, the shapes of common keys, and values named as secrets."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from evomesh.trajectories.record import Trajectory

MARK = "[REDACTED]"

_WITH_TEXT = [name for name in Trajectory.model_fields if name not in ("split", "ending", "sampled_ids", "logprobs")]
_SHORTEST = 6
_STRUCTURE = {"content", "reasoning_content", "tool_calls", "function", "arguments", "parameters", "description"}
_NAME = (
    r"(?:api|access|private|secret|service|service[_-]role|supabase)[_ -]?key"
    r"|secret|pass(?:word|wd|phrase)|credentials?|authorization|(?<!eos_|bos_|pad_|unk_)token"
)
_NAMED = re.compile(rf"(?:{_NAME})$", re.IGNORECASE)
# Each comes with lower-case words, one of which a match must hold: looking for those is many times as fast.
# Where a pattern has a group, only that is the secret.
_SHAPES = [
    (hints, re.compile(pattern))
    for hints, pattern in (
        (("hf_",), r"\bhf_[A-Za-z0-9]{20,}"),
        (("sk-", "k_live_", "k_test_"), r"\b(?:sk-|[sr]k_(?:live|test)_)(?=[\w-]{0,200}[0-9A-Z])[\w-]{16,}"),
        (("akia", "asia"), r"\bA[KS]IA[0-9A-Z]{16}\b"),
        (("aiza",), r"\bAIza[\w-]{35}"),
        (("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"), r"\b(?:gh[pousr]|github_pat)_\w{30,}"),
        (("xox", "glpat-", "sb_secret_", "sbp_", "gsk_"), r"\b(?:xox[a-z]-|glpat-|sb_secret_|sbp_|gsk_)[\w-]{16,}"),
        (("eyj",), r"(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*"),
        (("private key",), r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]{0,30}-----|$)"),
        (("://",), r"://[^\s/:@]{0,200}:([^\s/@]{1,500})@"),
        (("bearer ", "basic "), r"\b(?:[Bb]earer|Basic) ((?=[\w.~+/-]{1,200}[0-9A-Z=])[\w.~+/-]{12,}=*)"),
        (
            ("key", "secret", "pass", "credential", "token"),
            rf"""(?i)(?:{_NAME})\\?["']?[ \t]{{0,8}}[:=][ \t]{{0,8}}(?:\\?["']([^"'\\\n]{{{_SHORTEST},}})"""
            # Without quotes it takes a digit to tell a secret from the next word of a sentence.
            rf"""|((?=[^\s"'&,;]{{0,200}}\d)[^\s"'&,;\\]{{{_SHORTEST},}}))""",
        ),
    )
]


class Redactor:
    def __init__(self, environment: Mapping[str, str], known: Iterable[str] = ()) -> None:
        """The values of variables that are named like secrets count as known."""
        named = (value for name, value in environment.items() if _NAMED.search(name) or name.endswith("_KEY"))
        self._known = {value for value in (*named, *known) if len(value) >= 8}

    def clean(self, value: Any) -> Any:
        """A secret that is found anywhere in the value is taken out everywhere in it. Unchanged, it is not copied."""
        texts, secrets = list[str](), set[str]()
        _gather(value, texts, secrets)
        text = "\n".join(texts)
        secrets.update((known for known in self._known if known in text), _shaped(texts, text.lower()))
        secrets.discard(MARK)
        if not secrets:
            return value
        # One that is too short to be told from ordinary text goes only where it was found: in a URL.
        spelled = (re.escape(one) if len(one) >= _SHORTEST else f"(?<=:){re.escape(one)}(?=@)" for one in secrets)
        pattern = re.compile("|".join(sorted(spelled, key=len, reverse=True)))
        return _rewritten(value, lambda text: pattern.sub(MARK, text))

    def trajectory(self, trajectory: Trajectory) -> Trajectory:
        """Token ids would spell a secret out again, so an episode that held one loses them."""
        values = [getattr(trajectory, name) for name in _WITH_TEXT]
        if (cleaned := self.clean(values)) is values:
            return trajectory
        return without_tokens(trajectory.model_copy(update=dict(zip(_WITH_TEXT, cleaned, strict=True))))


def without_tokens(trajectory: Trajectory) -> Trajectory:
    return trajectory.model_copy(update={"sampled_ids": [], "logprobs": []})


def _gather(value: Any, texts: list[str], secrets: set[str]) -> None:
    if isinstance(value, str):
        texts.append(value)
    elif isinstance(value, list):
        for item in value:
            _gather(item, texts, secrets)
    elif isinstance(value, dict):
        for key, item in value.items():
            texts.append(key)
            if key not in ("role", "content") and isinstance(item, str) and len(item) >= _SHORTEST:
                secrets.update([item, item.removeprefix("Bearer ")] if _NAMED.search(key) else ())
            _gather(item, texts, secrets)


def _shaped(texts: list[str], lowered: str) -> Iterator[str]:
    for hints, pattern in _SHAPES:
        if any(hint in lowered for hint in hints):
            yield from (match[match.lastindex or 0] for text in texts for match in pattern.finditer(text))


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        # A password may be an ordinary word, and must not take the shape of a message with it.
        return {
            key if key in _STRUCTURE else rewrite(key): item if key == "role" else _rewritten(item, rewrite)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_rewritten(item, rewrite) for item in value]
    return rewrite(value) if isinstance(value, str) else value
