"""What a tracker is given, and what it must do."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from pydantic import JsonValue

from evomesh.contracts.runs import RunState
from evomesh.core.settings import all_variables


@dataclass(frozen=True)
class TrackedRun:
    uuid: str  # two meshes may use one tracker and one run id
    run_id: str
    environment: str
    population_id: str | None
    settings: dict[str, JsonValue]
    link: str  # to the run in the dashboard
    status: RunState
    created_at: datetime
    error: str | None


@dataclass(frozen=True)
class Point:
    """The metrics of one step, or the scores of the test after it."""

    step: int
    time: datetime
    metrics: Mapping[str, float]


class RunLog(Protocol):
    def add(self, points: list[Point]) -> None: ...

    def end(self, run: TrackedRun, scores: Point) -> None:
        """Return once the tracker has all of the run."""


class Tracker(Protocol):
    """Its methods block. After a restart or an error a run is opened and sent again, which must repeat nothing."""

    def open(self, run: TrackedRun) -> RunLog: ...


def export_variables(prefix: str, defaults: Mapping[str, str]) -> None:
    """A tracker's library reads its own variables, and knows nothing of `.env`."""
    given = {name: value for name, value in all_variables().items() if name.startswith(prefix)}
    for name in [name for name, value in os.environ.items() if name.startswith(prefix) and not value]:
        del os.environ[name]  # Compose passes on a variable that is not set as an empty one
    os.environ.update({**defaults, **given})
