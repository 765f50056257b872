"""An agent that someone else wrote, as an environment: runners play its tasks, and call back for the model."""

from collections.abc import Awaitable, Callable
from random import Random
from typing import Any, Protocol

from evomesh.contracts.rollouts import AgentSpec, RolloutOutcome, RolloutSettings
from evomesh.core.completions import ChatRequest, Completion
from evomesh.core.errors import Fault, Invalid
from evomesh.core.tasks import Split, Task
from evomesh.data.task_files.cells import as_answer
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.base import Episode, TaskSource
from evomesh.scorers import Scorer, scored

Answering = Callable[[int, ChatRequest], Awaitable[Completion]]  # the number is that of the attempt which asks


class Runners(Protocol):
    async def run(self, terms: RolloutSettings, task_id: str, task: Any, answer: Answering) -> RolloutOutcome:
        """Have one rollout run to its end. `answer` runs on the caller's event loop."""


class AgentEnvironment(TaskSource):
    def __init__(self, name: str, spec: AgentSpec, stored: TaskSet, scorer: Scorer | None) -> None:
        if not stored.rows:
            raise Invalid(f"The agent {name} has no tasks. Give it some with --tasks FILE, or with @agent(tasks=…).")
        self.spec, self.scorer, self._stored, self._pool = spec, scorer, stored, stored.pool()
        self.max_new_tokens, self.reward_weights = spec.max_new_tokens, spec.reward_weights

    def sizes(self) -> dict[Split, int]:
        return self._pool.sizes()

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        rows = (self._stored.rows[number] for number in self._pool.draw(split, count, rng))
        return [Task(row.task().id, row.more) if self._stored.verbatim else row.task() for row in rows]

    def episode(self, task: Task) -> Episode:
        raise Fault("it is an agent, which only its runners can play. Try it with `eval`")

    def given(self, task: Task) -> Any:
        """The task as the agent gets it."""
        return task.data["task"] if self._stored.verbatim else task.data

    async def score(self, reply: str, task: Task) -> float:
        assert self.scorer
        data = given if isinstance(given := self.given(task), dict) else task.data
        answer = {"answer": as_answer(data.get("answer"))} if self._stored.verbatim else {}
        return await scored(self.scorer, self._stored.scorer, reply, data | answer)
