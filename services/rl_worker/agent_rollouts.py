"""The worker's side of rollouts: it queues them, answers their calls to the model, and collects their outcomes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NoReturn
from uuid import uuid4

from pydantic import BaseModel
from pydantic_core import to_json

from evomesh.contracts.rollouts import MAX_PAYLOAD_BYTES, RolloutOutcome, RolloutSettings, RolloutTask
from evomesh.contracts.workers import AgentCall, Collect, Enqueue, Relayed, RunAttempt, SpansPage
from evomesh.core.batching import batched
from evomesh.core.completions import Completion
from evomesh.core.concurrency import race
from evomesh.core.errors import Conflict, Fault
from evomesh.envs.agent_env import Answering
from rl_worker.calls import relayed

Ask = Callable[[str, BaseModel], Awaitable[Any]]  # asks the coordinator until it answers


@dataclass
class _Open:
    answer: Answering
    loop: asyncio.AbstractEventLoop  # that `answer` runs on
    ended: asyncio.Future[RolloutOutcome]
    calls: dict[str, asyncio.Future[Completion]] = field(default_factory=dict)


class AgentRollouts:
    """For one attempt at a run. It lives on the worker's event loop, and `run` may be called on any other."""

    def __init__(self, ask: Ask, attempt: RunAttempt, address: str) -> None:
        self._ask, self._attempt, self._address = ask, attempt.model_dump(include={"run_id", "attempt"}), address
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, _Open] = {}
        self._unsent: list[tuple[RolloutSettings, RolloutTask]] = []
        self._ordered, self._expecting = asyncio.Event(), asyncio.Event()

    async def run(self, terms: RolloutSettings, task_id: str, task: Any, answer: Answering) -> RolloutOutcome:
        if len(to_json(order := RolloutTask(id=uuid4().hex, task_id=task_id, task=task))) > MAX_PAYLOAD_BYTES:
            raise Fault(f"a task is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")
        work = self._run(terms, order, answer, asyncio.get_running_loop())
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def serve(self) -> None:
        """Raises once the coordinator says that the attempt is over."""
        await race(self._enqueue, self._collect)

    async def answer(self, call: AgentCall) -> Relayed:
        if (rollout := self._open.get(call.rollout)) is None:
            raise Conflict("The rollout is over.")
        if call.id not in rollout.calls:

            async def answer() -> Completion:
                return await rollout.answer(call.attempt, call.question)

            rollout.calls[call.id] = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(answer(), rollout.loop))
        return await relayed(rollout.calls[call.id])

    async def _run(
        self, terms: RolloutSettings, order: RolloutTask, answer: Answering, loop: asyncio.AbstractEventLoop
    ) -> RolloutOutcome:
        rollout = self._open[order.id] = _Open(answer, loop, self._loop.create_future())
        self._unsent.append((terms, order))
        self._ordered.set()
        self._expecting.set()
        try:
            return await rollout.ended
        finally:
            del self._open[order.id]
            for call in rollout.calls.values():
                call.cancel()

    async def _enqueue(self) -> NoReturn:
        while True:
            await self._ordered.wait()
            self._ordered.clear()
            unsent, self._unsent = self._unsent, []
            for terms, alike in groupby(unsent, key=lambda pair: pair[0]):
                for orders in batched(
                    (order for _, order in alike), 500, lambda order: len(to_json(order)), MAX_PAYLOAD_BYTES
                ):
                    await self._ask(
                        "enqueue", Enqueue(**self._attempt, address=self._address, terms=terms, orders=orders)
                    )

    async def _collect(self) -> NoReturn:
        taken: list[str] = []
        while True:
            if not (self._open or taken):
                self._expecting.clear()
                await self._expecting.wait()
            found = await self._ask("collect", Collect(**self._attempt, taken=taken))
            outcomes = [RolloutOutcome.model_validate(outcome) for outcome in found]
            for outcome in outcomes:
                while len(outcome.spans) < outcome.span_count:
                    page = SpansPage(rollout=outcome.id, attempt=outcome.attempt, skip=len(outcome.spans))
                    outcome.spans += await self._ask("spans_of", page)
                if (rollout := self._open.get(outcome.id)) and not rollout.ended.done():
                    rollout.ended.set_result(outcome)
            taken = [outcome.id for outcome in outcomes]
