"""`--tasks FILE`: reading a file of tasks here, and uploading it."""

import io
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

from pydantic_core import to_json

from evomesh.cli.client import Client
from evomesh.cli.output import say
from evomesh.core.errors import Invalid, located
from evomesh.core.text import storable
from evomesh.core.validation import validate
from evomesh.data.task_files.documents import check_sources, read_corpus
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.notation import Mark
from evomesh.data.task_files.reading import read_tasks
from evomesh.data.task_files.sources import SPLIT_OF_FILE, Source
from evomesh.data.task_files.tables import LARGEST_FILE
from evomesh.data.task_files.task_set import Document
from evomesh.scorers import NO_SCORER

_WITH_TASKS = ("test_file", "validation_file", "corpus", *TaskFileOptions.model_fields)


def add_flags(parser: ArgumentParser, *, corpus: bool = True) -> None:
    group = parser.add_argument_group("a file of tasks")
    about = {name: field.description for name, field in TaskFileOptions.model_fields.items()}
    add_file = partial(group.add_argument, metavar="FILE", action="append")
    add_file("--tasks", help="CSV, TSV, JSON, JSON lines or Parquet; - for standard input; may be repeated")
    add_file("--test-file", help="the test tasks; by default 20%% of --tasks")
    add_file("--validation-file", help="the validation tasks; by default 10%% of --tasks")
    group.add_argument("--dry-run", action="store_true", help="print the tasks as read; needs no mesh")
    group.add_argument("--scorer", metavar="NAME", help=about["scorer"])
    group.add_argument("--prompt-column", metavar="NAME", action="append", help=about["prompt_column"])
    group.add_argument("--answer-column", metavar="NAME", help=about["answer_column"])
    group.add_argument("--choices-column", metavar="NAME", action="append", help=about["choices_column"])
    group.add_argument("--first-choice", choices=("0", "1"), help=about["first_choice"])
    group.add_argument("--empty-answer", metavar="TEXT", help=about["empty_answer"])
    group.add_argument("--header", metavar="NAMES", help=about["header"])
    group.add_argument("--rows", metavar="PATH", help=about["rows"])
    group.add_argument("--encoding", metavar="NAME", help=about["encoding"])
    group.add_argument("--decimal-mark", choices=get_args(Mark), metavar="MARK", help=about["decimal_mark"])
    parser.set_defaults(corpus=None)
    if corpus:
        group.add_argument("--corpus", metavar="PATH", help="documents to search for the answers: a table, or a folder")


def refuse_stray_flags(arguments: Namespace, but: Collection[str] = ()) -> None:
    if stray := [name for name in _WITH_TASKS if getattr(arguments, name) and name not in but]:
        raise Invalid(f"--{stray[0].replace('_', '-')} goes with --tasks FILE.")


class TaskFile:
    """It is read at once, so that a mistake shows before anything starts."""

    def __init__(self, arguments: Namespace, *, for_agent: bool = False) -> None:
        if for_agent and arguments.corpus:
            raise Invalid("--corpus is not for an agent, which brings its own tools.")
        self._options = validate(
            TaskFileOptions, {name: getattr(arguments, name) for name in TaskFileOptions.model_fields}
        )
        self._documents: list[Document] = []
        self.notes: list[str] = []
        if arguments.corpus:
            with _naming(arguments.corpus):
                self._documents, self.notes = read_corpus(Path(arguments.corpus), arguments.encoding)
        self._files = _read_files(arguments)
        sources = [source for _, source in self._files]
        if for_agent or arguments.scorer == NO_SCORER:
            self._reading = read_agent_tasks(sources, self._options)
        else:
            self._reading = read_tasks(sources, self._options, searched=bool(arguments.corpus))
        check_sources(self._reading.rows, self._documents)
        self.tasks, notes = self._reading.task_set()
        self.notes += notes
        self.name: str = getattr(arguments, "environment", None) or _name_of(arguments.tasks[0])

    def print_tasks(self) -> None:
        shown = (
            row.more["task"] if self.tasks.verbatim else row.model_dump(include={"prompt", "answer"})
            for row in self._reading.rows
        )
        sys.stdout.buffer.writelines(to_json(row) + b"\n" for row in shown)
        sys.stdout.flush()
        try:
            self._tell(in_words(self.tasks.pool().sizes()))
        except Invalid as error:
            self._tell(f"Warning: {error}")

    def check_size(self) -> None:
        self.tasks.pool()

    def upload(self, client: Client) -> None:
        query: dict[str, Any] = self._options.model_dump()
        if self._documents:
            lines = io.BytesIO(b"".join(to_json(document) + b"\n" for document in self._documents))
            query["corpus"] = client.upload("/agentgym/corpora", lines)["corpus"]
        parts = [(flag, (storable(source.name), source.data)) for flag, source in self._files]
        stored = client.put_files(f"/agentgym/tasks/{self.name}", parts, **query)
        instead = ", in place of the earlier ones" if stored["replaced"] else ""
        self._tell(f"{in_words(stored['sizes'])} They are stored as the environment {self.name}{instead}.")

    def _tell(self, last: str) -> None:
        for note in (*self.notes, last):
            say(note)


def in_words(sizes: dict[Any, int]) -> str:
    return "Tasks: {train:,} for training, {validation:,} for validation and {test:,} for the test.".format(**sizes)


def _read_files(arguments: Namespace) -> list[tuple[str, Source]]:
    """Each file, after the flag that named it."""
    paths = [(flag, path) for flag in SPLIT_OF_FILE for path in getattr(arguments, flag) or ()]
    if sum(path == "-" for _, path in paths) > 1:
        raise Invalid("Only one file can come from standard input (-).")
    files = []
    for flag, path in paths:
        with _naming(path), sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
            files.append((flag, Source(file.read(LARGEST_FILE + 1), path, SPLIT_OF_FILE[flag])))
    return files


def _name_of(path: str) -> str:
    stem = re.sub(r"(\.[A-Za-z]\w{0,6}){1,2}$", "", Path(path).name)
    return re.sub(r"[^A-Za-z0-9_.]+", "-", stem).strip("-.")[:96] or "tasks"


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        with located(path):
            yield
    except OSError as error:
        raise Invalid(f"{error.filename or path}: {error.strerror}") from error
