"""What a check has to say."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    cure: str | None = None


def sentence(error: object) -> str:
    return " ".join(str(error).split()).rstrip(".") + "."
