"""The runner: it takes rollouts from the queue, runs the agent on each, and reports the results to the coordinator."""

import asyncio
import logging
import secrets
import socket
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn
from uuid import uuid4

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError
from pydantic import ValidationError
from tenacity import AsyncRetrying, retry, retry_if_exception_type, wait_fixed

from evomesh.contracts.method import Method, Reply, Request
from evomesh.contracts.rollouts import (
    ADD_SPANS,
    CLAIM_ROLLOUTS,
    COUNT_TURNS,
    FINISH_ATTEMPT,
    GET_RESOURCES,
    MAX_SPANS,
    RUNNER_HEARTBEAT,
    STREAM,
    AddSpans,
    AgentResult,
    AttemptRef,
    ClaimRollouts,
    FinishAttempt,
    QueuedRollout,
    ResourcesRef,
    RunnerHeartbeat,
    RunnerHeartbeatReply,
    Span,
    endpoint_path,
    queue_of,
)
from evomesh.core.concurrency import AsyncFunction, race
from evomesh.core.errors import Conflict, EvomeshError, NotFound, Unavailable
from evomesh.core.hashing import digest
from evomesh.core.operator_secrets import redactor_for
from evomesh.core.settings import Settings
from evomesh.core.tasks import Resources
from evomesh.core.text import indented, printable, shorten, storable
from evomesh.envs.causes import cause_of
from evomesh.envs.user_errors import describe_error
from evomesh.infra.messaging.bus import NATS_ERRORS, Bus
from evomesh.infra.messaging.pull import Puller
from evomesh.infra.messaging.rpc import call_method
from evomesh.sdk.interface import Context
from evomesh.sdk.proxy import redacting_proxy
from evomesh.sdk.results import AttemptRecorder

log = logging.getLogger(__name__)

Agent = Callable[[Any, Context], Awaitable[Any]]

_RETRY_SECONDS = 0.25
_HAND_BACK_SECONDS = 2
_MAX_CLAIMS = 100  # in one request
_MAX_CACHED_RESOURCES = 100
_MAX_REMEMBERED_WARNINGS = 100


class _Outcome(NamedTuple):
    status: Literal["succeeded", "failed", "cancelled"]
    result: AgentResult
    error: str | None = None


class _HeldAttempt(NamedTuple):
    agent_task: asyncio.Task[_Outcome]
    recorder: AttemptRecorder


class Runner:
    def __init__(
        self,
        name: str,
        agent: Agent,
        url: str,
        settings: Settings,
        concurrency: int,
        register: Callable[[], Awaitable[None]],
        *,
        direct: bool = False,
    ) -> None:
        """`register` declares the agent again, to a coordinator that has lost it. A `direct` agent gets no proxy."""
        self._id = f"{socket.gethostname()}-{uuid4().hex[:6]}"
        self._name = name
        self._agent = agent
        self._url = url.rstrip("/")
        self._register = register
        self._direct = direct
        self._bus = Bus(settings, "runner")
        self._redactor = redactor_for(settings)

        self._free_slots = concurrency
        self._slot_freed = asyncio.Event()
        self._leaving = asyncio.Event()
        self._held: dict[tuple[str, int], _HeldAttempt] = {}  # by rollout id and attempt number
        self._tasks: set[asyncio.Task[None]] = set()
        self._resources: dict[str, dict[str, Any]] = {}  # by version
        self._warnings: set[str] = set()

    async def serve(self, stopping: asyncio.Event, drain: float) -> None:
        """Run until `stopping` is set. Then hand back the attempts that have not ended after `drain` seconds."""
        proxy = nullcontext(self._url) if self._direct else redacting_proxy(self._url, self._redactor)
        try:
            with proxy as endpoint:
                self._endpoint = endpoint
                await race(
                    partial(self._drain_when, stopping, drain),
                    partial(self._bus.run, self._on_connect),
                    self._heartbeat_loop,
                )
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _drain_when(self, stopping: asyncio.Event, seconds: float) -> None:
        await stopping.wait()
        self._leaving.set()
        log.info("Stopping. Attempts that may still end within %g s: %d", seconds, len(self._held))
        await self._wait_for_tasks(seconds)
        for attempt in self._held.values():
            attempt.agent_task.cancel()
        await self._wait_for_tasks(_HAND_BACK_SECONDS)

    # Taking rollouts from the queue

    async def _on_connect(self, client: Client) -> Sequence[AsyncFunction]:
        async def consume_until_leaving() -> None:
            await race(self._leaving.wait, partial(self._consume, client))
            await asyncio.Future()  # keep the connection open for the attempts that are still held

        return [consume_until_leaving]

    async def _consume(self, client: Client) -> NoReturn:
        queue = queue_of(self._name)
        puller = Puller(client, STREAM, queue)
        await puller.subscribe()
        await _wait_for_consumer(client, queue)
        while True:
            while self._free_slots <= 0:
                self._slot_freed.clear()
                await self._slot_freed.wait()
            messages = await puller.fetch(min(self._free_slots, _MAX_CLAIMS))
            self._free_slots -= len(messages)
            self._spawn(self._claim(messages))

    async def _claim(self, messages: list[Msg]) -> None:
        """A message in the queue is only a hint, so ask the coordinator for an attempt at each rollout."""
        rollouts: list[QueuedRollout] = []
        for message in messages:
            with suppress(ValidationError):  # someone else's message
                rollouts.append(QueuedRollout.model_validate_json(message.data))
        api_keys = [secrets.token_hex(24) for _ in rollouts]
        claims = [(rollout.id, digest(api_key)) for rollout, api_key in zip(rollouts, api_keys, strict=True)]

        started = 0
        try:
            numbers = await self._call(CLAIM_ROLLOUTS, ClaimRollouts(runner=self._id, keys=claims))
            for rollout, number, api_key in zip(rollouts, numbers, api_keys, strict=True):
                if number:
                    started += 1
                    self._spawn(self._run_attempt(rollout, number, api_key))
            for message in messages:
                await message.ack()
        except (EvomeshError, *NATS_ERRORS) as error:  # the broker delivers the messages again
            log.debug("Queued rollouts are left unacknowledged: %r", error)
        finally:
            self._release_slots(len(messages) - started)

    # One attempt

    async def _run_attempt(self, rollout: QueuedRollout, number: int, api_key: str) -> None:
        loop = asyncio.get_running_loop()

        def count_turns() -> int:
            """Called from the agent's thread."""
            call = self._call(COUNT_TURNS, AttemptRef(rollout=rollout.id, attempt=number))
            return asyncio.run_coroutine_threadsafe(call, loop).result()

        recorder = AttemptRecorder(count_turns, self._redactor.without_known)
        agent_task = asyncio.create_task(self._run_agent(rollout, number, api_key, recorder))
        self._held[rollout.id, number] = _HeldAttempt(agent_task, recorder)
        try:
            await asyncio.wait([agent_task])
            if agent_task.cancelled():
                outcome = _Outcome("cancelled", AgentResult(), "its runner was stopped")
            else:
                outcome = agent_task.result()
            await self._finish(rollout.id, number, outcome, list(recorder.unsent_batches()))
        except (Conflict, NotFound):
            log.debug("The coordinator had already ended attempt %d of rollout %s", number, rollout.id)
        except EvomeshError as error:
            self._warn_once(f"The coordinator refused a result: {error}")
        finally:
            agent_task.cancel()
            del self._held[rollout.id, number]
            self._release_slots(1)
        if recorder.dropped_spans:
            self._warn_once(f"Spans were left out. An attempt may have {MAX_SPANS:,}, of 64 KiB each.")

    async def _run_agent(
        self, rollout: QueuedRollout, number: int, api_key: str, recorder: AttemptRecorder
    ) -> _Outcome:
        try:
            context = Context(
                recorder,
                base_url=self._endpoint + endpoint_path(rollout.id, number),
                api_key=api_key,
                resources=deepcopy(await self._get_resources(rollout.resources)),
                run_id=rollout.run_id,
                rollout_id=rollout.id,
                attempt=number,
            )
            returned = await self._agent(rollout.task, context)
            return _Outcome("succeeded", recorder.result(returned))
        except Exception as error:  # noqa: BLE001 (whatever an agent raises ends only its attempt)
            message = shorten(storable(self._redactor.clean(describe_error(error))), 1000)
            self._warn_once(f"An attempt failed: {message}", None if isinstance(error, EvomeshError) else error)
            result = recorder.result()
            result.cause = cause_of(error)
            return _Outcome("failed", result, message)

    async def _get_resources(self, version: str) -> Resources:
        if version not in self._resources:
            resources = await self._call(GET_RESOURCES, ResourcesRef(version=version))
            if len(self._resources) > _MAX_CACHED_RESOURCES:
                oldest = next(iter(self._resources))
                del self._resources[oldest]
            self._resources[version] = resources
        return self._resources[version]

    async def _finish(self, rollout_id: str, number: int, outcome: _Outcome, span_batches: list[list[Span]]) -> None:
        """The last batch of spans goes with the result, so most attempts end with a single request."""
        for spans in span_batches[:-1]:
            await self._call(ADD_SPANS, AddSpans(rollout=rollout_id, attempt=number, spans=spans))
        request = FinishAttempt(
            rollout=rollout_id,
            attempt=number,
            spans=span_batches[-1] if span_batches else [],
            status=outcome.status,
            result=outcome.result,
            error=outcome.error,
        )
        await self._call(FINISH_ATTEMPT, request)

    # Heartbeats

    async def _heartbeat_loop(self) -> NoReturn:
        """Heartbeats don't depend on spans, so that a slow tool does not make the runner look dead."""
        with_retries = AsyncRetrying(
            retry=retry_if_exception_type(EvomeshError),
            # Without a connection a try sends nothing, so it can come sooner.
            wait=lambda _: _RETRY_SECONDS if self._bus.problem is None else _RETRY_SECONDS / 5,
        )
        while True:
            reply: RunnerHeartbeatReply = await with_retries(self._send_heartbeat)
            for key in self._held.keys() & set(reply.over):
                self._held[key].agent_task.cancel()
            for (rollout_id, number), attempt in self._held.items():
                if attempt.recorder.has_unsent_spans and not attempt.agent_task.done():
                    self._spawn(self._send_spans(rollout_id, number, attempt.recorder))
            if not reply.known:
                self._warn_once(
                    f"The coordinator on NATS knows no {self._name}. NATS_URL and EVOMESH_URL must be one mesh's."
                )
                with suppress(EvomeshError):
                    await self._register()
            await asyncio.sleep(reply.seconds)

    async def _send_heartbeat(self) -> RunnerHeartbeatReply:
        heartbeat = RunnerHeartbeat(
            runner=self._id, agent=self._name, leaving=self._leaving.is_set(), held=list(self._held)
        )
        return await call_method(self._bus, RUNNER_HEARTBEAT, heartbeat, timeout=2)

    async def _send_spans(self, rollout_id: str, number: int, recorder: AttemptRecorder) -> None:
        """Sent while the attempt runs, so that they outlive its runner. Those that may be lost are sent again."""
        spans = next(recorder.unsent_batches(), None)
        if not spans:
            return
        request = AddSpans(rollout=rollout_id, attempt=number, spans=spans)
        with suppress(EvomeshError):
            counts = await call_method(self._bus, ADD_SPANS, request)
            if not counts.failed:
                recorder.mark_sent(spans)

    # Helpers

    async def _call(self, method: Method[Request, Reply], request: Request) -> Reply:
        """Retried until the coordinator answers. Every request of a runner is idempotent."""
        with_retries = AsyncRetrying(retry=retry_if_exception_type(Unavailable), wait=wait_fixed(_RETRY_SECONDS))
        return await with_retries(call_method, self._bus, method, request)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _wait_for_tasks(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._tasks:
                    await asyncio.wait(self._tasks)

    def _release_slots(self, count: int) -> None:
        self._free_slots += count
        self._slot_freed.set()

    def _warn_once(self, message: str, error: BaseException | None = None) -> None:
        if message in self._warnings:
            return
        if len(self._warnings) >= _MAX_REMEMBERED_WARNINGS:
            self._warnings.clear()
        self._warnings.add(message)
        trace = ""
        if error:
            trace = indented(self._redactor.clean("".join(traceback.format_exception(error))))
        log.warning("%s%s", printable(message), trace)


@retry(retry=retry_if_exception_type(NotFoundError), wait=wait_fixed(_RETRY_SECONDS / 2))
async def _wait_for_consumer(client: Client, queue: str) -> None:
    """The coordinator creates the consumer once it knows the agent. A pull before that would waste seconds."""
    await client.jetstream().consumer_info(STREAM, queue)
