"""Checkpoints, adapters and trajectories, under keys. A file counts only once a database row names it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from fsspec.implementations.local import LocalFileSystem
from pydantic import TypeAdapter, ValidationError

from evomesh.errors import Invalid
from evomesh.events.fields import ArtifactKey

_KEY: TypeAdapter[str] = TypeAdapter(ArtifactKey)


class Artifacts:
    def __init__(self, home: Path) -> None:
        self._files = LocalFileSystem(auto_mkdir=True)
        self._root = (home / "artifacts").as_posix()

    def write(self, key: str, data: bytes) -> None:
        with self._files.open(self._path(key), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def open(self, key: str) -> IO[bytes]:
        file: IO[bytes] = self._files.open(self._path(key), "rb")
        return file

    def read(self, key: str) -> bytes:
        with self.open(key) as file:
            return file.read()

    def write_folder(self, key: str, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            self.write(f"{key}/{name}", data)

    def read_folder(self, key: str) -> dict[str, bytes]:
        if not (names := self.names(key)):
            raise FileNotFoundError(f"{key} is not in the artifact store")
        return {name: self.read(f"{key}/{name}") for name in names}

    def names(self, key: str) -> list[str]:
        """What lies directly under a key, without the hidden files that desktops leave."""
        try:
            names = (path.rpartition("/")[2] for path in self._files.ls(self._path(key)))
        except FileNotFoundError:
            return []
        return sorted(name for name in names if not name.startswith("."))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm(self._path(key), recursive=True)

    def _path(self, key: str) -> str:
        try:
            return f"{self._root}/{_KEY.validate_python(key)}"
        except ValidationError as error:
            raise Invalid(f"{key!r} is no key in the artifact store") from error
