"""The worker's loop: claim a run, train it in a thread, and keep the coordinator informed meanwhile."""

import asyncio
import errno
import gc
import logging
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from uuid import uuid4

from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import BaseModel

from evomesh.contracts.events.topics import COORDINATOR, WORKERS, worker_at
from evomesh.contracts.plan import Plan
from evomesh.contracts.workers import (
    OFFERS,
    AgentCall,
    ChatCall,
    ClaimRun,
    Heartbeat,
    Planned,
    PlanQuery,
    Progress,
    Relayed,
    RunAttempt,
    RunLease,
    RunProposal,
    Stop,
    Unfit,
)
from evomesh.core.concurrency import Job, in_thread, wait_at_most
from evomesh.core.errors import Conflict, EvomeshError, NotFound, Unavailable
from evomesh.core.logs import about
from evomesh.core.settings import Settings
from evomesh.core.text import shorten
from evomesh.core.validation import StrictModel
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import Catalog, CatalogListing
from evomesh.infra.messaging.rpc import RpcServer, call
from evomesh.infra.service.process import Process
from evomesh.infra.storage.artifacts import Artifacts, StoreDown
from evomesh.model import hardware
from evomesh.model.base_models import TooBig, default_model
from evomesh.model.loading import describe_model
from evomesh.model.sampling import Diverged
from evomesh.train.planning.preview import preview
from evomesh.train.ranks import ALONE, Ranks
from rl_worker.agent_rollouts import AgentRollouts
from rl_worker.attempt import CheckpointLost, Link, lead
from rl_worker.fit import Fit
from rl_worker.inference_server import InferenceServer
from rl_worker.metrics import WorkerMetrics

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_CLOSING_SECONDS = 2
_WORTH_FINISHING = ("training", "warming", "testing", "collecting")  # phases that end in a record
_LOGGED = ("success_rate", "mean_reward", "validation_success_rate", "loss")


class _Revoked(Exception):
    """The attempt is over: cancelled, or given to another worker."""


class _Link(Link):
    runners: AgentRollouts

    def __init__(self, record: Callable[[Planned | Progress], Awaitable[None]], runners: AgentRollouts) -> None:
        self.revoked, self.runners = threading.Event(), runners
        self.trouble: str | None = None
        self.leaving = False  # the next checkpoint is its last
        self._record, self._loop = record, asyncio.get_running_loop()

    def pulse(self) -> None:
        if self.revoked.is_set():
            raise Unavailable(self.trouble) if self.trouble else _Revoked

    def report(self, report: Planned | Progress) -> None:
        async def record() -> None:
            await self._record(report)

        try:
            asyncio.run_coroutine_threadsafe(record(), self._loop).result()
        except (Conflict, NotFound) as error:
            raise _Revoked from error
        except EvomeshError as error:  # another worker may do better
            raise Unavailable(str(error)) from error
        if self.leaving:
            raise _Revoked


class Worker(Process):
    def __init__(self, settings: Settings, ranks: Ranks = ALONE) -> None:
        super().__init__("worker", settings)
        self._ranks = ranks
        self._id = f"{socket.gethostname()}-{uuid4().hex[:6]}"
        self._default_model = settings.base_model or default_model()
        self._offered = asyncio.Event()
        self._stopping, self._fit = False, Fit(settings)
        self._grant: RunLease | None = None
        self._link: _Link | None = None
        self._idle = asyncio.Event()
        self._responder = RpcServer(WORKERS, self.redactor.clean)
        self._responder.add("offer", StrictModel, self._offer)
        self._responder.add("plan", PlanQuery, self._preview)
        self._previewing = asyncio.Lock()  # each reads its tasks into memory
        self._address, self._showroom = uuid4().hex, InferenceServer(settings)
        self._own_responder = RpcServer(worker_at(self._address), self.redactor.clean)
        self._own_responder.add("answer", AgentCall, self._answer)
        self._own_responder.add("chat", ChatCall, self._showroom.answer)
        self.jobs += [self._work, self._showroom.run]

        self._meter = WorkerMetrics(self.metrics)

    async def prepare(self, client: Client) -> Sequence[Job]:
        async def wake(_: Msg) -> None:
            self._offered.set()

        await client.subscribe(OFFERS, cb=wake)
        await self._responder.subscribe(client)
        await self._own_responder.subscribe(client)
        return []

    async def _answer(self, asked: AgentCall) -> Relayed:
        if self._link is None:
            raise Conflict("The rollout is over.")
        return await self._link.runners.answer(asked)

    async def _offer(self, _: StrictModel) -> CatalogListing:
        return await asyncio.to_thread(Catalog(self.settings).offer)

    async def _preview(self, query: PlanQuery) -> Plan:
        def make() -> Plan:
            artifacts = Artifacts.of(self.settings)
            uploaded = {name: TaskSet.unpack(artifacts.read(key)) for name, key in query.task_sets.items()}
            model = describe_model(self.settings, query.base_model or self._default_model, query.revision, query.recipe)
            return preview(Catalog(self.settings), query.environment, query.recipe, query.given, uploaded, model)

        async with self._previewing:
            return await in_thread(make)

    async def health(self) -> dict[str, Any]:
        return await super().health() | {"device": hardware.device().type, "run_id": self._grant and self._grant.run_id}

    async def stop(self) -> None:
        self._stopping = True
        if (grant := self._grant) and self._link:
            self._link.leaving = True
            if self._link.phase.startswith(_WORTH_FINISHING):
                await wait_at_most(self._idle, self.settings.drain_seconds)
            with suppress(EvomeshError):  # then the lease runs out instead
                attempt = RunAttempt(run_id=grant.run_id, attempt=grant.attempt)
                await call(self.bus, COORDINATOR, "hand_back", attempt, timeout=2)
        if self._link:
            self._link.revoked.set()
            await wait_at_most(self._idle, _CLOSING_SECONDS)  # so that its episodes are closed on their servers

    async def _work(self) -> NoReturn:
        while True:
            self._grant = grant = await self._claim()
            with about(grant.run_id, grant.correlation_id), self._meter.holding():
                log.info("Run %s: attempt %d, from step %d", grant.run_id, grant.attempt, grant.step)
                trouble = await self._attempt(grant)
            if trouble:
                method, reason = trouble
                with suppress(EvomeshError):  # then the lease runs out instead
                    await self._tell(
                        method,
                        Stop(
                            run_id=grant.run_id,
                            attempt=grant.attempt,
                            reason=shorten(self.redactor.clean(reason), 2000),
                        ),
                    )
            self._grant = None
            gc.collect()
            hardware.return_freed_memory()

    async def _claim(self) -> RunLease:
        claim = ClaimRun(
            id=uuid4().hex,
            worker=self._id,
            address=self._address,
            device=hardware.device().type,
            default_model=self._default_model,
            fits=[],
        )
        while True:
            self._offered.clear()
            with suppress(EvomeshError):
                given = None if self._stopping else await call(self.bus, COORDINATOR, "claim", claim)
                claim.fits, claim.unfit = [], None
                if given and "attempt" in given:
                    return RunLease.model_validate(given)
                if given:
                    claim.unfit = await self._obstacle(proposal := RunProposal.model_validate(given))
                    claim.fits = [] if claim.unfit else [proposal.run_id]
                    continue
            await wait_at_most(self._offered, _POLL_SECONDS)

    async def _obstacle(self, proposal: RunProposal) -> Unfit | None:
        try:
            await self._showroom.close()  # its memory counts as free
            unfit = await in_thread(partial(self._fit.obstacle, proposal))
        finally:
            self._showroom.open()
        if unfit:
            unfit.reason = shorten(self.redactor.clean(unfit.reason), 2000)
            with about(proposal.run_id, None):
                log.info("Run %s does not fit here: %s", proposal.run_id, unfit.reason)
        return unfit

    async def _attempt(self, grant: RunLease) -> tuple[str, str] | None:
        """Returns what to tell the coordinator, and why, if the attempt went wrong."""
        link = self._link = _Link(partial(self._record, grant), AgentRollouts(self._tell, grant, self._address))
        self._idle.clear()
        helpers = [asyncio.create_task(work) for work in (self._beat(grant, link), _exchange(link))]
        try:
            await self._showroom.close()
            await in_thread(partial(lead, grant, self.settings, self._ranks, link))
        except _Revoked:
            log.info("Run %s: attempt %d is over", grant.run_id, grant.attempt)
        except CheckpointLost as error:
            return "fall_back", str(error)
        except StoreDown as error:
            is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            return "wait_for_store" if is_full else "stumble", str(error)
        except (Unavailable, TooBig) as error:
            self._fit.known.clear()  # memory may have run short since it was checked
            return "stumble", str(error)
        except EvomeshError as error:
            log.warning("Run %s fails: %s", grant.run_id, error)
            return "diverge" if isinstance(error, Diverged) else "fail", str(error)
        except Exception as error:
            log.exception("Run %s: attempt %d broke", grant.run_id, grant.attempt)
            return "stumble", f"{type(error).__name__}: {error}"
        finally:
            link.revoked.set()
            for helper in helpers:
                helper.cancel()
            self._showroom.open()
            self._idle.set()
        return None

    async def _beat(self, grant: RunLease, link: _Link) -> None:
        while not link.revoked.is_set():
            await asyncio.sleep(min(1, grant.lease_seconds / 4))
            beat = Heartbeat(run_id=grant.run_id, attempt=grant.attempt, worker=self._id, phase=link.phase)
            try:
                await call(self.bus, COORDINATOR, "heartbeat", beat, timeout=grant.lease_seconds / 2)
            except (Conflict, NotFound):
                link.revoked.set()
            except EvomeshError as error:
                log.debug("No heartbeat: %s", error)

    async def _record(self, grant: RunLease, progress: Planned | Progress) -> None:
        if isinstance(progress, Planned):
            await self._tell("planned", progress)
            return
        batch, progress.warnings = progress.batch, self.redactor.clean(progress.warnings)
        await self._tell("complete" if batch.kind == "final" else "progress", progress)
        self._meter.count(batch, "train" if batch.kind == "step" else grant.recipe.eval_split)
        shown = ", ".join(f"{name} {batch.metrics[name]:.3g}" for name in _LOGGED if name in batch.metrics)
        log.info("Run %s: %s %d, %s", progress.run_id, batch.kind, batch.step, shown)

    async def _tell(self, method: str, report: BaseModel) -> Any:
        """Until the coordinator answers. Saying it twice is harmless."""
        while True:
            try:
                return await call(self.bus, COORDINATOR, method, report)
            except Unavailable as error:
                log.warning("%s Trying again.", error)
                await asyncio.sleep(_POLL_SECONDS)


async def _exchange(link: _Link) -> None:
    try:
        await link.runners.serve()
    except Exception as error:  # noqa: BLE001 (the training thread raises it)
        if not isinstance(error, Conflict | NotFound):
            link.trouble = f"Its rollouts could not be exchanged: {error}"
        link.revoked.set()
