"""The local destination: each repository is a folder, which appears whole or not at all."""

from pathlib import Path

from evomesh.core.hashing import file_sha256
from evomesh.infra.storage.disk import sync_folders
from hf_publisher.destinations.base import (
    Checksum,
    Destination,
    RepoType,
    Upload,
    WrittenRepository,
    marker_name,
    staged,
)


class LocalFolder(Destination):
    name = "local"

    def files(self, repo_type: RepoType, repository: str) -> set[str]:
        folder = self._folder(repo_type, repository)
        return {path.name for path in folder.iterdir()} if folder.exists() else set()

    def checksums(self, repo_type: RepoType, repository: str) -> dict[str, Checksum]:
        folder = self._folder(repo_type, repository)
        checksums = {}
        for path in filter(Path.is_file, folder.rglob("*")):
            name = path.relative_to(folder).as_posix()
            checksums[name] = Checksum(size=path.stat().st_size, sha256=file_sha256(path))
        return checksums

    def read(self, repo_type: RepoType, repository: str, path: str) -> bytes:
        return (self._folder(repo_type, repository) / path).read_bytes()

    def write(self, repo_type: RepoType, repository: str, upload: Upload) -> WrittenRepository:
        folder = self._folder(repo_type, repository)
        if upload.overwrite or marker_name(upload.owner) not in self.files(repo_type, repository):
            with staged(self.home, upload) as new:
                folder.parent.mkdir(parents=True, exist_ok=True)
                self.fence()
                if folder.exists():
                    folder.rename(new.with_name("old"))  # it is deleted with the staging folder
                new.rename(folder)
        sync_folders(folder.parent, self.home / "published")
        return WrittenRepository(folder.as_uri(), private=True)

    def url_of(self, written: WrittenRepository, path: str) -> str:
        return f"{written.url}/{path}"

    def _folder(self, repo_type: RepoType, repository: str) -> Path:
        return self.home / "published" / f"{repo_type}s" / repository
