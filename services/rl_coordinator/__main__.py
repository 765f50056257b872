from evomesh.infra.service.process import run
from rl_coordinator.service import Coordinator

run("coordinator", Coordinator)
