"""Tasks for an agent. Those without a prompt and an answer go to it as they are, and it gives its own rewards."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from evomesh.core.errors import Invalid, located
from evomesh.core.tasks import Split
from evomesh.core.text import shorten, storable
from evomesh.data.splits import marked_split
from evomesh.data.task_files import columns
from evomesh.data.task_files.cells import as_answer
from evomesh.data.task_files.columns import name_key
from evomesh.data.task_files.layout import TaskFileOptions, is_header
from evomesh.data.task_files.reading import ParsedTasks, read_tasks
from evomesh.data.task_files.records import NO_HEADER, Table, drop_if_total
from evomesh.data.task_files.schemas import NO_SCHEMA_COLUMN
from evomesh.data.task_files.sources import Source, as_sources, joined, read_each
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import NO_SCORER, SCORERS, answer_problem

_TITLE_LINE = re.compile(r"#.*|sep=.?|.*[,;\t|]|.*[,;\t|]{2}.*")


def read_agent_tasks(files: bytes | Sequence[Source], options: TaskFileOptions) -> ParsedTasks:
    sources = as_sources(files)
    only_table_options = TaskFileOptions(**options.model_dump(include={"encoding", "header", "rows", "sheet"}))
    has_task_options = options != only_table_options
    if options.scorer != NO_SCORER and (has_task_options or _has_answers(sources[0], options)):
        return read_tasks(sources, options, every_column=True)
    if options.json_schema or options.schema_column not in (None, NO_SCHEMA_COLUMN):
        raise Invalid(f"With --scorer {NO_SCORER}, the agent gets each row as it is, so it takes no schema.")

    tables = read_each(sources, lambda data: _read_any_table(data, options))
    tasks = []
    for source, table in zip(sources, tables, strict=True):
        for place, values in table.records.items():
            task = json.loads(json.dumps(storable(values), default=str))
            with located(place):
                tasks.append((task, source.split or _marked_split(task)))
    parsed = as_given(tasks, NO_SCORER)
    names = list(_first_record(tables[0]))
    parsed.notes.extend(joined(tables).notes)
    parsed.notes.append(f"The agent gets each row as it is, and must give its own rewards. {columns.describe(names)}")
    return parsed


def as_given(tasks: Iterable[tuple[Any, Split | None]], scorer: str) -> ParsedTasks:
    """Tasks that the agent gets unchanged. Each is a value that JSON can hold."""
    rows = []
    for task, split in tasks:
        answer = None
        content = task
        if isinstance(task, dict):
            answer = as_answer(task.get("answer"))
            content = {name: value for name, value in task.items() if name_key(name) != "split"}
        if scorer in SCORERS:
            problem = "is missing" if answer is None else answer_problem(scorer, answer)
            if problem:
                shown = shorten(repr(task), 80)
                raise Invalid(f"The `answer` of the task {shown} {problem}, so `{scorer}` can't score it.")
        rows.append(TaskRow(prompt=json.dumps(content, sort_keys=True), answer=None, split=split, more={"task": task}))
    return ParsedTasks(rows, scorer, notes=[], verbatim=True)


def _has_answers(source: Source, options: TaskFileOptions) -> bool:
    is_task_header = partial(is_header, options=options)
    with source.naming_errors():
        table = options.read_table(source.data, is_task_header)
    names = {name for values in islice(table.records.values(), 100) for name in columns.flattened(values)}
    return is_task_header(list(names))


def _read_any_table(data: bytes, options: TaskFileOptions) -> Table:
    """A table whose columns may have any names."""
    tried_headers: list[list[str]] = []

    def could_be_header(cells: list[str]) -> bool:
        filled = [name.strip() for name in cells if name.strip()]
        tried_headers.append(filled)
        if len(cells) == 1:
            return not _TITLE_LINE.fullmatch(cells[0])
        has_merged_cells = any(not name.strip() for name in cells[1:]) and bool(cells[-1].strip())
        return len(filled) > 1 and not has_merged_cells

    table = options.read_table(data, could_be_header)
    if not (table.records and table.separator):
        return table
    first = _first_record(table)
    if set(first.values()) == {NO_HEADER}:
        raise Invalid("The first row must give every column a name. For a file with no header, give --header.")
    names = list(first)
    header = next((tried for tried in tried_headers if set(tried) == set(names)), names)
    if len(header) > len(names):
        raise Invalid(f"Two columns have one name. Rename one. {columns.describe(names)}")
    for values in table.records.values():
        for name, text in values.items():
            values[name] = text.strip()

    last_place = next(reversed(table.records))
    label = next(iter(table.records[last_place].values()), "")
    table.notes += drop_if_total(table.records, last_place, label)
    return table


def _first_record(table: Table) -> dict[str, Any]:
    return next(iter(table.records.values()))


def _marked_split(task: dict[str, Any]) -> Split | None:
    for name, value in task.items():
        if name_key(name) == "split":
            return marked_split(str(value or "").strip())
    return None
