"""Answering the coordinator's calls. Until the first one, the process has not even imported torch."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn
from uuid import uuid4

from nats.aio.client import Client
from nats.aio.msg import Msg

from evomesh.contracts.events.topics import INFERENCE, inference_at
from evomesh.contracts.serving import ANSWER_CHAT, CANCEL_CHAT_SUBJECT, ChatCall, ServerReply
from evomesh.core.completions import ChatError, ChatRequestError, Completion
from evomesh.core.concurrency import AsyncFunction, in_thread
from evomesh.core.errors import Unavailable
from evomesh.core.settings import Settings
from evomesh.infra.messaging.chat_calls import poll_completion
from evomesh.infra.messaging.deltas import delta_sender
from evomesh.infra.messaging.rpc import RpcServer
from evomesh.infra.service.process import Process
from inference_server.metrics import ServingMetrics

if TYPE_CHECKING:
    from inference_server.runtime import Runtime

_FORGET_CALL_AFTER_SECONDS = 15  # without a poll: the coordinator has its answer, or has gone
_UPKEEP_SECONDS = 1


@dataclass
class _Call:
    completion: asyncio.Task[Completion]
    polled_at: float = field(default_factory=time.monotonic)


class InferenceServer(Process):
    def __init__(self, settings: Settings) -> None:
        super().__init__(INFERENCE, settings)
        self._address = uuid4().hex
        self._calls: dict[str, _Call] = {}
        self._open: set[asyncio.Task[Completion]] = set()
        self._is_stopping = False
        self._runtime: Runtime | None = None
        self._importing = asyncio.Lock()
        self._serving_metrics = ServingMetrics(self.metrics, self._count_models, self._count_bases)

        # Any server may take a new call, and is then polled at its own address.
        self._rpcs = [RpcServer(name, self.redactor.clean) for name in (INFERENCE, inference_at(self._address))]
        for rpc in self._rpcs:
            rpc.handle(ANSWER_CHAT, self._answer)
        self.jobs.append(self._upkeep)

    async def prepare(self, client: Client) -> Sequence[AsyncFunction]:
        await client.subscribe(CANCEL_CHAT_SUBJECT, cb=self._on_cancel)
        for rpc in self._rpcs:
            await rpc.subscribe(client)
        return []

    async def health(self) -> dict[str, Any]:
        return await super().health() | {"models": self._count_models()}

    async def stop(self) -> None:
        """Drain: finish the replies under way if that is soon enough. The coordinator takes the rest elsewhere."""
        self._is_stopping = True
        if self._open:
            await asyncio.wait(self._open, timeout=self.settings.drain_seconds)
        for completion in self._open:
            completion.cancel()
        if self._runtime:
            self._runtime.close()

    async def _answer(self, call: ChatCall) -> ServerReply:
        if call.id not in self._calls:
            if self._is_stopping:
                raise Unavailable("The inference server is stopping.")
            if len(self._open) >= self.settings.serving_queue:
                return self._refuse_for_full_queue()
            completion = asyncio.create_task(self._complete(call))
            self._open.add(completion)
            completion.add_done_callback(self._on_done)
            self._calls[call.id] = _Call(completion)
        self._calls[call.id].polled_at = time.monotonic()
        reply = await poll_completion(self._calls[call.id].completion)
        if reply.refusal:
            reply.refusal.message = self.redactor.clean(reply.refusal.message)
        return ServerReply(answer=reply.answer, refusal=reply.refusal, address=self._address)

    def _refuse_for_full_queue(self) -> ServerReply:
        self._serving_metrics.requests.labels("refused").inc()
        message = (
            f"The inference server has {len(self._open)} requests already (EVOMESH_SERVING_QUEUE). Try again soon."
        )
        return ServerReply(refusal=ChatError(message=message, status=429, code="queue_full"), address=self._address)

    async def _complete(self, call: ChatCall) -> Completion:
        if call.stream:
            call.request.on_delta = delta_sender(self.bus, call.id)
        with self._serving_metrics.timing() as timer:
            runtime = await self._started_runtime()
            completion = await runtime.complete(call, timer.note_token)
        self._serving_metrics.tokens.labels("prompt").inc(completion.prompt_tokens)
        return completion

    def _on_done(self, completion: asyncio.Task[Completion]) -> None:
        self._open.remove(completion)
        if completion.cancelled():
            outcome = "cancelled"
        else:
            error = completion.exception()
            is_refusal = isinstance(error, ChatRequestError) and error.refusal.status < 500
            outcome = "completed" if error is None else "refused" if is_refusal else "failed"
        self._serving_metrics.requests.labels(outcome).inc()

    async def _on_cancel(self, message: Msg) -> None:
        self._forget(message.data.decode(errors="replace"))

    def _forget(self, call_id: str) -> None:
        call = self._calls.pop(call_id, None)
        if call:
            call.completion.cancel()

    async def _started_runtime(self) -> "Runtime":
        async with self._importing:
            if self._runtime is None:
                module = await in_thread(lambda: import_module("inference_server.runtime"))
                self._runtime = module.Runtime(self.settings)
        return self._runtime

    async def _upkeep(self) -> NoReturn:
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            cutoff = time.monotonic() - _FORGET_CALL_AFTER_SECONDS
            for call_id in [call_id for call_id, call in self._calls.items() if call.polled_at < cutoff]:
                self._forget(call_id)
            if self._runtime:
                self._runtime.unload_idle()

    def _count_models(self) -> int:
        return len(self._runtime.models) if self._runtime else 0

    def _count_bases(self) -> int:
        return len({model.base for model in self._runtime.models}) if self._runtime else 0
