"""`publish`, `import` and `export`: taking models and trajectories out of a running mesh, and bringing some in."""

import gzip
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, get_args
from uuid import uuid4

from evomesh.cli.arguments import Commands, add_command
from evomesh.cli.client import Client
from evomesh.cli.follow import publication_rows
from evomesh.cli.output import print_json, print_result, print_table, say
from evomesh.contracts.events.payloads import PublishRequested
from evomesh.core.errors import EvomeshError, Invalid, Unavailable
from evomesh.core.settings import Settings
from evomesh.core.tasks import Split
from evomesh.core.validation import validate
from evomesh.data.trajectories.export_forms import Form, Format, encode, rows_in
from evomesh.data.trajectories.importing import Labels, read_trajectories

_FILTERS = "form", "run_id", "split", "min_reward", "max_reward", "raw", "skip_damaged"


def register(commands: Commands) -> None:
    parser = add_command(commands, "publish", publish)
    parser.add_argument("run", help="the run id")
    parser.add_argument("--override-gate", action="store_true", help="publish weights that the gate refused")

    parser = add_command(commands, "import", import_file)
    parser.add_argument("file", help="JSON lines or JSON, gzipped or not, or Parquet; - for standard input")
    parser.add_argument("--run-id", metavar="ID", help="the run id of rows that have none")
    parser.add_argument("--environment", metavar="NAME", help="the environment of rows that have none")
    parser.add_argument("--split", choices=get_args(Split), help="the split of rows that have none; default: train")
    parser.add_argument("--dry-run", action="store_true", help="print the rows as read; needs no mesh")

    parser = add_command(commands, "export", export, json=False)
    parser.add_argument("--output", "-o", default="-", metavar="FILE", help="default: standard output")
    parser.add_argument("--form", choices=get_args(Form), help="whole rows (the default), or for TRL's trainers")
    parser.add_argument("--format", choices=get_args(Format), help="default: by the file's ending, else jsonl")
    parser.add_argument("--run-id", metavar="ID")
    parser.add_argument("--split", choices=get_args(Split), help="default: all for rows, and train for sft and dpo")
    parser.add_argument("--min-reward", type=float, metavar="N")
    parser.add_argument("--max-reward", type=float, metavar="N")
    parser.add_argument("--raw", action="store_true", help="leave secrets in")
    parser.add_argument("--skip-damaged", action="store_true", help="leave out what lies in damaged files")


def publish(arguments: Namespace, settings: Settings) -> None:
    """publish what the destination lacks of a run: after a failure, or on the Hub at last"""
    client, job = Client(settings), str(uuid4())
    request = validate(PublishRequested, {"training_run_id": arguments.run, "override_gate": arguments.override_gate})
    client.post("/events/publish", {"id": job, "topic": request.subject, "payload": request.as_sent()})
    state: dict[str, Any] = {"status": "pending"}
    told = None
    while state["status"] == "pending":
        time.sleep(0.25)
        try:
            state = client.get(f"/agentgym/publications/{job}")
        except Unavailable as error:
            state = {"status": "pending", "reason": str(error)}
        if state["status"] == "pending" and state["reason"] not in (None, told):
            say(f"{(told := state['reason'])} Waiting; the request stands after Ctrl-C too.")
    if state["status"] == "failed":
        raise EvomeshError(state["reason"])
    if arguments.json:
        return print_json(state["event"])
    return print_table(row for row in publication_rows(state["event"]) if row[1])


def import_file(arguments: Namespace, settings: Settings) -> None:
    """bring in trajectories: evomesh's own rows, Youtu-agent's, or OpenAI `messages`"""
    labels = validate(Labels, {name: getattr(arguments, name) for name in Labels.model_fields})
    with _opened(arguments.file) as file:
        if arguments.dry_run:
            sys.stdout.buffer.writelines(encode(rows_in("rows", read_trajectories(file, labels)), "rows", "jsonl"))
            return None
        counts = Client(settings).upload("/agentgym/trajectories/import", file, **labels.model_dump())
    line = "Of {rows:,} rows, {added:,} are new and {known:,} were there already.".format(**counts)
    return print_result(arguments.json, counts, line)


def export(arguments: Namespace, settings: Settings) -> None:
    """write trajectories as JSON lines or Parquet: whole, or for TRL's SFT or DPO trainer"""
    target = Path(arguments.output)
    format = arguments.format or ("parquet" if target.suffix.lower() == ".parquet" else "jsonl")
    query = {name: getattr(arguments, name) for name in _FILTERS}
    chunks = Client(settings).download("/agentgym/trajectories/export", format=format, **query)
    if arguments.output == "-" and format == "parquet" and sys.stdout.isatty():
        raise Invalid("Parquet is no text. Give a file with --output.")
    with nullcontext(sys.stdout.buffer) if arguments.output == "-" else _created(target) as file:
        file.writelines(chunks)


@contextmanager
def _created(target: Path) -> Iterator[Any]:
    """The file appears whole, so an export that breaks off replaces nothing."""
    if target.exists() and not target.is_file():  # a pipe or a device
        with target.open("wb") as device:
            yield device
        return
    if not target.parent.is_dir():
        raise Invalid(f"There is no folder {target.parent}.")
    partial = target.resolve().with_name(f".{uuid4().hex[:8]}.partial")
    try:
        with gzip.open(partial, "wb") if target.suffix == ".gz" else partial.open("wb") as file:
            yield file
        partial.replace(target.resolve())
    finally:
        partial.unlink(missing_ok=True)
    say(f"Wrote {target}.")


@contextmanager
def _opened(name: str) -> Iterator[IO[bytes]]:
    """Readers go back to a file's start, which a pipe can't."""
    with sys.stdin.buffer if name == "-" else Path(name).open("rb") as source, TemporaryFile() as copy:
        if not source.seekable():
            shutil.copyfileobj(source, copy)
            copy.seek(0)
        yield source if source.seekable() else copy
