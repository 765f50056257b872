"""Printing. Text from events and models is escaped, so that it never acts as markup or as terminal commands."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime

from pydantic_core import to_json

from evomesh.core.run_metrics import Metric
from evomesh.core.settings import command_name
from evomesh.core.text import printable
from evomesh.sdk.output import format_score, say

Row = Mapping[str, object]  # its cells, by the headers of their columns


@contextmanager
def hint_on_interrupt(name: str, state: str) -> Iterator[None]:
    """After Ctrl-C, say how to get back to the run or the population with this id."""
    try:
        yield
    except KeyboardInterrupt:
        evomesh = command_name()
        say(f"{state} See `{evomesh} show {name} --follow` or `{evomesh} cancel {name}`.")
        raise


def print_text(text: str) -> None:
    for line in text.expandtabs().split("\n"):
        print(printable(line), flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document), flush=True)


def print_json_lines(documents: Iterable[object]) -> None:
    sys.stdout.buffer.writelines(to_json(document) + b"\n" for document in documents)
    sys.stdout.flush()


def print_result(as_json: bool, document: object, line: str) -> None:
    if as_json:
        print_json(document)
    else:
        print(line)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Columns are aligned, and never wrapped or cut, so that an id or a URL can be copied."""
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(padded).rstrip(), flush=True)


def print_list(rows: Sequence[Row], if_empty: str) -> None:
    if rows:
        print_table([list(rows[0]), *(list(row.values()) for row in rows)])
    else:
        say(if_empty)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print each label beside its value. Fields without a value are left out."""
    print_table((label, value) for label, value in fields if value)


def format_change(metric: Metric, before: float | None, after: float | None, tasks: float | None = None) -> str:
    if before is None:
        return format_score(metric, after, tasks)
    return f"{format_score(metric, before, tasks)} before, {format_score(metric, after, tasks)} after"


def format_time(time: datetime | None) -> str:
    return "-" if time is None else f"{time:%Y-%m-%d %H:%M:%S}"
