"""The episode thread: the event loop on which a run's environments live.

The model computes on the training thread, so environments go on meanwhile. `run`, `running` and `raise_if_stuck` are
called from the training thread; `interruptible` and `wait_for` from coroutines on the loop.
"""

import asyncio
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from evomesh.core.errors import EvomeshError

T = TypeVar("T")

POLL_SECONDS = 0.2  # how often the training thread looks up while it waits
_LEEWAY_SECONDS = 5


class EnvironmentTimeout(Exception):
    pass


class EventLoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=(self._loop,), name="episodes", daemon=True).start()
        self.close = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        self.waits = 0  # how often an environment has made the loop wait
        self.stopping = False
        self.stuck = False
        self._interruptible: set[asyncio.Task[Any]] = set()
        self._stuck_after: dict[asyncio.Timeout, tuple[float, str]] = {}  # for each wait: a time, and the environment

    def run(self, work: Coroutine[Any, Any, T], check_cancelled: Callable[[], None] = lambda: None) -> T:
        with self.running(work) as outcome:
            while wait([outcome], POLL_SECONDS).not_done:
                check_cancelled()
                self.raise_if_stuck()
        return outcome.result()

    @contextmanager
    def running(self, work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        """Leaving early interrupts the work, and waits until it has cleaned up."""
        self.stopping = False
        outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        done = threading.Event()
        outcome.add_done_callback(lambda _: done.set())
        try:
            yield outcome
        finally:
            if not done.is_set():
                self._loop.call_soon_threadsafe(self._interrupt)
            while not (self.stuck or done.wait(POLL_SECONDS)):
                self.raise_if_stuck()

    def raise_if_stuck(self) -> None:
        """An environment may block the loop itself, where no timeout can reach it."""
        waits = list(self._stuck_after.values())
        blocking = [environment for deadline, environment in waits if deadline < time.monotonic()]
        if blocking:
            self.stuck = True
            raise EvomeshError(
                f"The environment {blocking[-1]} blocks long past env_timeout, and can't be interrupted. Move its "
                "blocking calls to asyncio.to_thread, and let CancelledError through."
            )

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

    async def wait_for(self, environment: str, answer: Awaitable[T], seconds: float | None) -> T:
        """Wait for an environment. In the caller's task, since some libraries must be left in the task that entered."""
        count_wait = self._loop.call_soon(self._count_wait)  # runs only if the answer does not come at once
        timeout = asyncio.timeout(seconds)
        if seconds:
            self._stuck_after[timeout] = (time.monotonic() + 2 * seconds + _LEEWAY_SECONDS, environment)
        try:
            async with timeout:
                return await answer
        except TimeoutError as error:
            if not timeout.expired():
                raise
            raise EnvironmentTimeout(f"no answer within {seconds:g} s (env_timeout)") from error
        finally:
            self._stuck_after.pop(timeout, None)
            count_wait.cancel()

    def _count_wait(self) -> None:
        self.waits += 1

    def _interrupt(self) -> None:
        self.stopping = True
        for task in self._interruptible:
            task.cancel()


async def wait_for_all(work: Sequence[Awaitable[None]]) -> None:
    """Raises the first error only when all have ended, so that each closes its episode."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if outcome is not None:
            raise outcome


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
    unfinished = asyncio.all_tasks(loop)
    for task in unfinished:
        task.cancel()
    if unfinished:
        loop.run_until_complete(asyncio.wait(unfinished, timeout=_LEEWAY_SECONDS))
    loop.close()
