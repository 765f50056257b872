"""Playing uploaded tasks: one prompt, one reply, one score."""

from random import Random
from typing import Any

from evomesh.core.messages import Message
from evomesh.core.tasks import Action, Split, Task
from evomesh.data.task_files.task_set import TaskRow, TaskSet
from evomesh.envs.base import Episode, Feedback, TaskSource
from evomesh.scorers import Scorer, as_reply, scored

_ROOM_TO_TALK = 64
_MOST_TOKENS = 2048
_INSTANT_SCORERS = ("exact", "contains", "regex", "choice")  # the others may ask another process


class SingleTurnEnvironment(TaskSource):
    has_scorer = True

    def __init__(self, uploaded: TaskSet, scorer: Scorer) -> None:
        self._uploaded, self._pool, self._scorer = uploaded, uploaded.pool(), scorer
        self.is_instant = uploaded.scorer in _INSTANT_SCORERS
        # A token is at least a byte.
        longest = min(max(len(as_reply(row.answer).encode()) for row in uploaded.rows) + 8, _MOST_TOKENS)
        self.max_new_tokens = longest if uploaded.scorer == "exact" else max(longest, _ROOM_TO_TALK)

    def sizes(self) -> dict[Split, int]:
        return self._pool.sizes()

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        return [self._uploaded.rows[number].task() for number in self._pool.draw(split, count, rng)]

    def episode(self, task: Task) -> Episode:
        return _Question(self, task.data)

    def solution(self, task: Task) -> list[Action] | None:
        answer = task.data["answer"]
        return None if answer is None or self._uploaded.scorer == "regex" else [as_reply(answer)]

    async def score(self, reply: str, task: dict[str, Any]) -> float:
        return await scored(self._scorer, self._uploaded.scorer, reply, task)


class _Question(Episode):
    def __init__(self, quiz: SingleTurnEnvironment, task: dict[str, Any]) -> None:
        self._quiz, self._task = quiz, task

    async def reset(self) -> list[Message]:
        return TaskRow.messages_of(self._task)

    async def step(self, reply: str) -> Feedback:
        return Feedback(reward=await self._quiz.score(reply, self._task), done=True)
