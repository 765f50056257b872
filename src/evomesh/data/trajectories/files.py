"""Reading rows from a file as people save it, in bounded memory.

JSON lines, indented objects and one array are read alike, in UTF-8, UTF-16 or UTF-32, gzipped or not. So is Parquet.
"""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, cast

from evomesh.core.errors import Invalid, TooLarge
from evomesh.core.validation import refuse_beyond

_LARGEST_ROW = 64 * 2**20
_CHUNK = 2**20
# Also a byte order mark where files were joined, a record separator, the end mark of DOS, comments and code fences.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1e\x1a]|(?:#|//|```).*\n)*+")
_OPEN_COMMENT = re.compile(r"(?:#|//|```).*\Z|[/`]{0,2}\Z")
_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content)"')
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_DECODER = json.JSONDecoder()


def read_rows(file: IO[bytes], largest: float = math.inf, *, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each row, after the words for its place. The file must be seekable, and hold at most `largest` bytes unpacked."""
    start = file.read(4)
    file.seek(0)
    if start == b"PAR1":
        from evomesh.data.trajectories import parquet

        yield from ((f"row {number}", row) for number, row in enumerate(parquet.read(file, largest), 1))
    elif start == b"PK\3\4":
        raise Invalid("This is a zip archive or a spreadsheet. Give the rows as JSON, JSON lines or Parquet.")
    elif start.startswith(b"\x1f\x8b"):
        if depth == 2:
            raise Invalid("The file is gzipped over and over. Unpack it.")
        try:
            yield from read_rows(cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")), largest, depth=depth + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise Invalid(f"The gzip file is cut short or damaged: {error}") from error
    else:
        yield from _Scanner(io.TextIOWrapper(file, json.detect_encoding(start), "surrogateescape"), largest).rows()


class _Scanner:
    def __init__(self, source: IO[str], largest: float) -> None:
        self._largest, self._size = largest, 0
        self._source, self._text, self._at, self._line = source, "", 0, 1

    def rows(self) -> Iterator[tuple[str, Any]]:
        array = 0  # the line on which the array that we are in began
        while sign := self._next_sign():
            if sign == "]" if array else sign == "[" and not self._opens_messages():
                array = 0 if array else self._line
                self._move(self._at + 1)
            else:
                yield f"line {self._line}", self._value()
        if array:
            raise Invalid(f"line {array}: the array that begins here never ends. Is the file cut short?")

    def _next_sign(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self._move(gap.end() if gap else self._at)
            if not _OPEN_COMMENT.match(self._text, self._at):
                return self._text[self._at]
            if not self._read_more():
                return ""

    def _opens_messages(self) -> bool:
        """A bare list of messages is one row."""
        while len(self._text) - self._at < 100 and self._read_more():
            pass
        return bool(_MESSAGES.match(self._text, self._at))

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # The longest word that a chunk's end can cut is a pair of \u escapes.
                cut = error.msg.startswith("Unterminated string") or error.pos >= len(self._text) - 12
                if not (cut and self._read_more()):
                    line = self._line + self._text.count("\n", self._at, error.pos)
                    where = f" on line {line}" if line > self._line else f", column {error.colno}"
                    raise Invalid(f"line {self._line}: not JSON ({error.msg.removesuffix(' at')}{where})") from error
            except (ValueError, RecursionError) as error:
                raise Invalid(f"line {self._line}: a number is too long, or the row is nested too deeply") from error
        if end - self._at > _LARGEST_ROW:
            raise self._row_too_large()
        if found := _UNDECODED.search(self._text, self._at, end):
            self._move(found.start())
            raise Invalid(f"line {self._line}: the text is not UTF-8. Save the file as UTF-8.")
        self._move(end)
        return value

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > _LARGEST_ROW:
            raise self._row_too_large()
        try:
            more = self._source.read(max(_CHUNK, len(rest)))
        except UnicodeError as error:
            raise Invalid(f"The text is damaged after line {self._line}: {error}") from error
        self._size += len(more)
        refuse_beyond(self._largest, self._size)
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)

    def _row_too_large(self) -> TooLarge:
        return TooLarge(f"line {self._line}: the row is over {_LARGEST_ROW >> 20} MB. Give each trajectory its own.")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to
