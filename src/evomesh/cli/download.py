"""`download`: fetching a run's model, or a champion, from a mesh on any machine."""

from argparse import Namespace
from typing import get_args

from evomesh.cli.arguments import Commands, add_command
from evomesh.cli.output import print_result
from evomesh.contracts.exports import ModelForm
from evomesh.core.settings import Settings
from evomesh.sdk import downloads
from evomesh.sdk.api import Api
from evomesh.sdk.champions import run_named
from evomesh.sdk.output import say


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
    api = Api(settings)
    run_id = run_named(api, arguments.run)
    saved = downloads.download(api, run_id, arguments.output, arguments.form, overwrite=arguments.overwrite, say=say)
    document = {"run_id": run_id, "form": saved.form, "folder": str(saved.folder), "files": saved.files}
    print_result(arguments.json, document, str(saved.folder))
