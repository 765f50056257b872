"""Serving a run's model for trying it out, while the worker has nothing to train."""

import asyncio
import gc
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import NoReturn

from evomesh.contracts.workers import ChatCall, Relayed, Served
from evomesh.core.completions import ChatRequestError, Completion
from evomesh.core.concurrency import in_thread, wait_at_most
from evomesh.core.errors import Conflict, Unavailable
from evomesh.core.settings import Settings
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.model import hardware
from evomesh.model.completions import answer_of, turn_for
from evomesh.model.loading import load_base
from evomesh.model.policy import Policy
from evomesh.model.sampling import Sampling
from rl_worker.calls import relayed

_KEPT_SECONDS, _REMEMBERED_SECONDS = 300, 60
_LONGEST_REPLY = 512  # unless the caller asks for more
_TAKEN = "The worker has taken a run."


class InferenceServer:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._open = settings, True
        self._shown: tuple[Served, Policy] | None = None
        self._calls: dict[str, asyncio.Future[Completion]] = {}
        self._waiting: list[ChatCall] = []
        self._asked, self._busy = asyncio.Event(), asyncio.Lock()

    async def answer(self, call: ChatCall) -> Relayed:
        if call.id not in self._calls:
            if not self._open:
                raise Conflict(_TAKEN)
            loop = asyncio.get_running_loop()
            self._calls[call.id] = answered = loop.create_future()
            answered.add_done_callback(lambda _: loop.call_later(_REMEMBERED_SECONDS, self._calls.pop, call.id))
            self._waiting.append(call)
            self._asked.set()
        return await relayed(self._calls[call.id])

    async def close(self) -> None:
        """Returns once the memory is free for training."""
        self._open = False
        async with self._busy:
            self._unload()

    def open(self) -> None:
        self._open = True

    async def run(self) -> NoReturn:
        while True:
            since = time.monotonic()
            await wait_at_most(self._asked, _KEPT_SECONDS)
            self._asked.clear()
            async with self._busy:
                if time.monotonic() - since >= _KEPT_SECONDS:
                    self._unload()
                while self._waiting:
                    await self._answer_some()

    async def _answer_some(self) -> None:
        first = self._waiting[0]
        batch = [call for call in self._waiting if (call.model, call.temperature) == (first.model, first.temperature)]
        self._waiting = [call for call in self._waiting if call not in batch]
        try:
            answers = await in_thread(partial(self._compute, batch))
        except Exception as error:  # noqa: BLE001 (each caller gets it)
            answers = [error] * len(batch)
        for call, answer in zip(batch, answers, strict=True):
            answered = self._calls[call.id]
            answered.set_result(answer) if isinstance(answer, Completion) else answered.set_exception(answer)

    def _compute(self, batch: Sequence[ChatCall]) -> list[Completion | Exception]:
        policy, first = self._load(batch[0].model), batch[0]
        usual = min(_LONGEST_REPLY, (policy.context_limit or 2**31) // 4)
        usual = max(usual, first.model.recipe.max_new_tokens or 0)  # a model that reasons needs the room of its run
        longest = max(call.question.max_tokens or usual for call in batch)
        sampling = Sampling(first.temperature and max(first.temperature, 0.01), longest, policy.chat.stop_ids)
        turns, answers = {}, dict[str, Completion | Exception]()
        for call in batch:
            question = call.question.model_copy(update={"max_tokens": call.question.max_tokens or usual})
            try:
                turns[call.id] = turn_for(policy, question, call.seed, sampling)
            except ChatRequestError as error:
                answers[call.id] = error
        try:
            policy.engine.sample(list(turns.values()), sampling, self._pulse)
        finally:
            policy.engine.rest()
        for call in (call for call in batch if call.id in turns):
            answers[call.id] = answer = answer_of(policy, call.question, turns[call.id], sampling)
            answer.name_calls(call.id)
        return [answers[call.id] for call in batch]

    def _load(self, model: Served) -> Policy:
        self._pulse()
        if not (self._shown and self._shown[0] == model):
            self._unload()
            hardware.tune_process()
            base = load_base(self._settings, model.base_model, model.revision, model.recipe, self._pulse)
            try:
                with Artifacts.of(self._settings).reading(model.weights) if model.weights else nullcontext() as weights:
                    self._shown = model, Policy(base, model.recipe, weights)
            except FileNotFoundError as error:
                raise Unavailable("The run's checkpoint has just been replaced. Ask again.") from error
        return self._shown[1]

    def _unload(self) -> None:
        if self._shown:
            self._shown = None
            gc.collect()
            hardware.return_freed_memory()

    def _pulse(self) -> None:
        if not self._open:
            raise Unavailable(_TAKEN)
