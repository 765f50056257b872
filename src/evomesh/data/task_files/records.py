"""A table as it was read from a file, and the limits on its size."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evomesh.core.tasks import MAX_TASKS
from evomesh.data.task_files.columns import name_key

MAX_FILE_BYTES = 100 * 10**6
MAX_TOTAL_BYTES = 3 * MAX_FILE_BYTES  # of all the files of one set of tasks
TOO_LARGE = f"The file is over the limit of {MAX_FILE_BYTES // 10**6} MB, unpacked. Take a part of it."
TOO_MANY_ROWS = f"There are over {MAX_TASKS:,} rows. Take a part of them."

NO_HEADER = "?"  # see read_table
NOT_TEXT = "#NOT_TEXT!"  # stands for a value such as an image, which matters only if a task needs its column
NOT_COMPUTED = "#FORMULA!"  # stands for a formula whose value the workbook lacks

_TOTAL_LABEL = re.compile(
    "(grand|sub)?totals?|sum|summe|gesamt|gesamtergebnis|somme|suma|totale|totaal|итого|合計|合计|总计"
)

HeaderTest = Callable[[list[str]], bool]
Records = dict[str, dict[str, Any]]  # each row's values by column, under its place for messages, such as "line 7"
Rows = list[tuple[int, list[str]]]  # the number of each line or row, and its cells


@dataclass(frozen=True)
class Grid:
    """Where the records of a sheet or of delimited text lie, for writing it again."""

    header: list[str]
    header_number: int | None  # None if the names came from --header
    rows: Rows  # all below the header, also those that are no records
    numbers: dict[str, int]  # of each record's row, by its place
    sheet: str | None = None
    first_column: int = 1  # of the sheet


@dataclass
class Table:
    records: Records
    separator: str | None = None  # None unless all cells are texts, as in delimited text or a sheet
    notes: list[str] = field(default_factory=list)
    size: int = 0  # roughly, in bytes and unpacked
    nested_rows: str | None = None  # a value for --rows, if the tasks seem to lie deeper than the records
    grid: Grid | None = None
    number_texts: set[str] = field(default_factory=set)  # how a workbook's numbers are shown, with a decimal point


def drop_if_total(records: Records, last_place: str, label: str) -> list[str]:
    """Remove the last record if its label is that of a spreadsheet's total, and return a note on that."""
    if len(records) > 1 and _TOTAL_LABEL.fullmatch(name_key(label)):
        del records[last_place]
        return [f"The last row ({last_place}, {label!r}) is a spreadsheet's total, and is left out."]
    return []
