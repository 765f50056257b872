"""Shards, the stored files of trajectories: gzipped JSON lines, after a line with the format's version."""

import gzip
import json
from collections.abc import Iterable, Iterator
from typing import IO

from evomesh.core.errors import Invalid
from evomesh.data.trajectories.trajectory import Trajectory

_FORMAT_VERSION = 1


def as_line(trajectory: Trajectory) -> bytes:
    return trajectory.model_dump_json(exclude={"system_prompt"}).encode() + b"\n"


def pack(lines: Iterable[bytes]) -> bytes:
    header = b'{"format": %d}\n' % _FORMAT_VERSION
    return gzip.compress(header + b"".join(lines), compresslevel=4, mtime=0)


def lines_of(shard: IO[bytes]) -> Iterator[bytes]:
    with gzip.open(shard) as lines:
        version = json.loads(lines.readline())["format"]
        if version > _FORMAT_VERSION:
            raise Invalid(f"These trajectories have format {version}, from a newer evomesh. Upgrade to read them.")
        yield from lines
