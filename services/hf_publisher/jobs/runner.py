"""What a job has to do, and doing it. For a run of this mesh, the coordinator's record counts, and no event."""

import asyncio
import re
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import NAMESPACE_URL, UUID, uuid5

from pydantic import TypeAdapter, ValidationError

from evomesh.contracts.events.topics import COORDINATOR, PUBLISHER
from evomesh.contracts.publications import (
    PublishChampion,
    PublishDataset,
    Selection,
    SelectTrajectories,
    TrajectoryQuery,
)
from evomesh.contracts.runs import RunRecord, RunRef
from evomesh.core.clock import now
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.hashing import digest
from evomesh.core.names import ModelName
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from hf_publisher.destinations.base import (
    Destination,
    Kind,
    address,
    refuse_foreign,
    repository_named,
    repository_of_agent,
    repository_of_run,
)
from hf_publisher.destinations.errors import RateLimited, TransientError
from hf_publisher.destinations.folder import LocalFolder
from hf_publisher.exports.repository_builder import RepositoryBuilder
from hf_publisher.jobs import store
from hf_publisher.tables import Job

_MODEL_NAME: TypeAdapter[str] = TypeAdapter(ModelName)
_REPORTED = ("training_run_id", "environment", "population_id", "fitness_metrics", "epoch", "generation")


class NothingToPublish(Exception):
    """With a result, that is published already. With a reason, the sender is told it."""

    def __init__(self, reason: str | None = None, result: dict[str, Any] | None = None) -> None:
        self.reason, self.result = reason, result


class JobRunner:
    def __init__(self, service: Service, destination: Destination) -> None:
        self._service = service
        self._destination = destination
        self._artifacts = Artifacts.of(service.settings)

    async def damage_in(self, ref: RunRef) -> str | None:
        """What is wrong with a run's latest publication, if anything."""
        history = await self._service.database.run(partial(store.history, run_id=ref.run_id, own_run=True))
        latest = next((job for job in history if job.status == "published"), None)
        if latest is None:
            return "It is not published."
        local = LocalFolder(self._service.settings.home, fence=lambda: None)
        for destination in (self._destination, local):
            if address(destination) == latest.destination:
                run = RunRecord.model_validate(await call(self._service.bus, COORDINATOR, "record", ref))
                press = await self._press(destination)
                try:
                    return await asyncio.to_thread(press.damage_in, run, latest.result)
                except (TransientError, RateLimited, Invalid, Conflict, OSError) as error:
                    return str(error)
        return f"It was published to {latest.destination}, which is no longer the destination."

    async def _press(self, destination: Destination | None = None) -> RepositoryBuilder:
        mesh = await self._service.database.run(store.mesh_id)
        return RepositoryBuilder(self._artifacts, destination or self._destination, self._service.redactor, mesh)

    async def _refuse_foreign(self, kind: Kind, repository: str) -> None:
        def is_our_job(job_id: str) -> bool:
            return self._service.database.wait(partial(store.is_known, job_id=job_id))

        mesh = await self._service.database.run(store.mesh_id)
        await asyncio.to_thread(refuse_foreign, self._destination, kind, repository, mesh, is_our_job)

    async def record_of(self, job: Job) -> RunRecord | None:
        with suppress(NotFound):
            if job.run_id:
                found = await call(self._service.bus, COORDINATOR, "record", RunRef(run_id=job.run_id))
                return RunRecord.model_validate(found)
        return None

    async def do(self, job: Job, run: RunRecord | None) -> dict[str, Any]:
        """Writes the repositories, and returns what is to be announced."""
        if store.is_for_champion(job):
            return await self._move(PublishChampion.model_validate(job.request))
        if job.run_id is None:
            return await self._named_dataset(job, PublishDataset.model_validate(job.request))
        if run and (run.status != "completed" or run.publish == "none"):
            reason = f"The run is {run.status}." if run.status != "completed" else "The run asked to publish nothing."
            raise NothingToPublish(reason if job.requested else None)

        history = await self._service.database.run(partial(store.history, run_id=job.run_id, own_run=bool(run)))
        published = [one for one in history if one.status == "published"]
        if not job.requested and (history if run else published):
            raise NothingToPublish
        # An override holds when the publication goes on to another destination.
        override = any(one.request.get("override_gate") for one in (job, *published) if one.requested)
        here = next((one for one in published if one.destination == address(self._destination)), None)
        press = await self._press()
        damaged = False
        if here and run and not run.files_left:
            damaged = bool(await asyncio.to_thread(press.damage_in, run, here.result))
        adds_weights = here and run and override and run.publish != "dataset" and "model_url" not in here.result
        if here and not (damaged or adds_weights):
            raise NothingToPublish(result=here.result)

        if run and run.files_left:
            raise NothingToPublish("The run's files were deleted, to make room.")
        if run and run.result:
            facts = await asyncio.to_thread(press.run, run, override_gate=override, again=damaged)
            facts |= {"model_id": run.base_model, "mean_reward": run.result["mean_reward"]}
        else:
            reports = (one.request for one in (job, *published, *history) if not one.requested)
            facts = await self._other_run(job, next(reports, {}))
        return (
            facts
            | dict.fromkeys(("training_run_id", "run_id"), job.run_id)
            | {"source": PUBLISHER, "timestamp": now().isoformat()}
        )

    async def _move(self, order: PublishChampion) -> dict[str, Any]:
        run = None
        if order.champion:
            found = await call(self._service.bus, COORDINATOR, "record", RunRef(run_id=order.champion))
            run = RunRecord.model_validate(found)
        repository = repository_of_agent(self._destination, order.environment, order.base_model)
        await self._refuse_foreign("model", repository)
        press = await self._press()
        return await asyncio.to_thread(press.champion, repository, order, run)

    async def _other_run(self, job: Job, report: dict[str, Any]) -> dict[str, Any]:
        """Another trainer's run, or one that was imported. There are no weights."""
        named = report.get("trajectory_ids") or []
        ids = [UUID(one) for one in named if re.fullmatch(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}", one)]
        query = TrajectoryQuery(ids=ids) if named else TrajectoryQuery(run_id=job.run_id)
        selection = await self._select(
            job, query, "This mesh did not train the run, and holds none of its trajectories."
        )
        said = {key: report[key] for key in _REPORTED if report.get(key) is not None}
        with suppress(ValidationError):  # a path on its machine is nobody's business
            said["model_id"] = _MODEL_NAME.validate_python(report.get("model_id"))

        owner = uuid5(NAMESPACE_URL, digest(job.run_id, query.model_dump_json(exclude_none=True)))
        repository = await asyncio.to_thread(repository_of_run, self._destination, job.run_id, owner)
        press = await self._press()
        facts = await asyncio.to_thread(press.selection, repository, owner, selection, said)
        del facts["private"]  # no field of the event
        reward = (report.get("fitness_metrics") or {}).get("avg_reward", report.get("mean_reward"))
        warnings = _skipped(len(named) - len(ids), selection.missing)
        return facts | {"model_id": report.get("model_id"), "mean_reward": reward, "warnings": warnings}

    async def _named_dataset(self, job: Job, order: PublishDataset) -> dict[str, Any]:
        repository = repository_named(self._destination, order.name)
        query = order.query.model_copy(update={"dataset_id": repository})
        selection = await self._select(job, query, "There is no such trajectory to publish.")
        await self._refuse_foreign("dataset", repository)
        press = await self._press()
        facts = await asyncio.to_thread(press.selection, repository, order.job, selection, {}, order.private)
        return facts | {"warnings": _skipped(0, selection.missing)}

    async def _select(self, job: Job, query: TrajectoryQuery, if_none: str) -> Selection:
        found = await call(self._service.bus, COORDINATOR, "select", SelectTrajectories(job=job.id, query=query))
        if not (selection := Selection.model_validate(found)).parts:
            raise Invalid(if_none)
        return selection


def _skipped(malformed: int, missing: int) -> list[str]:
    counts = {"are not UUIDs": malformed, "were not found": missing}
    return [f"Trajectory ids that {why} are skipped: {count}." for why, count in counts.items() if count]
