import os
import sys

from evomesh.infra.service.process import run
from evomesh.infra.service.torch_environment import set_torch_environment
from inference_server.service import InferenceServer

set_torch_environment()
run("inference", InferenceServer)
sys.stderr.flush()
os._exit(0)  # the sampling thread may be deep in torch, which aborts if the interpreter shuts down around it
