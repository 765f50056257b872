"""Reading stored trajectories. A shard's checksum is gzip's own."""

import gzip
import zlib
from collections.abc import Iterator
from typing import IO

from pydantic import ValidationError

from evomesh.contracts.runs import Batch, Manifest
from evomesh.core.errors import Damaged
from evomesh.data.trajectories.shards import lines_of
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.artifacts import Artifacts


def batches_in(artifacts: Artifacts, manifest_key: str) -> list[Batch]:
    try:
        return Manifest.model_validate_json(artifacts.read(manifest_key)).batches
    except ValidationError as error:
        raise Damaged(f"The stored file {manifest_key} is damaged.") from error


def episodes_in(artifacts: Artifacts, key: str) -> Iterator[Trajectory]:
    return map(Trajectory.model_validate_json, lines_in(artifacts, key))


def lines_in(artifacts: Artifacts, key: str) -> Iterator[bytes]:
    """No line comes before the whole shard is checked, since the checksum is at its end."""
    with artifacts.open(key) as shard:
        _check(shard, key)
        shard.seek(0)
        yield from lines_of(shard)


def verify_shard(artifacts: Artifacts, key: str) -> None:
    with artifacts.open(key) as shard:
        _check(shard, key)


def _check(shard: IO[bytes], key: str) -> None:
    try:
        with gzip.open(shard) as content:
            if not content.read(1):
                raise EOFError
            while content.read(2**20):
                pass
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Damaged(f"The stored file {key} is damaged: it does not match its checksum.") from error
