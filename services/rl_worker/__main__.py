import os
import sys
from contextlib import suppress

from evomesh.core.settings import Settings, load_settings
from evomesh.infra.service.process import Process, run
from evomesh.infra.service.torch_environment import set_torch_environment

set_torch_environment()


# These load torch, so the settings and the port are checked first.
def _build(settings: Settings) -> Process:
    from evomesh.model.ranks import Ranks
    from rl_worker.service import Worker

    return Worker(settings, Ranks.join())


def _follow() -> None:
    from evomesh.model.ranks import Ranks
    from rl_worker.attempt import run_as_follower

    with suppress(KeyboardInterrupt):
        run_as_follower(load_settings(), Ranks.join())


# Under torchrun, only the first rank talks to the mesh and takes a port.
if int(os.environ.get("WORLD_SIZE", "1")) > 1 and os.environ.get("RANK") != "0":
    _follow()
else:
    run("worker", _build)
sys.stderr.flush()
os._exit(0)  # the training thread may be deep in torch, which aborts if the interpreter shuts down around it
