"""Checkpoints, models and trajectories, under keys. A file counts only once a database row names it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from evomesh.core.errors import Damaged, Invalid, Unavailable
from evomesh.core.extras import require_extra
from evomesh.core.hashing import file_sha256
from evomesh.core.names import ArtifactKey
from evomesh.core.settings import Settings
from evomesh.infra.storage.folder import Folder

if TYPE_CHECKING:
    from evomesh.infra.storage.bucket import Bucket

_KEY: TypeAdapter[str] = TypeAdapter(ArtifactKey)
_CHECKSUMS: TypeAdapter[dict[str, str]] = TypeAdapter(dict[str, str])
_CHECKSUMS_FILE = "sha256.json"  # in each folder of weights. State version 1 has none


class StoreDown(Unavailable):
    """The store is at fault (out of reach, full, forbidden), and not what was asked of it."""


class Artifacts:
    """Every method blocks. A key that is missing raises FileNotFoundError."""

    def __init__(self, home: Path, bucket: "Bucket | None" = None) -> None:
        self._store = bucket or Folder(home / "artifacts")

    @staticmethod
    def of(settings: Settings) -> "Artifacts":
        if settings.artifacts_url is None:
            return Artifacts(settings.home)
        require_extra("boto3", extra="cluster", purpose="EVOMESH_ARTIFACTS")
        from evomesh.infra.storage.bucket import Bucket  # boto3 takes memory that most meshes can do without

        return Artifacts(settings.home, Bucket(settings.artifacts_url, settings))

    def write(self, key: str, data: bytes) -> None:
        """A reader finds the old file or the new one, whole."""
        with self._accessing(key):
            self._store.write(key, data)

    def open(self, key: str) -> IO[bytes]:
        with self._accessing(key):
            return self._store.open(key)

    def read(self, key: str) -> bytes:
        with self.open(key) as file, self._accessing(key):
            return file.read()

    def exists(self, key: str) -> bool:
        with self._accessing(key):
            return self._store.exists(key)

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """A folder to fill, for files too large to hold in memory. They are stored once the block ends."""
        with self._accessing(key), self._store.writing(key) as folder:
            yield folder
            checksums = {path.name: file_sha256(path) for path in sorted(folder.iterdir()) if _is_key(path.name)}
            (folder / _CHECKSUMS_FILE).write_text(json.dumps(checksums))

    @contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        """A local folder, after its files are checked against their checksums."""
        checksums = self.checksums(key)
        with self._accessing(key), self._store.reading(key, list(checksums)) as folder:
            for name, expected in checksums.items():
                if expected and file_sha256(folder / name) != expected:
                    raise _mismatch(key, name)
            yield folder

    def contents(self, key: str) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Each file of a folder, in chunks. After the last chunk of a damaged file comes the error."""
        for name, expected in self.checksums(key).items():
            yield name, self._chunks(key, name, expected)

    def verify(self, key: str) -> None:
        for _, chunks in self.contents(key):
            for _ in chunks:
                pass

    def files_of(self, key: str) -> list[str]:
        """The names that a folder was written with."""
        return list(self.checksums(key))

    def _chunks(self, key: str, name: str, expected: str | None) -> Iterator[bytes]:
        found = hashlib.sha256()
        with self.open(f"{key}/{name}") as file:
            for chunk in iter(partial(file.read, 2**20), b""):
                found.update(chunk)
                yield chunk
        if expected and found.hexdigest() != expected:
            raise _mismatch(key, name)

    def checksums(self, key: str) -> Mapping[str, str | None]:
        """The SHA-256 that each file of a folder was written with, by its name."""
        names = self.names(key)
        if not names:
            raise FileNotFoundError(f"{key} is not in the artifact store")
        if _CHECKSUMS_FILE not in names:
            return dict.fromkeys(names)
        try:
            checksums = _CHECKSUMS.validate_json(self.read(f"{key}/{_CHECKSUMS_FILE}"))
        except ValidationError as error:
            raise Damaged(f"The stored file {key}/{_CHECKSUMS_FILE} is damaged.") from error
        missing = checksums.keys() - names
        if missing:
            raise Damaged(f"The stored file {key}/{min(missing)} is missing.")
        return checksums

    def names(self, key: str) -> list[str]:
        """What lies directly under a key, without the stray files that desktops and people leave."""
        with self._accessing(key):
            return sorted(name for name in self._store.names(key) if _is_key(f"{key}/{name}"))

    def files(self) -> Iterator[tuple[str, int, float]]:
        """Every file's key, size and time of writing."""
        with self._accessing("all"):
            yield from self._store.files()

    def delete(self, key: str) -> None:
        with self._accessing(key):
            self._store.delete(key)

    @contextmanager
    def _accessing(self, key: str) -> Iterator[None]:
        if not _is_key(key):
            raise Invalid(f"{key!r} is no key in the artifact store")
        try:
            yield
        except FileNotFoundError:
            raise
        except self._store.errors as error:
            cause = getattr(error, "strerror", None) or error
            raise StoreDown(f"The artifact store is unavailable: {cause}") from error


def _mismatch(key: str, name: str) -> Damaged:
    return Damaged(f"The stored file {key}/{name} is damaged: it does not match its checksum.")


def _is_key(key: str) -> bool:
    with suppress(ValidationError):
        return bool(_KEY.validate_python(key))
    return False
