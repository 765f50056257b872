"""`--tasks FILE`: reading a file of tasks here, and uploading it."""

import io
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pydantic_core import to_json

from evomesh.cli.arguments import add_fields, flag_name, given
from evomesh.cli.output import print_json_lines, say
from evomesh.contracts.environments import UploadedCorpus, UploadedTasks
from evomesh.core.errors import Invalid, located
from evomesh.core.tasks import Split
from evomesh.core.text import storable
from evomesh.core.validation import validate
from evomesh.data.task_files.documents import check_sources, read_corpus
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import lacks_answers, read_tasks
from evomesh.data.task_files.records import MAX_FILE_BYTES
from evomesh.data.task_files.schemas import MAX_SCHEMA_BYTES, SCHEMA_FILE, read_schema_file
from evomesh.data.task_files.sources import SPLIT_OF_FILE, Source
from evomesh.data.task_files.task_set import Document
from evomesh.scorers import NO_SCORER
from evomesh.sdk.client import Client, parse_reply

_OPTION_FLAGS = [name for name in TaskFileOptions.model_fields if name != "json_schema"]  # that comes from a file
_FLAGS_THAT_NEED_TASKS = ("test_file", "validation_file", SCHEMA_FILE, "corpus", *_OPTION_FLAGS)
_METAVARS = {
    "answer_column": "NAME",
    "schema_column": "NAME",
    "header": "NAMES",
    "rows": "PATH",
    "encoding": "NAME",
    "decimal_mark": "MARK",
}


def add_flags(parser: ArgumentParser, *, corpus: bool = True) -> None:
    group = parser.add_argument_group("a file of tasks")
    add_file = partial(group.add_argument, metavar="FILE", action="append")
    add_file("--tasks", help="CSV, TSV, JSON, JSON lines or Parquet; - for standard input; may be repeated")
    add_file("--test-file", help="the test tasks; by default 20%% of --tasks")
    add_file("--validation-file", help="the validation tasks; by default 10%% of --tasks")
    group.add_argument("--schema", metavar="FILE", help="a JSON Schema that every reply must fit")
    group.add_argument("--dry-run", action="store_true", help="print the tasks as read; needs no mesh")
    add_fields(group, TaskFileOptions, _OPTION_FLAGS, _METAVARS)
    parser.set_defaults(corpus=None)
    if corpus:
        group.add_argument("--corpus", metavar="PATH", help="documents to search for the answers: a table, or a folder")


def refuse_stray_flags(arguments: Namespace, allowed: Collection[str] = ()) -> None:
    """For a command that was given no --tasks."""
    for name, value in given(arguments, _FLAGS_THAT_NEED_TASKS).items():
        if value and name not in allowed:
            raise Invalid(f"{flag_name(name)} goes with --tasks FILE.")


class TaskFile:
    """The files are read at once, so that a mistake shows before anything starts."""

    def __init__(self, arguments: Namespace, *, for_agent: bool = False) -> None:
        if for_agent and arguments.corpus:
            raise Invalid("--corpus is not for an agent, which brings its own tools.")
        options = given(arguments, [*_OPTION_FLAGS, SCHEMA_FILE])
        schema_path = options.pop(SCHEMA_FILE, None)
        if schema_path:
            with _path_in_errors(schema_path), Path(schema_path).open("rb") as file:
                options["json_schema"] = read_schema_file(file.read(MAX_SCHEMA_BYTES + 1))
        self._options = validate(TaskFileOptions, options)
        self._documents: list[Document] = []
        self.notes: list[str] = []
        if arguments.corpus:
            with _path_in_errors(arguments.corpus):
                self._documents, self.notes = read_corpus(Path(arguments.corpus), arguments.encoding)

        self._files = _read_files(arguments)
        sources = [source for _, source in self._files]
        may_lack_answers = getattr(arguments, "judge", None) and not (for_agent or arguments.scorer)
        if may_lack_answers and lacks_answers(sources, self._options):
            self._options = self._options.model_copy(update={"prompts_only": True})
        if for_agent or arguments.scorer == NO_SCORER:
            self._parsed = read_agent_tasks(sources, self._options)
        else:
            self._parsed = read_tasks(sources, self._options, searched=bool(arguments.corpus))
        check_sources(self._parsed.rows, self._documents)
        self.tasks, notes = self._parsed.task_set()
        self.notes += notes
        self.name: str = getattr(arguments, "environment", None) or _default_name(arguments.tasks[0])

    def print_tasks(self) -> None:
        if self.tasks.verbatim:
            print_json_lines(row.more["task"] for row in self._parsed.rows)
        else:
            print_json_lines(row.model_dump(include={"prompt", "answer", "json_schema"}) for row in self._parsed.rows)
        try:
            self._report(format_sizes(self.tasks.splits().sizes()))
        except Invalid as error:
            self._report(f"Warning: {error}")

    def upload(self, client: Client) -> None:
        query = self._options.model_dump(include=set(_OPTION_FLAGS))
        if self._documents:
            lines = b"".join(to_json(document) + b"\n" for document in self._documents)
            reply = client.upload("/agentgym/corpora", io.BytesIO(lines))
            query["corpus"] = parse_reply(UploadedCorpus, reply).corpus
        parts = [(flag, (storable(source.name), source.data)) for flag, source in self._files]
        if self._options.json_schema:
            parts.append((SCHEMA_FILE, ("schema.json", to_json(self._options.json_schema))))
        stored = parse_reply(UploadedTasks, client.put_files(f"/agentgym/tasks/{self.name}", parts, **query))
        replaced = ", in place of the earlier ones" if stored.replaced else ""
        self._report(f"{format_sizes(stored.sizes)} They are stored as the environment {self.name}{replaced}.")

    def _report(self, last_line: str) -> None:
        for note in self.notes:
            say(note)
        say(last_line)


def format_sizes(sizes: Mapping[Split, int]) -> str:
    return (
        f"Tasks: {sizes['train']:,} for training, {sizes['validation']:,} for validation "
        f"and {sizes['test']:,} for the test."
    )


def _read_files(arguments: Namespace) -> list[tuple[str, Source]]:
    """Each file, with the flag that named it."""
    paths = [(flag, path) for flag in SPLIT_OF_FILE for path in getattr(arguments, flag) or ()]
    if sum(path == "-" for _, path in paths) > 1:
        raise Invalid("Only one file can come from standard input (-).")
    files = []
    for flag, path in paths:
        with _path_in_errors(path), sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # one byte more shows that it is too large
            files.append((flag, Source(data, path, SPLIT_OF_FILE[flag])))
    return files


def _default_name(path: str) -> str:
    """The file's name, without endings such as `.csv.gz`, and made fit to name an environment."""
    stem = re.sub(r"(\.[A-Za-z]\w{0,6}){1,2}$", "", Path(path).name)
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", stem).strip("-.")
    return name[:96] or "tasks"


@contextmanager
def _path_in_errors(path: str) -> Iterator[None]:
    """Put the file's path before the message of an error."""
    try:
        with located(path):
            yield
    except OSError as error:
        raise Invalid(f"{error.filename or path}: {error.strerror}") from error
