"""Jobs that publish a selection of trajectories, and no weights: a named dataset, or another trainer's run."""

import asyncio
import re
from contextlib import suppress
from typing import Any, cast
from uuid import NAMESPACE_URL, UUID, uuid5

from pydantic import TypeAdapter, ValidationError

from evomesh.contracts.publications import (
    SELECT_TRAJECTORIES,
    PublishDataset,
    PublishedDataset,
    Selection,
    SelectTrajectories,
    TrajectoryQuery,
)
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.names import ModelName
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.rpc import call_method
from hf_publisher.destinations.repositories import repository_named, repository_of_run
from hf_publisher.exports.repository_builder import RepositoryBuilder
from hf_publisher.tables import Job, JobResult

_MODEL_NAME: TypeAdapter[str] = TypeAdapter(ModelName)
_UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")
_SHOWN_ON_CARD = ("training_run_id", "environment", "population_id", "fitness_metrics", "epoch", "generation")


async def publish_named_dataset(bus: Bus, builder: RepositoryBuilder, request: PublishDataset) -> PublishedDataset:
    repository = repository_named(builder.destination, request.name)
    query = request.query.model_copy(update={"dataset_id": repository})
    selection = await _select(bus, request.job, query, "There is no such trajectory to publish.")
    await asyncio.to_thread(builder.refuse_foreign, "dataset", repository)
    dataset = await asyncio.to_thread(
        builder.publish_selection, repository, request.job, selection, {}, request.private
    )
    dataset.warnings = _warnings(malformed=0, missing=selection.missing)
    return dataset


async def publish_external_run(
    bus: Bus, builder: RepositoryBuilder, job: Job, run_id: str, report: dict[str, Any]
) -> JobResult:
    """`report` is the payload of the other trainer's `train.completed`. It is empty for imported trajectories."""
    listed_ids = report.get("trajectory_ids") or []
    ids = [UUID(text) for text in listed_ids if _UUID.fullmatch(text)]
    query = TrajectoryQuery(ids=ids) if listed_ids else TrajectoryQuery(run_id=run_id)
    if_empty = "This mesh did not train the run, and holds none of its trajectories."
    selection = await _select(bus, job.id, query, if_empty)

    shown = {key: report[key] for key in _SHOWN_ON_CARD if report.get(key) is not None}
    with suppress(ValidationError):  # a path on the trainer's machine is not published
        shown["model_id"] = _MODEL_NAME.validate_python(report.get("model_id"))
    owner = uuid5(NAMESPACE_URL, digest(run_id, query.model_dump_json(exclude_none=True)))
    repository = await asyncio.to_thread(repository_of_run, builder.destination, run_id, owner)
    dataset = await asyncio.to_thread(builder.publish_selection, repository, owner, selection, shown)
    dataset.warnings = _warnings(malformed=len(listed_ids) - len(ids), missing=selection.missing)

    scores = report.get("fitness_metrics") or {}
    result = dataset.model_dump(exclude={"private"}) | {
        "model_id": report.get("model_id"),
        "mean_reward": scores.get("avg_reward", report.get("mean_reward")),
    }
    return cast(JobResult, result)


async def _select(bus: Bus, job_id: UUID | str, query: TrajectoryQuery, error_if_empty: str) -> Selection:
    selection = await call_method(bus, SELECT_TRAJECTORIES, SelectTrajectories(job=job_id, query=query))
    if not selection.parts:
        raise Invalid(error_if_empty)
    return selection


def _warnings(malformed: int, missing: int) -> list[str]:
    counts = {"are not UUIDs": malformed, "were not found": missing}
    return [f"Trajectory ids that {cause} are skipped: {count}." for cause, count in counts.items() if count]
