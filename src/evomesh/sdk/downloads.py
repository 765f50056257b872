"""Fetching a run's model from a mesh on any machine."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from evomesh.contracts.exports import ModelFile, ModelForm, ModelListing
from evomesh.core.errors import Conflict, Damaged, Invalid, NotFound
from evomesh.core.hashing import file_sha256
from evomesh.core.settings import command_name
from evomesh.sdk.api import Api, parse_reply, path_segment


class Download(NamedTuple):
    form: ModelForm
    folder: Path
    files: list[str]


def download(
    api: Api,
    run_id: str,
    output: str | os.PathLike[str] | None,
    form: ModelForm | None,
    *,
    overwrite: bool,
    say: Callable[[str], None],
) -> Download:
    listing = parse_reply(ModelListing, api.get(f"/agentgym/train/model/{path_segment(run_id)}"))
    form = form or next(iter(listing.forms))
    if form not in listing.forms:
        raise NotFound(_lacks_form(listing, form))
    if listing.passed_gate is False:
        say(f"The model of {listing.run_id} did not pass the gate against its starting model.")

    folder = Path(output or listing.run_id).expanduser()
    if folder.exists() and not folder.is_dir():
        raise Invalid(f"{folder} is no folder. Name one with --output.")
    files = listing.forms[form]
    missing = [file for file in files if not _is_there(folder / file.name, file)]
    in_the_way = [file.name for file in missing if (folder / file.name).exists()]
    if in_the_way and not overwrite:
        raise Conflict(f"{folder} has another {in_the_way[0]}. Name a new folder with --output, or give --overwrite.")

    folder.mkdir(parents=True, exist_ok=True)
    # Nothing is replaced until all files have come, so a download that breaks off never mixes two models.
    with TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
        for file in missing:
            say(f"Downloading {file.name}")
            _fetch(api, listing.run_id, file, Path(staging, file.name))
        for file in missing:
            Path(staging, file.name).replace(folder / file.name)
    return Download(form, folder, [file.name for file in files])


def _lacks_form(listing: ModelListing, form: ModelForm) -> str:
    message = f"Run {listing.run_id} has no form {form}, only {', '.join(listing.forms)}."
    if form == "adapter":
        return message
    flag = "--merge" if form == "merged" else "--gguf"
    command = f"{command_name()} train ENVIRONMENT --resume-run {listing.run_id} --steps 0 {flag}"
    return f"{message} To get it without training again, run `{command}`."


def _is_there(path: Path, file: ModelFile) -> bool:
    return path.is_file() and file_sha256(path) == file.sha256


def _fetch(api: Api, run_id: str, file: ModelFile, target: Path) -> None:
    sha256 = hashlib.sha256()
    with target.open("wb") as output:
        for chunk in api.download(f"/agentgym/train/model/{run_id}/{file.name}"):
            sha256.update(chunk)
            output.write(chunk)
    if file.sha256 and sha256.hexdigest() != file.sha256:
        raise Damaged(f"{file.name} does not match its checksum, so nothing was saved. The mesh's copy may be damaged.")
