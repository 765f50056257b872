"""A trainer in a process of its own, which takes one step whenever it is told to."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.speed.work import SCALES, WORKS

Figures = dict[str, float]


class Stopwatch:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    @contextmanager
    def step(self) -> Iterator[Figures]:
        """Waits for its turn. What is put in the figures goes out with the time."""
        figures: Figures = {}
        self._pipe.recv()
        started = time.perf_counter()
        yield figures
        seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._pipe.send(
            figures | {"seconds": seconds, "peak_gb": peak * (1 if sys.platform == "darwin" else 1024) / 1e9}
        )


class Side:
    def __init__(self, module: str, work: str, **settings: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_run, args=(module, work, settings, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def step(self) -> Figures:
        self._pipe.send(None)
        return self._pipe.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _run(module: str, work: str, settings: dict[str, Any], pipe: Connection) -> None:
    with redirect_stdout(sys.stderr):
        import_module(f"benchmarks.speed.{module}").train((WORKS | SCALES)[work], Stopwatch(pipe), **settings)
