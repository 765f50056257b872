"""The artifact store as a folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4


class Folder:
    errors: tuple[type[Exception], ...] = (OSError,)

    def __init__(self, root: Path) -> None:
        self._root = root

    def write(self, key: str, data: bytes) -> None:
        """A reader, and a crash, find the old file or the new one."""
        path = self._root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"part-{uuid4().hex}")
        try:
            partial.write_bytes(data)
            _sync(partial)
            partial.replace(path)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise
        self._sync_folders(path.parent)

    def open(self, key: str) -> IO[bytes]:
        return (self._root / key).open("rb")

    def exists(self, key: str) -> bool:
        try:
            (self._root / key).stat()
        except FileNotFoundError:
            return False
        return True

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        (folder := self._root / key).mkdir(parents=True, exist_ok=True)
        yield folder
        for path in folder.iterdir():
            _sync(path)
        self._sync_folders(folder)

    @contextmanager
    def reading(self, key: str, names: list[str]) -> Iterator[Path]:
        yield self._root / key

    def names(self, key: str) -> list[str]:
        try:
            return [path.name for path in (self._root / key).iterdir()]
        except FileNotFoundError:
            return []

    def files(self) -> Iterator[tuple[str, int, float]]:
        for folder, _, names in os.walk(self._root):
            for path in (Path(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    facts = path.stat()
                    yield path.relative_to(self._root).as_posix(), facts.st_size, facts.st_mtime

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if (path := self._root / key).is_dir() else path.unlink()

    def _sync_folders(self, folder: Path) -> None:
        """Or a power cut could lose the name of a file that a row names."""
        for path in (folder, *folder.parents[: len(folder.parts) - len(self._root.parts) + 1]):
            with suppress(PermissionError):
                _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
