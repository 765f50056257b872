"""Checkpoints, models and trajectories, under keys. A file counts only once a database row names it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from evomesh.errors import Invalid, Unavailable
from evomesh.names import ArtifactKey
from evomesh.settings import Settings
from evomesh.storage.folder import Folder

if TYPE_CHECKING:
    from evomesh.storage.bucket import Bucket

_KEY: TypeAdapter[str] = TypeAdapter(ArtifactKey)


class StoreDown(Unavailable):
    """The store is at fault (out of reach, full, forbidden), and not what was asked of it."""


class Artifacts:
    """All of these block. A key that is missing raises FileNotFoundError."""

    def __init__(self, home: Path, bucket: "Bucket | None" = None) -> None:
        self._store = bucket or Folder(home / "artifacts")

    @staticmethod
    def of(settings: Settings) -> "Artifacts":
        if settings.artifacts_url is None:
            return Artifacts(settings.home)
        if not find_spec("boto3"):
            raise Invalid("EVOMESH_ARTIFACTS needs the `cluster` extra. Install evomesh with `[cluster]`.")
        from evomesh.storage.bucket import Bucket  # boto3 takes memory that most meshes can do without

        return Artifacts(settings.home, Bucket(settings.artifacts_url, settings))

    def write(self, key: str, data: bytes) -> None:
        """A reader finds the old file or the new one, whole."""
        with self._using(key):
            self._store.write(key, data)

    def open(self, key: str) -> IO[bytes]:
        with self._using(key):
            return self._store.open(key)

    def read(self, key: str) -> bytes:
        with self.open(key) as file, self._using(key):
            return file.read()

    def exists(self, key: str) -> bool:
        with self._using(key):
            return self._store.exists(key)

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """A folder to fill, for files too large to hold in memory. They are stored once the block ends."""
        with self._using(key), self._store.writing(key) as folder:
            yield folder

    @contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        if not (names := self.names(key)):
            raise FileNotFoundError(f"{key} is not in the artifact store")
        with self._using(key), self._store.reading(key, names) as folder:
            yield folder

    def names(self, key: str) -> list[str]:
        """What lies directly under a key, without the stray files that desktops and people leave."""
        with self._using(key):
            return sorted(name for name in self._store.names(key) if _is_key(f"{key}/{name}"))

    def files(self) -> Iterator[tuple[str, int, float]]:
        """Every file's key, size and time of writing."""
        with self._using("all"):
            yield from self._store.files()

    def delete(self, key: str) -> None:
        with self._using(key):
            self._store.delete(key)

    @contextmanager
    def _using(self, key: str) -> Iterator[None]:
        if not _is_key(key):
            raise Invalid(f"{key!r} is no key in the artifact store")
        try:
            yield
        except FileNotFoundError:
            raise
        except self._store.errors as error:
            raise StoreDown(
                f"The artifact store is unavailable: {getattr(error, 'strerror', None) or error}"
            ) from error


def _is_key(key: str) -> bool:
    with suppress(ValidationError):
        return bool(_KEY.validate_python(key))
    return False
