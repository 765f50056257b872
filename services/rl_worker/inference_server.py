"""Serving a run's model for trying it out, while the worker has nothing to train."""

import asyncio
import gc
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import NoReturn

from evomesh.contracts.workers import ChatCall, ChatReply, ServedModel
from evomesh.core.completions import ChatRequestError, Completion
from evomesh.core.concurrency import in_thread, wait_at_most
from evomesh.core.errors import Conflict, Unavailable
from evomesh.core.settings import Settings
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.model import hardware
from evomesh.model.loading import load_base
from evomesh.model.policy import Policy
from evomesh.model.sampler import decode_completion, encode_request
from evomesh.model.sampling import SamplingParams, Turn
from rl_worker.calls import poll_completion

_UNLOAD_AFTER_SECONDS = 300
_FORGET_CALL_AFTER_SECONDS = 60
_DEFAULT_MAX_TOKENS = 512
_MIN_TEMPERATURE = 0.01  # unless it is 0, which is greedy
_PAUSED = "The worker has taken a run."


class InferenceServer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._paused = False
        self._loaded: tuple[ServedModel, Policy] | None = None
        self._completions: dict[str, asyncio.Future[Completion]] = {}  # by the call's id
        self._waiting: list[ChatCall] = []
        self._has_calls = asyncio.Event()
        self._busy = asyncio.Lock()

    async def answer(self, call: ChatCall) -> ChatReply:
        if call.id not in self._completions:
            if self._paused:
                raise Conflict(_PAUSED)
            loop = asyncio.get_running_loop()
            completion: asyncio.Future[Completion] = loop.create_future()
            completion.add_done_callback(
                lambda _: loop.call_later(_FORGET_CALL_AFTER_SECONDS, self._completions.pop, call.id)
            )
            self._completions[call.id] = completion
            self._waiting.append(call)
            self._has_calls.set()
        return await poll_completion(self._completions[call.id])

    async def pause(self) -> None:
        """Returns once the memory is free for training."""
        self._paused = True
        async with self._busy:
            self._unload()

    def resume(self) -> None:
        self._paused = False

    async def run(self) -> NoReturn:
        while True:
            idle_since = time.monotonic()
            await wait_at_most(self._has_calls, _UNLOAD_AFTER_SECONDS)
            self._has_calls.clear()
            async with self._busy:
                if time.monotonic() - idle_since >= _UNLOAD_AFTER_SECONDS:
                    self._unload()
                while self._waiting:
                    await self._answer_next_batch()

    async def _answer_next_batch(self) -> None:
        first = self._waiting[0]
        batch = [call for call in self._waiting if call.model == first.model and call.temperature == first.temperature]
        self._waiting = [call for call in self._waiting if call not in batch]
        try:
            answers = await in_thread(partial(self._generate, batch))
        except Exception as error:  # noqa: BLE001 (each caller gets it)
            answers = [error] * len(batch)
        for call, answer in zip(batch, answers, strict=True):
            if isinstance(answer, Completion):
                self._completions[call.id].set_result(answer)
            else:
                self._completions[call.id].set_exception(answer)

    def _generate(self, batch: Sequence[ChatCall]) -> list[Completion | Exception]:
        """The calls share their model and their temperature."""
        first = batch[0]
        policy = self._load(first.model)
        default_tokens = _default_max_tokens(policy, first.model)
        temperature = max(first.temperature, _MIN_TEMPERATURE) if first.temperature else 0
        max_new_tokens = max(call.request.max_tokens or default_tokens for call in batch)
        sampling = SamplingParams(temperature, max_new_tokens, policy.chat.stop_ids)

        turns: dict[str, Turn] = {}
        answers: dict[str, Completion | Exception] = {}
        for call in batch:
            request = call.request.model_copy(update={"max_tokens": call.request.max_tokens or default_tokens})
            try:
                turns[call.id] = encode_request(policy, request, call.seed, sampling)
            except ChatRequestError as error:
                answers[call.id] = error
        try:
            policy.sampler.sample(list(turns.values()), sampling, self._check_cancelled)
        finally:
            policy.sampler.release_memory()
        for call in batch:
            if call.id in turns:
                completion = decode_completion(policy, call.request, turns[call.id], sampling)
                completion.name_calls(call.id)
                answers[call.id] = completion
        return [answers[call.id] for call in batch]

    def _load(self, model: ServedModel) -> Policy:
        self._check_cancelled()
        if self._loaded and self._loaded[0] == model:
            return self._loaded[1]
        self._unload()
        hardware.tune_process()
        base = load_base(self._settings, model.base_model, model.revision, model.config, self._check_cancelled)
        try:
            with Artifacts.of(self._settings).reading(model.weights) if model.weights else nullcontext() as weights:
                policy = Policy(base, model.config, weights)
        except FileNotFoundError as error:
            raise Unavailable("The run's checkpoint has just been replaced. Ask again.") from error
        self._loaded = (model, policy)
        return policy

    def _unload(self) -> None:
        if self._loaded:
            self._loaded = None
            gc.collect()
            hardware.return_freed_memory()

    def _check_cancelled(self) -> None:
        if self._paused:
            raise Unavailable(_PAUSED)


def _default_max_tokens(policy: Policy, model: ServedModel) -> int:
    """For a caller who sets no limit."""
    tokens = _DEFAULT_MAX_TOKENS
    if policy.context_limit:
        tokens = min(tokens, policy.context_limit // 4)
    return max(tokens, model.config.max_new_tokens or 0)  # a model that reasons needs as many as in its run
