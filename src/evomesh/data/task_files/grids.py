"""From rows of cells to records. Delimited text and a workbook's sheets share these rules."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from evomesh.core.errors import Invalid
from evomesh.data.task_files.columns import name_key
from evomesh.data.task_files.records import NO_HEADER, Grid, HeaderTest, Rows, Table

MAX_HEADER_LINE = 30


class Candidate(NamedTuple):
    """One of the first rows as one separator splits it, which may be the header."""

    line_index: int
    separator: str
    cells: list[str]


def read_below_header(
    candidates: list[Candidate],
    is_header: HeaderTest,
    resembles_header: HeaderTest,
    read: Callable[[Candidate], Table],
    unit: str,
) -> Table:
    """Find the header, and `read` what follows it. `unit` is `line` or `row`."""
    headers = [candidate for candidate in candidates if is_header(candidate.cells)]
    if not headers:
        resembling = [candidate for candidate in candidates if resembles_header(candidate.cells)]
        likeliest = _widest_on_first_line(resembling) if resembling else first_of_usual_width(candidates)
        values = {name: NO_HEADER for name in likeliest.cells if name}
        return Table({f"{unit} {likeliest.line_index + 1}": values}, likeliest.separator)

    header = _widest_on_first_line(headers)
    number = header.line_index + 1
    names = header.cells
    keys = [name_key(name) for name in names]
    for index, name in enumerate(names):
        if name and keys[index] in keys[:index]:
            # A repeated name matters only if the tasks need that column.
            other_names = [other for other in names if name_key(other) != keys[index]]
            if not is_header(other_names):
                raise Invalid(f"{unit} {number}: two columns are named {name!r}. Rename one.")

    table = read(header)
    assert table.grid
    table.grid = replace(table.grid, header_number=number)
    above = [row for row in candidates if row.line_index < header.line_index and row.separator == header.separator]
    if any(len(row.cells) == len(names) and all(row.cells) for row in above):
        table.notes.append(
            f"{unit.title()} {number} is taken as the header, and the rows above it are left out. "
            "If the file has no header, give --header."
        )
    return table


def as_table(rows: Rows, names: list[str], separator: str, unit: str) -> Table:
    header_keys = [name_key(name) for name in names if name]
    width = max((number for number, name in enumerate(names, 1) if name), default=0)
    records = {}
    numbers = {}
    for number, cells in rows:
        values = [_without_formula_quotes(cell) for cell in cells]
        filled = [value.strip() for value in values if value.strip()]
        if all(re.fullmatch(":?-{3,}:?", value) for value in filled):
            continue  # an empty row, or a Markdown table's rule
        if [name_key(value) for value in filled] == header_keys:
            continue  # the header again, where files were joined
        place = f"{unit} {number}"
        if len(values) != len(names) and any(value.strip() for value in values[width:]):
            raise Invalid(
                f"{place}: there are more values than the {width} columns of the header. Put double quotes "
                f"around a text that holds {separator!r}."
            )
        records[place] = {name: value for name, value in zip_longest(names, values, fillvalue="") if name}
        numbers[place] = number
    return Table(records, separator, grid=Grid(names, None, rows, numbers))


def _widest_on_first_line(candidates: list[Candidate]) -> Candidate:
    on_first_line = [row for row in candidates if row.line_index == candidates[0].line_index]
    return max(on_first_line, key=lambda row: len(row.cells))


def first_of_usual_width(candidates: list[Candidate]) -> Candidate:
    widths = Counter((row.separator, len(row.cells)) for row in candidates if len(row.cells) > 1)
    return max(candidates, key=lambda row: (widths[row.separator, len(row.cells)], len(row.cells)))


def _without_formula_quotes(cell: str) -> str:
    """Exports write ="007" so that a spreadsheet keeps the zeros."""
    formula = re.fullmatch(r'="([^"]*)"', cell)
    return formula[1] if formula else cell
