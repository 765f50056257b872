"""Loading models on first use, unloading idle ones, and sampling with them. Importing this module loads torch."""

import asyncio
import gc
import logging
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from evomesh.contracts.serving import WEIGHTS_GONE, ChatCall, ServedModel
from evomesh.core.completions import ChatRequestError, Completion
from evomesh.core.concurrency import in_thread
from evomesh.core.errors import Damaged, Unavailable
from evomesh.core.settings import Settings
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.model import hardware
from evomesh.model.checks import ModelTooLarge
from evomesh.model.serving.models import LoadedModel
from evomesh.model.serving.scheduler import Scheduler

log = logging.getLogger(__name__)

_MAX_MODELS = 16  # beyond these, idle ones are unloaded at once
_UNLOAD_AFTER_SECONDS = 900


@dataclass
class _Entry:
    loading: asyncio.Task[LoadedModel]
    users: int = 0
    used_at: float = field(default_factory=time.monotonic)


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._artifacts = Artifacts.of(settings)
        self._scheduler = Scheduler()
        self._entries: dict[str, _Entry] = {}  # by the served model, as JSON
        self._loading_one = asyncio.Lock()  # so that two adapters of one base don't each load it

    @property
    def models(self) -> list[LoadedModel]:
        return [entry.loading.result() for entry in list(self._entries.values()) if _is_loaded(entry)]

    def close(self) -> None:
        self._scheduler.close()

    async def complete(self, call: ChatCall, on_token: Callable[[], None]) -> Completion:
        """`on_token` is called on the sampling thread."""
        key = call.model.model_dump_json()
        if key not in self._entries:
            self._entries[key] = _Entry(asyncio.create_task(self._load(key, call.model)))
        entry = self._entries[key]
        entry.users += 1
        try:
            return await self._sample(await asyncio.shield(entry.loading), call, on_token)
        finally:
            entry.users -= 1
            entry.used_at = time.monotonic()

    def unload_idle(self, *, for_seconds: float = _UNLOAD_AFTER_SECONDS) -> bool:
        """Returns whether there were any."""
        idle = [key for key, entry in self._entries.items() if _is_loaded(entry) and not entry.users]
        idle.sort(key=lambda key: self._entries[key].used_at)
        surplus = len(self._entries) - _MAX_MODELS
        cutoff = time.monotonic() - for_seconds
        keys = [key for place, key in enumerate(idle) if place < surplus or self._entries[key].used_at <= cutoff]
        for key in keys:
            self._scheduler.forget(self._entries.pop(key).loading.result())
        if keys:
            gc.collect()
            hardware.return_freed_memory()
        return bool(keys)

    async def _sample(self, model: LoadedModel, call: ChatCall, on_token: Callable[[], None]) -> Completion:
        turn = await asyncio.to_thread(model.encode, call.request, call.options, call.seed)
        stream = turn.on_token

        def note_token(sampled: list[int]) -> None:
            on_token()
            if stream:
                stream(sampled)

        turn.on_token = note_token
        await asyncio.wrap_future(self._scheduler.submit(model, turn))
        completion = await asyncio.to_thread(model.decode, call.request, turn)
        completion.name_calls(call.id)
        completion.tokens = None
        if call.with_tokens:
            completion.sampled_ids = turn.sampled
            completion.logprobs = turn.logprobs
        return completion

    async def _load(self, key: str, served: ServedModel) -> LoadedModel:
        try:
            async with self._loading_one:
                self.unload_idle()
                return await self._load_making_room(served)
        except BaseException:
            del self._entries[key]  # so that the next request tries again
            raise

    async def _load_making_room(self, served: ServedModel) -> LoadedModel:
        while True:
            try:
                return await in_thread(partial(self._read_and_load, served))
            except ModelTooLarge as error:
                traceback.clear_frames(error.__traceback__)  # they refer to the models that are to be freed
                if not self.unload_idle(for_seconds=0):
                    raise Unavailable(
                        f"The inference server has too little free memory for {served.run_id}."
                    ) from error

    def _read_and_load(self, served: ServedModel) -> LoadedModel:
        log.info("Loading the model of run %s", served.run_id)
        try:
            with self._artifacts.reading(served.weights) if served.weights else nullcontext() as folder:
                return LoadedModel.load(self._settings, served, folder, self.models)
        except Damaged as error:  # no fault of the caller's
            raise ChatRequestError(str(error), status=503) from error
        except FileNotFoundError as error:
            message = f"The checkpoint of run {served.run_id} is not in the inference server's artifact store."
            raise ChatRequestError(message, status=503, code=WEIGHTS_GONE) from error


def _is_loaded(entry: _Entry) -> bool:
    return entry.loading.done()  # one that fails has removed itself
