"""Rows as JSON. JSON lines, indented objects and one array are read alike, in UTF-8, UTF-16 or UTF-32."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from pydantic_core import to_json

from evomesh.core.batching import batched
from evomesh.core.errors import Invalid, TooLarge
from evomesh.core.validation import check_file_size

_MAX_ROW_SIZE = 64 * 2**20
_CHUNK_SIZE = 2**20
_LOOKAHEAD = 100  # characters
_MAX_CUT_TOKEN = 12  # the longest token that a chunk's end can cut is a pair of \u escapes
# Also a byte order mark where files were joined, a record separator, the end mark of DOS, comments and code fences.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1e\x1a]|(?:#|//|```).*\n)*+")
_OPEN_COMMENT = re.compile(r"(?:#|//|```).*\Z|[/`]{0,2}\Z")
_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content|from)"')
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_DECODER = json.JSONDecoder()


def read(file: IO[bytes], max_bytes: float) -> Iterator[tuple[str, Any]]:
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    return _Scanner(text, max_bytes).rows()


def write(rows: Iterable[dict[str, Any]], form: str) -> Iterator[bytes]:
    lines = (to_json(row) + b"\n" for row in rows)
    for batch in batched(lines, 1000, len, 2**20):
        yield b"".join(batch)


class _Scanner:
    """Finds the rows in a stream of text, and holds only a chunk or one row in memory."""

    def __init__(self, source: IO[str], max_size: float) -> None:
        self._source = source
        self._max_size = max_size
        self._size = 0  # of all that has been read
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1  # of the position

    def rows(self) -> Iterator[tuple[str, Any]]:
        array_line = None  # where the array that holds the rows began
        while self._skip_gap():
            character = self._buffer[self._position]
            if array_line and character == "]":
                array_line = None
                self._move_to(self._position + 1)
            elif not array_line and character == "[" and not self._opens_messages():
                array_line = self._line
                self._move_to(self._position + 1)
            else:
                yield f"line {self._line}", self._read_value()
        if array_line:
            raise Invalid(f"line {array_line}: the array that begins here never ends. Is the file cut short?")

    def _skip_gap(self) -> bool:
        """Move past what stands between rows. False at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            if gap:
                self._move_to(gap.end())
            if not _OPEN_COMMENT.match(self._buffer, self._position):
                return True
            if not self._read_more():
                return False

    def _opens_messages(self) -> bool:
        """A bare list of messages is one row."""
        while len(self._buffer) - self._position < _LOOKAHEAD:
            if not self._read_more():
                break
        return bool(_MESSAGES.match(self._buffer, self._position))

    def _read_value(self) -> Any:
        value, end = self._parse()
        if end - self._position > _MAX_ROW_SIZE:
            raise self._row_too_large()
        undecoded = _UNDECODED.search(self._buffer, self._position, end)
        if undecoded:
            self._move_to(undecoded.start())
            raise Invalid(f"line {self._line}: the text is not UTF-8. Save the file as UTF-8.")
        self._move_to(end)
        return value

    def _parse(self) -> tuple[Any, int]:
        """The value at the position, and where it ends. It may go on in the next chunk."""
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                near_the_end = error.pos >= len(self._buffer) - _MAX_CUT_TOKEN
                may_be_cut = near_the_end or error.msg.startswith("Unterminated string")
                if may_be_cut and self._read_more():
                    continue
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                where = f" on line {line}" if line > self._line else f", column {error.colno}"
                raise Invalid(f"line {self._line}: not JSON ({error.msg.removesuffix(' at')}{where})") from error
            except (ValueError, RecursionError) as error:
                raise Invalid(f"line {self._line}: a number is too long, or the row is nested too deeply") from error

    def _read_more(self) -> bool:
        unread = self._buffer[self._position :]
        if len(unread) > _MAX_ROW_SIZE:
            raise self._row_too_large()
        try:
            chunk = self._source.read(max(_CHUNK_SIZE, len(unread)))
        except UnicodeError as error:
            raise Invalid(f"The text is damaged after line {self._line}: {error}") from error
        self._size += len(chunk)
        check_file_size(self._max_size, self._size)
        if not chunk:
            return False
        self._buffer = unread + chunk
        self._position = 0
        return True

    def _row_too_large(self) -> TooLarge:
        megabytes = _MAX_ROW_SIZE // 2**20
        return TooLarge(f"line {self._line}: the row is over {megabytes} MB. Give each trajectory its own.")

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position
