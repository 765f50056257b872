"""The OpenAI endpoint that serves runs and champions, through the inference servers. Nothing is recorded."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from uuid import uuid4

from fastapi import APIRouter, Request, Response

from evomesh.chat.openai_requests import read_sampling_options
from evomesh.contracts.events.topics import INFERENCE, inference_at
from evomesh.contracts.serving import ANSWER_CHAT, CANCEL_CHAT_SUBJECT, WEIGHTS_GONE, ChatCall
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Conflict, Unavailable
from evomesh.infra.messaging.bus import NATS_ERRORS, Bus
from evomesh.infra.messaging.deltas import receiving_deltas
from evomesh.infra.service.service import Service
from rl_coordinator.api.openai_calls import ModelCall, add_model_routes
from rl_coordinator.api.openai_replies import ModelList, OpenAiRoute, ask_model, model_list, refuse_other_paths
from rl_coordinator.api.served_models import ServedModels

_WAIT_FOR_SERVER_SECONDS = 10  # long enough for one to restart
_RETRY_SECONDS = 0.2
_LOOKUPS = 3


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=OpenAiRoute)
    models = ServedModels(service)

    async def complete(call: ModelCall) -> list[Completion]:
        """All choices are of one model, even if the champion changes meanwhile."""
        options = read_sampling_options(call.choices[0])
        model, system_prompt = await models.find(call.body.model)

        async def get_completion(request: ChatRequest) -> Completion:
            call_id = uuid4().hex
            chat_call = ChatCall(
                id=call_id,
                model=model,
                request=request.with_system_prompt(system_prompt),
                options=options,
                seed=call_id if call.body.seed is None else f"{call.body.seed}/{request.choice}",
                stream=call.body.stream,
            )
            async with receiving_deltas(service.bus, call_id, request.on_delta):
                return await _ask_a_server(service.bus, chat_call)

        choices = [asyncio.create_task(get_completion(choice)) for choice in call.choices]
        try:
            return await asyncio.gather(*choices)
        finally:
            for choice in choices:  # after one has failed, the others would be sampled for nothing
                choice.cancel()

    async def complete_with_newest_checkpoint(call: ModelCall) -> list[Completion]:
        for _ in range(_LOOKUPS - 1):
            try:
                return await complete(call)
            except ChatRequestError as error:
                if error.refusal.code != WEIGHTS_GONE:
                    raise
        return await complete(call)

    async def call_model(request: Request) -> Response:
        """`model` is a run's id, or an environment's name for its champion."""
        call = await ModelCall.read(request)
        answering = asyncio.create_task(complete_with_newest_checkpoint(call))
        return await call.respond(answering, on_broken_stream=answering.cancel)

    add_model_routes(routes, call_model)

    @routes.get("/models")
    async def list_models() -> ModelList:
        """The environments that have a champion, and the newest completed runs."""
        return model_list(await models.names())

    refuse_other_paths(routes)
    return routes


async def _ask_a_server(bus: Bus, call: ChatCall) -> Completion:
    """If the server goes away, another samples the reply again, from the same seed."""
    ask = partial(ask_model, bus, ANSWER_CHAT, call)
    server = INFERENCE
    failing_since: float | None = None
    try:
        while True:
            try:
                reply = await ask(server)
            except (Conflict, Unavailable) as error:
                server = INFERENCE
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _WAIT_FOR_SERVER_SECONDS:
                    advice = "Start one with `evomesh serve inference`."
                    raise Unavailable(bus.problem or f"No inference server answers. {advice}") from error
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if reply.answer:
                return reply.answer
            server = inference_at(reply.address)
            failing_since = None
    except asyncio.CancelledError:
        with suppress(Unavailable, *NATS_ERRORS):
            await bus.client.publish(CANCEL_CHAT_SUBJECT, call.id.encode())
        raise
