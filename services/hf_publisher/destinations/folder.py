"""The local destination: repositories as folders, each of which appears whole or not at all."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from evomesh.infra.storage.disk import sync_folders
from hf_publisher.destinations.base import Checksum, Kind, Stored, Upload, mark, staged


class LocalFolder:
    kind: Literal["local", "hub"] = "local"
    org = "local"

    def __init__(self, home: Path, fence: Callable[[], object]) -> None:
        """`fence` raises if another publisher has taken over."""
        self._home = home
        self._fence = fence

    def files(self, kind: Kind, repository: str) -> set[str]:
        folder = self._folder(kind, repository)
        return {path.name for path in folder.iterdir()} if folder.exists() else set()

    def checksums(self, kind: Kind, repository: str) -> dict[str, Checksum]:
        folder = self._folder(kind, repository)
        found = {}
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            found[path.relative_to(folder).as_posix()] = Checksum(size=path.stat().st_size, sha256=sha256)
        return found

    def read(self, kind: Kind, repository: str, name: str) -> bytes:
        return (self._folder(kind, repository) / name).read_bytes()

    def write(self, kind: Kind, repository: str, upload: Upload) -> Stored:
        folder = self._folder(kind, repository)
        if upload.again or mark(upload.owner) not in self.files(kind, repository):
            with staged(self._home, upload) as new:
                folder.parent.mkdir(parents=True, exist_ok=True)
                self._fence()
                if folder.exists():
                    folder.rename(new.with_name("old"))
                new.rename(folder)
        sync_folders(folder.parent, self._home / "published")
        return Stored(folder.as_uri(), private=True)

    def url_of(self, stored: Stored, file: str) -> str:
        return f"{stored.url}/{file}"

    def _folder(self, kind: Kind, repository: str) -> Path:
        return self._home / "published" / f"{kind}s" / repository
