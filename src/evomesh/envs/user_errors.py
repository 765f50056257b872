"""Saying what went wrong in a user's code, and where."""

import sysconfig
import traceback
from pathlib import Path

from evomesh.core.errors import EvomeshError

_NOT_THEIRS = (str(Path(__file__).parents[1]), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<")


def blame(error: BaseException) -> str:
    """Only the file's name is given, since the words may be published."""
    if isinstance(error, EvomeshError):
        return str(error)
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_NOT_THEIRS)
    ]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + where
