"""Records from a file as people save it: CSV and its kin here, JSON and Parquet through `read_rows`."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from evomesh.core.errors import Invalid, TooLarge, located
from evomesh.core.tasks import MAX_TASKS
from evomesh.core.text import shorten
from evomesh.data.task_files.nesting import find_rows, rows_at
from evomesh.data.trajectories.files import read_rows

LARGEST_FILE = 100 * 10**6
LARGEST_TOTAL = 3 * LARGEST_FILE  # of all the files of one set of tasks
TOO_LARGE = f"The file is over the limit of {LARGEST_FILE // 10**6} MB, unpacked. Take a part of it."
TOO_MANY_ROWS = f"There are over {MAX_TASKS:,} rows. Take a part of them."

_SEPARATORS = ",\t;|"
_ROWS_ABOVE_HEADER = 30
_FENCED = re.compile(r"\A\s*```\w*\n(.*)\n```\s*\Z", re.DOTALL)
_JSON = re.compile(r"(?:[\s\x1e]|(?:#|//|```).*\n)*+(?:\{\s*[\"'}]|\[\s*[\[\]{\"]|[\[{]\s*(?://|\Z))")
_SPACE_AFTER_QUOTE = re.compile(r'(?<=[^",;|\t\n])" +(?=[,;|\t\n]|\Z)')

Record = tuple[str, dict[str, Any]]  # its place in words, and its values by column
HeaderTest = Callable[[list[str]], bool]
_Head = tuple[int, str, list[str]]  # a row that may be the header: its line's index, a separator, and its cells


@dataclass
class Table:
    records: list[Record]
    separator: str | None = None  # None unless it was delimited text
    notes: list[str] = field(default_factory=list)
    size: int = 0  # about how many bytes it has, unpacked
    nested_rows: str | None = None  # a value for --rows, if the tasks seem to lie deeper than the records


@dataclass(frozen=True)
class Shape:
    """What the user says of a file that does not show where its table is."""

    header: list[str] | None = None
    rows: list[str] | None = None  # the path to a nested list


@lru_cache(maxsize=4096)
def key(name: str | None) -> str:
    """A column's name, whatever its case and punctuation."""
    return re.sub(r"[\s_-]+", "", str(name).casefold().strip("\ufeff#*: \n"))


def read_table(
    data: bytes,
    encoding: str | None,
    is_header: HeaderTest,
    shape: Shape | None = None,
    resembles_header: HeaderTest | None = None,
) -> Table:
    """If no row `is_header`, the only record has the likeliest row's cells as its names, for the caller's complaint."""
    shape = shape or Shape()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(LARGEST_FILE + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise Invalid(f"The gzip file is cut short or damaged: {error}") from error
    if len(data) > LARGEST_FILE:
        raise TooLarge(TOO_LARGE)
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise Invalid("This is a workbook or a zip archive. Save the sheet as CSV.")
    if data.startswith(b"PAR1"):
        table = _objects(data, is_header, shape)
        table.size = sum(len(str(values)) for _, values in table.records)
        return table
    text, notes = decode(data, encoding)
    if not text.strip():
        raise Invalid("The file is empty.")
    if _JSON.match(text):
        table = _objects(text.encode(errors="replace"), is_header, shape)
    elif shape.header:
        table = _headerless(_FENCED.sub(r"\n\1", text), shape.header)
    else:
        table = _delimited(_FENCED.sub(r"\n\1", text), is_header, resembles_header or is_header)
    table.notes[:0] = notes
    table.size = max(table.size, len(data))
    return table


def decode(data: bytes, encoding: str | None) -> tuple[str, list[str]]:
    """The text with plain line ends, and a note if its encoding was a guess."""
    notes, found = [], json.detect_encoding(data)
    marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        if encoding and "\0" in encoding:  # for which Python raises another error
            raise LookupError(encoding)
        text = data.decode(found if marked else encoding or found)
    except LookupError as error:
        raise Invalid(f"--encoding: there is no text encoding named {encoding!r}. Try cp1252 or cp932.") from error
    except UnicodeError as error:
        # Excel's plain CSV is in the Windows code page. Western text has its accents one or two at a time.
        western = not re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d\0]|[\xc2\xc3][\x80-\xbf]", data)
        if encoding or found != "utf-8" or not western:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            cure = "Save it as UTF-8, or name its encoding with --encoding, such as cp1251 or cp932."
            raise Invalid(f"line {line}: the text is not {encoding or found}. {cure}") from error
        text = data.decode("cp1252")
        word = next(re.finditer(r"\w{0,20}[^\0-\x7f]\w{0,20}", text))[0]
        notes = [f"The file is not UTF-8, so it was read as Windows-1252. If {word!r} is wrong, give --encoding."]
    return re.sub(r"\r\r?\n?", "\n", text).rstrip("\x1a"), notes


def _objects(data: bytes, is_header: HeaderTest, shape: Shape) -> Table:
    rows = list(islice(read_rows(io.BytesIO(data), LARGEST_FILE), MAX_TASKS + 1))
    if len(rows) > MAX_TASKS:
        raise TooLarge(TOO_MANY_ROWS)
    if len({place for place, _ in rows}) < len(rows):  # an array on one line
        rows = [(f"item {number}", row) for number, (_, row) in enumerate(rows, 1)]
    if shape.rows:
        return _nested(rows, shape.rows)
    table = Table([], nested_rows=find_rows(rows[0][1], is_header) if rows else None)
    inner = _unwrapped(rows[0][1], is_header) if len(rows) == 1 else None
    if inner is not None:
        table.notes += _unread_texts(rows[0][1], table.nested_rows)
        rows = [(f"item {number}", row) for number, row in enumerate(inner, 1)]
    for place, row in rows:
        if isinstance(row, dict):
            table.records.append((place, row))
        elif not isinstance(row, list):
            raise Invalid(f"{place}: expected an object with named values, not {shorten(repr(row), 60)}")
        elif shape.header:
            if len(row) != len(shape.header):
                raise Invalid(f"{place}: there are {len(row)} values, and --header names {len(shape.header)}.")
            table.records.append((place, {name: value for name, value in zip(shape.header, row, strict=True) if name}))
        elif any(isinstance(item, dict) for item in row):
            table.records.append((place, {"messages": row}))
        else:
            raise Invalid(f"{place}: the values have no names. Give them with --header, such as prompt,answer.")
    return table


def _nested(documents: list[tuple[str, Any]], path: list[str]) -> Table:
    table = Table([])
    for outer, document in documents:
        with located(outer):
            for inner, row in rows_at(document, path):
                table.records.append((inner if len(documents) == 1 else f"{outer}, {inner}", row))
                table.size += len(str(row))  # each row repeats what is around it
                if table.size > LARGEST_TOTAL:
                    raise TooLarge(f"--rows: the rows come to over {LARGEST_TOTAL // 10**6} MB. Take a part of them.")
    return table


def _unread_texts(document: dict[str, Any], path: str | None) -> list[str]:
    """A passage or an instruction for all rows may stand beside their list."""
    names = [name for name, value in document.items() if isinstance(value, str) and len(value.split()) > 2]
    if not (names and path):
        return []
    return [
        f"Not read: {shorten(', '.join(map(repr, names)), 100)} beside the rows. --rows {path} gives each row these."
    ]


def _unwrapped(document: Any, is_header: HeaderTest) -> list[Any] | None:
    """The rows of a file that is one object: under a key such as `data`, or column by column as pandas writes them."""
    if not isinstance(document, dict) or not document:
        return None
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in document["data"]]
    values = list(document.values())
    if all(isinstance(value, dict) for value in values):
        if not (is_header(list(document)) or all(name.isdecimal() for name in values[0])):
            return values
        return [{name: column.get(index) for name, column in document.items()} for index in values[0]]
    lists = [value for value in values if isinstance(value, list) and value]
    tables = [
        rows for rows in lists if all(isinstance(row, dict) and not {"role", "from"} & row.keys() for row in rows)
    ]
    is_task = any(isinstance(value, str) for value in values) and is_header(list(document))
    if is_task and not any(is_header(list(rows[0])) for rows in tables):  # its lists are choices or answers
        return None
    if len(tables) > 1:  # such as train and test
        return [{"split": name} | row for name, rows in document.items() if rows in tables for row in rows]
    if (
        len(lists) == len(values) > 1
        and len(set(map(len, lists))) == 1
        and not any(isinstance(one[0], dict) for one in lists)
    ):
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    return tables[0] if tables else None


def _delimited(text: str, is_header: HeaderTest, resembles_header: HeaderTest) -> Table:
    """The header shows the separator, and where the table begins."""
    lines = text.split("\n")
    heads = _heads(lines)
    fitting = [head for head in heads if is_header(head[2])]
    if not fitting:
        start, separator, names = _likeliest_header(heads, resembles_header)
        return Table([(f"line {start + 1}", dict.fromkeys(filter(None, names), "?"))], separator)

    start, separator, names = _widest_of_first(fitting)
    for index, name in enumerate(names):
        is_repeat = name and key(name) in map(key, names[:index])
        if is_repeat and not is_header([other for other in names if key(other) != key(name)]):  # so it counts
            raise Invalid(f"line {start + 1}: two columns are named {name!r}. Rename one.")
    end = start + 1 + sum(name.count("\n") for name in names)
    table = Table(_records(lines, end, separator, [name.strip() for name in names]), separator)
    if any(
        number < start and mark == separator and len(cells) == len(names) and all(cells)
        for number, mark, cells in heads
    ):
        table.notes.append(
            f"Line {start + 1} is taken as the header, and the rows above it are left out. "
            "If the file has no header, give --header."
        )
    return table


def _headerless(text: str, names: list[str]) -> Table:
    given = [key(name) for name in names if name]
    if not given or len(set(given)) < len(given):
        raise Invalid("--header: give each column a name of its own, with commas between them.")
    lines = text.split("\n")
    heads = _heads(lines)
    width = len(names)
    fitting = Counter(separator for _, separator, cells in heads if len(cells) >= width and not any(cells[width:]))
    if not fitting:
        _, _, cells = _likeliest_header(heads, lambda _: False)
        raise Invalid(f"--header names {len(names)} columns, and the rows have {len(cells)}.")
    # Texts hold commas more often than tabs, so a tie goes to the tab.
    separator = max("\t|;,", key=fitting.__getitem__)
    start = 1 if re.fullmatch("sep=.", lines[0]) else 0  # Excel's hint
    return Table(_records(lines, start, separator, names), separator)


def _heads(lines: list[str]) -> list[_Head]:
    """The first rows, as each separator would split them."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
    heads = []
    for number in range(min(len(lines), _ROWS_ABOVE_HEADER)):
        for separator in _SEPARATORS:
            cells = _first_row(lines[number : number + 5], separator)
            if any(cells):
                heads.append((number, separator, cells))
    if not heads:
        raise Invalid("The file has no rows.")
    return heads


def _widest_of_first(heads: list[_Head]) -> _Head:
    return max((head for head in heads if head[0] == heads[0][0]), key=lambda head: len(head[2]))


def _likeliest_header(heads: list[_Head], resembles_header: HeaderTest) -> _Head:
    """A row with a known name, or else the first that is as wide as most are."""
    resembling = [head for head in heads if resembles_header(head[2])]
    if resembling:
        return _widest_of_first(resembling)
    widths = Counter((separator, len(cells)) for _, separator, cells in heads if len(cells) > 1)
    return max(heads, key=lambda head: (widths[head[1], len(head[2])], len(head[2])))


def _records(lines: list[str], start: int, separator: str, names: list[str]) -> list[Record]:
    """`start` is the index of the first line with data."""
    if len(lines) - start > MAX_TASKS:  # counting the rows is much faster than reading them
        with suppress(csv.Error):
            if sum(map(any, csv.reader(lines[start:], delimiter=separator))) > MAX_TASKS:
                raise TooLarge(TOO_MANY_ROWS)
    records = []
    for line, cells in _cells("\n".join(lines[start:]), separator, start + 1):
        values = [_unguarded(cell) for cell in cells]
        filled = [value.strip() for value in values if value.strip()]
        if all(re.fullmatch(":?-{3,}:?", value) for value in filled) or [*map(key, filled)] == [
            key(name) for name in names if name
        ]:
            continue  # an empty row, a Markdown table's rule, or the header again where files were joined
        last = max(index for index, name in enumerate(names) if name)
        if len(values) != len(names) and any(value.strip() for value in values[last + 1 :]):
            raise Invalid(
                f"line {line}: there are more values than the {last + 1} columns of the header. Put double quotes "
                f"around a text that holds {separator!r}."
            )
        values += [""] * (len(names) - len(values))
        records.append((f"line {line}", {name: value for name, value in zip(names, values, strict=False) if name}))
    return records


def _first_row(lines: list[str], separator: str) -> list[str]:
    """A quoted name may hold a line break."""
    with suppress(csv.Error):
        return next(
            csv.reader([f"{line}\n" for line in lines], delimiter=separator, skipinitialspace=True, strict=True)
        )
    return next(csv.reader(lines[:1], delimiter=separator, skipinitialspace=True))


def _cells(body: str, separator: str, first_line: int) -> list[tuple[int, list[str]]]:
    def rows(text: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
        line = first_line
        try:
            for cells in reader:
                yield line, cells
                line = first_line + reader.line_num
        except csv.Error as error:
            cure = 'Write a quote inside a quoted text as "", and close every quote.'
            raise Invalid(f"line {line}: the double quotes don't pair up. {cure}") from error

    try:
        return list(rows(body, csv.QUOTE_MINIMAL))
    except Invalid:
        with suppress(Invalid):
            return list(rows(_SPACE_AFTER_QUOTE.sub('"', body), csv.QUOTE_MINIMAL))
        if separator in "\t|":  # programs write these without any quoting
            return list(rows(body, csv.QUOTE_NONE))
        raise


def _unguarded(cell: str) -> str:
    """Exports write ="007" so that a spreadsheet keeps the zeros."""
    return guarded[1] if (guarded := re.fullmatch(r'="([^"]*)"', cell)) else cell
