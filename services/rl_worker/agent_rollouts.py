"""The worker's side of rollouts: it queues them, answers their calls to the model, and collects their outcomes.

NATS is on the worker's event loop, and episodes are on the episode thread's. So a rollout is handed over to the
worker's loop (`run`), and each of its calls to the model is handed back (`answer`).
"""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NoReturn, TypeVar
from uuid import uuid4

from pydantic_core import to_json

from evomesh.contracts.rollouts import MAX_PAYLOAD_BYTES, RolloutOutcome, RolloutSettings, RolloutTask
from evomesh.contracts.workers import (
    COLLECT_ROLLOUTS,
    ENQUEUE_ROLLOUTS,
    GET_SPANS,
    AgentCall,
    ChatReply,
    CollectRollouts,
    EnqueueRollouts,
    RunAttempt,
    SpansPage,
)
from evomesh.core.batching import batched
from evomesh.core.completions import Completion
from evomesh.core.concurrency import race
from evomesh.core.errors import Conflict, Fault
from evomesh.envs.agent_env import AnswerCall
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.chat_calls import poll_completion
from evomesh.infra.messaging.deltas import delta_sender
from rl_worker.calls import ROLLOUT_OVER, call_until_answered

T = TypeVar("T")

_MAX_ROLLOUTS_PER_REQUEST = 500


@dataclass
class _OpenRollout:
    answer: AnswerCall
    episode_loop: asyncio.AbstractEventLoop  # where `answer` must run
    outcome: asyncio.Future[RolloutOutcome]
    calls: dict[str, asyncio.Future[Completion]] = field(default_factory=dict)


class AgentRollouts:
    """The `Runners` of one attempt at a run. All but `run` is called on the worker's event loop."""

    def __init__(self, bus: Bus, attempt: RunAttempt, address: str) -> None:
        self._bus = bus
        self._run_id = attempt.run_id
        self._attempt = attempt.attempt
        self._address = address
        self._worker_loop = asyncio.get_running_loop()
        self._open: dict[str, _OpenRollout] = {}
        self._unsent: list[tuple[RolloutSettings, RolloutTask]] = []
        self._has_unsent = asyncio.Event()
        self._has_open = asyncio.Event()

    async def run(self, settings: RolloutSettings, task_id: str, task: Any, answer: AnswerCall) -> RolloutOutcome:
        rollout_task = RolloutTask(id=uuid4().hex, task_id=task_id, task=task)
        if _size(rollout_task) > MAX_PAYLOAD_BYTES:
            raise Fault(f"a task is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")
        episode_loop = asyncio.get_running_loop()
        return await _hand_over(self._worker_loop, self._wait_for_outcome(settings, rollout_task, answer, episode_loop))

    async def answer(self, call: AgentCall) -> ChatReply:
        rollout = self._open.get(call.rollout)
        if rollout is None:
            raise Conflict(ROLLOUT_OVER)
        if call.id not in rollout.calls:
            if call.stream:
                call.request.on_delta = delta_sender(self._bus, call.id)
            rollout.calls[call.id] = _hand_over(rollout.episode_loop, rollout.answer(call.attempt, call.request))
        return await poll_completion(rollout.calls[call.id])

    async def exchange(self) -> None:
        """Send rollouts and collect their outcomes. Raises once the coordinator says that the attempt is over."""
        await race(self._enqueue, self._collect)

    async def _wait_for_outcome(
        self, settings: RolloutSettings, task: RolloutTask, answer: AnswerCall, episode_loop: asyncio.AbstractEventLoop
    ) -> RolloutOutcome:
        rollout = _OpenRollout(answer, episode_loop, self._worker_loop.create_future())
        self._open[task.id] = rollout
        self._unsent.append((settings, task))
        self._has_unsent.set()
        self._has_open.set()
        try:
            return await rollout.outcome
        finally:
            del self._open[task.id]
            for call in rollout.calls.values():
                call.cancel()

    async def _enqueue(self) -> NoReturn:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            unsent = self._unsent
            self._unsent = []
            for settings, pairs in groupby(unsent, key=lambda pair: pair[0]):
                tasks = [task for _, task in pairs]
                for batch in batched(tasks, _MAX_ROLLOUTS_PER_REQUEST, _size, MAX_PAYLOAD_BYTES):
                    request = EnqueueRollouts(
                        run_id=self._run_id,
                        attempt=self._attempt,
                        address=self._address,
                        settings=settings,
                        tasks=batch,
                    )
                    await call_until_answered(self._bus, ENQUEUE_ROLLOUTS, request)

    async def _collect(self) -> NoReturn:
        to_acknowledge: list[str] = []
        while True:
            if not (self._open or to_acknowledge):
                self._has_open.clear()
                await self._has_open.wait()
            request = CollectRollouts(run_id=self._run_id, attempt=self._attempt, taken=to_acknowledge)
            outcomes = await call_until_answered(self._bus, COLLECT_ROLLOUTS, request)
            for outcome in outcomes:
                while len(outcome.spans) < outcome.span_count:
                    page = SpansPage(rollout=outcome.id, attempt=outcome.attempt, skip=len(outcome.spans))
                    outcome.spans += await call_until_answered(self._bus, GET_SPANS, page)
                rollout = self._open.get(outcome.id)
                if rollout and not rollout.outcome.done():
                    rollout.outcome.set_result(outcome)
            to_acknowledge = [outcome.id for outcome in outcomes]


def _hand_over(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Run the work on another thread's event loop, and give its result to this one."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def _size(task: RolloutTask) -> int:
    return len(to_json(task))
