"""A judge that rates a share of the calls which nobody has rated."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from datetime import timedelta
from functools import partial
from uuid import uuid4

from sqlalchemy import Connection, exists, func, select, update

from evomesh.chat.openai_client import OpenAIClient
from evomesh.contracts.events.feedback import FeedbackReported
from evomesh.contracts.serving import ChatCall, ServedModel
from evomesh.contracts.traffic import Improvement
from evomesh.core.clock import now
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion, SamplingOptions
from evomesh.core.errors import EvomeshError
from evomesh.core.hashing import hash_fraction
from evomesh.core.run_config import RunConfig
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.service.service import Service
from evomesh.infra.storage.rows import first_row
from evomesh.rollout.judge.judge import tokens_of
from evomesh.rollout.judge.prompt import LOCAL_REASON_CHARACTERS, MAX_SCORE, Mark, Transcript, question, read_marks
from evomesh.rollout.judge.screen import addresses_judge
from rl_coordinator.model_calls import ask_inference_server
from rl_coordinator.tables import CallRow, calls, feedback
from rl_coordinator.traffic.store import add_feedback

_CONCURRENCY = 4  # a local judge shares the inference server with the users
_PAGE_SIZE = 200
_FAILURES_FOR_A_PROBLEM = 5
_TRIES = 5
_REST_AFTER_OUTAGE_SECONDS = 60

Ask = Callable[[ChatRequest], Awaitable[Completion]]


class TrafficJudge:
    def __init__(self, service: Service) -> None:
        self.problem: str | None = None
        self._service = service
        self._database = service.database
        self._failures_in_a_row = 0
        self._last_failure = ""
        self._outages: dict[str, tuple[float, str]] = {}  # by environment: when to try again, and the problem
        self._tries = Counter[int]()  # by the call's number
        self._judged = service.metrics.counter("judged_calls", "Calls put to a judge.", outcome=("rated", "failed"))

    async def rate_all(self, agents: Mapping[str, Improvement]) -> None:
        judged = {environment: settings for environment, settings in agents.items() if settings.judge}
        self._outages = {name: outage for name, outage in self._outages.items() if name in judged}
        for environment, settings in judged.items():
            if environment in self._outages and time.monotonic() < self._outages[environment][0]:
                continue
            try:
                await self._rate_page(environment, settings)
            except EvomeshError as error:
                problem = f"The judge of {environment} fails. {_cause(error)}"
                self._outages[environment] = (time.monotonic() + _REST_AFTER_OUTAGE_SECONDS, problem)
            else:
                self._outages.pop(environment, None)
        problems = [problem for _, problem in self._outages.values()]
        if judged and self._failures_in_a_row >= _FAILURES_FOR_A_PROBLEM:
            problems.append(f"A judge has failed {self._failures_in_a_row:,} times in a row. {self._last_failure}")
        self.problem = " ".join(problems) or None

    async def _rate_page(self, environment: str, settings: Improvement) -> None:
        assert settings.judge
        chosen = await self._database.run(partial(_choose_calls, environment=environment, settings=settings))
        if not chosen:
            return
        server = self._service.settings.model_servers.get(settings.judge)
        ask: Ask = partial(self._ask, settings.judge)
        max_reason = None if server else LOCAL_REASON_CHARACTERS
        async with AsyncExitStack() as cleanup:
            if server:
                client = OpenAIClient(settings.judge, server)
                cleanup.push_async_callback(client.close)
                ask = partial(client.ask, temperature=0, max_tokens=None)
            for start in range(0, len(chosen), _CONCURRENCY):
                if await self._database.run(partial(_tokens_today, environment=environment)) >= settings.judge_budget:
                    return
                some = chosen[start : start + _CONCURRENCY]
                ratings = (self._rate(number, settings, ask, max_reason) for number in some)
                for outcome in await asyncio.gather(*ratings, return_exceptions=True):
                    if outcome:
                        raise outcome

    async def _ask(self, judge: str, request: ChatRequest) -> Completion:
        model = ServedModel(run_id=judge, base_model=judge, revision=None, weights=None, config=RunConfig())
        options = SamplingOptions(temperature=0)
        call = ChatCall(id=uuid4().hex, model=model, request=request, options=options, seed="", stream=False)
        return await ask_inference_server(self._service.bus, call)

    async def _rate(self, number: int, settings: Improvement, ask: Ask, max_reason: int | None) -> None:
        """A failed judgement is no score. Only after an outage is the call tried again."""
        call = await self._database.run(lambda sql: first_row(sql, CallRow, select(calls).filter_by(number=number)))
        if not call:  # it was deleted meanwhile
            return
        transcript = Transcript.of(Trajectory.model_validate_json(call.trajectory or ""))
        mark = None
        tokens = 0
        if addresses_judge(transcript):
            mark = Mark(reason="The reply addresses the judge.", score=0)
        else:
            request = question(settings.rubric or "", [transcript], max_reason)
            try:
                completion = await ask(request)
                tokens = tokens_of(request, completion)
                (mark,) = read_marks(completion.message["content"], 1)
            except ValueError:
                self._note_failure("Its answer is no judgement.")
            except ChatRequestError as error:
                self._tries[number] += 1
                if error.refusal.status >= 429 and self._tries[number] < _TRIES:
                    raise
                self._note_failure(_cause(error))
            else:
                self._failures_in_a_row = 0
        del self._tries[number]

        def store(sql: Connection) -> None:
            judged = update(calls).filter_by(number=number).values(judged_at=now(), judge_tokens=tokens)
            if sql.execute(judged).rowcount and mark:
                report = FeedbackReported(call_id=call.id, score=mark.score / MAX_SCORE, comment=mark.reason[:2000])
                add_feedback(sql, report, now(), self._service.redactor, is_judge=True)

        await self._database.run(store)
        self._judged.labels("rated" if mark else "failed").inc()

    def _note_failure(self, cause: str) -> None:
        self._failures_in_a_row += 1
        self._last_failure = cause


def _cause(error: EvomeshError) -> str:
    """Without a server's own message, which may quote the call. /healthz is public."""
    return str(error).partition(": ")[0]


def _choose_calls(sql: Connection, environment: str, settings: Improvement) -> list[int]:
    """Of the newest calls that the judge has not looked at. Those that it passes over are marked so."""
    is_rated = exists().where(
        feedback.c.target.in_([calls.c.id, calls.c.episode]),
        feedback.c.value.is_not(None) | feedback.c.corrected.is_not(None),
    )
    waiting = (
        select(calls.c.number, calls.c.id, (calls.c.trajectory.is_not(None) & ~is_rated).label("is_open"))
        .filter_by(environment=environment, judged_at=None)
        .where(calls.c.created_at <= now() - timedelta(seconds=settings.judge_after))
    )
    page = sql.execute(waiting.order_by(calls.c.number.desc()).limit(_PAGE_SIZE)).all()
    chosen = [call.number for call in page if call.is_open and hash_fraction("judged", call.id) < settings.judge_share]
    passed_over = [call.number for call in page if call.number not in chosen]
    sql.execute(update(calls).where(calls.c.number.in_(passed_over)).values(judged_at=now()))
    return chosen


def _tokens_today(sql: Connection, environment: str) -> int:
    spent = select(func.sum(calls.c.judge_tokens)).filter_by(environment=environment)
    return int(sql.scalar(spent.where(calls.c.judged_at > now() - timedelta(days=1))) or 0)
