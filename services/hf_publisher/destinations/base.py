"""What the Hub and the local folder have in common: repositories, their names, and whose they are.

A repository holds a mark: a file that is named after its publication, with the checksums of the others. So it shows by
itself that it was written whole before a crash, that it is still whole, or that it is someone else's.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, get_args
from uuid import UUID, uuid4

from pydantic import BaseModel, ValidationError

from evomesh.core.errors import Conflict, Invalid
from evomesh.infra.storage.disk import sync

Kind = Literal["model", "dataset"]
Files = Iterable[tuple[str, Iterable[bytes]]]

_MARK = ".evomesh-"
_LEGAL = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]{0,94}\w)?", re.ASCII)


@dataclass(frozen=True)
class Stored:
    url: str
    private: bool
    revision: str | None = None


class Checksum(BaseModel):
    size: int
    sha256: str | None = None  # the Hub tells it only for large files

    def matches(self, found: "Checksum") -> bool:
        return found.size == self.size and found.sha256 in (None, self.sha256)


class Mark(BaseModel):
    """The content of a mark. One that state version 1 wrote is an empty file."""

    mesh: str | None = None
    files: dict[str, Checksum] = {}


@dataclass(frozen=True)
class Upload:
    """What is to replace all of a repository's files."""

    owner: UUID
    mesh: str
    files: Files
    private: bool | None = None
    again: bool = False  # even if the repository has the owner's mark already


class Destination(Protocol):
    kind: Literal["local", "hub"]
    org: str

    def files(self, kind: Kind, repository: str) -> set[str]:
        """Empty if there is no such repository."""

    def checksums(self, kind: Kind, repository: str) -> dict[str, Checksum]: ...

    def read(self, kind: Kind, repository: str, name: str) -> bytes: ...

    def write(self, kind: Kind, repository: str, upload: Upload) -> Stored:
        """Replace all of its files at once, unless it has the owner's mark already."""

    def url_of(self, stored: Stored, file: str) -> str: ...


def address(destination: Destination) -> str:
    return f"{destination.kind}:{destination.org.lower()}"


def mark(owner: UUID) -> str:
    return f"{_MARK}{owner}"


def name_of(run_id: str) -> str:
    """A name that the Hub allows. No run id has a dot, so a name that was changed is never another run's own."""
    name = f"agentgym-{run_id}"
    if _LEGAL.fullmatch(name):
        return name
    return f"{re.sub('-+', '-', name)[:70].rstrip('-')}.{hashlib.sha256(run_id.encode()).hexdigest()[:16]}"


def repository_of_run(destination: Destination, run_id: str, owner: UUID) -> str:
    """The Hub and some file systems ignore case, and a repository may outlive our database. So a name may be taken."""
    name = name_of(run_id)
    for repository in (f"{destination.org}/{one}" for one in (name, f"{name[:87].rstrip('-')}.{owner.hex[:8]}")):
        holdings = (destination.files(kind, repository) for kind in get_args(Kind))
        if all(not files or mark(owner) in files for files in holdings):
            return repository
    raise Conflict(f"Something else lies where the repository {repository} belongs. Move it away.")


def repository_named(destination: Destination, name: str) -> str:
    name = name.removeprefix(f"{destination.org}/")
    if not _LEGAL.fullmatch(name):
        raise Invalid(
            "dataset_name: must be 1 to 96 ASCII letters, digits, `-`, `_` and `.`, without `-` or `.` at an end or "
            "twice in a row, and not end in .git"
        )
    if name.lower().startswith("agentgym-"):
        raise Invalid("dataset_name: names that begin with agentgym- are kept for runs")
    return f"{destination.org}/{name}"


def repository_of_agent(destination: Destination, environment: str, base_model: str | None) -> str:
    """The same for ever. A hash tells apart what the rest of the name can't, such as case."""
    name = f"champion-{environment}"
    if base_model or name != name.lower() or "." in name or not _LEGAL.fullmatch(name):
        words = re.sub(r"[\W_]+", "-", f"{name}-{(base_model or '').rpartition('/')[2]}")[:80].rstrip("-")
        name = f"{words}.{hashlib.sha256(f'{environment}/{base_model}'.encode()).hexdigest()[:8]}"
    return f"{destination.org}/{name}"


def refuse_foreign(
    destination: Destination, kind: Kind, repository: str, mesh: str, is_our_job: Callable[[str], bool]
) -> None:
    """For a repository whose name is used again and again."""
    files = destination.files(kind, repository)
    marks = [file for file in files if file.startswith(_MARK)]
    if files and not marks:
        cure = "Choose another name" if kind == "dataset" else "Move it away"
        raise Conflict(f"The {kind} {repository} exists, and evomesh did not write it. {cure}.")
    for name in marks:
        if not is_our_job(name.removeprefix(_MARK)) and _read_mark(destination, kind, repository, name).mesh != mesh:
            cure = "Choose another name" if kind == "dataset" else "Give each mesh its own HF_ORG, or move it away"
            raise Conflict(f"Another mesh wrote the {kind} {repository}. {cure}.")


def find_damage(
    destination: Destination, kind: Kind, repository: str, owner: UUID, needed: Iterable[str]
) -> str | None:
    """What is wrong with a publication, if anything. Its card may be edited."""
    found = destination.checksums(kind, repository)
    if mark(owner) not in found:
        return f"The {kind} {repository} is gone."
    written = _read_mark(destination, kind, repository, mark(owner)).files
    for name in sorted({*needed, *written} - {"README.md"}):
        if name not in found:
            return f"The {kind} {repository} lacks {name}."
        if name in written and not written[name].matches(found[name]):
            return f"In the {kind} {repository}, {name} is not as it was published."
    return None


def _read_mark(destination: Destination, kind: Kind, repository: str, name: str) -> Mark:
    try:
        return Mark.model_validate_json(destination.read(kind, repository, name))
    except ValidationError:
        return Mark()


def clear_staging(home: Path) -> None:
    """What an earlier publisher has left."""
    shutil.rmtree(home / "published" / ".staging", ignore_errors=True)


@contextmanager
def staged(home: Path, upload: Upload) -> Iterator[Path]:
    """A folder with the files and the owner's mark."""
    root = home / "published" / ".staging" / uuid4().hex
    new = root / "new"
    try:
        sums = {name: _write(new / name, chunks) for name, chunks in upload.files}
        _write(new / mark(upload.owner), [Mark(mesh=upload.mesh, files=sums).model_dump_json().encode()])
        for folder in {(new / name).parent for name in sums} | {new}:
            sync(folder)
        yield new
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _write(path: Path, chunks: Iterable[bytes]) -> Checksum:
    path.parent.mkdir(parents=True, exist_ok=True)
    sha256 = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            sha256.update(chunk)
        file.flush()
        os.fsync(file.fileno())
        return Checksum(size=file.tell(), sha256=sha256.hexdigest())
