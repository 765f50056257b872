"""The OpenAI endpoint that serves runs, champions and canaries, through the inference servers."""

import asyncio
import logging
from uuid import uuid4

from fastapi import APIRouter, Request, Response

from evomesh.chat.openai_requests import read_sampling_options
from evomesh.contracts.serving import WEIGHTS_GONE, ChatCall
from evomesh.contracts.traffic import EPISODE_HEADER
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import EvomeshError
from evomesh.infra.messaging.deltas import receiving_deltas
from evomesh.infra.service.service import Service
from rl_coordinator.api.openai_calls import ModelCall, add_model_routes
from rl_coordinator.api.openai_replies import ModelList, OpenAiRoute, model_list, refuse_other_paths
from rl_coordinator.api.served_models import ServedModels, Version
from rl_coordinator.model_calls import ask_inference_server
from rl_coordinator.traffic.recorder import Recorder

log = logging.getLogger(__name__)

_LOOKUPS = 3


def router(service: Service, recorder: Recorder) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=OpenAiRoute)
    models = ServedModels(service)

    async def sample(call: ModelCall, version: Version, *, with_tokens: bool = False) -> list[Completion]:
        """All choices are of one model, even if the champion changes meanwhile."""
        options = read_sampling_options(call.choices[0])

        async def get_completion(request: ChatRequest) -> Completion:
            call_id = uuid4().hex
            chat_call = ChatCall(
                id=call_id,
                model=version.model,
                request=request.with_system_prompt(version.system_prompt),
                options=options,
                seed=call_id if call.body.seed is None else f"{call.body.seed}/{request.choice}",
                stream=call.body.stream,
                with_tokens=with_tokens,
            )
            async with receiving_deltas(service.bus, call_id, request.on_delta):
                return await ask_inference_server(service.bus, chat_call)

        choices = [asyncio.create_task(get_completion(choice)) for choice in call.choices]
        try:
            return await asyncio.gather(*choices)
        finally:
            for choice in choices:  # after one has failed, the others would be sampled for nothing
                choice.cancel()

    async def complete(call: ModelCall) -> list[Completion]:
        version, agent = await models.find(call.body.model)
        if not (agent and agent.improvement):
            return await sample(call, version)

        recording = await recorder.begin(agent, call.reply_id, call.choices[0], call.headers.get(EPISODE_HEADER))
        call.own_fields["episode_id"] = recording.episode
        failure = None
        if recording.canary and recording.to_challenger:
            try:
                challenger = await models.version(recording.canary)
                completions = await sample(call, challenger, with_tokens=recording.keeps_text)
            except EvomeshError as error:
                if call.has_streamed:
                    raise
                failure = error
            else:
                recorder.finish(recording, challenger.model, completions[0])
                return completions
        completions = await sample(call, version, with_tokens=recording.keeps_text)
        if failure:  # and it was not the caller's fault, or the champion would have failed too
            log.warning("The champion has answered for the canary %s. %s", recording.canary, failure)
        recorder.finish(recording, version.model, completions[0])
        return completions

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
