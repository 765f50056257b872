"""Records from delimited text, such as CSV. The header shows the separator, and where the table begins."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress

from evomesh.core.errors import Invalid, TooLarge
from evomesh.core.tasks import MAX_TASKS
from evomesh.data.task_files.grids import MAX_HEADER_LINE, Candidate, as_table, first_of_usual_width, read_below_header
from evomesh.data.task_files.records import MAX_FILE_BYTES, TOO_MANY_ROWS, HeaderTest, Rows, Table

_SEPARATORS = ",\t;|"
_SPACE_AFTER_QUOTE = re.compile(r'(?<=[^",;|\t\n])" +(?=[,;|\t\n]|\Z)')


def read_delimited(lines: list[str], is_header: HeaderTest, resembles_header: HeaderTest) -> Table:
    def read(header: Candidate) -> Table:
        height = 1 + sum(name.count("\n") for name in header.cells)
        names = [name.strip() for name in header.cells]
        return _read_rows(lines, header.line_index + height, header.separator, names)

    return read_below_header(_header_candidates(lines), is_header, resembles_header, read, "line")


def read_lone_column(lines: list[str]) -> Table:
    """Its commas need no quotes. A tab still separates, so that a second column is noticed."""
    return _read_rows(lines, 1, "\t", [lines[0].strip()])


def read_headerless(lines: list[str], names: list[str]) -> Table:
    candidates = _header_candidates(lines)
    width = len(names)
    fitting_rows = Counter(
        row.separator for row in candidates if len(row.cells) >= width and not any(row.cells[width:])
    )
    if not fitting_rows:
        usual_width = len(first_of_usual_width(candidates).cells)
        raise Invalid(f"--header names {width} columns, and the rows have {usual_width}.")
    # Texts hold commas more often than tabs, so a tie goes to the tab.
    separator = max("\t|;,", key=lambda separator: fitting_rows[separator])
    start = 1 if re.fullmatch("sep=.", lines[0]) else 0  # Excel's hint
    return _read_rows(lines, start, separator, names)


def _header_candidates(lines: list[str]) -> list[Candidate]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    candidates = []
    for index in range(min(len(lines), MAX_HEADER_LINE)):
        for separator in _SEPARATORS:
            cells = _first_row(lines[index : index + 5], separator)
            if any(cells):
                candidates.append(Candidate(index, separator, cells))
    if not candidates:
        raise Invalid("The file has no rows.")
    return candidates


def _first_row(lines: list[str], separator: str) -> list[str]:
    """A quoted name may hold a line break, so the row may take several of the lines."""
    with suppress(csv.Error):
        with_line_ends = [f"{line}\n" for line in lines]
        return next(csv.reader(with_line_ends, delimiter=separator, skipinitialspace=True, strict=True))
    return next(csv.reader(lines[:1], delimiter=separator, skipinitialspace=True))


def _read_rows(lines: list[str], start: int, separator: str, names: list[str]) -> Table:
    """`start` is the index of the first line with data."""
    if len(lines) - start > MAX_TASKS:  # counting the rows is much faster than reading them
        with suppress(csv.Error):
            row_count = sum(any(cells) for cells in csv.reader(lines[start:], delimiter=separator))
            if row_count > MAX_TASKS:
                raise TooLarge(TOO_MANY_ROWS)
    return as_table(_split_rows("\n".join(lines[start:]), separator, start + 1), names, separator, "line")


def _split_rows(text: str, separator: str, first_line: int) -> Rows:
    """Each row's line and cells. Two common mistakes with quotes are forgiven."""
    try:
        return _parse_csv(text, separator, first_line)
    except Invalid:
        with suppress(Invalid):
            return _parse_csv(_SPACE_AFTER_QUOTE.sub('"', text), separator, first_line)
        if separator in "\t|":  # programs write these without any quoting
            return _parse_csv(text, separator, first_line, has_quotes=False)
        raise


def _parse_csv(text: str, separator: str, first_line: int, *, has_quotes: bool = True) -> Rows:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
    )
    rows = []
    line = first_line
    try:
        for cells in reader:
            rows.append((line, cells))
            line = first_line + reader.line_num
    except csv.Error as error:
        advice = 'Write a quote inside a quoted text as "", and close every quote.'
        raise Invalid(f"line {line}: the double quotes don't pair up. {advice}") from error
    return rows
