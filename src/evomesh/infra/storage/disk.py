"""The local disk: durable writes, and reserved space for when it is full."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_RESERVE_BYTES = 8 * 2**20
_FULL_BELOW_BYTES = 2**20


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folders(folder: Path, root: Path) -> None:
    """From the folder up to the parent of `root`. Otherwise a power cut could lose a file's name."""
    for path in (folder, *folder.parents[: len(folder.parts) - len(root.parts) + 1]):
        with suppress(PermissionError):
            sync(path)


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _FULL_BELOW_BYTES


class Reserve:
    """A file that is given up on a full disk, since even deleting runs takes writes to the broker and the databases."""

    def __init__(self, home: Path) -> None:
        self._file = home / "reserve"

    def fill(self) -> None:
        with suppress(OSError):
            if not self._file.exists() and shutil.disk_usage(self._file.parent).free > 4 * _RESERVE_BYTES:
                self._file.write_bytes(os.urandom(_RESERVE_BYTES))  # zeros may take no room

    def release(self) -> None:
        with suppress(OSError):
            self._file.unlink()

    def release_if_full(self) -> bool:
        """Returns whether the disk was full."""
        was_full = self._file.parent.exists() and is_full(self._file.parent)
        if was_full:
            self.release()
        return was_full
