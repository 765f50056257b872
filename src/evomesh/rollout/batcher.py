"""Answering concurrent calls with a local model, in batches.

The callers are coroutines on the episode thread. `_RequestBatcher` gathers their requests there, and hands each batch
to the training thread, which calls the sampler. That is the only hand-over between threads.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from evomesh.chat.openai_requests import sampling_parameters
from evomesh.core.completions import ChatRequest, Completion
from evomesh.model.policy import Policy
from evomesh.model.sampler import TokenSampler, decode_completion, encode_request
from evomesh.model.sampling import SamplingParams, Turn
from evomesh.rollout.callers import Caller
from evomesh.rollout.event_loop import POLL_SECONDS, EventLoopThread, wait_for_all

_FILL_SECONDS = 0.02  # how long the model waits for slow environments, to fill its batch
# Calls from agents trickle in, so the model waits until they pause, but not for ever.
_PAUSE_SECONDS = 0.05
_MAX_PAUSES = 10


def run_with_sampler(
    policy: Policy,
    callers: list[Caller],
    loop: EventLoopThread,
    temperature: float,
    max_new_tokens: int,
    check_cancelled: Callable[[], None],
    *,
    calls_trickle: bool = False,
    sampler: TokenSampler | None = None,
) -> set[str]:
    """Returns the names of the requests' parameters that did not apply."""
    sampling = SamplingParams(temperature, max_new_tokens, policy.chat.stop_ids)
    batcher = _RequestBatcher(policy, sampling, loop, calls_trickle=calls_trickle)
    with loop.running(batcher.run(callers)) as outcome:
        outcome.add_done_callback(lambda _: batcher.batches.put(None))
        try:
            while not outcome.done():
                check_cancelled()
                loop.raise_if_stuck()
                batch = batcher.next_batch()
                if batch:
                    # A result's last bits depend on its batch, so only batches that recur may reach the update.
                    keep = batch.is_reproducible and temperature > 0
                    (sampler or policy.sampler).sample(batch.turns, sampling, check_cancelled, keep=keep)
                    batch.sampled.set_result(None)
        finally:
            policy.sampler.release_memory()
    outcome.result()
    return batcher.ignored


@dataclass
class _PendingRequest:
    seed: str
    turn: Turn
    sampled: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _TurnBatch:
    turns: list[Turn]
    is_reproducible: bool  # which turns it holds does not depend on timing
    sampled: Future[None] = field(default_factory=Future)


class _RequestBatcher:
    """A `ChatModel` that holds requests back until every caller waits, or until waiting any longer does not pay."""

    def __init__(self, policy: Policy, sampling: SamplingParams, loop: EventLoopThread, *, calls_trickle: bool) -> None:
        self.batches: SimpleQueue[_TurnBatch | None] = SimpleQueue()  # None only wakes the training thread
        self._policy = policy
        self._sampling = sampling
        self._loop = loop
        self.ignored: set[str] = set()
        self._fill_seconds = _PAUSE_SECONDS if calls_trickle else _FILL_SECONDS
        self._fill_rounds = _MAX_PAUSES if calls_trickle else 1
        self._active_callers = 0
        self._pending: list[_PendingRequest] = []
        self._changed = asyncio.Event()

    def next_batch(self) -> _TurnBatch | None:
        """For the training thread. None if no batch comes soon."""
        try:
            return self.batches.get(timeout=POLL_SECONDS)
        except Empty:
            return None

    async def run(self, callers: list[Caller]) -> None:
        waits_before = self._loop.waits
        self._active_callers = len(callers)
        tasks = [asyncio.create_task(self._run_caller(caller)) for caller in callers]
        try:
            with self._loop.interruptible():
                while await self._fill_batch():
                    requests = sorted(self._pending, key=lambda request: request.seed)
                    self._pending = []
                    # Until an environment has had to wait, the batches don't depend on timing.
                    is_reproducible = self._loop.waits == waits_before
                    turns = [request.turn for request in requests]
                    await self._hand_to_training_thread(_TurnBatch(turns, is_reproducible))
                    for request in requests:
                        request.sampled.set()
        finally:
            await wait_for_all(tasks)

    async def _run_caller(self, caller: Caller) -> None:
        try:
            await caller(self._complete)
        finally:
            self._active_callers -= 1
            self._changed.set()

    async def _complete(self, request: ChatRequest, seed: str) -> Completion:
        self.ignored |= sampling_parameters(request)
        pending = _PendingRequest(seed, encode_request(self._policy, request, seed, self._sampling))
        self._pending.append(pending)
        self._changed.set()
        await pending.sampled.wait()
        return decode_completion(self._policy, request, pending.turn, self._sampling)

    async def _hand_to_training_thread(self, batch: _TurnBatch) -> None:
        batch.sampled.set_running_or_notify_cancel()  # so that an interruption here can't cancel it under the sampler
        self.batches.put(batch)
        await asyncio.wrap_future(batch.sampled)

    async def _fill_batch(self) -> bool:
        """Returns False once every caller is done."""
        await self._until(lambda: bool(self._pending) or not self._active_callers)
        for _ in range(self._fill_rounds):
            before = len(self._pending)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._fill_seconds):
                    await self._until(lambda: len(self._pending) >= self._active_callers)
            if len(self._pending) == before:
                break
        return self._active_callers > 0

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
