"""The worker's loop: claim a run, train it on the training thread, and keep the coordinator informed meanwhile."""

import asyncio
import errno
import gc
import logging
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from uuid import uuid4

from nats.aio.client import Client
from nats.aio.msg import Msg

from evomesh.contracts.environments import GET_CATALOG, CatalogListing
from evomesh.contracts.events.topics import WORKERS, worker_at
from evomesh.contracts.method import Method
from evomesh.contracts.plan import Plan
from evomesh.contracts.workers import (
    ANSWER_AGENT,
    CLAIM_RUN,
    COMPLETE_RUN,
    FAIL_RUN,
    PREVIEW_PLAN,
    RELEASE_LEASE,
    RENEW_LEASE,
    REPORT_DIVERGENCE,
    REPORT_FULL_STORE,
    REPORT_LOST_CHECKPOINT,
    REPORT_PLAN,
    REPORT_PROGRESS,
    REPORT_RETRYABLE_FAILURE,
    WAKE_WORKERS_SUBJECT,
    AgentCall,
    ChatReply,
    ClaimRun,
    FailureReport,
    Heartbeat,
    PlanQuery,
    PlanReport,
    ProgressReport,
    RunAttempt,
    RunLease,
    RunProposal,
    Unfit,
)
from evomesh.core.concurrency import AsyncFunction, in_thread, wait_at_most
from evomesh.core.errors import Conflict, EvomeshError, NotFound, Unavailable
from evomesh.core.logs import log_context
from evomesh.core.settings import Settings
from evomesh.core.text import shorten
from evomesh.core.validation import StrictModel
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import Catalog
from evomesh.infra.messaging.rpc import RpcServer, call_method
from evomesh.infra.service.process import Process
from evomesh.infra.storage.artifacts import Artifacts, StoreDown
from evomesh.model import hardware
from evomesh.model.base_models import default_model
from evomesh.model.checks import ModelTooLarge
from evomesh.model.loading import describe_model
from evomesh.model.ranks import ALONE, Ranks
from evomesh.model.sampling import Diverged
from evomesh.train.planning.preview import preview_plan
from rl_worker.agent_rollouts import AgentRollouts
from rl_worker.attempt import CheckpointLost, CoordinatorLink, run_as_leader
from rl_worker.calls import ROLLOUT_OVER, call_until_answered
from rl_worker.fit import FitChecker
from rl_worker.imports import logs_environment
from rl_worker.metrics import WorkerMetrics

log = logging.getLogger(__name__)

_CLAIM_SECONDS = 1
_CLOSING_SECONDS = 2  # for a revoked attempt to close its episodes on their servers
_MAX_REASON_CHARACTERS = 2000
_PHASES_WORTH_FINISHING = ("training", "warming", "testing", "collecting")  # they end in a recorded batch
_LOGGED_METRICS = ("success_rate", "mean_reward", "validation_success_rate", "loss")


class _Revoked(Exception):
    """The attempt is over: cancelled, or given to another worker."""


@dataclass(frozen=True)
class _Failure:
    """How to tell the coordinator of an attempt that went wrong."""

    method: Method[FailureReport, None]
    reason: str


class _LeaderLink(CoordinatorLink):
    """Hands the training thread's reports over to the worker's event loop."""

    runners: AgentRollouts

    def __init__(
        self, send: Callable[[PlanReport | ProgressReport], Coroutine[Any, Any, None]], runners: AgentRollouts
    ) -> None:
        self.runners = runners
        self.revoked = threading.Event()
        self.error: str | None = None  # why it was revoked, unless the coordinator did that
        self.is_draining = False  # the next checkpoint is the attempt's last
        self._send = send
        self._worker_loop = asyncio.get_running_loop()

    def check_cancelled(self) -> None:
        if self.revoked.is_set():
            raise Unavailable(self.error) if self.error else _Revoked

    def report(self, report: PlanReport | ProgressReport) -> None:
        try:
            asyncio.run_coroutine_threadsafe(self._send(report), self._worker_loop).result()
        except (Conflict, NotFound) as error:
            raise _Revoked from error
        except EvomeshError as error:  # another worker may do better
            raise Unavailable(str(error)) from error
        if self.is_draining:
            raise _Revoked


class Worker(Process):
    def __init__(self, settings: Settings, ranks: Ranks = ALONE) -> None:
        super().__init__("worker", settings)
        self._ranks = ranks
        self._id = f"{socket.gethostname()}-{uuid4().hex[:6]}"
        self._address = uuid4().hex
        self._default_model = settings.base_model or default_model()
        self._fit = FitChecker(settings)
        self._worker_metrics = WorkerMetrics(self.metrics)

        self._lease: RunLease | None = None
        self._link: _LeaderLink | None = None
        self._stopping = False
        self._run_offered = asyncio.Event()
        self._attempt_ended = asyncio.Event()
        self._previewing = asyncio.Lock()  # each preview reads its tasks into memory

        self._shared_rpc = RpcServer(WORKERS, self.redactor.clean)  # any worker may answer these
        self._shared_rpc.handle(GET_CATALOG, self._list_catalog)
        self._shared_rpc.handle(PREVIEW_PLAN, self._preview_plan)
        self._own_rpc = RpcServer(worker_at(self._address), self.redactor.clean)
        self._own_rpc.handle(ANSWER_AGENT, self._answer_agent)
        self.jobs.append(self._work)

    async def prepare(self, client: Client) -> Sequence[AsyncFunction]:
        async def wake(_: Msg) -> None:
            self._run_offered.set()

        await client.subscribe(WAKE_WORKERS_SUBJECT, cb=wake)
        await self._shared_rpc.subscribe(client)
        await self._own_rpc.subscribe(client)
        return []

    async def health(self) -> dict[str, Any]:
        run_id = self._lease.run_id if self._lease else None
        return await super().health() | {"device": hardware.device().type, "run_id": run_id}

    async def stop(self) -> None:
        """Drain: finish the batch under way if that is soon enough, and release the lease."""
        self._stopping = True
        lease = self._lease
        if lease and self._link:
            self._link.is_draining = True
            if self._link.phase.startswith(_PHASES_WORTH_FINISHING):
                await wait_at_most(self._attempt_ended, self.settings.drain_seconds)
            with suppress(EvomeshError):  # then the lease expires instead
                attempt = RunAttempt(run_id=lease.run_id, attempt=lease.attempt)
                await call_method(self.bus, RELEASE_LEASE, attempt, timeout=2)
        if self._link:
            self._link.revoked.set()
            await wait_at_most(self._attempt_ended, _CLOSING_SECONDS)

    async def _work(self) -> NoReturn:
        while True:
            lease = await self._claim()
            self._lease = lease
            with log_context(lease.run_id, lease.correlation_id), self._worker_metrics.holding_run():
                log.info("Run %s: attempt %d, from step %d", lease.run_id, lease.attempt, lease.step)
                failure = await self._run_attempt(lease)
            if failure:
                stop = FailureReport(run_id=lease.run_id, attempt=lease.attempt, reason=self._redacted(failure.reason))
                with suppress(EvomeshError):  # then the lease expires instead
                    await call_until_answered(self.bus, failure.method, stop)
            self._lease = None
            gc.collect()
            hardware.return_freed_memory()

    async def _claim(self) -> RunLease:
        """The coordinator first proposes a run. The next claim says whether it fits, and gets its lease if so."""
        claim = ClaimRun(
            id=uuid4().hex,
            worker=self._id,
            device=hardware.device().type,
            default_model=self._default_model,
            fits=[],
        )
        while True:
            self._run_offered.clear()
            with suppress(EvomeshError):
                reply = None if self._stopping else await call_method(self.bus, CLAIM_RUN, claim)
                claim.fits = []
                claim.unfit = None
                if isinstance(reply, RunLease):
                    return reply
                if isinstance(reply, RunProposal):
                    claim.unfit = await self._check_fit(reply)
                    claim.fits = [] if claim.unfit else [reply.run_id]
                    continue
            await wait_at_most(self._run_offered, _CLAIM_SECONDS)

    async def _check_fit(self, proposal: RunProposal) -> Unfit | None:
        unfit = await in_thread(partial(self._fit.check, proposal))
        if unfit:
            unfit.reason = self._redacted(unfit.reason)
            with log_context(proposal.run_id, None):
                log.info("Run %s does not fit here: %s", proposal.run_id, unfit.reason)
        return unfit

    async def _run_attempt(self, lease: RunLease) -> _Failure | None:
        link = _LeaderLink(partial(self._send_report, lease), AgentRollouts(self.bus, lease, self._address))
        self._link = link
        self._attempt_ended.clear()
        heartbeats = asyncio.create_task(self._send_heartbeats(lease, link))
        rollouts = asyncio.create_task(_exchange_rollouts(link))
        try:
            await in_thread(partial(run_as_leader, lease, self.settings, self._ranks, link))
        except _Revoked:
            log.info("Run %s: attempt %d is over", lease.run_id, lease.attempt)
        except CheckpointLost as error:
            return _Failure(REPORT_LOST_CHECKPOINT, str(error))
        except StoreDown as error:
            is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            return _Failure(REPORT_FULL_STORE if is_full else REPORT_RETRYABLE_FAILURE, str(error))
        except (Unavailable, ModelTooLarge) as error:
            self._fit.clear_cache()  # memory may have run short since it was checked
            return _Failure(REPORT_RETRYABLE_FAILURE, str(error))
        except EvomeshError as error:
            log.warning("Run %s fails: %s", lease.run_id, error)
            return _Failure(REPORT_DIVERGENCE if isinstance(error, Diverged) else FAIL_RUN, str(error))
        except Exception as error:
            log.exception("Run %s: attempt %d broke", lease.run_id, lease.attempt)
            return _Failure(REPORT_RETRYABLE_FAILURE, f"{type(error).__name__}: {error}")
        finally:
            link.revoked.set()
            heartbeats.cancel()
            rollouts.cancel()
            self._attempt_ended.set()
        return None

    async def _send_heartbeats(self, lease: RunLease, link: _LeaderLink) -> None:
        while not link.revoked.is_set():
            await asyncio.sleep(min(1, lease.lease_seconds / 4))
            heartbeat = Heartbeat(run_id=lease.run_id, attempt=lease.attempt, worker=self._id, phase=link.phase)
            try:
                await call_method(self.bus, RENEW_LEASE, heartbeat, timeout=lease.lease_seconds / 2)
            except (Conflict, NotFound):
                link.revoked.set()
            except EvomeshError as error:
                log.debug("No heartbeat: %s", error)

    async def _send_report(self, lease: RunLease, report: PlanReport | ProgressReport) -> None:
        if isinstance(report, PlanReport):
            await call_until_answered(self.bus, REPORT_PLAN, report)
            return
        batch = report.batch
        report.warnings = self.redactor.clean(report.warnings)
        await call_until_answered(self.bus, COMPLETE_RUN if batch.kind == "final" else REPORT_PROGRESS, report)
        self._worker_metrics.count(batch, "train" if batch.kind == "step" else lease.config.eval_split)
        shown = ", ".join(f"{name} {batch.metrics[name]:.3g}" for name in _LOGGED_METRICS if name in batch.metrics)
        log.info("Run %s: %s %d, %s", report.run_id, batch.kind, batch.step, shown)

    def _redacted(self, reason: str) -> str:
        return shorten(self.redactor.clean(reason), _MAX_REASON_CHARACTERS)

    async def _answer_agent(self, call: AgentCall) -> ChatReply:
        if self._link is None:
            raise Conflict(ROLLOUT_OVER)
        return await self._link.runners.answer(call)

    async def _list_catalog(self, _: StrictModel) -> CatalogListing:
        return await asyncio.to_thread(Catalog(self.settings).listing)

    async def _preview_plan(self, query: PlanQuery) -> Plan:
        def make_plan() -> Plan:
            artifacts = Artifacts.of(self.settings)
            task_sets = {name: TaskSet.unpack(artifacts.read(key)) for name, key in query.task_sets.items()}
            base_model = query.base_model or self._default_model
            profile = describe_model(self.settings, base_model, query.revision, query.config)
            logs = logs_environment(query.logs, self.settings, query.config, query.given) if query.logs else None
            return preview_plan(
                Catalog(self.settings), query.environment, query.config, query.given, task_sets, profile, logs
            )

        async with self._previewing:
            return await in_thread(make_plan)


async def _exchange_rollouts(link: _LeaderLink) -> None:
    try:
        await link.runners.exchange()
    except Exception as error:  # noqa: BLE001 (the training thread raises it)
        if not isinstance(error, Conflict | NotFound):
            link.error = f"Its rollouts could not be exchanged: {error}"
        link.revoked.set()
