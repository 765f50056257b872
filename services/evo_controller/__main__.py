from evo_controller.service import Controller
from evomesh.runtime.process import run

run("controller", Controller)
