"""The search environment's episodes: search until you know, then answer."""

from typing import Any, Self

from evomesh.core.messages import SYSTEM_ROLES, Message, text_message
from evomesh.core.tasks import SUCCESS, Action, Task
from evomesh.data.task_files.columns import name_key
from evomesh.data.task_files.task_set import Document, TaskRow, TaskSet
from evomesh.envs.base import Episode, Feedback
from evomesh.envs.interface import Environment, tool
from evomesh.envs.python_env import PythonEpisode, Toolbox
from evomesh.envs.search.index import Index
from evomesh.envs.search.world import generate
from evomesh.envs.single_turn import SingleTurnEnvironment
from evomesh.scorers import SCORERS, Scorer, answers, mentions

_INSTRUCTIONS = "Search until you know the answer. Then reply with the answer alone."
_FREE_SEARCHES = 2  # before the efficiency penalty, where a task names no sources


class Search(SingleTurnEnvironment):
    def __init__(self, uploaded: TaskSet, scorer: Scorer, results: int = 3, query_tokens: int = 64) -> None:
        super().__init__(uploaded, scorer)
        self.is_instant = False
        self.reward_weights = {SUCCESS: 1.0, "retrieval_quality": 0.3, "efficiency": 0.1}
        self.max_new_tokens = max(self.max_new_tokens, query_tokens)
        self._index = Index(uploaded.corpus)
        self._results = results  # of one search
        self._toolbox = Toolbox(_SearchEpisode)

    @classmethod
    def generated(cls) -> Self:
        return cls(generate(), SCORERS["exact"], results=2, query_tokens=40)

    def find(self, query: str) -> list[Document]:
        return self._index.search(query, self._results)

    def episode(self, task: Task) -> Episode:
        return PythonEpisode(_SearchEpisode(self), self._toolbox, task.data)

    def solution(self, task: Task) -> list[Action] | None:
        answer = super().solution(task)
        if not answer:
            return None
        question = TaskRow.messages_of(task.data)[-1]["content"]
        queries = task.data.get("sources") or [question]
        searches = [{"name": "search", "arguments": {"query": query}} for query in queries]
        return [*searches, *answer]

    async def close(self) -> None:
        self._index.close()


class _SearchEpisode(Environment):
    def __init__(self, environment: Search) -> None:
        self._environment = environment
        self._search_count = 0
        self._sources_found: set[str] = set()
        self._answer_found = False

    async def reset(self, task: dict[str, Any]) -> list[Message]:
        self._task = task
        self._sources = {name_key(title) for title in task.get("sources", ())}
        first, *rest = TaskRow.messages_of(task)
        if first["role"] in SYSTEM_ROLES:
            return [text_message("system", f"{first['content']}\n\n{_INSTRUCTIONS}"), *rest]
        return [text_message("system", _INSTRUCTIONS), first, *rest]

    @tool
    async def search(self, query: str) -> Feedback:
        """Find documents by keywords."""
        documents = self._environment.find(query)
        self._search_count += 1
        is_wasted = self._search_count > (len(self._sources) or _FREE_SEARCHES)
        reward = {"retrieval_quality": self._retrieval_reward(documents), "efficiency": -float(is_wasted)}
        lines = [f"{document.title}: {document.text}".removeprefix(": ") for document in documents]
        return Feedback("\n".join(lines) or "Nothing was found.", reward=reward)

    async def step(self, reply: str) -> Feedback:
        return Feedback(reward=await self._environment.score(reply, self._task), done=True)

    def _retrieval_reward(self, documents: list[Document]) -> float:
        """The share of the task's sources that are found for the first time. Without sources, the answer counts."""
        if self._sources:
            titles = {name_key(document.title) for document in documents}
            new_sources = (titles & self._sources) - self._sources_found
            self._sources_found |= new_sources
            return len(new_sources) / len(self._sources)
        if self._answer_found:
            return 0.0
        texts = [answer for answer in answers(self._task["answer"]) if isinstance(answer, str)]
        self._answer_found = any(mentions(document.text, text) for text in texts for document in documents)
        return float(self._answer_found)
