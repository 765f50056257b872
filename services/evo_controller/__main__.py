from evo_controller.service import Controller
from evomesh.infra.service.process import run

run("controller", Controller)
