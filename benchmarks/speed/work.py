"""The work that both trainers are given. Rewards carry a little noise, so that no group is ever left out."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random

from evomesh.core.messages import Message
from evomesh.core.tasks import Split, Task
from evomesh.envs.base import Episode, Feedback, TaskSource
from evomesh.envs.fetch import Fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6  # so that both sides keep sampling from the same policy, and do the same work

_SYSTEM_PROMPT = " ".join(
    """You work at the help desk of a town library, and you sort the messages that readers send. Read the message,
    decide which team should answer it, and reply with the name of that team and a few words on why. The teams are
    these. Loans handles books that are late, lost, damaged or due to be renewed. Cards handles new members, changes of
    address and forgotten numbers. Rooms handles bookings of study rooms, the lecture hall and the music studio. Events
    handles readings, courses, clubs and visits by schools. Archive handles old newspapers, maps, letters and family
    history. Computers handles printing, scanning, the wireless network and borrowed laptops. If a message touches on
    two teams, choose the one that the reader mentions first. If it fits none of them, choose Loans. Never ask the
    reader a question, never apologise, never promise a date, and never repeat the message. Keep the reply short,
    because it is shown on a small screen at the front desk, where there is often a queue.""".split()  # noqa: SIM905
)
_WORDS = """apple harbour winter engine violet ladder market thunder pocket island copper window forest letter candle
    river garden silver tunnel meadow basket planet anchor button castle desert feather glacier hammer jungle kettle
    lantern mirror needle orchard pepper quarry ribbon saddle temple valley wagon yellow bridge circle dragon""".split()  # noqa: SIM905


class _Chat(Episode):
    """A prompt, and a number of turns in which any reply will do."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._left = task.data["turns"]

    async def reset(self) -> list[Message]:
        return [{"role": role, "content": self._task.data[role]} for role in ("system", "user")]

    async def step(self, reply: str) -> Feedback:
        self._left -= 1
        observation = " ".join(Random(f"{self._task.id}/{self._left}").choices(_WORDS, k=12))
        return Feedback(observation, done=not self._left)


@dataclass(frozen=True)
class Prompts(TaskSource):
    max_new_tokens: int
    system: str | None  # None: each task has its own
    words: int
    turns: int = 1

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        def text() -> str:
            return " ".join(rng.choices(_WORDS, k=self.words))

        tasks = ({"system": self.system or text(), "user": text(), "turns": self.turns} for _ in range(count))
        return [Task(str(rng.random()), data) for data in tasks]

    def episode(self, task: Task) -> Episode:
        return _Chat(task)


class Noisy(TaskSource):
    def __init__(self, inner: TaskSource) -> None:
        self._inner = inner
        self._rng = Random(0)
        self.max_new_tokens = inner.max_new_tokens
        self.reward_weights = {"noisy": 1.0}
        self._tasks = cycle(inner.tasks("train", 80, Random(0)))

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        """The next ones, so that both sides get the same tasks in the same order."""
        return list(islice(self._tasks, count))

    def episode(self, task: Task) -> Episode:
        return _NoisyEpisode(self._inner.episode(task), self._rng)


class _NoisyEpisode(Episode):
    def __init__(self, inner: Episode, rng: Random) -> None:
        self._inner = inner
        self._rng = rng

    async def reset(self) -> list[Message]:
        return await self._inner.reset()

    async def step(self, reply: str) -> Feedback:
        feedback = await self._inner.step(reply)
        return replace(feedback, reward={"noisy": bool(feedback.success) + 0.1 * self._rng.random()})


@dataclass(frozen=True)
class Work:
    environment: TaskSource
    tasks: int
    group_size: int
    fixed_length: bool = False  # no reply ends before max_new_tokens
    micro_batch: int = 4  # the fastest for TRL in fp32


WORKS = {
    "shared_prompt": Work(Prompts(8, _SYSTEM_PROMPT, words=6), tasks=4, group_size=8),
    "multi_turn": Work(Fetch(), tasks=4, group_size=8),
    "little_sharing": Work(Prompts(64, None, words=40), tasks=16, group_size=2, fixed_length=True, micro_batch=8),
    "long_replies": Work(Prompts(256, None, words=20), tasks=8, group_size=4, fixed_length=True, micro_batch=8),
}
# Without the long prompt that they share, so that nearly every token has to be computed.
SCALES = {
    "base": Work(Prompts(8, "Talk.", words=12, turns=2), tasks=2, group_size=4, fixed_length=True),
    "ten_times_the_tasks": Work(Prompts(8, "Talk.", words=12, turns=2), tasks=20, group_size=4, fixed_length=True),
    "ten_times_the_turns": Work(Prompts(8, "Talk.", words=12, turns=20), tasks=2, group_size=4, fixed_length=True),
}
# A model with random weights can't play fetch, so its turns are a chat's. The micro-batches are the largest powers of
# two that fit in 80 GB without activation checkpointing.
GPU_WORKS = {
    "shared_prompt": Work(
        Prompts(32, " ".join([_SYSTEM_PROMPT] * 5), words=32), 8, 8, fixed_length=True, micro_batch=4
    ),
    "multi_turn": Work(Prompts(16, _SYSTEM_PROMPT, words=64, turns=5), 8, 8, fixed_length=True, micro_batch=16),
    "little_sharing": Work(Prompts(128, None, words=128), 32, 2, fixed_length=True, micro_batch=16),
}
TINY_WORKS = {"multi_turn": Work(Prompts(4, _SYSTEM_PROMPT, words=4, turns=2), 2, 2, fixed_length=True, micro_batch=2)}
TEXTS = [_SYSTEM_PROMPT, *_WORDS]  # all that their prompts are made of
