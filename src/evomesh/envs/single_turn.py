"""The environment of uploaded tasks: one prompt, one reply, one score."""

from typing import Any

from evomesh.core.messages import Message
from evomesh.core.tasks import Action, Task
from evomesh.data.task_files.task_set import JSON_SCHEMA, JsonSchema, TaskRow, TaskSet
from evomesh.envs.base import Episode, Feedback, FiniteTaskSource
from evomesh.scorers import SCORERS, Scorer, as_reply, run_scorer

_MAX_REPLY_TOKENS = 2048
_MIN_FREE_REPLY_TOKENS = 64  # for a scorer that allows more in a reply than the answer


class SingleTurnEnvironment(FiniteTaskSource[int]):
    def __init__(self, uploaded: TaskSet, scorer: Scorer | None) -> None:
        """Without a scorer it gives no reward, and leaves that to a judge."""
        self.has_scorer = scorer is not None
        if scorer is None:
            self.reward_weights = {}
        self._uploaded = uploaded
        self.splits = uploaded.splits()
        self._scorer = scorer
        built_in = SCORERS.get(uploaded.scorer)
        self.is_instant = scorer is None or (built_in is not None and built_in.is_instant)
        self._answer_is_reply = built_in is None or built_in.answer_is_reply

        longest_answer = max(len(as_reply(row.answer).encode()) for row in uploaded.rows)  # a token is at least a byte
        self.max_new_tokens = min(longest_answer + 8, _MAX_REPLY_TOKENS)
        if uploaded.scorer != "exact":
            self.max_new_tokens = max(self.max_new_tokens, _MIN_FREE_REPLY_TOKENS)

    def task(self, index: int) -> Task:
        return self._uploaded.task(index)

    def episode(self, task: Task) -> Episode:
        # In a file without schemas, this key may be just another column.
        schema = task.data[JSON_SCHEMA] if self._uploaded.has_schemas else None
        return _SingleTurnEpisode(self, task.data, schema)

    def solution(self, task: Task) -> list[Action] | None:
        answer = task.data["answer"]
        if answer is None or not self._answer_is_reply:
            return None
        return [as_reply(answer)]

    async def score(self, reply: str, task: dict[str, Any]) -> float:
        if self._scorer is None:
            return 0.0
        return await run_scorer(self._scorer, self._uploaded.scorer, reply, task)


class _SingleTurnEpisode(Episode):
    def __init__(self, environment: SingleTurnEnvironment, task: dict[str, Any], schema: JsonSchema | None) -> None:
        self._environment = environment
        self._task = task
        if schema:
            self.response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    async def reset(self) -> list[Message]:
        return TaskRow.messages_of(self._task)

    async def step(self, reply: str) -> Feedback:
        return Feedback(reward=await self._environment.score(reply, self._task), done=True)
