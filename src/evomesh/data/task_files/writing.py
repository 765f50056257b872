"""Writing a table again with one more column."""

import csv
import io
import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.extras import require_extra
from evomesh.core.text import storable
from evomesh.data.formats import ZIP_MAGIC
from evomesh.data.task_files.columns import name_key
from evomesh.data.task_files.layout import TaskFileOptions, is_header, resembles_header
from evomesh.data.task_files.records import Grid

EXTENSIONS = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_HARMLESS = re.compile(r'\s*[+-][$€£]?[\d.,]*([eE][+-]?\d+)?%?\s*|="[^"]*"')
_NOT_IN_XML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MAX_CELL_LENGTH = 32_767

_Replies = Mapping[str, str | None]  # by the place of each record


class TableWriter:
    """What can be refused is refused at once, before any reply is paid for."""

    def __init__(self, data: bytes, options: TaskFileOptions, column: str, output: Path) -> None:
        self._data = data
        self._column = column
        self._extension = output.suffix.lower()
        self._table = options.read_table(
            data, partial(is_header, options=options), partial(resembles_header, options=options), prompts_only=True
        )
        self.notes: list[str] = []
        if self._extension not in EXTENSIONS:
            raise Invalid(f"{output}: the name must end in one of {', '.join(EXTENSIONS)}.")
        if self._extension == ".parquet":
            require_extra("pyarrow", extra="server", purpose="Writing a Parquet file")
        if self._table.separator and not self._table.grid:
            raise Invalid("The workbook has rows in several sheets. Choose one with --sheet.")
        if any(name_key(name) == name_key(column) for values in self._table.records.values() for name in values):
            raise Invalid(f"The file has a column {column!r} already. Name the new one with --column.")
        self.with_replies(dict.fromkeys(self._table.records, ""))

    def with_replies(self, replies: _Replies) -> bytes:
        self.notes = self._note_unread_rows()
        if self._extension == ".xlsx":
            return self._workbook(replies)
        if self._extension in (".csv", ".tsv"):
            return self._delimited(replies)
        rows = self._objects(replies)
        if self._extension == ".parquet":
            return self._parquet(rows)
        if self._extension == ".json":
            return json.dumps(rows, ensure_ascii=False, indent=2).encode() + b"\n"
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()

    def _note_unread_rows(self) -> list[str]:
        grid = self._table.grid
        read = set(grid.numbers.values()) if grid else set()
        unread = [
            number for number, cells in (grid.rows if grid else ()) if "".join(cells).strip() and number not in read
        ]
        if not unread:
            return []
        return [f"Rows that repeat the header, or are a rule, have no reply: {len(unread):,}, such as {unread[0]}."]

    def _objects(self, replies: _Replies) -> list[dict[str, Any]]:
        grid = self._table.grid
        if grid is None:
            return [storable(row) | {self._column: replies[place]} for place, row in self._table.records.items()]
        header, *rows = self._cells(replies)
        names = [
            name if name and name not in header[:index] else f"{name}_{index + 1}" for index, name in enumerate(header)
        ]
        return [dict(zip(names, cells, strict=True)) for cells in rows]

    def _cells(self, replies: _Replies) -> list[list[str]]:
        """The header and the rows, as texts."""
        grid = self._table.grid
        records = self._table.records
        if grid is None:
            names = list(dict.fromkeys(name for values in records.values() for name in values))
            rows = [[*(_text(row.get(name)) for name in names), replies[place] or ""] for place, row in records.items()]
            return [[*names, self._column], *rows]
        by_number = {number: replies[place] for place, number in grid.numbers.items()}
        lines = [(grid.header, self._column)]
        lines += [(cells, by_number.get(number) or "") for number, cells in grid.rows]
        while not any(lines[-1][0]):  # empty rows between others stay, so that the new column can be pasted back
            lines.pop()
        width = max(len(cells) for cells, _ in lines)
        return [[*cells, *[""] * (width - len(cells)), reply] for cells, reply in lines]

    def _delimited(self, replies: _Replies) -> bytes:
        separator = ";" if self._table.separator == ";" else ","
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t" if self._extension == ".tsv" else separator)
        guarded = 0
        for cells in self._cells(replies):
            safe = [f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell for cell in cells]
            guarded += sum(old != new for old, new in zip(cells, safe, strict=True))
            writer.writerow(safe)
        if guarded:
            self.notes.append(
                f"Cells that a spreadsheet would run as formulas got a ' in front: {guarded:,}. "
                "An .xlsx or .jsonl file has the exact texts."
            )
        content = text.getvalue()
        return content.encode("utf-8" if content.isascii() else "utf-8-sig")  # Excel needs the mark

    def _workbook(self, replies: _Replies) -> bytes:
        from openpyxl import Workbook  # it is slow to import

        grid = self._table.grid
        if grid and self._data.startswith(ZIP_MAGIC):
            workbook = self._same_workbook(grid, replies)
        else:
            workbook = Workbook()
            for row, cells in enumerate(self._cells(replies), 1):
                for column, text in enumerate(cells, 1):
                    _set_text(workbook.worksheets[0].cell(row, column), text)
        file = io.BytesIO()
        workbook.save(file)
        return file.getvalue()

    def _same_workbook(self, grid: Grid, replies: _Replies) -> Any:
        """Formulas become their values. If they were kept, they would have none until a spreadsheet opened them."""
        from openpyxl import load_workbook

        workbook = load_workbook(io.BytesIO(self._data), data_only=True, rich_text=True)
        for formulas in load_workbook(io.BytesIO(self._data)).worksheets:
            for cell in (cell for row in formulas for cell in row if cell.data_type == "f"):
                if workbook[formulas.title][cell.coordinate].value is None:  # it has no value to become
                    workbook[formulas.title][cell.coordinate] = cell.value
        sheet = workbook[str(grid.sheet)]
        column = 1 + max(grid.first_column + len(grid.header) - 1, *(span.max_col for span in sheet.merged_cells), 0)
        if grid.header_number:
            _set_text(sheet.cell(grid.header_number, column), self._column)
        for place, number in grid.numbers.items():
            _set_text(sheet.cell(number, column), replies[place] or "")
        return workbook

    def _parquet(self, rows: list[dict[str, Any]]) -> bytes:
        import pyarrow as pa  # it is optional
        from pyarrow import parquet

        try:
            table = parquet.read_table(io.BytesIO(self._data)) if self._data.startswith(b"PAR1") else None
            if table is not None and len(table) == len(rows):  # its columns keep their types
                table = table.append_column(self._column, pa.array([row[self._column] for row in rows], pa.string()))
            else:
                names = dict.fromkeys(name for row in rows for name in row)
                table = pa.table({name: [row.get(name) for row in rows] for name in names})
            file = io.BytesIO()
            parquet.write_table(table, file)
        except (pa.ArrowException, OverflowError) as error:
            raise Invalid(f"The rows don't fit a Parquet file ({error}). Write them as .jsonl.") from error
        return file.getvalue()


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return str(storable(value or ""))
    return json.dumps(storable(value), ensure_ascii=False)


def _set_text(cell: Any, text: str) -> None:
    if len(text) > _MAX_CELL_LENGTH:
        raise Invalid(f"Row {cell.row} has a text that is too long for a workbook's cell. Write the file as .jsonl.")
    if text:
        cell.value = _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
        cell.data_type = "s"  # or a text that begins with = would be a formula
        cell.number_format = "@"
