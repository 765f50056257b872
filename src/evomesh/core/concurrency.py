"""Running coroutines side by side."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")
AsyncFunction = Callable[[], Coroutine[Any, Any, object]]


async def race(*jobs: AsyncFunction) -> None:
    """Run the jobs until one ends, then stop the rest. Its error, if any, is raised here."""
    tasks = [asyncio.create_task(job()) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        # Cancel repeatedly: on Python 3.11 a `wait_for`, as in nats-py, can swallow a cancellation.
        while not all(task.done() for task in tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=3)
        errors = {task: task.exception() for task in tasks if not task.cancelled()}
    for task in done:
        error = errors.get(task)
        if error:
            raise error


async def in_thread(work: Callable[[], T]) -> T:
    """Run in a daemon thread, which does not delay the process's exit as an executor's thread does."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # noqa: BLE001 (raised again by the await below)
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def maybe_await(result: Any) -> Any:
    """Lets a user's function be either sync or async."""
    return await result if inspect.isawaitable(result) else result
