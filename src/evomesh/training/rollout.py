"""Playing episodes side by side, with their calls to the model gathered into batches."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from queue import SimpleQueue
from random import Random
from typing import TypeVar

from evomesh.clock import now
from evomesh.environments.base import Environment, Message, Task
from evomesh.training.policy import Policy
from evomesh.training.sampling import Sampling, Turn
from evomesh.trajectories.record import Ending

log = logging.getLogger(__name__)

T = TypeVar("T")

_SIDE_BY_SIDE = 64
_GRACE_SECONDS = 0.02  # how long the model waits for slow environments, to fill its batch


@dataclass
class Rollout:
    task: Task
    sample: int
    seed: str
    messages: list[Message] = field(default_factory=list)
    prompt_length: int = 0  # the messages that the environment opened with
    turns: list[Turn] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    turn_rewards: list[float] = field(default_factory=list)
    reward_parts: dict[str, float] = field(default_factory=dict)  # summed over the turns, unweighted
    cut_off: int = 0  # replies that reached max_new_tokens
    success: bool = False
    ending: Ending = "horizon"
    error: str | None = None
    started_at: datetime = field(default_factory=now)
    elapsed: float = 0.0

    @property
    def reward(self) -> float | None:
        return None if self.ending == "error" else sum(self.turn_rewards)


@dataclass(frozen=True)
class Rules:
    environment: Environment
    reward_weights: Mapping[str, float]
    horizon: int
    sampling: Sampling


class _ContextFull(Exception):
    pass


def play(policy: Policy, rules: Rules, rollouts: Sequence[Rollout], pulse: Callable[[], None]) -> Sequence[Rollout]:
    """Fill in the rollouts. The episodes run in a thread of their own, and go on while the model computes here."""
    batches: SimpleQueue[tuple[list[Turn], bool, Future[None]] | None] = SimpleQueue()

    async def compute(turns: list[Turn], steady: bool) -> None:
        answered: Future[None] = Future()
        batches.put((turns, steady, answered))
        await asyncio.wrap_future(answered)

    with ThreadPoolExecutor(1, thread_name_prefix="episodes") as thread:
        playing = thread.submit(asyncio.run, _Table(policy, rules).play(rollouts, compute))
        playing.add_done_callback(lambda _: batches.put(None))
        try:
            while batch := batches.get():
                turns, steady, answered = batch
                try:
                    # A result's last bits depend on its batch, so only batches that always recur may reach the update.
                    policy.engine.sample(turns, rules.sampling, pulse, keep=steady and rules.sampling.temperature > 0)
                except BaseException:
                    answered.cancel()  # which ends the episodes
                    raise
                answered.set_result(None)
        finally:
            policy.engine.rest()
        playing.result()
    return rollouts


class _Table:
    """Seats the episodes, and gathers their turns."""

    def __init__(self, policy: Policy, rules: Rules) -> None:
        self._policy, self._rules = policy, rules
        self._waiting: dict[str, tuple[Turn, asyncio.Event]] = {}
        self._changed = asyncio.Event()
        self._steady = True  # no environment has had to wait yet, so timing has had no say in the batches

    async def play(self, rollouts: Sequence[Rollout], compute: Callable[[list[Turn], bool], Awaitable[None]]) -> None:
        queue = iter(rollouts)
        seated = self._seated = min(len(rollouts), _SIDE_BY_SIDE)

        async def seat() -> None:
            try:
                for rollout in queue:
                    await self._episode(rollout)
            finally:
                self._seated -= 1
                self._changed.set()

        seats = [asyncio.create_task(seat()) for _ in range(seated)]
        while self._seated:
            await self._until(lambda: bool(self._waiting) or not self._seated)
            with suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_SECONDS):
                    await self._until(lambda: len(self._waiting) == self._seated)
            batch, self._waiting = [self._waiting[seed] for seed in sorted(self._waiting)], {}
            await compute([turn for turn, _ in batch], self._steady)
            for _, answered in batch:
                answered.set()
        await asyncio.gather(*seats)

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()

    async def _ask(self, answer: Awaitable[T]) -> T:
        # The loop gets to this only if the environment yields to it.
        waited = asyncio.get_running_loop().call_soon(setattr, self, "_steady", False)
        try:
            return await answer
        finally:
            waited.cancel()

    async def _sample(self, rollout: Rollout) -> str:
        chat, sampling = self._policy.chat, self._rules.sampling
        context = chat.encode(rollout.messages)
        if len(context) + sampling.max_new_tokens > (self._policy.context_limit or math.inf):
            raise _ContextFull
        turn, answered = Turn(context, Random(f"{rollout.seed}/{len(rollout.turns)}")), asyncio.Event()
        self._waiting[rollout.seed] = turn, answered
        self._changed.set()
        await answered.wait()
        rollout.turns.append(turn)
        rollout.cut_off += not sampling.stopped(turn)
        return chat.decode(turn.sampled[:-1] if sampling.stopped(turn) else turn.sampled)

    async def _episode(self, rollout: Rollout) -> None:
        rollout.started_at, started, rules = now(), time.monotonic(), self._rules
        try:
            episode = rules.environment.episode(rollout.task)
            rollout.messages = await self._ask(episode.reset())
            rollout.prompt_length = len(rollout.messages)
            for _ in range(rules.horizon):
                rollout.replies.append(reply := await self._sample(rollout))
                rollout.messages.append({"role": "assistant", "content": reply})
                feedback = await self._ask(episode.step(reply))
                rollout.messages.append({"role": "user", "content": feedback.observation})
                reward = sum(rules.reward_weights[part] * value for part, value in feedback.rewards.items())
                if not math.isfinite(reward):
                    raise ValueError(f"the environment gave the rewards {feedback.rewards}")
                rollout.turn_rewards.append(reward)
                for part, value in feedback.rewards.items():
                    rollout.reward_parts[part] = rollout.reward_parts.get(part, 0.0) + value
                if feedback.done:
                    rollout.success = feedback.success
                    rollout.ending = "done" if feedback.understood else "invalid_action"
                    break
        except _ContextFull:
            rollout.ending = "context_full"
        except Exception as error:  # one episode's fault spares the others
            log.warning("An episode of task %s failed", rollout.task.id, exc_info=True)
            rollout.ending, rollout.error = "error", f"{type(error).__name__}: {error}"
        rollout.elapsed = time.monotonic() - started
