"""The episodes: search until you know, then answer."""

from typing import Any, Self

from evomesh.core.messages import SYSTEM_ROLES, Message, text_message
from evomesh.core.tasks import SUCCESS, Action, Task
from evomesh.data.task_files.tables import key
from evomesh.data.task_files.task_set import Document, TaskRow, TaskSet
from evomesh.envs.base import Episode, Feedback
from evomesh.envs.interface import Environment, tool
from evomesh.envs.python_env import PythonEpisode, Toolbox
from evomesh.envs.search.index import Index
from evomesh.envs.search.world import generate
from evomesh.envs.single_turn import SingleTurnEnvironment
from evomesh.scorers import SCORERS, Scorer, answers, mentions

_INSTRUCTIONS = "Search until you know the answer. Then reply with the answer alone."
_FREE_SEARCHES = 2  # where a task names no sources


class Search(SingleTurnEnvironment):
    def __init__(self, uploaded: TaskSet, scorer: Scorer, results: int = 3, query_tokens: int = 64) -> None:
        super().__init__(uploaded, scorer)
        self.is_instant = False
        self.reward_weights = {SUCCESS: 1.0, "retrieval_quality": 0.3, "efficiency": 0.1}
        self.max_new_tokens = max(self.max_new_tokens, query_tokens)
        self._index, self._results, self._toolbox = Index(uploaded.corpus), results, Toolbox(_Inquiry)

    @classmethod
    def generated(cls) -> Self:
        return cls(generate(), SCORERS["exact"], results=2, query_tokens=40)

    def find(self, query: str) -> list[Document]:
        return self._index.search(query, self._results)

    def episode(self, task: Task) -> Episode:
        return PythonEpisode(_Inquiry(self), self._toolbox, task.data)

    def solution(self, task: Task) -> list[Action] | None:
        queries = task.data.get("sources") or [TaskRow.messages_of(task.data)[-1]["content"]]
        answer = super().solution(task)
        return answer and [*({"name": "search", "arguments": {"query": query}} for query in queries), *answer]

    async def close(self) -> None:
        self._index.close()


class _Inquiry(Environment):
    def __init__(self, gym: Search) -> None:
        self._gym, self._searches = gym, 0

    async def reset(self, task: dict[str, Any]) -> list[Message]:
        self._task, self._sources = task, set(map(key, task.get("sources", ())))
        self._missing = set(self._sources) or {"the answer"}
        first, *rest = messages = TaskRow.messages_of(task)
        if first["role"] in SYSTEM_ROLES:
            return [text_message("system", f"{first['content']}\n\n{_INSTRUCTIONS}"), *rest]
        return [text_message("system", _INSTRUCTIONS), *messages]

    @tool
    async def search(self, query: str) -> Feedback:
        """Find documents by keywords."""
        found, self._searches = self._gym.find(query), self._searches + 1
        if self._sources:
            new = self._missing & {key(document.title) for document in found}
        else:
            texts = (one for one in answers(self._task["answer"]) if isinstance(one, str))
            new = self._missing if any(mentions(document.text, text) for text in texts for document in found) else set()
        self._missing = self._missing - new
        reward = {
            "retrieval_quality": len(new) / max(len(self._sources), 1),
            "efficiency": -float(self._searches > (len(self._sources) or _FREE_SEARCHES)),
        }
        lines = (f"{document.title}: {document.text}".removeprefix(": ") for document in found)
        return Feedback("\n".join(lines) or "Nothing was found.", reward=reward)

    async def step(self, reply: str) -> Feedback:
        return Feedback(reward=await self._gym.score(reply, self._task), done=True)
