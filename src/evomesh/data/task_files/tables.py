"""Records from a file as people save it: delimited text such as CSV, JSON, a workbook, or one of `FORMATS`."""

import codecs
import gzip
import io
import re

import chardet

from evomesh.core.errors import Invalid, TooLarge
from evomesh.data.formats import GZIP_ERRORS, GZIP_MAGIC, ZIP_MAGIC, find_format
from evomesh.data.task_files.columns import name_key
from evomesh.data.task_files.delimited import read_delimited, read_headerless, read_lone_column
from evomesh.data.task_files.json_tables import read_objects
from evomesh.data.task_files.records import MAX_FILE_BYTES, TOO_LARGE, HeaderTest, Table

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

_ONE_NAME = re.compile(r'[^,;|\t"]+')
_FENCED = re.compile(r"\A\s*```\w*\n(.*)\n```\s*\Z", re.DOTALL)
_JSON_START = re.compile(r"(?:[\s\x1e]|(?:#|//|```).*\n)*+(?:\{\s*[\"'}]|\[\s*[\[\]{\"]|[\[{]\s*(?://|\Z))")


def read_table(
    data: bytes,
    is_header: HeaderTest,
    encoding: str | None,
    header: str | None = None,
    rows: str | None = None,
    resembles_header: HeaderTest | None = None,
    *,
    sheet: str | None = None,
    prompts_only: bool = False,
) -> Table:
    """Read a file's records. `encoding`, `header`, `rows` and `sheet` are the values of those flags.

    If no row of cells passes `is_header`, there is one record, so that the caller can say what is missing.
    Its names are the cells of the likeliest header, and its values are NO_HEADER.
    With `prompts_only`, a row may be just a text: a JSON string, or a whole line under a header of one name.
    """
    names = _given_names(header) if header else None
    if data.startswith(GZIP_MAGIC):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
        except GZIP_ERRORS as error:
            raise Invalid(f"The gzip file is cut short or damaged: {error}") from error
    if len(data) > MAX_FILE_BYTES:
        raise TooLarge(TOO_LARGE)
    if find_format(data):
        table = read_objects(data, is_header, names, rows)
        table.size = sum(len(str(values)) for values in table.records.values())
        return table
    if data.startswith(_OLD_EXCEL_MAGIC):
        raise Invalid("This workbook has a password, or is an old .xls file. Save it as .xlsx, without a password.")
    if data.startswith(ZIP_MAGIC):
        from evomesh.data.task_files.workbooks import read_workbook  # openpyxl is slow to import

        return read_workbook(data, is_header, resembles_header or is_header, names, sheet)

    text, notes = decode(data, encoding)
    if not text.strip():
        raise Invalid("The file is empty.")
    if _JSON_START.match(text):
        table = read_objects(text.encode(errors="replace"), is_header, names, rows, prompts_only=prompts_only)
    else:
        lines = _FENCED.sub(r"\n\1", text).split("\n")  # a code fence leaves an empty line, so line numbers hold
        if names:
            table = read_headerless(lines, names)
        elif prompts_only and _ONE_NAME.fullmatch(lines[0].strip()) and is_header([lines[0].strip()]):
            table = read_lone_column(lines)
        else:
            table = read_delimited(lines, is_header, resembles_header or is_header)
    table.notes = [*notes, *table.notes]
    table.size = max(table.size, len(data))
    return table


def _given_names(header: str) -> list[str]:
    names = [name.strip() for name in header.split(",")]
    keys = [name_key(name) for name in names if name]
    if not keys or len(set(keys)) < len(keys):
        raise Invalid("--header: give each column a name of its own, with commas between them.")
    return names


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
