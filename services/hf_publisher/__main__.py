from evomesh.infra.service.process import run
from hf_publisher.service import Publisher

run("publisher", Publisher)
