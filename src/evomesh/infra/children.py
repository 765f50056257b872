"""Child processes that are restarted when they die, and never outlive this process."""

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
_MAX_BACKOFF_SECONDS = 10.0
_STABLE_SECONDS = 30  # a process that has run this long is restarted at once


class Child:
    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str], log: Path | None) -> None:
        """Without a log file, the process writes to our standard error."""
        self.name = name
        self.log = log
        self._command = command
        self._environment = {**os.environ, **environment}
        self._backoff = 0.0
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        die_with_parent = None
        if sys.platform == "linux":  # the kernel then ends the child even if this process is killed outright
            die_with_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
        with self.log.open("ab") if self.log else nullcontext(sys.stderr) as output:
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children in order
                preexec_fn=die_with_parent,
            )
        self._started_at = time.monotonic()

    def restart_exited(self, say: Callable[[str], None]) -> None:
        """Restart the process if it has ended, with exponential backoff. It never blocks, so call it often."""
        exit_code = self.process.poll()
        if exit_code is None:
            return
        if self._restart_at is None:
            if time.monotonic() - self._started_at > _STABLE_SECONDS:
                self._backoff = 0.0
            else:
                self._backoff = min(2 * self._backoff + 0.25, _MAX_BACKOFF_SECONDS)
            self._restart_at = time.monotonic() + self._backoff
            ending = f"signal {-exit_code}" if exit_code < 0 else f"status {exit_code}"
            with suppress(OSError):  # our own log may be on a full disk
                say(f"The {self.name} ended with {ending}. Starting it again.")
        if time.monotonic() >= self._restart_at:
            self._restart_at = None
            self._start()


def stop(children: Sequence[Child], timeout: float = 5) -> None:
    """Terminate the processes, and kill those that still run after `timeout` seconds."""
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + timeout
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child.process.kill()
        child.process.wait()
