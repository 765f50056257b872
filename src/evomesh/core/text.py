"""Making outside text safe to store and to print. Bad characters are replaced, so that no row is lost to them."""

import math
import re
from collections.abc import Iterable
from typing import Any

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_SURROGATE_OR_NUL = re.compile(r"[\0\ud800-\udfff]")


def storable(value: Any, *, nul: bool = True) -> Any:
    """A lone surrogate becomes U+FFFD, and so does NUL unless it is allowed. NaN and infinities become null."""
    if isinstance(value, str):
        if not nul:
            return _SURROGATE_OR_NUL.sub("\ufffd", value)
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {storable(key, nul=nul): storable(item, nul=nul) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, nul=nul) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def printable(text: object) -> str:
    """On one line, and with nothing that a terminal would take for a command."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def indented(text: str) -> str:
    """Continuation lines of a log entry. They are indented, so that none can pass for an entry of its own."""
    return "".join(f"\n  {printable(line)}" for line in text.rstrip("\n").split("\n"))


def before_any(text: str, ends: Iterable[str]) -> str:
    """The text up to the first of these strings, or up to a start of one with which it ends."""
    length = len(text)
    for end in ends:
        position = text.find(end)
        if position < 0:
            position = text.find(end[0], max(0, len(text) - len(end) + 1))
            while position >= 0 and not end.startswith(text[position:]):
                position = text.find(end[0], position + 1)
        if position >= 0:
            length = min(length, position)
    return text[:length]
