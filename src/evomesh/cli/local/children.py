"""Child processes that are started again when they die, and never outlive us."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_LONGEST_PAUSE = 10.0


class Child:
    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str], log: Path | None) -> None:
        """Without a log, it writes to our standard error."""
        self.name, self.log = name, log
        self._command, self._environment = command, {**os.environ, **environment}
        self._pause = 0.0
        self._due: float | None = None
        self._start()

    def _start(self) -> None:
        # On Linux the kernel ends the child even if we are killed outright.
        tie = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM) if sys.platform == "linux" else None
        with self.log.open("ab") if self.log else nullcontext(sys.stderr) as output:
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C comes to us alone, and we stop them in order
                preexec_fn=tie,
            )
        self._started = time.monotonic()

    def revive(self, say: Callable[[str], None]) -> None:
        """Call this often. One that keeps dying waits longer each time."""
        if (code := self.process.poll()) is None:
            return
        if self._due is None:
            self._pause = 0.0 if time.monotonic() - self._started > 30 else min(2 * self._pause + 0.25, _LONGEST_PAUSE)
            self._due = time.monotonic() + self._pause
            how = f"signal {-code}" if code < 0 else f"status {code}"
            with suppress(OSError):  # our own log may be on a full disk
                say(f"The {self.name} ended with {how}. Starting it again.")
        if time.monotonic() >= self._due:
            self._due = None
            self._start()


def stop(children: Sequence[Child], patience: float = 5) -> None:
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + patience
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child.process.kill()
        child.process.wait()
