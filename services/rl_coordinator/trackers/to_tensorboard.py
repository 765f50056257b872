"""TensorBoard. A run is one file of events. Writing it again gives the same bytes, so a reader keeps its place."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from evomesh.core.settings import Settings
from rl_coordinator.trackers.base import Point, TrackedRun


class TensorBoard:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.tensorboard_folder or settings.home / "trackers" / "tensorboard"

    def open(self, run: TrackedRun) -> "_Log":
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb  # it is optional, and slow to import

        folder = self._folder / run.environment / run.run_id
        folder.mkdir(parents=True, exist_ok=True)
        started = run.created_at
        log = _Log(folder / f"events.out.tfevents.{started.timestamp():.0f}.{run.uuid}")
        settings = {
            name: value if isinstance(value, str | int | float) else json.dumps(value)
            for name, value in run.settings.items()
        }
        log.write(
            [
                _event(started, 0, file_version="brain.Event:2"),
                _event(started, 0, summary=hparams_pb(settings, run.run_id, started.timestamp())),
                _text(started, 0, "link", f"<{run.link}>"),
            ]
        )
        return log


class _Log:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.write_bytes(b"")

    def add(self, points: list[Point]) -> None:
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb

        self.write(
            [
                _event(point.time, point.step, summary=scalar_pb(name, value))
                for point in points
                for name, value in point.metrics.items()
            ]
        )

    def end(self, run: TrackedRun, scores: Point) -> None:
        self.add([scores])
        lines = [run.status, *(run.error or "").splitlines()]
        as_code = "\n".join(f"    {line}" for line in lines)  # TensorBoard reads a text as Markdown
        self.write([_text(scores.time, scores.step, "status", as_code)])

    def write(self, events: list[Any]) -> None:
        """TensorBoard's own writer has a thread, which would hide a full disk from us."""
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString(deterministic=True))
            file.flush()
            os.fsync(file.fileno())


def _event(time: datetime, step: int, **content: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=time.timestamp(), step=step, **content)


def _text(time: datetime, step: int, name: str, markdown: str) -> Any:
    from tensorboard.plugins.text.summary_v2 import text_pb

    return _event(time, step, summary=text_pb(name, markdown))
