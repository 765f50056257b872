"""The thread and event loop that a run's environments live on. They go on while the model computes elsewhere."""

import asyncio
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from evomesh.core.errors import EvomeshError

T = TypeVar("T")

TICK_SECONDS = 0.2
_LEEWAY_SECONDS = 5


class Overdue(Exception):
    pass


class EventLoopThread:
    def __init__(self) -> None:
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=(loop,), name="episodes", daemon=True).start()
        self.close = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        self.waits = 0  # how often an environment has made the loop wait
        self.stopping = self.stuck = False
        self._interruptible: set[asyncio.Task[Any]] = set()
        self._due: dict[object, tuple[float, str]] = {}

    def run(self, work: Coroutine[Any, Any, T], pulse: Callable[[], None] = lambda: None) -> T:
        with self.running(work) as outcome:
            while wait([outcome], TICK_SECONDS).not_done:
                pulse()
                self.check()
        return outcome.result()

    @contextmanager
    def running(self, work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        """Leaving early interrupts the work, and waits until it has tidied up."""
        self.stopping = False
        outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        settled = threading.Event()
        outcome.add_done_callback(lambda _: settled.set())
        try:
            yield outcome
        finally:
            if not settled.is_set():
                self._loop.call_soon_threadsafe(self._interrupt)
            while not (self.stuck or settled.wait(TICK_SECONDS)):
                self.check()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Only work inside this is cancelled, so that closing an episode is never cut short."""
        if self.stopping:
            raise asyncio.CancelledError
        task = asyncio.current_task()
        assert task
        self._interruptible.add(task)
        try:
            yield
        finally:
            self._interruptible.discard(task)

    async def ask(self, name: str, answer: Awaitable[T], seconds: float | None) -> T:
        """Wait for an environment. In the caller's task, since some libraries must be left in the one that entered."""
        waited, limit = self._loop.call_soon(self._count_wait), asyncio.timeout(seconds)
        if seconds:
            self._due[limit] = time.monotonic() + 2 * seconds + _LEEWAY_SECONDS, name
        try:
            async with limit:
                return await answer
        except TimeoutError as error:
            if not limit.expired():
                raise
            raise Overdue(f"no answer within {seconds:g} s (env_timeout)") from error
        finally:
            self._due.pop(limit, None)
            waited.cancel()

    def check(self) -> None:
        """From another thread: raise if an environment holds up the loop, where no timeout can reach it."""
        if late := [name for due, name in list(self._due.values()) if due < time.monotonic()]:
            self.stuck = True
            raise EvomeshError(
                f"The environment {late[-1]} blocks long past env_timeout, and can't be interrupted. Move its blocking "
                "calls to asyncio.to_thread, and let CancelledError through."
            )

    def _count_wait(self) -> None:
        self.waits += 1

    def _interrupt(self) -> None:
        self.stopping = True
        for task in self._interruptible:
            task.cancel()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
    if left := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
        loop.run_until_complete(asyncio.wait(left, timeout=_LEEWAY_SECONDS))
    loop.close()
