"""The names of repositories, and what their markers say about them. This is the same for every destination."""

import hashlib
import re
from collections.abc import Callable, Iterable
from typing import get_args
from uuid import UUID

from pydantic import ValidationError

from evomesh.core.errors import Conflict, Invalid
from hf_publisher.destinations.base import MARKER_PREFIX, Destination, Marker, RepoType, marker_name

_LEGAL_NAME = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]{0,94}\w)?", re.ASCII)  # the Hub's rules


def name_of_run(run_id: str) -> str:
    """A name that the Hub allows. No run id has a dot, so a shortened name never collides with another run's name."""
    name = f"agentgym-{run_id}"
    if _LEGAL_NAME.fullmatch(name):
        return name
    shortened = re.sub("-+", "-", name)[:70].rstrip("-")
    return f"{shortened}.{_sha256(run_id)[:16]}"


def repository_of_run(destination: Destination, run_id: str, owner: UUID) -> str:
    """A name may be taken: the Hub and some file systems ignore case, and a repository may outlive our database."""
    name = name_of_run(run_id)
    with_suffix = f"{name[:87].rstrip('-')}.{owner.hex[:8]}"
    for candidate in (name, with_suffix):
        repository = f"{destination.org}/{candidate}"
        contents = (destination.files(repo_type, repository) for repo_type in get_args(RepoType))
        if all(not files or marker_name(owner) in files for files in contents):
            return repository
    raise Conflict(f"Something else lies where the repository {repository} belongs. Move it away.")


def repository_named(destination: Destination, name: str) -> str:
    name = name.removeprefix(f"{destination.org}/")
    if not _LEGAL_NAME.fullmatch(name):
        raise Invalid(
            "dataset_name: must be 1 to 96 ASCII letters, digits, `-`, `_` and `.`, without `-` or `.` at an end or "
            "twice in a row, and not end in .git"
        )
    if name.lower().startswith("agentgym-"):
        raise Invalid("dataset_name: names that begin with agentgym- are kept for runs")
    return f"{destination.org}/{name}"


def repository_of_agent(destination: Destination, environment: str, base_model: str | None) -> str:
    """This name must never change. A hash tells apart the agents whose names differ only in case or punctuation."""
    name = f"champion-{environment}"
    if base_model or name != name.lower() or "." in name or not _LEGAL_NAME.fullmatch(name):
        model_name = (base_model or "").rpartition("/")[2]
        readable = re.sub(r"[\W_]+", "-", f"{name}-{model_name}")[:80].rstrip("-")
        suffix = _sha256(f"{environment}/{base_model}")[:8]
        name = f"{readable}.{suffix}"
    return f"{destination.org}/{name}"


def refuse_foreign(
    destination: Destination, repo_type: RepoType, repository: str, mesh: str, is_our_job: Callable[[str], bool]
) -> None:
    """Raises if someone else wrote the repository. It is for names that are published to again and again."""
    files = destination.files(repo_type, repository)
    markers = [name for name in files if name.startswith(MARKER_PREFIX)]
    if files and not markers:
        advice = "Choose another name" if repo_type == "dataset" else "Move it away"
        raise Conflict(f"The {repo_type} {repository} exists, and evomesh did not write it. {advice}.")
    for name in markers:
        if is_our_job(name.removeprefix(MARKER_PREFIX)):
            continue
        if _read_marker(destination, repo_type, repository, name).mesh != mesh:
            advice = (
                "Choose another name" if repo_type == "dataset" else "Give each mesh its own HF_ORG, or move it away"
            )
            raise Conflict(f"Another mesh wrote the {repo_type} {repository}. {advice}.")


def find_damage(
    destination: Destination, repo_type: RepoType, repository: str, owner: UUID, required: Iterable[str]
) -> str | None:
    """What is wrong with a published repository, if anything. Its card may have been edited."""
    found = destination.checksums(repo_type, repository)
    if marker_name(owner) not in found:
        return f"The {repo_type} {repository} is gone."
    written = _read_marker(destination, repo_type, repository, marker_name(owner)).files
    for path in sorted({*required, *written} - {"README.md"}):
        if path not in found:
            return f"The {repo_type} {repository} lacks {path}."
        if path in written and not written[path].matches(found[path]):
            return f"In the {repo_type} {repository}, {path} is not as it was published."
    return None


def _read_marker(destination: Destination, repo_type: RepoType, repository: str, name: str) -> Marker:
    try:
        return Marker.model_validate_json(destination.read(repo_type, repository, name))
    except ValidationError:
        return Marker()


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
