"""Asking a judge: within a budget, a few questions at a time, and never the same question twice."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

from pydantic import BaseModel

from evomesh.core.completions import CONTEXT_FULL, ChatModel, ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import EvomeshError
from evomesh.core.hashing import digest
from evomesh.core.text import shorten
from evomesh.rollout.cache import RunCache
from evomesh.rollout.callers import Caller, in_slots
from evomesh.rollout.event_loop import EventLoopThread
from evomesh.rollout.judge.prompt import Mark, Transcript, question, read_marks

_CACHED = "judgements"
_TRIES = 2  # for an answer that can't be read. The client retries a server's errors itself
_MIN_LINE = 400  # characters. A judge that has no room for so much of each episode can't judge it
_BYTES_PER_TOKEN = 4  # for a server that reports no usage


class BudgetSpent(EvomeshError):
    pass


@dataclass(frozen=True)
class JudgeModel:
    name: str
    run: Callable[[list[Caller], EventLoopThread], object]  # runs the callers to their end, with greedy decoding
    concurrency: int
    max_reason: int | None = None  # in characters. A small model would otherwise never come to its score


class Judgement(BaseModel):
    """Either a mark for each episode, or the reason why there are none."""

    marks: list[Mark] = []
    error: str | None = None
    was_shortened: bool = False
    tokens: int = 0
    pair_tokens: float = 0  # about what it would have cost with only two of its episodes


@dataclass
class JudgeUsage:
    calls: int = 0
    tokens: int = 0
    pair_tokens: float = 0

    def add(self, judgement: Judgement) -> None:
        self.calls += bool(judgement.tokens)
        self.tokens += judgement.tokens
        self.pair_tokens += judgement.pair_tokens


class Judge:
    def __init__(self, model: JudgeModel, rubric: str, budget: int, cache: RunCache, loop: EventLoopThread) -> None:
        self.name = model.name
        self.budget = budget
        self._model = model
        self._rubric = rubric
        self._cache = cache
        self._loop = loop
        self.usage = JudgeUsage()
        for stored in cache.values(_CACHED):
            self.usage.add(Judgement.model_validate_json(stored))

    def judge(self, questions: Sequence[Sequence[Transcript]]) -> list[Judgement]:
        """Each question is about a few episodes, which the judge sees together and in this order."""
        keys = [digest(self.name, self._request(transcripts).messages) for transcripts in questions]
        judgements: dict[str, Judgement] = {}

        async def answer(key: str, transcripts: Sequence[Transcript], model: ChatModel) -> None:
            with self._loop.interruptible():
                judgements[key] = await self._ask(transcripts, model)
            # A failure is stored only for its tokens, so that the question is asked again.
            stored_key = uuid4().hex if judgements[key].error else key
            await asyncio.to_thread(self._cache.put, _CACHED, stored_key, judgements[key].model_dump_json().encode())

        callers: list[Caller] = []
        for key, transcripts in dict(zip(keys, questions, strict=True)).items():
            stored = self._cache.get(_CACHED, key)
            if stored:
                judgements[key] = Judgement.model_validate_json(stored)
            else:
                callers.append(partial(answer, key, transcripts))
        if callers:
            self._model.run(in_slots(callers, self._model.concurrency), self._loop)
        return [judgements[key] for key in keys]

    def _request(self, transcripts: Sequence[Transcript], max_line: int | None = None) -> ChatRequest:
        request = question(self._rubric, transcripts, self._model.max_reason, max_line)
        if self._model.max_reason:  # the schema ends the answer before this does
            request.max_tokens = len(transcripts) * (self._model.max_reason + 32)
        return request

    async def _ask(self, transcripts: Sequence[Transcript], model: ChatModel) -> Judgement:
        if self.usage.tokens >= self.budget:
            raise BudgetSpent(f"The judge has used its budget of {self.budget:,} tokens. Raise judge_budget.")
        judgement = Judgement()
        max_line = None
        tries = 0
        while tries < _TRIES:
            request = self._request(transcripts, max_line)
            try:
                completion = await model(request, "")
            except ChatRequestError as error:
                judgement.error = str(error)
                longest_line = max(map(len, request.messages[-1]["content"].split("\n")))
                max_line = min(longest_line, max_line or longest_line) * 2 // 3
                if error.refusal.code != CONTEXT_FULL or max_line < _MIN_LINE:
                    break
                judgement.was_shortened = True
                continue
            tries += 1
            judgement.tokens += tokens_of(request, completion)
            try:
                judgement.marks = read_marks(completion.message["content"], len(transcripts))
            except ValueError:
                judgement.error = f"Its answer is no judgement: {shorten(completion.message['content'], 200)!r}"
            else:
                judgement.error = None
                break
        share_of_a_pair = len(str(self._request(transcripts[:2]).messages)) / len(
            str(self._request(transcripts).messages)
        )
        judgement.pair_tokens = share_of_a_pair * judgement.tokens
        self.usage.add(judgement)
        return judgement


def tokens_of(request: ChatRequest, completion: Completion) -> int:
    reported = completion.prompt_tokens + completion.completion_tokens
    texts = [message["content"] for message in (*request.messages, completion.message)]
    return reported or len("".join(texts).encode()) // _BYTES_PER_TOKEN
