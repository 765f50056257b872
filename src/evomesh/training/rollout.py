"""Playing episodes side by side, with their calls to the model gathered into batches."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from random import Random

from evomesh.environments.base import Environment, Message, Task
from evomesh.training.policy import Policy
from evomesh.training.sampling import Sampling, Turn
from evomesh.trajectory import Ending

log = logging.getLogger(__name__)

_SIDE_BY_SIDE = 64


@dataclass
class Rollout:
    task: Task
    sample: int
    seed: str
    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    turn_rewards: list[float] = field(default_factory=list)
    success: bool = False
    ending: Ending = "horizon"
    error: str | None = None
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    elapsed: float = 0.0

    @property
    def reward(self) -> float | None:
        return None if self.ending == "error" else sum(self.turn_rewards)


class _ContextFull(Exception):
    pass


def play(
    policy: Policy,
    environment: Environment,
    rollouts: Sequence[Rollout],
    sampling: Sampling,
    horizon: int,
    pulse: Callable[[], None],
) -> None:
    """Fill in the rollouts."""
    for start in range(0, len(rollouts), _SIDE_BY_SIDE):
        table = _Table(policy, sampling, pulse)
        asyncio.run(table.play(environment, rollouts[start : start + _SIDE_BY_SIDE], horizon))
    policy.engine.forget()


class _Table:
    """The model answers once every running episode waits for it, so batches don't depend on timing."""

    def __init__(self, policy: Policy, sampling: Sampling, pulse: Callable[[], None]) -> None:
        self._policy, self._sampling, self._pulse = policy, sampling, pulse
        self._waiting: dict[str, tuple[Turn, asyncio.Event]] = {}
        self._changed = asyncio.Event()

    async def play(self, environment: Environment, rollouts: Sequence[Rollout], horizon: int) -> None:
        episodes = [asyncio.create_task(_episode(environment, rollout, horizon, self._sample)) for rollout in rollouts]
        for episode in episodes:
            episode.add_done_callback(lambda _: self._changed.set())
        while running := sum(not episode.done() for episode in episodes):
            if len(self._waiting) == running:
                batch, self._waiting = [self._waiting[seed] for seed in sorted(self._waiting)], {}
                self._policy.engine.sample([turn for turn, _ in batch], self._sampling, self._pulse)
                for _, answered in batch:
                    answered.set()
            self._changed.clear()
            await self._changed.wait()
        await asyncio.gather(*episodes)

    async def _sample(self, rollout: Rollout) -> str:
        context = self._policy.chat.encode(rollout.messages)
        if len(context) + self._sampling.max_new_tokens > (self._policy.context_limit or math.inf):
            raise _ContextFull
        turn, answered = Turn(context, Random(f"{rollout.seed}/{len(rollout.turns)}")), asyncio.Event()
        self._waiting[rollout.seed] = turn, answered
        self._changed.set()
        await answered.wait()
        rollout.turns.append(turn)
        return self._policy.chat.decode(turn.sampled[:-1] if self._sampling.stopped(turn) else turn.sampled)


async def _episode(
    environment: Environment, rollout: Rollout, horizon: int, sample: Callable[[Rollout], Awaitable[str]]
) -> None:
    rollout.started_at, started = datetime.now(UTC), time.monotonic()
    try:
        episode = environment.episode(rollout.task)
        rollout.messages = await episode.reset()
        for _ in range(horizon):
            rollout.replies.append(reply := await sample(rollout))
            rollout.messages.append({"role": "assistant", "content": reply})
            feedback = await episode.step(reply)
            if not math.isfinite(feedback.reward):
                raise ValueError(f"the environment gave the reward {feedback.reward}")
            rollout.messages.append({"role": "user", "content": feedback.observation})
            rollout.turn_rewards.append(feedback.reward)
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
