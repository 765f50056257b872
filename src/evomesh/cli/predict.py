"""`predict`: a run's reply to each row of a file."""

from argparse import Namespace
from pathlib import Path

from evomesh.cli.arguments import Commands, add_command, add_fields, count, given
from evomesh.cli.output import print_result
from evomesh.cli.task_files import METAVARS
from evomesh.core.errors import Conflict, Invalid, Unavailable
from evomesh.core.settings import Settings
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.writing import EXTENSIONS
from evomesh.sdk import predictions
from evomesh.sdk.api import Api
from evomesh.sdk.champions import run_named
from evomesh.sdk.output import say
from evomesh.sdk.run import Run

READING_FLAGS = ("prompt_column", "choices_column", "schema_column", "header", "rows", "sheet", "encoding")
_RESUMING = "The replies so far are kept, and the same command goes on from there."


def register(commands: Commands) -> None:
    parser = add_command(commands, "predict", predict)
    parser.add_argument("run", help="a run's id, or an environment's name for its champion")
    parser.add_argument("file", help="in any form that --tasks takes from a file; it needs no answers")
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help=f"{', '.join(EXTENSIONS)}; default: a.replies.csv for a.csv"
    )
    parser.add_argument("--column", default="reply", metavar="NAME", help="the new column; default: reply")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--max-new-tokens", type=count, metavar="N", help="default: 512, or the run's if that is more")
    parser.add_argument("--concurrency", type=count, metavar="N", help=f"default: {predictions.CONCURRENCY}")
    reading = parser.add_argument_group("reading the file; by default the prompts are made as the run's were")
    reading.add_argument("--schema", metavar="FILE", help="a JSON Schema that every reply must fit")
    add_fields(reading, TaskFileOptions, READING_FLAGS, METAVARS)


def predict(arguments: Namespace, settings: Settings) -> int:
    """write a file again with a column of a run's replies; a command that was stopped goes on"""
    output = arguments.output or _default_output(arguments.file)
    if output.exists() and not arguments.overwrite:
        raise Conflict(f"{output} exists. Name another file with --output, or give --overwrite.")
    if output.exists() and Path(arguments.file).exists() and output.samefile(arguments.file):
        raise Invalid(f"{output} is the input, of which a copy may lack parts such as charts. Name another file.")
    if not output.parent.is_dir():
        raise Invalid(f"There is no folder {output.parent}.")

    api = Api(settings)
    run = Run(api, run_named(api, arguments.run)).status()
    options = given(arguments, (*READING_FLAGS, "schema", "max_new_tokens", "concurrency"))
    try:
        counts = predictions.predict_file(api, run, arguments.file, output, arguments.column, options, say)
    except (KeyboardInterrupt, Unavailable):
        say(_RESUMING)
        raise
    print_result(arguments.json, {"run_id": run.run_id, "output": str(output), **counts}, str(output))
    return 1 if counts["refused"] else 0


def _default_output(file: str) -> Path:
    if file == "-":
        raise Invalid("For standard input, name the result with --output.")
    path = Path(file.removesuffix(".gz"))
    extension = path.suffix.lower()
    return path.with_name(f"{path.stem}.replies{extension if extension in EXTENSIONS else '.csv'}")
