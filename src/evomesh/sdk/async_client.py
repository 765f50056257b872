"""`Client` and `Run` for asyncio. Each call runs in a thread of its own, so reading a large file blocks no loop."""

import asyncio
import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from evomesh.contracts.exports import ModelForm
from evomesh.contracts.runs import RunState, RunStatus
from evomesh.core.concurrency import in_thread
from evomesh.core.errors import EvomeshError
from evomesh.core.tasks import Split
from evomesh.sdk.client import Client
from evomesh.sdk.options import PromptOptions, TrainOptions
from evomesh.sdk.run import Messages, Run, check_deadline, outcome_of


class AsyncRun:
    """It has the methods of `Run`."""

    def __init__(self, run: Run) -> None:
        self.id = run.id
        self.url = run.url
        self._run = run

    def __repr__(self) -> str:
        return f"<AsyncRun {self.id} at {self.url}>"

    async def status(self) -> RunStatus:
        return await in_thread(self._run.status)

    async def wait(self, timeout: float | None = None) -> RunStatus:
        """Cancelling this ends only the wait."""
        deadline = None if timeout is None else time.monotonic() + timeout
        abandoned = threading.Event()

        def on_poll() -> None:
            if abandoned.is_set():
                raise EvomeshError("Nobody waits any more.")
            check_deadline(self.id, deadline)

        try:
            return outcome_of(await in_thread(partial(self._run.follow, on_poll)))
        except asyncio.CancelledError:
            abandoned.set()
            raise

    async def metrics(self) -> list[dict[str, float]]:
        return await in_thread(self._run.metrics)

    async def episodes(self, split: Split | None = None) -> list[dict[str, Any]]:
        return await in_thread(partial(self._run.episodes, split))

    async def config(self, *, raw: bool = False) -> dict[str, Any]:
        return await in_thread(partial(self._run.config, raw=raw))

    async def chat(self, messages: Messages, *, temperature: float = 0, max_new_tokens: int | None = None) -> str:
        return await in_thread(
            partial(self._run.chat, messages, temperature=temperature, max_new_tokens=max_new_tokens)
        )

    async def predict(self, prompts: Any, **options: Unpack[PromptOptions]) -> list[str | None]:
        return await in_thread(partial(self._run.predict, prompts, **options))

    async def download(
        self, folder: str | os.PathLike[str] | None = None, *, form: ModelForm | None = None, overwrite: bool = False
    ) -> Path:
        return await in_thread(partial(self._run.download, folder, form=form, overwrite=overwrite))

    async def cancel(self) -> None:
        await in_thread(self._run.cancel)


class AsyncClient:
    """It has the methods of `Client`, apart from `local`."""

    def __init__(self, url: str | None = None, *, token: str | None = None, quiet: bool = False) -> None:
        self._client = Client(url, token=token, quiet=quiet)
        self.url = self._client.url

    async def close(self) -> None:
        await in_thread(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def train(self, environment: str | None = None, **options: Unpack[TrainOptions]) -> AsyncRun:
        return AsyncRun(await in_thread(partial(self._client.train, environment, **options)))

    async def eval(self, environment: str | None = None, **options: Unpack[TrainOptions]) -> AsyncRun:
        return AsyncRun(await in_thread(partial(self._client.eval, environment, **options)))

    async def compare(
        self, models: Sequence[str], environment: str | None = None, **options: Unpack[TrainOptions]
    ) -> list[dict[str, Any]]:
        return await in_thread(partial(self._client.compare, models, environment, **options))

    async def run(self, run_id: str) -> AsyncRun:
        return AsyncRun(await in_thread(partial(self._client.run, run_id)))

    async def runs(self, status: RunState | None = None, limit: int = 50) -> list[AsyncRun]:
        return [AsyncRun(run) for run in await in_thread(partial(self._client.runs, status, limit))]
