"""The OpenAI endpoint of one attempt at a rollout. Its API key is valid only for that attempt, and while it lasts."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, TypeVar
from uuid import uuid4

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, select

from evomesh.contracts.events.topics import worker_at
from evomesh.contracts.rollouts import AddSpans, AttemptRef, Span, SpanCounts, endpoint_path
from evomesh.contracts.workers import ANSWER_AGENT, AgentCall
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Conflict, EvomeshError, NotFound, Unavailable
from evomesh.core.hashing import digest
from evomesh.core.text import storable
from evomesh.core.validation import validate
from evomesh.infra.messaging.deltas import receiving_deltas
from evomesh.infra.messaging.mailbox import retry_during_outage
from evomesh.infra.service.bodies import openapi_body
from evomesh.infra.service.service import Service
from rl_coordinator.api.openai_calls import ModelCall, add_model_routes
from rl_coordinator.api.openai_replies import (
    ModelList,
    OpenAiRoute,
    as_chat_error,
    model_list,
    read_json,
    refuse_other_paths,
)
from rl_coordinator.model_calls import ask_model
from rl_coordinator.rollouts import store
from rl_coordinator.rollouts.manager import RolloutManager
from rl_coordinator.tables import rollouts, runs

T = TypeVar("T")

_RETRY_SECONDS = 0.25


class SpanBatch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    spans: list[Span]


def router(service: Service, manager: RolloutManager) -> APIRouter:
    routes = APIRouter(prefix=endpoint_path("{rollout}", "{attempt}"), route_class=OpenAiRoute)

    async def transact(work: Callable[[Connection], T]) -> T:
        try:
            return await retry_during_outage(partial(service.database.run_grouped, work))
        except (Conflict, NotFound) as error:
            raise ChatRequestError(str(error), status=403, code="attempt_over") from error

    async def authenticate(rollout: str, attempt: str, request: Request) -> AttemptRef:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        is_number = attempt.isdecimal() and len(attempt) < 9
        ref = AttemptRef(rollout=rollout, attempt=int(attempt) if is_number else 0)
        key_digest = await transact(partial(store.key_digest_of, ref=ref))
        if not (key_digest and scheme.lower() == "bearer" and hmac.compare_digest(key_digest, digest(key.strip()))):
            raise ChatRequestError("This is not the key of this attempt.", status=401, code="invalid_api_key")
        return ref

    async def get_completion(ref: AttemptRef, request: ChatRequest) -> Completion:
        """Waits through an outage of the broker or the database, until the attempt ends."""
        streams = request.on_delta is not None
        call = AgentCall(id=uuid4().hex, rollout=ref.rollout, attempt=ref.attempt, request=request, stream=streams)
        async with receiving_deltas(service.bus, call.id, request.on_delta):
            while True:
                rollout = await transact(partial(store.get_live, ref=ref))
                try:
                    reply = await ask_model(service.bus, ANSWER_AGENT, call, worker_at(rollout.worker_address))
                except (Conflict, Unavailable):  # if the worker has gone, the attempt will soon be cancelled
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                if reply.answer:
                    return reply.answer

    @asynccontextmanager
    async def noting_refusal(ref: AttemptRef) -> AsyncIterator[None]:
        try:
            yield
        except EvomeshError as error:
            await transact(partial(store.note_call, ref=ref, turns=(), refusal=as_chat_error(error)))
            raise

    async def complete_choices(ref: AttemptRef, call: ModelCall) -> list[Completion]:
        completions: list[Completion] = []
        choices = [get_completion(ref, choice) for choice in call.choices]
        for result in await asyncio.gather(*choices, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            completions.append(result)
        return completions

    async def complete(ref: AttemptRef, call: ModelCall) -> list[Completion]:
        """It is cancelled if the client gives up before any text has come, and is then no turn."""
        with manager.calling_model(ref) as activity:
            async with noting_refusal(ref):
                completions = await complete_choices(ref, call)
            turns = [completion.turn for completion in completions]
            await transact(partial(store.note_call, ref=ref, turns=turns, refusal=None))
            activity.note_completion()
        return completions

    Authenticated = Annotated[AttemptRef, Depends(authenticate)]

    async def call_model(ref: Authenticated, request: Request) -> Response:
        async with noting_refusal(ref):
            call = await ModelCall.read(request)
        answering = asyncio.create_task(complete(ref, call))
        if call.body.stream:
            manager.note_stream(ref, answering)
        # The agent may act on the start of a stream, so that is sampled to its end, and is a turn.
        return await call.respond(answering, on_broken_stream=lambda: None)

    add_model_routes(routes, call_model)

    @routes.get("/models")
    async def list_models(ref: Authenticated) -> ModelList:
        query = select(runs.c.config).join(rollouts, rollouts.c.run_id == runs.c.run_id)
        config = await service.database.run_grouped(lambda sql: sql.scalar(query.where(rollouts.c.id == ref.rollout)))
        return model_list([config["base_model"]])

    @routes.post("/spans", openapi_extra=openapi_body(SpanBatch))
    async def add_spans(ref: Authenticated, request: Request) -> SpanCounts:
        """The body may also be the bare list."""
        body = storable(await read_json(request))
        batch = validate(SpanBatch, {"spans": body} if isinstance(body, list) else body)
        return await manager.add_spans(AddSpans(rollout=ref.rollout, attempt=ref.attempt, spans=batch.spans))

    refuse_other_paths(routes)
    return routes
