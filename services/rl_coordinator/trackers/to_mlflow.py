"""MLflow. It stores a metric once, however often it gets the same time, step and value."""

import json
from datetime import datetime
from typing import TYPE_CHECKING

from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings
from evomesh.core.text import shorten
from rl_coordinator.trackers.base import Point, TrackedRun, export_variables

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the copy is retried as a whole, and meanwhile /healthz says why
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_UUID_TAG = "evomesh.uuid"
_STATUSES = {"completed": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_MAX_TEXT = 5000


class Mlflow:
    def __init__(self, settings: Settings) -> None:
        if not settings.mlflow_url:
            raise Invalid("EVOMESH_TRACKERS has mlflow, so set MLFLOW_TRACKING_URI to its server.")
        export_variables("MLFLOW_", _DEFAULTS)
        self._url = settings.mlflow_url.get_secret_value()
        self._experiment = settings.tracker_project

    def open(self, run: TrackedRun) -> "_Log":
        from mlflow import MlflowClient  # it is optional, and slow to import
        from mlflow.entities import Param, ViewType

        client = MlflowClient(self._url)
        experiment = client.get_experiment_by_name(self._experiment)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(self._experiment)
        found = client.search_runs([experiment_id], f"tags.`{_UUID_TAG}` = '{run.uuid}'", ViewType.ALL)
        if found:
            copy = found[0]
        else:
            tags = {
                _UUID_TAG: run.uuid,
                "evomesh.url": run.link,
                "mlflow.note.content": f"[This run in evomesh]({run.link})",
            }
            if run.population_id:
                tags["evomesh.population"] = run.population_id
            copy = client.create_run(experiment_id, _milliseconds(run.created_at), tags, run.run_id)
        if copy.info.lifecycle_stage == "deleted":
            return _Log(client, None)

        new_settings = [
            Param(name, shorten(value if isinstance(value, str) else json.dumps(value), _MAX_TEXT))
            for name, value in run.settings.items()
            if name not in copy.data.params  # MLflow refuses to change one
        ]
        client.log_batch(copy.info.run_id, params=new_settings, synchronous=True)
        return _Log(client, copy.info.run_id)


class _Log:
    def __init__(self, client: "MlflowClient", copy_id: str | None) -> None:
        """`copy_id` is None if somebody has deleted the copy."""
        self._client = client
        self._id = copy_id

    def add(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, _milliseconds(point.time), point.step)
            for point in points
            for name, value in point.metrics.items()
        ]
        if self._id and metrics:
            self._client.log_batch(self._id, metrics, synchronous=True)

    def end(self, run: TrackedRun, scores: Point) -> None:
        if self._id is None:
            return
        self.add([scores])
        if run.error:
            self._client.set_tag(self._id, "evomesh.error", shorten(run.error, _MAX_TEXT), synchronous=True)
        self._client.set_terminated(self._id, _STATUSES[run.status], _milliseconds(scores.time))


def _milliseconds(time: datetime) -> int:
    return round(time.timestamp() * 1000)
