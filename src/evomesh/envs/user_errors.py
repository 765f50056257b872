"""Saying what went wrong in a user's code, and where."""

import sysconfig
import traceback
from pathlib import Path

from evomesh.core.errors import EvomeshError

# Files that are not the user's: evomesh, the standard library, installed packages, and the likes of "<frozen os>".
_LIBRARY_PATHS = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


def describe_error(error: BaseException) -> str:
    """The error, and the last line of the user's code that it passed. No path is given, since this may be published."""
    if isinstance(error, EvomeshError):
        return str(error)
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARY_PATHS):
            return f"{message} ({Path(frame.filename).name}, line {frame.lineno})"
    return message
