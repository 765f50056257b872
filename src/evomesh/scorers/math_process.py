"""Asking math-verify, which runs in a child process.

Its own time limit is a signal, which works only on the main thread, and nothing limits its memory. A child can be
given both limits, and keeps sympy out of the processes that never compare formulas.
"""

import atexit
import json
import logging
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from evomesh.core.errors import Invalid, Outage
from evomesh.core.extras import require_extra
from evomesh.core.text import shorten

log = logging.getLogger(__name__)

CPU_SECONDS = 5.0  # for one comparison. It is not wall time, so a busy machine gives the same scores.
MEMORY_BYTES = 512 * 2**20
_MAX_FORMULA_LENGTH = 2000
_SERVER = Path(__file__).with_name("math_server.py")


class MathProcess:
    """The child starts at the first comparison, and again after a comparison has killed it."""

    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        self._cpu_seconds = cpu_seconds
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None

    def compare(self, right: str, given: str, evaluated: bool = False) -> bool:
        """This blocks, also on an event loop: were it to yield, a run's batches would depend on timing."""
        with self._lock:
            try:
                verdict = self._ask(json.dumps([right, given, evaluated]))
            except BaseException:  # a late verdict must not answer the next request
                self.close()
                raise
            if not verdict:
                self.close()
                log.warning("Comparing %r took too much time or memory, so it counts as wrong.", shorten(given, 80))
            return verdict == "true"

    def close(self) -> None:
        if self._child is None:
            return
        child = self._child
        self._child = None
        with suppress(BrokenPipeError), child:
            child.kill()

    def _ask(self, request: str) -> str:
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._start()
        assert self._child
        assert self._child.stdin
        with suppress(BrokenPipeError):
            print(request, file=self._child.stdin, flush=True)
        return self._read_line()

    def _start(self) -> None:
        try:
            require_extra("math_verify", extra="train", purpose="Comparing formulas")
        except Invalid as error:
            raise Outage(str(error)) from error  # any other error would count against the reply
        self._child = subprocess.Popen(
            [sys.executable, "-P", str(_SERVER), str(self._cpu_seconds), str(MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the parent. The child ends when its input does.
        )
        greeting = self._read_line()
        if greeting != "ready":
            raise Outage(f"math-verify did not start ({greeting or 'no reason given'}). Install evomesh[train]")

    def _read_line(self) -> str:
        assert self._child
        assert self._child.stdout
        line: str = self._child.stdout.readline()
        return line.strip()


_PROCESS = MathProcess()
atexit.register(_PROCESS.close)
_compare = lru_cache(maxsize=4096)(_PROCESS.compare)  # the replies to one task often agree


def equivalent(right: str, given: str, evaluated: bool = False) -> bool:
    """Whether two formulas in LaTeX are equal. If `evaluated`, the given one must be a number, not a calculation."""
    if max(len(right), len(given)) > _MAX_FORMULA_LENGTH:
        return False
    return _compare(right, given, evaluated)
