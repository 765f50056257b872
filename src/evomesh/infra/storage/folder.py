"""The artifact store as a folder."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from evomesh.infra.storage.disk import is_full, sync, sync_folders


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
            sync(partial)
            partial.replace(path)
        except OSError:
            with suppress(OSError):
                partial.unlink()
            raise
        sync_folders(path.parent, self._root)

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
        folder = self._root / key
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        except Exception as error:
            was_full = is_full(folder)  # torch and safetensors report that with errors of their own
            shutil.rmtree(folder, ignore_errors=True)
            if was_full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        for path in folder.iterdir():
            sync(path)
        sync_folders(folder, self._root)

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
            for name in names:
                path = Path(folder, name)
                with suppress(FileNotFoundError):
                    stat = path.stat()
                    yield path.relative_to(self._root).as_posix(), stat.st_size, stat.st_mtime

    def delete(self, key: str) -> None:
        path = self._root / key
        with suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
