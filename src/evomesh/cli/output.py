"""Printing. Text from events and models is never taken for markup or for terminal commands."""

import json
import sys
from collections.abc import Iterable, Sequence

from evomesh.core import number_format
from evomesh.core.run_metrics import Metric, score_text
from evomesh.core.text import printable


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    print("\n".join(map(printable, text.expandtabs().split("\n"))), flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document), flush=True)


def print_result(as_json: bool, document: object, line: str) -> None:
    print_json(document) if as_json else print(line)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Aligned, and never wrapped or cut, so that an id or a URL can be copied."""
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)


def percent(share: float | None, tasks: float | None = None) -> str:
    return "-" if share is None else number_format.percent(share, tasks)


def score(metric: Metric, value: float | None, tasks: float | None = None) -> str:
    return "-" if value is None else score_text(metric, value, tasks)


def change(metric: Metric, before: float | None, after: float, tasks: float | None = None) -> str:
    if before is None:
        return score(metric, after, tasks)
    return f"{score(metric, before, tasks)} before, {score(metric, after, tasks)} after"


def moment(time: str) -> str:
    return time[:19].replace("T", " ")
