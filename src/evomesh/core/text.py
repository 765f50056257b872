"""Making text from outside fit to store and to show. What can't be held is replaced, and never costs a row."""

import math
import re
from typing import Any

_SURROGATE, _SURROGATE_OR_NUL = re.compile(r"[\ud800-\udfff]"), re.compile(r"[\0\ud800-\udfff]")


def storable(value: Any, *, nul: bool = True) -> Any:
    """A lone surrogate becomes U+FFFD, and so does NUL unless it is allowed. NaN and infinities become null."""
    if isinstance(value, str):
        return value if nul and value.isascii() else (_SURROGATE if nul else _SURROGATE_OR_NUL).sub("\ufffd", value)
    if isinstance(value, dict):
        return {storable(key, nul=nul): storable(item, nul=nul) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, nul=nul) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def printable(text: object) -> str:
    """On one line, and with nothing that a terminal would take for a command."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def indented(text: str) -> str:
    """Lines to follow a log line. None of them can pass for one."""
    return "".join(f"\n  {printable(line)}" for line in text.rstrip("\n").split("\n"))
