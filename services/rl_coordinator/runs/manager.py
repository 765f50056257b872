"""Answering requests about runs, which come over NATS or from the HTTP routes."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import islice

from sqlalchemy import Connection, select

from evomesh.contracts.comparison import Comparison
from evomesh.contracts.events.payloads import Gate, TrainRequested
from evomesh.contracts.events.topics import PUBLISHER
from evomesh.contracts.events.wire import Origin
from evomesh.contracts.plan import Plan
from evomesh.contracts.publications import GET_PUBLICATION, LIST_COMPLETED_RUNS, CompletedRunsQuery
from evomesh.contracts.runs import (
    CANCEL_RUN,
    GET_RUN,
    GET_RUN_STATUS,
    GET_VERDICT,
    LIST_RUNS,
    RELEASE_CHECKPOINTS,
    START_RUN,
    AcceptedRun,
    CancelledRun,
    GateRequest,
    PublicationStatus,
    RepeatedRun,
    RunIds,
    RunList,
    RunRecord,
    RunRef,
    RunsQuery,
    RunStatus,
    StepList,
)
from evomesh.contracts.workers import PREVIEW_PLAN, PlanQuery
from evomesh.core.errors import Conflict, Unavailable
from evomesh.core.run_config import FREE_TEXT, RunConfig
from evomesh.infra.messaging.mailbox import Transaction
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.rows import all_rows
from evomesh.infra.verdicts import verdict
from rl_coordinator.replies import reply_from
from rl_coordinator.runs import lifecycle, lineage, views
from rl_coordinator.runs.comparison import compare_runs
from rl_coordinator.runs.configs import stored_config
from rl_coordinator.runs.model_files import ModelFiles
from rl_coordinator.runs.repeating import request_like
from rl_coordinator.tables import Run, batches, runs

_PLAN_TIMEOUT_SECONDS = 60  # a worker may have to download a tokenizer
_MAX_COMPLETED_RUNS = 1000  # in one reply


class RunManager:
    def __init__(
        self,
        service: Service,
        artifacts: Artifacts,
        accept: Callable[[Transaction, TrainRequested, Origin, Sequence[str]], Run],
        collect_garbage: Callable[[], None],
    ) -> None:
        self._service = service
        self._database = service.database
        self._artifacts = artifacts
        self._accept = accept
        self._collect_garbage = collect_garbage

        service.rpc.handle(START_RUN, self.start)
        service.rpc.handle(GET_RUN_STATUS, self.status)
        service.rpc.handle(LIST_RUNS, self.list_runs)
        service.rpc.handle(CANCEL_RUN, self.cancel)
        service.rpc.handle(GET_RUN, self._record)
        service.rpc.handle(GET_VERDICT, self._verdict)
        service.rpc.handle(RELEASE_CHECKPOINTS, self._release_checkpoints)
        service.rpc.handle(LIST_COMPLETED_RUNS, self._completed_runs)

    async def start(self, request: TrainRequested, notes: Sequence[str] = ()) -> AcceptedRun:
        run = await self._service.mailbox.transact(lambda tx: self._accept(tx, request, Origin(), notes))
        return views.accepted(run)

    async def plan(self, request: TrainRequested) -> Plan:
        resolved = await self._database.run(lambda sql: lifecycle.resolve(sql, request, self._service.settings))
        config = resolved.config
        query = PlanQuery(
            environment=config.environment,
            base_model=config.base_model,
            revision=resolved.inherited.revision,
            config=RunConfig(**config.model_dump(include=set(RunConfig.model_fields))),
            given=resolved.given,
            task_sets=resolved.task_sets,
            logs=await self._database.run(
                lambda sql: lineage.import_as_environment(sql, resolved.inherited.demonstrations, config.environment)
            ),
        )
        return await call_method(self._service.bus, PREVIEW_PLAN, query, timeout=_PLAN_TIMEOUT_SECONDS)

    async def status(self, ref: RunRef) -> RunStatus:
        run = await self._database.run(lambda sql: lifecycle.get(sql, ref.run_id))
        redactor = self._service.redactor
        return RunStatus(
            **dict(views.redacted_summary(run, redactor)),
            plan=run.plan,
            result=run.result,
            breakdown=redactor.clean(run.breakdown.model_dump()) if run.breakdown else None,
            publication=await self._publication(run),
        )

    async def list_runs(self, query: RunsQuery) -> RunList:
        newest = select(runs).order_by(runs.c.number.desc()).limit(query.limit)
        if query.status:
            newest = newest.filter_by(status=query.status)
        if query.correlation_id:
            newest = newest.filter_by(correlation_id=query.correlation_id)
        if query.before is not None:
            newest = newest.where(runs.c.number < query.before)

        def read(sql: Connection) -> RunList:
            summaries = [views.redacted_summary(run, self._service.redactor) for run in all_rows(sql, Run, newest)]
            return RunList(jobs=summaries, count=len(summaries))

        return await self._database.run(read)

    async def cancel(self, ref: RunRef) -> CancelledRun:
        run = await self._service.mailbox.transact(lambda tx: lifecycle.cancel(tx, ref.run_id))
        self._collect_garbage()
        return CancelledRun(run_id=run.run_id, status=run.status)

    async def steps(self, ref: RunRef, after: int, limit: int) -> StepList:
        def read(sql: Connection) -> StepList:
            run = lifecycle.get(sql, ref.run_id)
            later = select(batches.c.step, batches.c.metrics).filter_by(run=run.number, kind="step")
            rows = sql.execute(later.where(batches.c.step > after).order_by(batches.c.step).limit(limit))
            return StepList(steps=[{"step": row.step} | row.metrics for row in rows])

        return await self._database.run(read)

    async def repeated(self, ref: RunRef, *, raw: bool) -> RepeatedRun:
        """A redacted prompt would not repeat the run, so a secret is either shown or refused."""
        request = request_like(await self._database.run(lambda sql: lifecycle.get(sql, ref.run_id)))
        for name in FREE_TEXT:
            if not raw and self._service.redactor.clean(request.get(name)) != request.get(name):
                raise Conflict(f"The run's {name} holds what looks like a secret. To get it anyway, set raw (--raw).")
        return RepeatedRun(request=request)

    async def own_verdict(self, ref: RunRef) -> Gate:
        """Against the model that the run started from, whether or not it is published."""
        run = await self._record(ref)
        if run.status != "completed" or run.config.eval_split != "test" or run.config.algorithm == "baseline":
            raise Conflict(f"Run {run.run_id} has no test before and after training.")
        if run.files_left:
            raise Conflict("Its episodes were deleted, to make room.")
        return await asyncio.to_thread(verdict, self._artifacts, run, run.config.gate_level)

    async def compare(self, refs: Sequence[RunRef]) -> Comparison:
        records = [await self._record(ref) for ref in refs]
        return await asyncio.to_thread(compare_runs, self._artifacts, records)

    async def model_files(self, ref: RunRef) -> ModelFiles:
        run = await self._record(ref)
        return await asyncio.to_thread(ModelFiles, run, self._artifacts, self._service.redactor)

    async def _publication(self, run: Run) -> PublicationStatus | None:
        if run.status != "completed" or stored_config(run).publish == "none":
            return None
        try:
            state = await call_method(self._service.bus, GET_PUBLICATION, RunRef(run_id=run.run_id), timeout=2)
        except Unavailable:
            return PublicationStatus(status="unknown", reason=f"The {PUBLISHER} does not answer.", event=None)
        return reply_from(state, PublicationStatus)

    async def _record(self, ref: RunRef) -> RunRecord:
        return await self._database.run(lambda sql: views.record(sql, lifecycle.get(sql, ref.run_id)))

    async def _verdict(self, request: GateRequest) -> Gate:
        run = await self._record(RunRef(run_id=request.run_id))
        rival = await self._record(RunRef(run_id=request.rival)) if request.rival else None
        if run.status != "completed" or (rival and rival.status != "completed"):
            raise Conflict("Only completed runs can be judged.")
        for weights in (run.result.model_key if run.result else None, run.checkpoint):
            if weights:
                await asyncio.to_thread(self._artifacts.verify, weights)
        return await asyncio.to_thread(
            verdict, self._artifacts, run, request.level, rival, request.metric, request.rival_name
        )

    async def _release_checkpoints(self, request: RunIds) -> None:
        await self._service.mailbox.transact(lambda tx: lifecycle.release_checkpoints(tx, request.run_ids))
        self._collect_garbage()

    async def _completed_runs(self, query: CompletedRunsQuery) -> list[tuple[str, datetime]]:
        """Only the runs that are to be published."""
        completed = (
            select(runs.c.run_id, runs.c.completed_at, runs.c.config)
            .where(runs.c.status == "completed", runs.c.completed_at > query.after, runs.c.completed_at <= query.until)
            .order_by(runs.c.completed_at)
        )

        def read(sql: Connection) -> list[tuple[str, datetime]]:
            # Not filtered in SQL, because PostgreSQL can't look into JSON that holds a NUL.
            with sql.execute(completed) as rows:
                to_publish = ((row.run_id, row.completed_at) for row in rows if row.config["publish"] != "none")
                return list(islice(to_publish, _MAX_COMPLETED_RUNS))

        return await self._database.run(read)
