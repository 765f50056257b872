"""Records from an .xlsx workbook. Each cell is the text that its sheet shows."""

import io
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from functools import cached_property
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from openpyxl import Workbook, load_workbook
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import WINDOWS_EPOCH, to_excel
from openpyxl.utils.escape import unescape

from evomesh.core.errors import Invalid, TooLarge, located
from evomesh.core.tasks import MAX_TASKS
from evomesh.data.formats.cell_formats import format_number, format_time
from evomesh.data.splits import split_named
from evomesh.data.task_files.columns import name_key, quoted
from evomesh.data.task_files.grids import MAX_HEADER_LINE, Candidate, as_table, read_below_header
from evomesh.data.task_files.records import (
    MAX_FILE_BYTES,
    NOT_COMPUTED,
    TOO_LARGE,
    TOO_MANY_ROWS,
    HeaderTest,
    Rows,
    Table,
)

_SEPARATOR = "\t"  # says nothing about the decimal mark
_MAX_CELLS = 20_000_000
_MERGED = re.compile(rb"<(?:\w+:)?mergeCell\s+ref=[\"']([A-Z]+\d+:[A-Z]+\d+)")
# Each reader's computer shows these in its own way, so the file does not say how they look.
_LOCAL_DATES = {BUILTIN_FORMATS[14]: "yyyy-mm-dd", BUILTIN_FORMATS[22]: "yyyy-mm-dd hh:mm"}
_LOCALE = re.compile(r"\[\$-([0-9A-F]{3,8}\]|[a-z]{2}-)", re.IGNORECASE)
_ENGLISH = ("09]", "en-")


def read_workbook(
    data: bytes, is_header: HeaderTest, resembles_header: HeaderTest, names: list[str] | None, sheet_name: str | None
) -> Table:
    """`names` are those of --header, and `sheet_name` is the value of --sheet."""
    with _reading():
        workbook = _Workbook(data)
        sheets = _choose_sheets(workbook, sheet_name, is_header, has_names=bool(names))
        tables = {}
        for sheet in sheets:
            with located(f"sheet {sheet!r}"):
                tables[sheet] = _read_sheet(workbook.rows(sheet), is_header, resembles_header, names)

    table = _as_splits(tables) if len(tables) > 1 else tables[sheets[0]]
    if table.grid:
        table.grid = replace(table.grid, sheet=sheets[0], first_column=workbook.first_columns[sheets[0]])
    if sheet_name is None and len(workbook.visible_sheets) > 1:
        table.notes.append(f"Read from the workbook: {quoted(sheets)}. --sheet chooses another sheet.")
    if workbook.has_local_dates:
        table.notes.append("Dates whose look depends on the computer's language are read as 2024-12-31.")
    table.size = workbook.size
    table.number_texts = workbook.number_texts
    return table


@contextmanager
def _reading() -> Iterator[None]:
    """openpyxl has no error of its own for a damaged file, and warns of each feature that it leaves out."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")
            yield
    except (BadZipFile, zlib.error, EOFError, ParseError, OSError, LookupError, TypeError, ValueError) as error:
        raise Invalid(f"This is a zip archive, and no readable workbook ({error}). Save it as .xlsx or CSV.") from error


class _Workbook:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._archive = ZipFile(io.BytesIO(data))
        self.size = sum(file.file_size for file in self._archive.infolist() if file.filename.endswith(".xml"))
        if self.size > MAX_FILE_BYTES:
            raise TooLarge(TOO_LARGE)
        self._values = load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
        self._rows: dict[str, Rows] = {}
        self.sheets = [sheet.title for sheet in self._values.worksheets]
        self.visible_sheets = [name for name in self.sheets if self._values[name].sheet_state == "visible"]
        self.first_columns: dict[str, int] = {}  # of the sheets that were read
        self.has_local_dates = False
        self.number_texts: set[str] = set()

    def rows(self, name: str) -> Rows:
        """Those that are not empty, all of one width."""
        if name not in self._rows:
            self._rows[name] = self._read_rows(name)
        return self._rows[name]

    @cached_property
    def _formulas(self) -> Workbook:
        return load_workbook(io.BytesIO(self._data), read_only=True, keep_links=False)

    def _read_rows(self, name: str) -> Rows:
        texts: dict[int, dict[int, str]] = {}  # by row and column
        blanks = set()
        for cell in _cells(self._values[name]):
            text = self._text(cell)
            if text.strip():
                texts.setdefault(cell.row, {})[cell.column] = text
            elif cell.value is None and cell.data_type == "n":  # a formula whose value is "" has another type
                blanks.add((cell.row, cell.column))
            if len(texts) > MAX_TASKS + MAX_HEADER_LINE:
                raise TooLarge(TOO_MANY_ROWS)
        for cell in _cells(self._formulas[name]) if blanks else ():
            if cell.data_type == "f" and (cell.row, cell.column) in blanks:
                texts.setdefault(cell.row, {})[cell.column] = NOT_COMPUTED
        self._fill_merged_cells(name, texts)

        columns = [column for row in texts.values() for column in row]
        used = range(min(columns, default=1), max(columns, default=0) + 1)
        self.first_columns[name] = used.start
        if len(used) * len(texts) > _MAX_CELLS:
            raise TooLarge(f"The sheet {name!r} spans over {_MAX_CELLS:,} cells. Delete what lies beside the table.")
        return [(number, [texts[number].get(column, "") for column in used]) for number in sorted(texts)]

    def _fill_merged_cells(self, name: str, texts: dict[int, dict[int, str]]) -> None:
        """A cell that spans rows holds for each of them. When it streams a sheet, openpyxl does not list these."""
        sheet: Any = self._values[name]
        last_row = max(texts, default=0)
        for span in _MERGED.findall(self._archive.read(sheet._worksheet_path)):
            column, top, _, bottom = range_boundaries(span.decode())
            assert column and top and bottom  # noqa: PT018
            text = texts.get(top, {}).get(column)
            for number in range(top + 1, min(bottom, last_row) + 1):
                if text and number in texts:
                    texts[number][column] = text

    def _text(self, cell: Any) -> str:
        value = cell.value
        match value:
            case None:
                return ""
            case bool():
                return str(value).upper()
            case int() | float():
                text = format_number(value, cell.number_format)
                self.number_texts.add(text.strip())
                return text
            case date() | time() | timedelta():
                return self._time_text(value, cell.number_format)
        return re.sub(r"\r\n?", "\n", unescape(value))

    def _time_text(self, value: date | time | timedelta, code: str) -> str:
        locale = _LOCALE.search(code)
        has_foreign_names = locale and not locale[1].lower().endswith(_ENGLISH) and re.search("mmm|ddd", code.lower())
        if code in _LOCAL_DATES or has_foreign_names or code == "General":
            self.has_local_dates = True
            code = _LOCAL_DATES.get(code) or _LOCAL_DATES[BUILTIN_FORMATS[22 if "h" in code.lower() else 14]]
        days = float(to_excel(value))
        moment = value if isinstance(value, datetime) else WINDOWS_EPOCH + timedelta(days=days)
        return format_time(moment, days, code)


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state too small a size
    for row in sheet.iter_rows():
        yield from (cell for cell in row if cell is not EMPTY_CELL)


def _choose_sheets(workbook: _Workbook, wanted: str | None, is_header: HeaderTest, *, has_names: bool) -> list[str]:
    """One sheet, or several that are named as splits."""
    if wanted is not None:
        matching = [name for name in workbook.sheets if name_key(name) == name_key(wanted)]
        if not matching:
            raise Invalid(f"--sheet: there is no sheet {wanted!r}. The sheets are: {quoted(workbook.sheets)}.")
        return [wanted] if wanted in matching else matching[:1]

    filled = [name for name in workbook.visible_sheets if workbook.rows(name)]
    if not filled:
        raise Invalid("The workbook has no visible sheet with anything in it. Save it as .xlsx or CSV.")
    with_tasks = [
        name for name in filled if has_names or any(is_header(row.cells) for row in _candidates(workbook.rows(name)))
    ]
    likely = with_tasks or filled
    splits = {split_named(name) for name in likely}
    if len(likely) == 1 or (with_tasks and "train" in splits and None not in splits):
        return likely
    raise Invalid(f"The tasks could be in several sheets: {quoted(likely)}. Choose one with --sheet.")


def _candidates(rows: Rows) -> list[Candidate]:
    return [Candidate(number - 1, _SEPARATOR, cells) for number, cells in rows[:MAX_HEADER_LINE]]


def _read_sheet(rows: Rows, is_header: HeaderTest, resembles_header: HeaderTest, names: list[str] | None) -> Table:
    if not rows:
        raise Invalid("it is empty.")
    if names:
        width = len(rows[0][1])
        if width != len(names):
            raise Invalid(f"--header names {len(names)} columns, and the rows have {width}.")
        return as_table(rows, names, _SEPARATOR, "row")

    def read(header: Candidate) -> Table:
        below = [row for row in rows if row[0] > header.line_index + 1]
        return as_table(below, [name.strip() for name in header.cells], _SEPARATOR, "row")

    return read_below_header(_candidates(rows), is_header, resembles_header, read, "row")


def _as_splits(tables: dict[str, Table]) -> Table:
    joined = Table({}, _SEPARATOR)
    for sheet, table in tables.items():
        joined.notes += [f"Sheet {sheet!r}: {note}" for note in table.notes]
        for place, values in table.records.items():
            joined.records[f"sheet {sheet!r}, {place}"] = values | {"split": sheet}
    return joined
