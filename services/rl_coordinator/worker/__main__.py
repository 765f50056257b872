import os
import sys

from evomesh.runtime.process import Process, run
from evomesh.settings import Settings


def _build(settings: Settings) -> Process:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from rl_coordinator.worker.process import Worker  # loads torch, so settings and the port are checked first

    return Worker(settings)


run("worker", _build)
sys.stderr.flush()
os._exit(0)  # the training thread may be deep in torch, which aborts if the interpreter shuts down around it
