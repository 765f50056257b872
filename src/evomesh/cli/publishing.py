"""`publish`, `import` and `export`: taking models and trajectories out of a running mesh, and bringing some in."""

import gzip
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, get_args
from uuid import uuid4

from evomesh.cli.arguments import Commands, add_command, given
from evomesh.cli.output import print_fields, print_json, print_result
from evomesh.cli.summary import published_fields
from evomesh.contracts.events.payloads import ModelPublished, PublishRequested
from evomesh.contracts.publications import JobState
from evomesh.contracts.trajectories import ImportCounts
from evomesh.core.errors import EvomeshError, Invalid, Unavailable
from evomesh.core.settings import Settings
from evomesh.core.tasks import Split
from evomesh.core.validation import validate
from evomesh.data.formats import FORMATS
from evomesh.data.trajectories.export_forms import Form, Format, encode, rows_in
from evomesh.data.trajectories.importing import ImportOptions, read_trajectories
from evomesh.sdk.api import Api, parse_reply
from evomesh.sdk.output import StatusLine, say

_EXPORT_FLAGS = ("form", "run_id", "split", "min_reward", "max_reward", "raw", "skip_damaged")
_POLL_SECONDS = 0.25


def register(commands: Commands) -> None:
    parser = add_command(commands, "publish", publish)
    parser.add_argument("run", help="the run id")
    parser.add_argument("--override-gate", action="store_true", help="publish weights that the gate refused")

    parser = add_command(commands, "import", import_file)
    parser.add_argument("file", help="JSON lines or JSON, gzipped or not, or Parquet; - for standard input")
    parser.add_argument("--run-id", metavar="ID", help="the run id of rows that have none")
    parser.add_argument("--environment", metavar="NAME", help="the environment of rows that have none")
    parser.add_argument("--split", choices=get_args(Split), help="the split of rows that have none; default: train")
    parser.add_argument("--messages-field", metavar="PATH", help="where a row has its messages, such as body.messages")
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
    parser.add_argument("--skip-damaged", action="store_true", help="leave out the trajectories in damaged files")


def publish(arguments: Namespace, settings: Settings) -> None:
    """publish what the destination lacks of a run: after a failure, or on the Hub at last"""
    api = Api(settings)
    job_id = str(uuid4())
    request = validate(PublishRequested, {"training_run_id": arguments.run, "override_gate": arguments.override_gate})
    api.post("/events/publish", {"id": job_id, "topic": request.subject, "payload": request.as_sent()})
    job = _wait_for_job(api, job_id)
    if job.status == "failed":
        raise EvomeshError(job.reason)
    if arguments.json:
        print_json(job.event)
    elif job.event:
        print_fields(published_fields(parse_reply(ModelPublished, job.event)))


def _wait_for_job(api: Api, job_id: str) -> JobState:
    status = StatusLine()
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            job = parse_reply(JobState, api.get(f"/agentgym/publications/{job_id}"))
        except Unavailable as error:
            job = JobState(status="pending", reason=str(error))
        if job.status != "pending":
            return job
        if job.reason:
            status.say(f"{job.reason} Waiting; the request stands after Ctrl-C too.")


def import_file(arguments: Namespace, settings: Settings) -> None:
    """bring in trajectories: evomesh's own rows, logs of chats, preference pairs, ratings or spans"""
    options = validate(ImportOptions, {name: getattr(arguments, name) for name in ImportOptions.model_fields})
    with open_seekable(arguments.file) as file:
        if arguments.dry_run:
            rows = rows_in("rows", read_trajectories(file, options))
            sys.stdout.buffer.writelines(encode(rows, "rows", "jsonl"))
            return
        document = Api(settings).upload("/agentgym/trajectories/import", file, **options.model_dump())
    counts = parse_reply(ImportCounts, document)
    line = f"Of {counts.rows:,} rows, {counts.added:,} are new and {counts.known:,} were there already."
    if counts.known and options.run_id:
        line += " Those keep the run id that they had."
    if counts.good or counts.bad:
        line += f" By their ratings and rewards, {counts.good:,} are good and {counts.bad:,} are bad."
    print_result(arguments.json, document, line)


def export(arguments: Namespace, settings: Settings) -> None:
    """write trajectories as JSON lines or Parquet: whole, or for TRL's SFT or DPO trainer"""
    target = Path(arguments.output)
    extension = target.suffix.lower().removeprefix(".")
    file_format = arguments.format or (extension if extension in get_args(Format) else "jsonl")
    query = given(arguments, _EXPORT_FLAGS)
    chunks = Api(settings).download("/agentgym/trajectories/export", format=file_format, **query)
    if arguments.output != "-":
        _write_atomically(target, chunks)
    elif not FORMATS[file_format].is_text and sys.stdout.isatty():
        raise Invalid(f"{file_format.capitalize()} is no text. Give a file with --output.")
    else:
        sys.stdout.buffer.writelines(chunks)


def _write_atomically(target: Path, chunks: Iterable[bytes]) -> None:
    """The file appears whole, so an export that breaks off replaces nothing."""
    if target.exists() and not target.is_file():  # a pipe or a device
        with target.open("wb") as device:
            device.writelines(chunks)
        return
    if not target.parent.is_dir():
        raise Invalid(f"There is no folder {target.parent}.")
    temporary = target.resolve().with_name(f".{uuid4().hex[:8]}.partial")
    try:
        with gzip.open(temporary, "wb") if target.suffix == ".gz" else temporary.open("wb") as file:
            file.writelines(chunks)
        temporary.replace(target.resolve())
    finally:
        temporary.unlink(missing_ok=True)
    say(f"Wrote {target}.")


@contextmanager
def open_seekable(path: str) -> Iterator[IO[bytes]]:
    """Readers go back to a file's start, so a pipe is copied to a temporary file."""
    with sys.stdin.buffer if path == "-" else Path(path).open("rb") as source:
        if source.seekable():
            yield source
            return
        with TemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            copy.seek(0)
            yield copy
