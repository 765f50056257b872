"""An agent that someone else wrote, as an environment: runners play its tasks, and call back for the model."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from evomesh.contracts.rollouts import AgentSpec, RolloutOutcome, RolloutSettings
from evomesh.core.completions import ChatRequest, Completion
from evomesh.core.errors import Fault, Invalid
from evomesh.core.tasks import Task
from evomesh.data.task_files.cells import as_answer
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.base import Episode, FiniteTaskSource
from evomesh.scorers import Scorer, run_scorer

# Answers an agent's call to the model. The number is that of the attempt which calls.
AnswerCall = Callable[[int, ChatRequest], Coroutine[Any, Any, Completion]]


class Runners(Protocol):
    async def run(self, settings: RolloutSettings, task_id: str, task: Any, answer: AnswerCall) -> RolloutOutcome:
        """Have one rollout run to its end. `answer` runs on the caller's event loop."""


class AgentEnvironment(FiniteTaskSource[int]):
    def __init__(self, name: str, spec: AgentSpec, task_set: TaskSet, scorer: Scorer | None) -> None:
        if not task_set.rows:
            raise Invalid(f"The agent {name} has no tasks. Give it some with --tasks FILE, or with @agent(tasks=…).")
        self.spec = spec
        self.scorer = scorer
        self.max_new_tokens = spec.max_new_tokens
        self.reward_weights = spec.reward_weights
        self._task_set = task_set
        self.splits = task_set.splits()

    def task(self, index: int) -> Task:
        row = self._task_set.rows[index]
        return Task(row.id, row.more) if self._task_set.verbatim else self._task_set.task(index)

    def episode(self, task: Task) -> Episode:
        raise Fault("it is an agent, which only its runners can play. Try it with `eval`")

    def task_for_agent(self, task: Task) -> Any:
        return task.data["task"] if self._task_set.verbatim else task.data

    async def score(self, reply: str, task: Task) -> float:
        assert self.scorer
        given = self.task_for_agent(task)
        data = dict(given if isinstance(given, dict) else task.data)
        if self._task_set.verbatim:
            data["answer"] = as_answer(data.get("answer"))
        return await run_scorer(self.scorer, self._task_set.scorer, reply, data)
