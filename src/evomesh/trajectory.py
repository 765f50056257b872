"""The record of one episode, and the files that hold many: gzipped JSON lines under a line that gives the format."""

import gzip
import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import IO, Any, Literal
from uuid import UUID

from pydantic import BaseModel

from evomesh.environments.base import Message, Split
from evomesh.errors import Invalid

_FORMAT = 1

Ending = Literal["done", "invalid_action", "horizon", "context_full", "error"]


class Trajectory(BaseModel):
    id: UUID
    run_id: str
    environment: str
    split: Split
    step: int  # the step that it was played for; a test before training has 0, and one after it the last
    task_id: str
    task: dict[str, Any]
    sample: int
    messages: list[Message]
    final_output: str | None
    reward: float | None  # None after a fault, which is no failure of the model
    turn_rewards: list[float]
    reward_parts: dict[str, float]  # summed over the turns, before weighting
    success: bool | None
    ending: Ending
    error: str | None
    sampled_ids: list[list[int]]  # one list a turn
    logprobs: list[list[float]]
    started_at: datetime
    elapsed: float

    def reply_indices(self) -> list[int]:
        """Which messages the model wrote. Earlier ones in its name are the environment's worked examples."""
        assistants = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        return assistants[len(assistants) - len(self.sampled_ids) :]


def pack(trajectories: Iterable[Trajectory]) -> bytes:
    lines = [json.dumps({"format": _FORMAT}), *(trajectory.model_dump_json() for trajectory in trajectories)]
    return gzip.compress("".join(f"{line}\n" for line in lines).encode(), mtime=0)


def unpack(shard: IO[bytes]) -> Iterator[Trajectory]:
    with gzip.open(shard) as lines:
        found = json.loads(next(lines))["format"]
        if found > _FORMAT:
            raise Invalid(f"These trajectories have format {found}, from a newer evomesh. Upgrade to read them.")
        for line in lines:
            yield Trajectory.model_validate_json(line)
