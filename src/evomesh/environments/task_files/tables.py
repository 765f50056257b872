"""Records from a file as people save it: CSV and its kin here, JSON and Parquet through `read_rows`."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from evomesh.errors import Invalid, TooLarge
from evomesh.text import shorten
from evomesh.trajectories.files import read_rows

LARGEST_FILE = 100 * 10**6
TOO_LARGE = f"The file is over the limit of {LARGEST_FILE // 10**6} MB, unpacked. Take a part of it."

_SEPARATORS = ",\t;|"
_ROWS_ABOVE_HEADER = 30
_FENCED = re.compile(r"\A\s*```\w*\n(.*)\n```\s*\Z", re.DOTALL)
_JSON = re.compile(r"(?:[\s\x1e]|(?:#|//|```).*\n)*+(?:\{\s*[\"'}]|\[\s*[\[\]{\"]|[\[{]\s*(?://|\Z))")
_SPACE_AFTER_QUOTE = re.compile(r'(?<=[^",;|\t\n])" +(?=[,;|\t\n]|\Z)')

Record = tuple[str, dict[str, Any]]  # its place in words, and its values by column


@dataclass
class Table:
    records: list[Record]
    separator: str | None = None  # None unless it was delimited text
    notes: list[str] = field(default_factory=list)
    size: int = 0  # about how many bytes it has, unpacked


def key(name: object) -> str:
    """A column's name, whatever its case and punctuation."""
    return re.sub(r"[\s_-]+", "", str(name).casefold().strip("\ufeff#*: \n"))


def read_table(data: bytes, encoding: str | None, is_header: Callable[[list[str]], bool]) -> Table:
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
        records = _objects(data, is_header)
        return Table(records, size=sum(len(str(values)) for _, values in records))
    text, notes = decode(data, encoding)
    if not text.strip():
        raise Invalid("The file is empty.")
    if _JSON.match(text):
        return Table(_objects(text.encode(errors="replace"), is_header), notes=notes, size=len(data))
    return Table(*_delimited(_FENCED.sub(r"\n\1", text), is_header), notes, len(data))


def decode(data: bytes, encoding: str | None) -> tuple[str, list[str]]:
    """The text with plain line ends, and a note if its encoding was a guess."""
    notes, found = [], json.detect_encoding(data)
    marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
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


def _objects(data: bytes, is_header: Callable[[list[str]], bool]) -> list[Record]:
    rows = list(read_rows(io.BytesIO(data), LARGEST_FILE))
    if len(rows) == 1 and (inner := _unwrapped(rows[0][1], is_header)) is not None:
        rows = [(f"item {number}", row) for number, row in enumerate(inner, 1)]
    elif len({place for place, _ in rows}) < len(rows):  # an array on one line
        rows = [(f"item {number}", row) for number, (_, row) in enumerate(rows, 1)]
    for place, row in rows:
        if not isinstance(row, dict | list):
            raise Invalid(f"{place}: expected an object with named values, not {shorten(repr(row), 60)}")
    return [(place, row if isinstance(row, dict) else {"messages": row}) for place, row in rows]


def _unwrapped(document: Any, is_header: Callable[[list[str]], bool]) -> list[Any] | None:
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
    if len(tables) > 1:  # such as train and test
        return [{"split": name} | row for name, rows in document.items() if rows in tables for row in rows]
    if (
        len(lists) == len(values) > 1
        and len(set(map(len, lists))) == 1
        and not any(isinstance(one[0], dict) for one in lists)
    ):
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    return tables[0] if tables else None


def _delimited(text: str, is_header: Callable[[list[str]], bool]) -> tuple[list[Record], str]:
    """The header shows the separator, and where the table begins."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
    lines = text.split("\n")
    heads = [
        (number, separator, cells)
        for number in range(min(len(lines), _ROWS_ABOVE_HEADER))
        for separator in _SEPARATORS
        if any(cells := _first_row(lines[number : number + 5], separator))
    ]
    if not heads:
        raise Invalid("The file has no rows.")
    # With no header in sight, the widest row's names go into the complaint.
    fitting = [head for head in heads if is_header(head[2])]
    start = fitting[0][0] if fitting else max(heads, key=lambda head: len(head[2]))[0]
    _, separator, names = max((head for head in fitting or heads if head[0] == start), key=lambda head: len(head[2]))
    for twice in [name for n, name in enumerate(names) if name and key(name) in map(key, names[:n])] if fitting else ():
        if not is_header([name for name in names if key(name) != key(twice)]):  # so it is one that counts
            raise Invalid(f"line {start + 1}: two columns are named {twice!r}. Rename one.")
    if not fitting:
        return [(f"line {start + 1}", dict.fromkeys(filter(None, names), "?"))], separator

    records, start = [], start + sum(name.count("\n") for name in names)
    names = [name.strip() for name in names]
    for line, cells in _cells("\n".join(lines[start + 1 :]), separator, start + 2):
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
    return records, separator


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
