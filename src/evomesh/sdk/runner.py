"""The runner: it takes rollouts from the queue, has the agent play each, and reports how that went."""

import asyncio
import logging
import secrets
import socket
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn
from uuid import uuid4

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError
from pydantic import BaseModel, ValidationError

from evomesh.contracts.events.topics import COORDINATOR
from evomesh.contracts.rollouts import (
    MAX_PAYLOAD_BYTES,
    MAX_SPANS,
    STREAM,
    AddSpans,
    AttemptRef,
    ClaimRollouts,
    FinishAttempt,
    QueuedRollout,
    ResourcesRef,
    RunnerHeartbeat,
    RunnerHeartbeatReply,
    endpoint_path,
    queue_of,
)
from evomesh.core.batching import batched
from evomesh.core.concurrency import Job, race
from evomesh.core.errors import Conflict, EvomeshError, NotFound, Unavailable
from evomesh.core.hashing import digest
from evomesh.core.operator_secrets import redactor_for
from evomesh.core.settings import Settings
from evomesh.core.text import indented, printable, shorten, storable
from evomesh.envs.causes import cause_of
from evomesh.envs.user_errors import blame
from evomesh.infra.messaging.bus import NATS_ERRORS, Bus
from evomesh.infra.messaging.pull import Puller
from evomesh.infra.messaging.rpc import call
from evomesh.sdk.interface import Context
from evomesh.sdk.proxy import proxy_for
from evomesh.sdk.results import AttemptRecorder

log = logging.getLogger(__name__)

Agent = Callable[[Any, Context], Awaitable[Any]]

_RETRY_SECONDS, _PARTING_SECONDS = 0.25, 2
_REMEMBERED = 100  # versions of resources, and errors that were logged


async def _exists(client: Client, consumer: str) -> bool:
    """The coordinator makes it once it has heard of us."""
    try:
        await client.jetstream().consumer_info(STREAM, consumer)
    except NotFoundError:
        return False
    return True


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
        self._direct = direct
        self._name, self._agent, self._url, self._register = name, agent, url.rstrip("/"), register
        self._id = f"{socket.gethostname()}-{uuid4().hex[:6]}"
        self._bus, self._free, self._freed = Bus(settings, "runner"), concurrency, asyncio.Event()
        self._redactor = redactor_for(settings)
        self._clean = self._redactor.clean
        self._leaving = asyncio.Event()
        self._held: dict[tuple[str, int], tuple[asyncio.Task[Any], AttemptRecorder]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._resources: dict[str, dict[str, Any]] = {}
        self._logged: set[str] = set()

    async def serve(self, stopping: asyncio.Event, drain: float) -> None:
        """Once `stopping` is set it takes no more, and hands back what has not ended after `drain` seconds."""

        async def until_drained() -> None:
            await stopping.wait()
            self._leaving.set()
            log.info("Stopping. Attempts that may still end within %g s: %d", drain, len(self._held))
            await self._settled(drain)
            for playing, _ in self._held.values():
                playing.cancel()
            await self._settled(_PARTING_SECONDS)

        try:
            with nullcontext(self._url) if self._direct else proxy_for(self._url, self._redactor) as self._endpoint:
                await race(until_drained, partial(self._bus.run, self._prepare), self._beat)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _settled(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._tasks:
                    await asyncio.wait(self._tasks)

    async def _prepare(self, client: Client) -> Sequence[Job]:
        async def take() -> None:
            await race(self._leaving.wait, partial(self._take, client))
            await asyncio.Future()  # the connection stays, for what is still held

        return [take]

    async def _take(self, client: Client) -> NoReturn:
        puller = Puller(client, STREAM, queue_of(self._name))
        await puller.subscribe()
        while not await _exists(client, queue_of(self._name)):  # a pull from none would wait in vain for seconds
            await asyncio.sleep(_RETRY_SECONDS / 2)
        while True:
            while self._free <= 0:
                self._freed.clear()
                await self._freed.wait()
            offers = await puller.fetch(min(self._free, 100))
            self._free -= len(offers)
            self._spawn(self._claim(offers))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _vacate(self, seats: int) -> None:
        self._free += seats
        self._freed.set()

    async def _claim(self, messages: list[Msg]) -> None:
        offers, started = list[QueuedRollout](), 0
        for message in messages:
            with suppress(ValidationError):  # someone else's message
                offers.append(QueuedRollout.model_validate_json(message.data))
        keys = [secrets.token_hex(24) for _ in offers]
        claims = ClaimRollouts(
            runner=self._id, keys=[(one.id, digest(key)) for one, key in zip(offers, keys, strict=True)]
        )
        try:
            for offer, key, number in zip(offers, keys, await self._ask("claim_rollouts", claims), strict=True):
                if number:
                    started += 1
                    self._spawn(self._attempt(offer, number, key))
            for message in messages:
                await message.ack()
        except (EvomeshError, *NATS_ERRORS) as error:  # the broker offers them again
            log.debug("Offers are left unacknowledged: %r", error)
        finally:
            self._vacate(len(messages) - started)

    async def _attempt(self, offer: QueuedRollout, number: int, key: str) -> None:
        ref, loop = {"rollout": offer.id, "attempt": number}, asyncio.get_running_loop()

        def count_turns() -> int:
            asking = self._ask("turns", AttemptRef.model_validate(ref))
            return int(asyncio.run_coroutine_threadsafe(asking, loop).result())

        takings = AttemptRecorder(count_turns, self._redactor.without_known)
        playing = asyncio.create_task(self._play(offer, number, key, takings))
        self._held[offer.id, number] = playing, takings
        try:
            await asyncio.wait([playing])
            left = {"status": "cancelled", "error": "its runner was stopped", "result": {}}
            ending = left if playing.cancelled() else playing.result()
            *earlier, last = list(batched(takings.unsent[:], MAX_SPANS, lambda span: span[1], MAX_PAYLOAD_BYTES)) or [
                []
            ]
            for batch in earlier:
                await self._ask("add_spans", AddSpans.model_validate(ref | {"spans": [span for span, _ in batch]}))
            await self._ask(
                "finish", FinishAttempt.model_validate(ref | ending | {"spans": [span for span, _ in last]})
            )
        except (Conflict, NotFound):
            log.debug("Attempt %d of rollout %s was over before it ended here", number, offer.id)
        except EvomeshError as error:
            self._log_once(f"The coordinator refused a result: {error}")
        finally:
            playing.cancel()
            del self._held[offer.id, number]
            self._vacate(1)
        if takings.dropped:
            self._log_once(f"Spans were left out. An attempt may have {MAX_SPANS:,}, of 64 KiB each.")

    async def _play(self, offer: QueuedRollout, number: int, key: str, takings: AttemptRecorder) -> dict[str, Any]:
        try:
            context = Context(
                takings,
                base_url=self._endpoint + endpoint_path(offer.id, number),
                api_key=key,
                resources=deepcopy(await self._resources_of(offer.resources)),
                run_id=offer.run_id,
                rollout_id=offer.id,
                attempt=number,
            )
            result = takings.result(await self._agent(offer.task, context))
        except Exception as error:  # noqa: BLE001 (whatever an agent raises ends its attempt alone)
            words = shorten(storable(self._clean(blame(error))), 1000)
            self._log_once(f"An attempt failed: {words}", None if isinstance(error, EvomeshError) else error)
            result = takings.result()
            result.cause = cause_of(error)
            return {"status": "failed", "error": words, "result": result}
        return {"status": "succeeded", "error": None, "result": result}

    async def _resources_of(self, version: str) -> dict[str, Any]:
        if version not in self._resources:
            found = await self._ask("resources", ResourcesRef(version=version))
            self._resources = dict(list(self._resources.items())[-_REMEMBERED:]) | {version: found}
        return self._resources[version]

    async def _beat(self) -> NoReturn:
        """Apart from spans, so that a slow tool does not look like death."""
        while True:
            beat = RunnerHeartbeat(
                runner=self._id, agent=self._name, leaving=self._leaving.is_set(), held=list(self._held)
            )
            try:
                answer = RunnerHeartbeatReply.model_validate(
                    await call(self._bus, COORDINATOR, "runner_beat", beat, timeout=2)
                )
            except EvomeshError:
                await asyncio.sleep(_RETRY_SECONDS if self._bus.problem is None else _RETRY_SECONDS / 5)
                continue
            for key in self._held.keys() & set(answer.over):
                self._held[key][0].cancel()
            for key, (playing, takings) in self._held.items():
                if takings.unsent and not playing.done():
                    self._spawn(self._send_spans(key, takings))
            if not answer.known:
                self._log_once(
                    f"The coordinator on NATS knows no {self._name}. NATS_URL and EVOMESH_URL must be one mesh's."
                )
                with suppress(EvomeshError):
                    await self._register()
            await asyncio.sleep(answer.seconds)

    async def _send_spans(self, key: tuple[str, int], takings: AttemptRecorder) -> None:
        """While the attempt runs, so that they outlive its runner. What may not have arrived is sent again."""
        batch = next(batched(takings.unsent[:], MAX_SPANS, lambda span: span[1], MAX_PAYLOAD_BYTES), [])
        request = AddSpans(rollout=key[0], attempt=key[1], spans=[span for span, _ in batch])
        with suppress(EvomeshError):
            if (
                not (await call(self._bus, COORDINATOR, "add_spans", request))["failed"]
                and takings.unsent[: len(batch)] == batch
            ):
                del takings.unsent[: len(batch)]

    async def _ask(self, method: str, request: BaseModel) -> Any:
        """Until the coordinator answers. Each of these is harmless when asked twice."""
        while True:
            try:
                return await call(self._bus, COORDINATOR, method, request)
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)

    def _log_once(self, words: str, error: BaseException | None = None) -> None:
        if words not in self._logged:
            self._logged = self._logged | {words} if len(self._logged) < _REMEMBERED else {words}
            trace = indented(self._clean("".join(traceback.format_exception(error)))) if error else ""
            log.warning("%s%s", printable(words), trace)
