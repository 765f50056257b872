"""Running coroutines side by side."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

Job = Callable[[], Coroutine[Any, Any, object]]


async def race(*jobs: Job) -> None:
    """Run the jobs until one ends, then stop the rest. Its error, if any, is raised here."""
    tasks = [asyncio.create_task(job()) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        # More than once if need be: on Python 3.11 a `wait_for`, as in nats-py, can swallow a cancellation.
        while running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=3)
        errors = {task: task.exception() for task in tasks if not task.cancelled()}
    for task in done:
        if error := errors.get(task):
            raise error


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
