"""The file formats of task files, imports and exports. `FORMATS` is the one list of them."""

import gzip
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, cast

from evomesh.core.errors import Invalid
from evomesh.core.extras import require_extra
from evomesh.data.formats import json_rows

Row = dict[str, Any]

GZIP_MAGIC = b"\x1f\x8b"
GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)
ZIP_MAGIC = b"PK\3\4"

_MAX_MAGIC_BYTES = 64
_MAX_GZIP_DEPTH = 2


@dataclass(frozen=True)
class FileFormat:
    """A format may be only read, or only written."""

    # The bytes that such a file starts with. Files have no name here, since they may come from a pipe or an upload.
    magic: bytes | None = None
    # Takes the file and a limit on its unpacked size. Yields each row after its place, such as "row 3".
    read: Callable[[IO[bytes], float], Iterator[tuple[str, Any]]] | None = None
    # Takes the rows and their form: rows, sft or dpo. Yields the file in chunks.
    write: Callable[[Iterable[Row], str], Iterator[bytes]] | None = None
    media_type: str = "application/octet-stream"
    is_text: bool = False  # whether an export may go to a terminal


def _read_parquet(file: IO[bytes], max_bytes: float) -> Iterator[tuple[str, Row]]:
    require_extra("pyarrow", extra="server", purpose="Reading a Parquet file")
    from evomesh.data.formats import parquet  # pyarrow is optional, and takes much memory

    return parquet.read(file, max_bytes)


def _write_parquet(rows: Iterable[Row], form: str) -> Iterator[bytes]:
    require_extra("pyarrow", extra="server", purpose="Writing a Parquet file")
    from evomesh.data.formats import parquet

    return parquet.write(rows, form)


# By the value of `export --format`, which is also the file's extension.
FORMATS: Mapping[str, FileFormat] = {
    # A file with no known magic is text: JSON or JSON lines, or CSV if it is a task file.
    "jsonl": FileFormat(write=json_rows.write, media_type="application/x-ndjson", is_text=True),
    "parquet": FileFormat(
        magic=b"PAR1", read=_read_parquet, write=_write_parquet, media_type="application/vnd.apache.parquet"
    ),
}


def find_format(start: bytes) -> FileFormat | None:
    """The format of a file that starts with these bytes. None for text."""
    for file_format in FORMATS.values():
        if file_format.magic and start.startswith(file_format.magic):
            return file_format
    return None


def read_rows(file: IO[bytes], max_bytes: float = math.inf, *, gzip_depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each row after its place, in bounded memory. The file must be seekable, and may be gzipped."""
    start = file.read(_MAX_MAGIC_BYTES)
    file.seek(0)
    file_format = find_format(start)
    if file_format and file_format.read:
        yield from file_format.read(file, max_bytes)
    elif start.startswith(ZIP_MAGIC):
        raise Invalid("This is a zip archive or a spreadsheet. Give the rows as JSON, JSON lines or Parquet.")
    elif start.startswith(GZIP_MAGIC):
        if gzip_depth == _MAX_GZIP_DEPTH:
            raise Invalid("The file is gzipped over and over. Unpack it.")
        unpacked = cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
        try:
            yield from read_rows(unpacked, max_bytes, gzip_depth=gzip_depth + 1)
        except GZIP_ERRORS as error:
            raise Invalid(f"The gzip file is cut short or damaged: {error}") from error
    else:
        yield from json_rows.read(file, max_bytes)
