"""Records from a file as people save it: delimited text such as CSV, JSON in any layout, or one of `FORMATS`."""

import codecs
import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import chardet

from evomesh.core.errors import Invalid, TooLarge, located
from evomesh.core.tasks import MAX_TASKS
from evomesh.core.text import shorten
from evomesh.data.formats import GZIP_ERRORS, GZIP_MAGIC, ZIP_MAGIC, find_format, read_rows
from evomesh.data.task_files.columns import name_key, quoted
from evomesh.data.task_files.nesting import find_rows, rows_at

MAX_FILE_BYTES = 100 * 10**6
MAX_TOTAL_BYTES = 3 * MAX_FILE_BYTES  # of all the files of one set of tasks
TOO_LARGE = f"The file is over the limit of {MAX_FILE_BYTES // 10**6} MB, unpacked. Take a part of it."
TOO_MANY_ROWS = f"There are over {MAX_TASKS:,} rows. Take a part of them."

NO_HEADER = "?"  # see read_table

_OLD_EXCEL_MAGIC = b"\xd0\xcf\x11\xe0"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# cp1252 is what Excel saves as plain CSV. Given any other code page, chardet takes signs such as £ or °C for that one.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252"
# Nearly any bytes are valid cp1252, and chardet's confidence does not tell these from Western text.
_NOT_WESTERN = re.compile(
    rb"[^\0-\x7f\xa0]{4}"  # a word in another script. French puts \xa0, a space, between an accent and a quote
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x9f][\x80-\xbf]"  # an accent or a sign in UTF-8
    rb"|\0"  # a piece of UTF-16
)

_SEPARATORS = ",\t;|"
_MAX_HEADER_LINE = 30
_FENCED = re.compile(r"\A\s*```\w*\n(.*)\n```\s*\Z", re.DOTALL)
_JSON_START = re.compile(r"(?:[\s\x1e]|(?:#|//|```).*\n)*+(?:\{\s*[\"'}]|\[\s*[\[\]{\"]|[\[{]\s*(?://|\Z))")
_SPACE_AFTER_QUOTE = re.compile(r'(?<=[^",;|\t\n])" +(?=[,;|\t\n]|\Z)')
_TOTAL_LABEL = re.compile(
    "(grand|sub)?totals?|sum|summe|gesamt|gesamtergebnis|somme|suma|totale|totaal|итого|合計|合计|总计"
)

HeaderTest = Callable[[list[str]], bool]
Records = dict[str, dict[str, Any]]  # each row's values by column, under its place for messages, such as "line 7"


class _Candidate(NamedTuple):
    """One of the first rows as one separator splits it, which may be the header."""

    line_index: int
    separator: str
    cells: list[str]


@dataclass
class Table:
    records: Records
    separator: str | None = None  # None unless it was delimited text
    notes: list[str] = field(default_factory=list)
    size: int = 0  # roughly, in bytes and unpacked
    nested_rows: str | None = None  # a value for --rows, if the tasks seem to lie deeper than the records


def read_table(
    data: bytes,
    is_header: HeaderTest,
    encoding: str | None,
    header: str | None = None,
    rows: str | None = None,
    resembles_header: HeaderTest | None = None,
    *,
    prompts_only: bool = False,
) -> Table:
    """Read a file's records. `encoding`, `header` and `rows` are the values of those flags.

    If no row of delimited text passes `is_header`, there is one record, so that the caller can say what is missing.
    Its names are the cells of the likeliest header, and its values are NO_HEADER.
    With `prompts_only`, a row may be just a text: a JSON string, or a whole line under a header of one name.
    """
    names = [name.strip() for name in header.split(",")] if header else None
    if data.startswith(GZIP_MAGIC):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
        except GZIP_ERRORS as error:
            raise Invalid(f"The gzip file is cut short or damaged: {error}") from error
    if len(data) > MAX_FILE_BYTES:
        raise TooLarge(TOO_LARGE)
    if find_format(data):
        table = _read_objects(data, is_header, names, rows)
        table.size = sum(len(str(values)) for values in table.records.values())
        return table
    if data.startswith((ZIP_MAGIC, _OLD_EXCEL_MAGIC)):
        raise Invalid("This is a workbook or a zip archive. Save the sheet as CSV.")

    text, notes = decode(data, encoding)
    if not text.strip():
        raise Invalid("The file is empty.")
    if _JSON_START.match(text):
        table = _read_objects(text.encode(errors="replace"), is_header, names, rows, prompts_only=prompts_only)
    else:
        lines = _FENCED.sub(r"\n\1", text).split("\n")  # a code fence leaves an empty line, so line numbers hold
        if names:
            table = _read_headerless(lines, names)
        elif prompts_only and lines[0].strip().isidentifier() and is_header([lines[0].strip()]):
            table = _read_lone_column(lines)
        else:
            table = _read_delimited(lines, is_header, resembles_header or is_header)
    table.notes = [*notes, *table.notes]
    table.size = max(table.size, len(data))
    return table


def decode(data: bytes, encoding: str | None) -> tuple[str, list[str]]:
    """The text with plain line ends, and a note if its encoding was a guess. `encoding` is the value of --encoding."""
    is_guess = False
    if not encoding or data.startswith(_BYTE_ORDER_MARKS):  # one flag covers all files, so a file's mark overrides it
        detected = chardet.detect(
            data.removesuffix(b"\x1a"),  # DOS's end of file, which makes a short text look binary
            max_bytes=MAX_FILE_BYTES,
            include_encodings=_ENCODINGS.split(),
            no_match_encoding="utf-8",
            compat_names=False,
        )
        encoding = detected["encoding"] or "utf-8"  # None is for binary data
        is_guess = encoding == "cp1252"
    if is_guess and _NOT_WESTERN.search(data):
        encoding = "utf-8"  # which refuses the file, and finds the line to name
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        advice = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252, cp1251 or cp932."
        raise Invalid(f"line {line}: the text is not {encoding}. {advice}") from error
    except (LookupError, ValueError) as error:  # ValueError is for a name with a NUL in it
        raise Invalid(f"--encoding: there is no text encoding named {encoding!r}. Try cp1252 or cp932.") from error

    notes = []
    word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text) if is_guess and not text.isascii() else None
    if word:
        notes.append(
            f"The file is not UTF-8, so it was read as Windows-1252. If {word[0]!r} is wrong, give --encoding."
        )
    return re.sub(r"\r\r?\n?", "\n", text).rstrip("\x1a"), notes


def drop_if_total(records: Records, last_place: str, label: str) -> list[str]:
    """Remove the last record if its label is that of a spreadsheet's total, and return a note on that."""
    if len(records) > 1 and _TOTAL_LABEL.fullmatch(name_key(label)):
        del records[last_place]
        return [f"The last row ({last_place}, {label!r}) is a spreadsheet's total, and is left out."]
    return []


def _read_objects(
    data: bytes, is_header: HeaderTest, header: list[str] | None, path: str | None, *, prompts_only: bool = False
) -> Table:
    """A file whose rows are values and not lines of cells: JSON, Parquet and the like."""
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


def _read_delimited(lines: list[str], is_header: HeaderTest, resembles_header: HeaderTest) -> Table:
    """CSV and the like. The header shows the separator, and where the table begins."""
    candidates = _header_candidates(lines)
    headers = [candidate for candidate in candidates if is_header(candidate.cells)]
    if not headers:
        resembling = [candidate for candidate in candidates if resembles_header(candidate.cells)]
        likeliest = _widest_on_first_line(resembling) if resembling else _first_of_usual_width(candidates)
        values = {name: NO_HEADER for name in likeliest.cells if name}
        return Table({f"line {likeliest.line_index + 1}": values}, likeliest.separator)

    header_index, separator, names = _widest_on_first_line(headers)
    keys = [name_key(name) for name in names]
    for index, name in enumerate(names):
        if name and keys[index] in keys[:index]:
            # A repeated name matters only if the tasks need that column.
            other_names = [other for other in names if name_key(other) != keys[index]]
            if not is_header(other_names):
                raise Invalid(f"line {header_index + 1}: two columns are named {name!r}. Rename one.")

    header_height = 1 + sum(name.count("\n") for name in names)
    records = _read_records(lines, header_index + header_height, separator, [name.strip() for name in names])
    table = Table(records, separator)
    rows_above = [row.cells for row in candidates if row.line_index < header_index and row.separator == separator]
    if any(len(cells) == len(names) and all(cells) for cells in rows_above):
        table.notes.append(
            f"Line {header_index + 1} is taken as the header, and the rows above it are left out. "
            "If the file has no header, give --header."
        )
    return table


def _read_lone_column(lines: list[str]) -> Table:
    """Its commas need no quotes. A tab still separates, so that a second column is noticed."""
    return Table(_read_records(lines, 1, "\t", [lines[0].strip()]), "\t")


def _read_headerless(lines: list[str], names: list[str]) -> Table:
    keys = [name_key(name) for name in names if name]
    if not keys or len(set(keys)) < len(keys):
        raise Invalid("--header: give each column a name of its own, with commas between them.")
    candidates = _header_candidates(lines)
    width = len(names)
    fitting_rows = Counter(
        row.separator for row in candidates if len(row.cells) >= width and not any(row.cells[width:])
    )
    if not fitting_rows:
        usual_width = len(_first_of_usual_width(candidates).cells)
        raise Invalid(f"--header names {width} columns, and the rows have {usual_width}.")
    # Texts hold commas more often than tabs, so a tie goes to the tab.
    separator = max("\t|;,", key=lambda separator: fitting_rows[separator])
    start = 1 if re.fullmatch("sep=.", lines[0]) else 0  # Excel's hint
    return Table(_read_records(lines, start, separator, names), separator)


def _header_candidates(lines: list[str]) -> list[_Candidate]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    candidates = []
    for index in range(min(len(lines), _MAX_HEADER_LINE)):
        for separator in _SEPARATORS:
            cells = _first_row(lines[index : index + 5], separator)
            if any(cells):
                candidates.append(_Candidate(index, separator, cells))
    if not candidates:
        raise Invalid("The file has no rows.")
    return candidates


def _first_row(lines: list[str], separator: str) -> list[str]:
    """A quoted name may hold a line break, so the row may take several of the lines."""
    with suppress(csv.Error):
        with_line_ends = [f"{line}\n" for line in lines]
        return next(csv.reader(with_line_ends, delimiter=separator, skipinitialspace=True, strict=True))
    return next(csv.reader(lines[:1], delimiter=separator, skipinitialspace=True))


def _widest_on_first_line(candidates: list[_Candidate]) -> _Candidate:
    on_first_line = [row for row in candidates if row.line_index == candidates[0].line_index]
    return max(on_first_line, key=lambda row: len(row.cells))


def _first_of_usual_width(candidates: list[_Candidate]) -> _Candidate:
    widths = Counter((row.separator, len(row.cells)) for row in candidates if len(row.cells) > 1)
    return max(candidates, key=lambda row: (widths[row.separator, len(row.cells)], len(row.cells)))


def _read_records(lines: list[str], start: int, separator: str, names: list[str]) -> Records:
    """`start` is the index of the first line with data."""
    if len(lines) - start > MAX_TASKS:  # counting the rows is much faster than reading them
        with suppress(csv.Error):
            row_count = sum(any(cells) for cells in csv.reader(lines[start:], delimiter=separator))
            if row_count > MAX_TASKS:
                raise TooLarge(TOO_MANY_ROWS)

    header_keys = [name_key(name) for name in names if name]
    width = max((number for number, name in enumerate(names, 1) if name), default=0)
    records = {}
    for line, cells in _split_rows("\n".join(lines[start:]), separator, start + 1):
        values = [_without_formula_quotes(cell) for cell in cells]
        filled = [value.strip() for value in values if value.strip()]
        if all(re.fullmatch(":?-{3,}:?", value) for value in filled):
            continue  # an empty row, or a Markdown table's rule
        if [name_key(value) for value in filled] == header_keys:
            continue  # the header again, where files were joined
        if len(values) != len(names) and any(value.strip() for value in values[width:]):
            raise Invalid(
                f"line {line}: there are more values than the {width} columns of the header. Put double quotes "
                f"around a text that holds {separator!r}."
            )
        records[f"line {line}"] = {name: value for name, value in zip_longest(names, values, fillvalue="") if name}
    return records


def _split_rows(text: str, separator: str, first_line: int) -> list[tuple[int, list[str]]]:
    """Each row's line and cells. Two common mistakes with quotes are forgiven."""
    try:
        return _parse_csv(text, separator, first_line)
    except Invalid:
        with suppress(Invalid):
            return _parse_csv(_SPACE_AFTER_QUOTE.sub('"', text), separator, first_line)
        if separator in "\t|":  # programs write these without any quoting
            return _parse_csv(text, separator, first_line, has_quotes=False)
        raise


def _parse_csv(text: str, separator: str, first_line: int, *, has_quotes: bool = True) -> list[tuple[int, list[str]]]:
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


def _without_formula_quotes(cell: str) -> str:
    """Exports write ="007" so that a spreadsheet keeps the zeros."""
    formula = re.fullmatch(r'="([^"]*)"', cell)
    return formula[1] if formula else cell
