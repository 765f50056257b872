"""A run's cache in the artifact store, where its next attempt finds it. It is deleted when the run ends."""

import gzip
import zlib
from collections.abc import Iterator
from uuid import UUID

from evomesh.contracts.workers import run_cache_folder
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.rollout.cache import RunCache


class StoredCache(RunCache):
    def __init__(self, artifacts: Artifacts, run_uuid: UUID) -> None:
        self._artifacts = artifacts
        self._folder = run_cache_folder(run_uuid)

    def get(self, kind: str, key: str) -> bytes | None:
        """A damaged entry counts as missing. Its checksum is gzip's own."""
        try:
            return gzip.decompress(self._artifacts.read(f"{self._folder}/{kind}/{key}")) or None
        except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error):
            return None

    def put(self, kind: str, key: str, value: bytes) -> None:
        self._artifacts.write(f"{self._folder}/{kind}/{key}", gzip.compress(value))

    def values(self, kind: str) -> Iterator[bytes]:
        return filter(None, (self.get(kind, key) for key in self._artifacts.names(f"{self._folder}/{kind}")))
