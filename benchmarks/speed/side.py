"""A trainer in a process of its own, which takes one step whenever it is told to."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.speed.sft_work import SftWork
from benchmarks.speed.work import Work

Figures = dict[str, float]


def mean(steps: list[Figures], name: str) -> float:
    return fmean(step[name] for step in steps)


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
        self._pipe.send(figures | {"seconds": time.perf_counter() - started, "peak_gb": _peak_memory() / 1e9})


def _peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def forget_peak_memory() -> None:
    """Only Linux can."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


class Side:
    def __init__(self, module: str, work: Work | SftWork, **settings: Any) -> None:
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


def _run(module: str, work: Work | SftWork, settings: dict[str, Any], pipe: Connection) -> None:
    with redirect_stdout(sys.stderr):
        train = import_module(f"benchmarks.speed.{module}").train
        pipe.poll(None)  # it takes no memory for a model until a step is asked for
        train(work, Stopwatch(pipe), **settings)
