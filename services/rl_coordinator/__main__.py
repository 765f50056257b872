from evomesh.runtime.process import run
from rl_coordinator.service import Coordinator

run("coordinator", Coordinator)
