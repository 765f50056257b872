"""The interface of a destination, its errors, and the staging of an upload.

Each repository holds a marker: a file that is named after its publication, and lists the other files' checksums. So a
repository itself shows whether it was written whole before a crash, whether it is still whole, and who wrote it.
"""

import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal
from uuid import UUID, uuid4

from pydantic import BaseModel

from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings
from evomesh.infra.storage.disk import sync

RepoType = Literal["model", "dataset"]
File = tuple[str, Iterable[bytes]]  # a path in the repository, and its content in chunks
Fence = Callable[[], object]  # raises if another publisher has taken over

MARKER_PREFIX = ".evomesh-"


class AccessDenied(Invalid):
    """The credentials are at fault, so the job is not retried."""


class TransientError(Exception):
    """The job is retried, and has used one of its attempts."""


class RateLimited(Exception):
    """All jobs wait, and none has used an attempt."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"The Hub's rate limit is reached, and it asks to wait {seconds:.0f} s.")
        self.seconds = seconds


class Checksum(BaseModel):
    size: int
    sha256: str | None = None  # the Hub reports it only for large files

    def matches(self, found: "Checksum") -> bool:
        return found.size == self.size and found.sha256 in (None, self.sha256)


class Marker(BaseModel):
    """The content of a marker. State version 1 wrote empty markers."""

    mesh: str | None = None
    files: dict[str, Checksum] = {}


@dataclass(frozen=True)
class Upload:
    """The files that replace all of a repository's files."""

    owner: UUID  # the run or the job that the marker is named after
    mesh: str
    files: Iterable[File]
    private: bool | None = None  # None for the operator's default
    overwrite: bool = False  # even if the repository has the owner's marker already


@dataclass(frozen=True)
class WrittenRepository:
    url: str
    private: bool
    revision: str | None = None  # its commit on the Hub


class Destination(ABC):
    """A place for repositories, whose ids are `ORG/NAME`. Its methods block."""

    name: ClassVar[str]  # of its module, and the value of EVOMESH_PUBLISH_TO that chooses it
    loads_by_id: ClassVar[bool] = False  # whether a card's snippets can load a repository by its id, or need a folder
    org = "local"
    problem: str | None = None  # shown in /healthz

    def __init__(self, settings: Settings, fence: Fence) -> None:
        self.home = settings.home
        self.fence = fence

    @property
    def address(self) -> str:
        """It is stored with each publication, and a run is published once to each address."""
        return f"{self.name}:{self.org.lower()}"

    def check_access(self) -> None:  # noqa: B027 (a destination without credentials has nothing to check)
        """Runs at the start, and raises if the destination would refuse a publication."""

    @abstractmethod
    def files(self, repo_type: RepoType, repository: str) -> set[str]:
        """At least the names at the top level. Empty if there is no such repository."""

    @abstractmethod
    def checksums(self, repo_type: RepoType, repository: str) -> dict[str, Checksum]:
        """Of every file, by its path. Empty if there is no such repository."""

    @abstractmethod
    def read(self, repo_type: RepoType, repository: str, path: str) -> bytes: ...

    @abstractmethod
    def write(self, repo_type: RepoType, repository: str, upload: Upload) -> WrittenRepository:
        """Replaces all of the repository's files at once, unless it has the owner's marker already.

        Take the files from `staged`, and call `self.fence()` just before they become visible.
        """

    @abstractmethod
    def url_of(self, written: WrittenRepository, path: str) -> str: ...


def marker_name(owner: UUID) -> str:
    return f"{MARKER_PREFIX}{owner}"


@contextmanager
def staged(home: Path, upload: Upload) -> Iterator[Path]:
    """A temporary folder with the upload's files and the owner's marker. Its parent is deleted afterwards too."""
    parent = _staging_root(home) / uuid4().hex
    folder = parent / "new"
    try:
        checksums = {path: _write_file(folder / path, chunks) for path, chunks in upload.files}
        marker = Marker(mesh=upload.mesh, files=checksums)
        _write_file(folder / marker_name(upload.owner), [marker.model_dump_json().encode()])
        for written_folder in {folder, *((folder / path).parent for path in checksums)}:
            sync(written_folder)
        yield folder
    finally:
        shutil.rmtree(parent, ignore_errors=True)


def clear_staging(home: Path) -> None:
    """Deletes what a crashed publisher has left."""
    shutil.rmtree(_staging_root(home), ignore_errors=True)


def _staging_root(home: Path) -> Path:
    return home / "published" / ".staging"


def _write_file(path: Path, chunks: Iterable[bytes]) -> Checksum:
    path.parent.mkdir(parents=True, exist_ok=True)
    sha256 = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            sha256.update(chunk)
        file.flush()
        os.fsync(file.fileno())
        return Checksum(size=file.tell(), sha256=sha256.hexdigest())
