"""Running jobs side by side, with their calls to the model gathered into batches."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from evomesh.chat.openai_client import OpenAIClient
from evomesh.core.completions import ChatModel, ChatRequest, Completion
from evomesh.model.completions import answer_of, turn_for
from evomesh.model.policy import Policy
from evomesh.model.sampling import Sampling, Turn
from evomesh.rollout.event_loop import TICK_SECONDS, EventLoopThread

Player = Policy | OpenAIClient
Job = Callable[[ChatModel], Awaitable[None]]

_SIDE_BY_SIDE = 64
_INSTANT_SIDE_BY_SIDE = 256  # a product of so many rows nearly reaches a CPU's peak
_GRACE_SECONDS = 0.02  # how long the model waits for slow environments, to fill its batch
_LULL_SECONDS, _MOST_LULLS = 0.05, 10  # calls from runners trickle in, so it waits until they pause


@dataclass(frozen=True)
class Manner:
    temperature: float
    max_new_tokens: int
    binds_outside: bool  # a limit that suits a small model would cut a reasoning one short


def converse(
    player: Player,
    manner: Manner,
    stage: EventLoopThread,
    pulse: Callable[[], None],
    local: Sequence[Job],
    remote: Sequence[Job] = (),
    *,
    instant: bool = False,
) -> None:
    """The jobs run on the stage, and go on while a policy computes here. Runners set the pace of `remote` ones.

    `instant` jobs wait for nothing but the model.
    """
    if isinstance(player, OpenAIClient):

        async def ask(question: ChatRequest, _: str) -> Completion:
            return await player.ask(
                question, manner.temperature, manner.max_new_tokens if manner.binds_outside else None
            )

        return stage.run(_all_ended([seat(ask) for seat in _seats(local, remote, _SIDE_BY_SIDE)]), pulse)

    sampling = Sampling(manner.temperature, manner.max_new_tokens, player.chat.stop_ids)
    batches: SimpleQueue[tuple[list[Turn], bool, Future[None]] | None] = SimpleQueue()

    async def compute(turns: list[Turn], steady: bool) -> None:
        answered: Future[None] = Future()
        answered.set_running_or_notify_cancel()
        batches.put((turns, steady, answered))
        await asyncio.wrap_future(answered)

    table = _Table(player, sampling, stage, trickling=bool(remote))
    seats = _seats(local, remote, _INSTANT_SIDE_BY_SIDE if instant else _SIDE_BY_SIDE)
    with stage.running(table.serve(seats, compute)) as serving:
        serving.add_done_callback(lambda _: batches.put(None))
        try:
            while not serving.done():
                pulse()
                stage.check()
                with suppress(Empty):
                    if batch := batches.get(timeout=TICK_SECONDS):
                        turns, steady, answered = batch
                        # A result's last bits depend on its batch, so only batches that recur may reach the update.
                        player.engine.sample(turns, sampling, pulse, keep=steady and sampling.temperature > 0)
                        answered.set_result(None)
        finally:
            player.engine.rest()
    return serving.result()


def _seats(local: Sequence[Job], remote: Sequence[Job], most: int) -> list[Job]:
    queue = iter(local)

    async def seat(model: ChatModel) -> None:
        for job in queue:
            await job(model)

    return [*[seat] * min(len(local), most), *remote]


async def _all_ended(work: Sequence[Awaitable[None]]) -> None:
    """Each closes its episode first, also when another fails."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if outcome is not None:
            raise outcome


class _Table:
    def __init__(self, policy: Policy, sampling: Sampling, stage: EventLoopThread, *, trickling: bool) -> None:
        self._policy, self._sampling, self._stage, self._trickling = policy, sampling, stage, trickling
        self._waiting: list[tuple[str, Turn, asyncio.Event]] = []
        self._changed = asyncio.Event()

    async def serve(self, seats: list[Job], compute: Callable[[list[Turn], bool], Awaitable[None]]) -> None:
        waits, self._seated = self._stage.waits, len(seats)

        async def sit(seat: Job) -> None:
            try:
                await seat(self._ask)
            finally:
                self._seated -= 1
                self._changed.set()

        sitting = [asyncio.create_task(sit(seat)) for seat in seats]
        try:
            with self._stage.interruptible():
                while await self._gathered():
                    batch, self._waiting = sorted(self._waiting, key=lambda one: one[0]), []
                    # Until an environment has had to wait, timing has had no say in the batches.
                    await compute([turn for _, turn, _ in batch], self._stage.waits == waits)
                    for _, _, answered in batch:
                        answered.set()
        finally:
            await _all_ended(sitting)

    async def _gathered(self) -> bool:
        """False once every job is done."""
        await self._until(lambda: bool(self._waiting) or not self._seated)
        for _ in range(_MOST_LULLS if self._trickling else 1):
            before = len(self._waiting)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LULL_SECONDS if self._trickling else _GRACE_SECONDS):
                    await self._until(lambda: len(self._waiting) >= self._seated)
            if len(self._waiting) == before:
                break
        return bool(self._seated)

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()

    async def _ask(self, question: ChatRequest, seed: str) -> Completion:
        turn, answered = turn_for(self._policy, question, seed, self._sampling), asyncio.Event()
        self._waiting.append((seed, turn, answered))
        self._changed.set()
        await answered.wait()
        return answer_of(self._policy, question, turn, self._sampling)
