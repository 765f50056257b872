"""Reading a user's tasks here, so that a mistake shows before anything starts, and uploading them."""

import hashlib
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from evomesh.contracts.environments import EnvironmentList, UploadedCorpus, UploadedTasks
from evomesh.core.errors import EvomeshError, Invalid, located
from evomesh.core.tasks import Split
from evomesh.core.text import storable
from evomesh.core.validation import validate
from evomesh.data.task_files import frames, hub_datasets
from evomesh.data.task_files.documents import check_sources, read_corpus, read_documents
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import lacks_answers, read_tasks
from evomesh.data.task_files.records import MAX_FILE_BYTES
from evomesh.data.task_files.schemas import MAX_SCHEMA_BYTES, SCHEMA_FILE, read_schema_file
from evomesh.data.task_files.sources import SPLIT_OF_FILE, Source
from evomesh.data.task_files.task_set import Document
from evomesh.scorers import NO_SCORER
from evomesh.sdk.api import Api, parse_reply

OPTIONS = [name for name in TaskFileOptions.model_fields if name != "json_schema"]  # that comes as `schema`
# All that says which tasks there are, as flags, config files and `Client.train` name it.
TASK_SETTINGS = (*SPLIT_OF_FILE, SCHEMA_FILE, "corpus", "subset", *OPTIONS)

_STDIN = "-"
_PART_OF_SPLIT = {split: part for part, split in SPLIT_OF_FILE.items()}


class TaskFiles:
    def __init__(
        self, given: Mapping[str, Any], name: str | None, *, for_agent: bool = False, has_judge: bool = False
    ) -> None:
        """`given` has those of `TASK_SETTINGS` that are set. The tasks are stored under `name`."""
        if for_agent and "corpus" in given:
            raise Invalid("--corpus is not for an agent, which brings its own tools.")
        self._options = read_options(given)
        self._documents: list[Document] = []
        self.notes: list[str] = []
        if "corpus" in given:
            self._documents, self.notes = _read_corpus(given["corpus"], self._options.encoding)

        self._sources = self._read_sources(given)
        may_lack_answers = has_judge and not (for_agent or self._options.scorer)
        if may_lack_answers and lacks_answers(self._sources, self._options):
            self._options = self._options.model_copy(update={"prompts_only": True})
        if for_agent or self._options.scorer == NO_SCORER:
            self.parsed = read_agent_tasks(self._sources, self._options)
        else:
            self.parsed = read_tasks(self._sources, self._options, searched="corpus" in given)
        check_sources(self.parsed.rows, self._documents)
        self.tasks, notes = self.parsed.task_set()
        self.notes += notes
        self.name = name or _default_name(_as_list(given["tasks"])[0], self._sources)

    def upload(self, api: Api) -> UploadedTasks:
        query = self._options.model_dump(include=set(OPTIONS))
        if self._documents:
            lines = b"".join(to_json(document) + b"\n" for document in self._documents)
            query["corpus"] = parse_reply(UploadedCorpus, api.upload("/agentgym/corpora", io.BytesIO(lines))).corpus
        parts = [(_PART_OF_SPLIT[source.split], (storable(source.name), source.data)) for source in self._sources]
        if self._options.json_schema:
            parts.append((SCHEMA_FILE, ("schema.json", to_json(self._options.json_schema))))
        return parse_reply(UploadedTasks, api.put_files(f"/agentgym/tasks/{self.name}", parts, **query))

    def notes_on(self, stored: UploadedTasks) -> list[str]:
        replaced = ", in place of the earlier ones" if stored.replaced else ""
        return [*self.notes, f"{format_sizes(stored.sizes)} They are stored as the environment {self.name}{replaced}."]

    def _read_sources(self, given: Mapping[str, Any]) -> list[Source]:
        inputs = [(part, item) for part in SPLIT_OF_FILE if part in given for item in _as_list(given[part])]
        texts = [item for _, item in inputs if isinstance(item, str)]
        if texts.count(_STDIN) > 1:
            raise Invalid("Only one file can come from standard input (-).")
        if "subset" in given and not any(text.startswith(hub_datasets.PREFIX) for text in texts):
            raise Invalid("--subset goes with a dataset on the Hub, as in --tasks hf:OWNER/NAME.")

        replaced = {SPLIT_OF_FILE[part] for part, _ in inputs}
        sources: list[Source] = []
        for part, item in inputs:
            split = SPLIT_OF_FILE[part]
            notes: list[str] = []
            if isinstance(item, str) and item.startswith(hub_datasets.PREFIX):
                found, notes = hub_datasets.load_sources(item, given.get("subset"), split, replaced)
            elif isinstance(item, str | os.PathLike):
                found = [Source(read_bytes(item), os.fspath(item), split)]
            elif frames.is_dataset_dict(item):
                found, notes = hub_datasets.sources_of(item, part, split, replaced)
            else:
                with located(part):
                    found = [Source(frames.as_json_lines(item), part, split)]
            sources += found
            self.notes += notes
        return sources


def read_options(given: Mapping[str, Any]) -> TaskFileOptions:
    options = {name: given[name] for name in OPTIONS if name in given}
    for name in ("prompt_column", "choices_column"):
        if isinstance(options.get(name), str | tuple):
            options[name] = [options[name]] if isinstance(options[name], str) else list(options[name])
    schema = given.get(SCHEMA_FILE)
    if isinstance(schema, Mapping):
        with located(SCHEMA_FILE):
            options["json_schema"] = read_schema_file(to_json(schema))
    elif schema is not None:
        data = read_bytes(schema, MAX_SCHEMA_BYTES)
        with located(schema):
            options["json_schema"] = read_schema_file(data)
    return validate(TaskFileOptions, options)


def read_bytes(path: str | os.PathLike[str], limit: int = MAX_FILE_BYTES) -> bytes:
    """One byte over the limit shows that the file is too large."""
    with _path_in_errors(path), sys.stdin.buffer if path == _STDIN else Path(path).expanduser().open("rb") as file:
        return file.read(limit + 1)


def is_registered_agent(api: Api, name: str | None) -> bool:
    if not name:
        return False
    try:
        listing = parse_reply(EnvironmentList, api.get("/agentgym/environments"))
    except EvomeshError:  # so that a mistake in the file is reported first
        return False
    return any(entry.name == name and entry.kind == "agent" for entry in listing.environments)


def format_sizes(sizes: Mapping[Split, int]) -> str:
    return (
        f"Tasks: {sizes['train']:,} for training, {sizes['validation']:,} for validation "
        f"and {sizes['test']:,} for the test."
    )


def _as_list(value: Any) -> list[Any]:
    """A list of paths is several files. Any other list is the rows of one."""
    is_paths = isinstance(value, list | tuple) and value and all(isinstance(item, str | os.PathLike) for item in value)
    return list(value) if is_paths else [value]


def _read_corpus(corpus: Any, encoding: str | None) -> tuple[list[Document], list[str]]:
    if isinstance(corpus, str | os.PathLike):
        with _path_in_errors(corpus):
            return read_corpus(Path(corpus).expanduser(), encoding)
    with located("corpus"):
        return read_documents(frames.as_json_lines(corpus), None)


def _default_name(first: Any, sources: list[Source]) -> str:
    """A file's name, without endings such as `.csv.gz`. Rows in memory are named by their content."""
    if not isinstance(first, str | os.PathLike):
        return f"tasks-{hashlib.sha256(b''.join(source.data for source in sources)).hexdigest()[:8]}"
    if isinstance(first, str) and first.startswith(hub_datasets.PREFIX):
        stem = hub_datasets.name_in(first).rpartition("/")[2]
    else:
        stem = re.sub(r"(\.[A-Za-z]\w{0,6}){1,2}$", "", Path(first).name)
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", stem).strip("-.")
    return name[:96] or "tasks"


@contextmanager
def _path_in_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's path before the message of an error."""
    try:
        with located(path):
            yield
    except OSError as error:
        may_be_dataset = isinstance(error, FileNotFoundError) and re.fullmatch(r"[\w-]+/[\w-]+", os.fspath(path))
        hint = f". For a dataset on the Hub, write hf:{path}" if may_be_dataset else ""
        raise Invalid(f"{error.filename or path}: {error.strerror}{hint}") from error
