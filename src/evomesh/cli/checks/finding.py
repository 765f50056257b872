"""The result of a check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None  # what the user should do about it


def sentence(error: object) -> str:
    """On one line, and with one full stop."""
    return " ".join(str(error).split()).rstrip(".") + "."
