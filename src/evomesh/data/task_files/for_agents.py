"""Tasks for an agent. Those without a prompt and an answer go to it as they are, and it gives its own rewards."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from evomesh.core.errors import Invalid, located
from evomesh.core.tasks import Split
from evomesh.core.text import shorten, storable
from evomesh.data.splits import marked_split
from evomesh.data.task_files import columns
from evomesh.data.task_files.cells import as_answer
from evomesh.data.task_files.layout import TaskFileOptions, is_header
from evomesh.data.task_files.reading import TOTAL, ParsedTasks, read_tasks
from evomesh.data.task_files.sources import Source, as_sources, joined, read_each
from evomesh.data.task_files.tables import Table, key, read_table
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import NO_SCORER, SCORERS, misfit

_ABOVE_HEADER = re.compile(r"#.*|sep=.?|.*[,;\t|]|.*[,;\t|]{2}.*")


def read_agent_tasks(files: bytes | Sequence[Source], options: TaskFileOptions) -> ParsedTasks:
    sources = as_sources(files)
    names_a_layout = options != TaskFileOptions(encoding=options.encoding, header=options.header, rows=options.rows)
    if options.scorer != NO_SCORER and (names_a_layout or _has_answers(sources[0], options)):
        return read_tasks(sources, options, every_column=True)
    tables = read_each(sources, lambda data: _read_any_table(data, options))
    tasks = []
    for source, table in zip(sources, tables, strict=True):
        for place, values in table.records:
            task = json.loads(json.dumps(storable(values), default=str))
            with located(place):
                tasks.append((task, source.split or _split(task)))
    reading = as_given(tasks, NO_SCORER)
    names = list(tables[0].records[0][1])
    words = f"The agent gets each row as it is, and must give its own rewards. {columns.listing(names)}"
    reading.notes.extend([*joined(tables).notes, words])
    return reading


def _read_any_table(data: bytes, options: TaskFileOptions) -> Table:
    headers: list[list[str]] = []

    def could_be_header(names: list[str]) -> bool:
        filled = [name.strip() for name in names if name.strip()]
        headers.append(filled)
        merged = any(not name.strip() for name in names[1:]) and bool(names[-1].strip())  # cells that span columns
        return (len(filled) > 1 and not merged) or (len(names) == 1 and not _ABOVE_HEADER.fullmatch(names[0]))

    table = read_table(data, options.encoding, could_be_header, options.shape)
    if not table.records:
        return table
    names = list(table.records[0][1])
    if table.separator and set(table.records[0][1].values()) == {"?"}:  # no row was taken for a header
        raise Invalid("The first row must give every column a name. For a file with no header, give --header.")
    if table.separator and len(next((one for one in headers if set(one) == set(names)), names)) > len(names):
        raise Invalid(f"Two columns have one name. Rename one. {columns.listing(names)}")
    if table.separator:
        _tidy(table)
    return table


def as_given(tasks: Iterable[tuple[Any, Split | None]], scorer: str) -> ParsedTasks:
    """Each task is a value that JSON can hold."""
    rows = []
    for task, split in tasks:
        answer = as_answer(task.get("answer")) if isinstance(task, dict) else None
        if scorer in SCORERS and (reason := "is missing" if answer is None else misfit(scorer, answer)):
            raise Invalid(f"The `answer` of the task {shorten(repr(task), 80)} {reason}, so `{scorer}` can't score it.")
        content = (
            {name: value for name, value in task.items() if key(name) != "split"} if isinstance(task, dict) else task
        )
        rows.append(TaskRow(prompt=json.dumps(content, sort_keys=True), answer=None, split=split, more={"task": task}))
    return ParsedTasks(rows, scorer, [], verbatim=True)


def _tidy(table: Table) -> None:
    table.records = [(place, {name: cell.strip() for name, cell in row.items()}) for place, row in table.records]
    place, last = table.records[-1]
    if len(table.records) > 1 and TOTAL.fullmatch(key(first := next(iter(last.values())))):
        table.notes.append(f"The last row ({place}, {first!r}) is a spreadsheet's total, and is left out.")
        table.records.pop()


def _has_answers(source: Source, options: TaskFileOptions) -> bool:
    with source.naming_errors():
        table = read_table(source.data, options.encoding, lambda names: is_header(names, options), options.shape)
    names = {name for _, values in table.records[:100] for name in columns.flattened(values)}
    return is_header(list(names), options)


def _split(task: dict[str, Any]) -> Split | None:
    return next((marked_split(str(value or "").strip()) for name, value in task.items() if key(name) == "split"), None)
