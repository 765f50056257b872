"""Records from a file whose rows are values and not lines of cells: JSON in any layout, or one of `FORMATS`."""

import io
from collections.abc import Iterable
from itertools import islice
from typing import Any

from evomesh.core.errors import Invalid, TooLarge, located
from evomesh.core.tasks import MAX_TASKS
from evomesh.core.text import shorten
from evomesh.data.formats import read_rows
from evomesh.data.task_files.columns import quoted
from evomesh.data.task_files.nesting import find_rows, rows_at
from evomesh.data.task_files.records import MAX_FILE_BYTES, MAX_TOTAL_BYTES, TOO_MANY_ROWS, HeaderTest, Table


def read_objects(
    data: bytes, is_header: HeaderTest, header: list[str] | None, path: str | None, *, prompts_only: bool = False
) -> Table:
    rows = list(islice(read_rows(io.BytesIO(data), MAX_FILE_BYTES), MAX_TASKS + 1))
    if len(rows) > MAX_TASKS:
        raise TooLarge(TOO_MANY_ROWS)
    if not rows:
        return Table({})
    if len({place for place, _ in rows}) < len(rows):  # an array on one line
        rows = _as_items(row for _, row in rows)
    if path:
        return _read_nested(rows, path.split("."))

    _, first = rows[0]
    table = Table({}, nested_rows=find_rows(first, is_header))
    wrapped = _unwrap(first, is_header) if len(rows) == 1 else None
    if wrapped is not None:
        table.notes += _note_unread_texts(first, table.nested_rows)
        rows = _as_items(wrapped)
    for place, row in rows:
        with located(place):
            is_prompt = prompts_only and isinstance(row, str)
            table.records[place] = {"prompt": row} if is_prompt else _named_values(row, header)
    return table


def _as_items(rows: Iterable[object]) -> list[tuple[str, Any]]:
    return [(f"item {number}", row) for number, row in enumerate(rows, 1)]


def _named_values(row: object, header: list[str] | None) -> dict[str, Any]:
    if isinstance(row, dict):
        return row
    if not isinstance(row, list):
        raise Invalid(f"expected an object with named values, not {shorten(repr(row), 60)}")
    if header:
        if len(row) != len(header):
            raise Invalid(f"there are {len(row)} values, and --header names {len(header)}.")
        return {name: value for name, value in zip(header, row, strict=True) if name}
    if any(isinstance(item, dict) for item in row):
        return {"messages": row}
    raise Invalid("the values have no names. Give them with --header, such as prompt,answer.")


def _read_nested(documents: list[tuple[str, Any]], path: list[str]) -> Table:
    table = Table({})
    for outer_place, document in documents:
        with located(outer_place):
            for inner_place, row in rows_at(document, path):
                place = inner_place if len(documents) == 1 else f"{outer_place}, {inner_place}"
                table.records[place] = row
                table.size += len(str(row))  # each row repeats what is around it
                if table.size > MAX_TOTAL_BYTES:
                    raise TooLarge(f"--rows: the rows come to over {MAX_TOTAL_BYTES // 10**6} MB. Take a part of them.")
    return table


def _note_unread_texts(document: dict[str, Any], path: str | None) -> list[str]:
    """A passage or an instruction for all rows may stand beside their list."""
    names = [name for name, value in document.items() if isinstance(value, str) and len(value.split()) > 2]
    if not (names and path):
        return []
    return [f"Not read: {quoted(names, 100)} beside the rows. --rows {path} gives each row these."]


def _unwrap(document: object, is_header: HeaderTest) -> list[Any] | None:
    """The rows of a file that is one object. None if that object is itself the only row."""
    if not isinstance(document, dict) or not document:
        return None
    names = list(document)
    values = list(document.values())

    # pandas' orient="split": {"columns": [...], "data": [[...], ...]}
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]]

    if all(isinstance(value, dict) for value in values):
        # pandas' orient="columns": {"prompt": {"0": ..., "1": ...}, ...}
        if is_header(names) or all(index.isdecimal() for index in values[0]):
            return [{name: column.get(index) for name, column in document.items()} for index in values[0]]
        return values  # rows by their ids

    lists = [value for value in values if isinstance(value, list) and value]
    tables = [rows for rows in lists if all(_is_object_but_no_message(row) for row in rows)]
    is_task = any(isinstance(value, str) for value in values) and is_header(names)
    if is_task and not any(is_header(list(rows[0])) for rows in tables):  # its lists are choices or answers
        return None

    # {"train": [...], "test": [...]}
    if len(tables) > 1:
        return [{"split": name} | row for name, rows in document.items() if rows in tables for row in rows]

    # {"prompt": [...], "answer": [...]}
    are_columns = len(lists) == len(values) > 1 and len({len(column) for column in lists}) == 1
    if are_columns and not any(isinstance(column[0], dict) for column in lists):
        return [dict(zip(names, row, strict=True)) for row in zip(*lists, strict=True)]

    # {"version": 1, "data": [...]}
    return tables[0] if tables else None


def _is_object_but_no_message(value: object) -> bool:
    return isinstance(value, dict) and "role" not in value and "from" not in value
