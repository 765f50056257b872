"""The files that hold trajectories: gzipped JSON lines, under a line that gives the format."""

import gzip
import json
from collections.abc import Iterable, Iterator
from typing import IO

from evomesh.core.errors import Invalid
from evomesh.data.trajectories.trajectory import Trajectory

_FORMAT = 1


def as_line(trajectory: Trajectory) -> bytes:
    return trajectory.model_dump_json(exclude={"system_prompt"}).encode() + b"\n"


def pack(lines: Iterable[bytes]) -> bytes:
    return gzip.compress(b"".join([b'{"format": %d}\n' % _FORMAT, *lines]), compresslevel=4, mtime=0)


def lines_of(shard: IO[bytes]) -> Iterator[bytes]:
    with gzip.open(shard) as lines:
        found = json.loads(lines.readline())["format"]
        if found > _FORMAT:
            raise Invalid(f"These trajectories have format {found}, from a newer evomesh. Upgrade to read them.")
        yield from lines


def unpack(shard: IO[bytes]) -> Iterator[Trajectory]:
    return map(Trajectory.model_validate_json, lines_of(shard))
