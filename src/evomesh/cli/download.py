"""`download`: fetching a run's model, or a champion, from a mesh on any machine."""

import hashlib
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from evomesh.cli.arguments import Commands, add_command
from evomesh.cli.output import print_result, say
from evomesh.contracts.controller import AgentList
from evomesh.contracts.exports import ModelFile, ModelForm, ModelListing
from evomesh.core.errors import Conflict, Damaged, Invalid, NotFound, Unavailable
from evomesh.core.names import is_name
from evomesh.core.settings import Settings, command_name
from evomesh.core.text import shorten
from evomesh.sdk.client import Client, parse_reply, path_segment


def register(commands: Commands) -> None:
    parser = add_command(commands, "download", download)
    parser.add_argument("run", help="a run's id, or an environment's name for its champion")
    parser.add_argument(
        "--form",
        choices=get_args(ModelForm),
        help="f16 and q8_0 are GGUF files; default: the adapter or the full model, whichever the run has",
    )
    parser.add_argument("--output", "-o", metavar="FOLDER", help="default: the run's id")
    parser.add_argument("--overwrite", action="store_true", help="replace files in the folder that differ")


def download(arguments: Namespace, settings: Settings) -> None:
    """fetch a run's model, or a champion: as an adapter, a full model or GGUF"""
    client = Client(settings)
    listing = _find_model(client, arguments.run)
    form = arguments.form or next(iter(listing.forms))
    if form not in listing.forms:
        raise NotFound(_lacks_form(listing, form))
    if listing.passed_gate is False:
        say(f"The model of {listing.run_id} did not pass the gate against its starting model.")

    folder = Path(arguments.output or listing.run_id)
    if folder.exists() and not folder.is_dir():
        raise Invalid(f"{folder} is no folder. Name one with --output.")
    files = listing.forms[form]
    missing = [file for file in files if not _is_there(folder / file.name, file)]
    in_the_way = [file.name for file in missing if (folder / file.name).exists()]
    if in_the_way and not arguments.overwrite:
        raise Conflict(f"{folder} has another {in_the_way[0]}. Name a new folder with --output, or give --overwrite.")

    folder.mkdir(parents=True, exist_ok=True)
    # Nothing is replaced until all files have come, so a download that breaks off never mixes two models.
    with TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
        for file in missing:
            say(f"Downloading {file.name}")
            _fetch(client, listing.run_id, file, Path(staging, file.name))
        for file in missing:
            Path(staging, file.name).replace(folder / file.name)

    document = {"run_id": listing.run_id, "form": form, "folder": str(folder), "files": [file.name for file in files]}
    print_result(arguments.json, document, str(folder))


def _find_model(client: Client, name: str) -> ModelListing:
    """Of the run with that id, or else of the champion in the environment with that name."""
    try:
        return _listing(client, name)
    except NotFound:
        return _listing(client, _champion(client, name))


def _listing(client: Client, run_id: str) -> ModelListing:
    return parse_reply(ModelListing, client.get(f"/agentgym/train/model/{path_segment(run_id)}"))


def _champion(client: Client, environment: str) -> str:
    unknown = f"There is no run {shorten(environment, 100)!r}, and no champion in an environment of that name."
    if not is_name(environment):
        raise NotFound(unknown)
    try:
        agents = parse_reply(AgentList, client.get("/agentgym/agents", environment=environment, limit=500)).agents
    except Unavailable as error:
        raise NotFound(f"{unknown} {error}") from error
    run_ids = [agent.champion for agent in agents if agent.champion]
    if not run_ids:
        raise NotFound(unknown)
    if len(run_ids) > 1:
        raise Invalid(f"{environment} has a champion for each of several base models. Name one: {', '.join(run_ids)}.")
    return run_ids[0]


def _lacks_form(listing: ModelListing, form: ModelForm) -> str:
    message = f"Run {listing.run_id} has no form {form}, only {', '.join(listing.forms)}."
    if form == "adapter":
        return message
    flag = "--merge" if form == "merged" else "--gguf"
    command = f"{command_name()} train ENVIRONMENT --resume-run {listing.run_id} --steps 0 {flag}"
    return f"{message} To get it without training again, run `{command}`."


def _is_there(path: Path, file: ModelFile) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest() == file.sha256


def _fetch(client: Client, run_id: str, file: ModelFile, target: Path) -> None:
    sha256 = hashlib.sha256()
    with target.open("wb") as output:
        for chunk in client.download(f"/agentgym/train/model/{run_id}/{file.name}"):
            sha256.update(chunk)
            output.write(chunk)
    if file.sha256 and sha256.hexdigest() != file.sha256:
        raise Damaged(f"{file.name} does not match its checksum, so nothing was saved. The mesh's copy may be damaged.")
