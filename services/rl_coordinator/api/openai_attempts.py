"""The endpoint of one attempt at a rollout. Its key is good for that attempt alone, and while it lasts."""

import asyncio
import hmac
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar
from uuid import uuid4

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, select

from evomesh.contracts.rollouts import AddSpans, AttemptRef, Span, SpanCounts, endpoint_path
from evomesh.contracts.workers import AgentCall
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Conflict, EvomeshError, NotFound, Unavailable
from evomesh.core.hashing import digest
from evomesh.core.text import storable
from evomesh.core.validation import validate
from evomesh.infra.messaging.mailbox import retry_during_outage
from evomesh.infra.service.service import Service
from rl_coordinator.api.openai_replies import (
    OpenAiRoute,
    as_refusal,
    body_of,
    complete,
    model_list,
    no_such_route,
    relay,
)
from rl_coordinator.rollouts import store
from rl_coordinator.rollouts.manager import RolloutManager
from rl_coordinator.tables import rollout_attempts, rollouts, runs

T = TypeVar("T")

_RETRY_SECONDS = 0.25


class _Batch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    spans: list[Span]


def router(service: Service, desk: RolloutManager) -> APIRouter:
    routes = APIRouter(prefix=endpoint_path("{rollout}", "{attempt}"), route_class=OpenAiRoute)
    together = service.database.together

    async def admitted(rollout: str, attempt: str, request: Request) -> AttemptRef:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        ref = AttemptRef(rollout=rollout, attempt=int(attempt) if attempt.isdecimal() and len(attempt) < 9 else 0)
        stored = await in_record(partial(_key_of, ref))
        if not (stored and scheme.lower() == "bearer" and hmac.compare_digest(stored, digest(key.strip()))):
            raise ChatRequestError("This is not the key of this attempt.", status=401, code="invalid_api_key")
        return ref

    async def in_record(work: Callable[[Connection], T]) -> T:
        try:
            return await retry_during_outage(partial(together, work))
        except (Conflict, NotFound) as error:
            raise ChatRequestError(str(error), status=403, code="attempt_over") from error

    async def answer(ref: AttemptRef, question: ChatRequest) -> Completion:
        """It outlasts an outage of the broker or the database, and ends when the attempt does."""
        asked = AgentCall(id=uuid4().hex, rollout=ref.rollout, attempt=ref.attempt, question=question)
        while True:
            address = (await in_record(partial(store.live, ref=ref))).address
            try:
                if found := await relay(service.bus, address, "answer", asked):
                    return found
            except (Conflict, Unavailable):  # if the worker has gone, the attempt will soon be cancelled
                await asyncio.sleep(_RETRY_SECONDS)

    Admitted = Annotated[AttemptRef, Depends(admitted)]

    @routes.post("/chat/completions")
    async def chat_completions(ref: Admitted, request: Request) -> Response:
        with desk.calling((ref.rollout, ref.attempt)) as was_answered:
            try:
                answers, response = await complete(request, lambda _, question: answer(ref, question))
            except EvomeshError as error:
                if not await request.is_disconnected():
                    await in_record(partial(store.note_call, ref=ref, turns=(), refusal=as_refusal(error)))
                raise
            if not await request.is_disconnected():  # an answer that the client has given up on is no turn
                await in_record(partial(store.note_call, ref=ref, turns=[one.turn for one in answers], refusal=None))
            was_answered()
        return response

    @routes.get("/models")
    async def models(ref: Admitted) -> Any:
        run = (
            select(runs.c.config).join(rollouts, rollouts.c.run_id == runs.c.run_id).where(rollouts.c.id == ref.rollout)
        )
        return model_list([(await together(lambda sql: sql.scalar(run)))["base_model"]])

    @routes.post("/spans")
    async def spans(ref: Admitted, request: Request) -> SpanCounts:
        body = storable(await body_of(request))
        batch = validate(_Batch, {"spans": body} if isinstance(body, list) else body)
        return await desk.add_spans(AddSpans(rollout=ref.rollout, attempt=ref.attempt, spans=batch.spans))

    @routes.api_route("/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
    async def other(rest: str) -> None:
        raise no_such_route(rest)

    return routes


def _key_of(ref: AttemptRef, sql: Connection) -> str | None:
    one = rollouts.c.id == ref.rollout, rollout_attempts.c.number == ref.attempt
    key: str | None = sql.scalar(select(rollout_attempts.c.key).join(rollouts).where(*one))
    return key
