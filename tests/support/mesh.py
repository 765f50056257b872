"""The real services, on a real broker and real databases, inside the test's own event loop."""

import asyncio
import socket

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from evo_controller.service import Controller
from evomesh.core.settings import Settings
from evomesh.core.validation import without_none
from hf_publisher.service import Publisher
from inference_server.service import InferenceServer
from rl_coordinator.service import Coordinator
from rl_worker.service import Worker
from tests.support.broker import until
from tests.support.commands import evomesh

ROLES = {
    "controller": Controller,
    "coordinator": Coordinator,
    "publisher": Publisher,
    "worker": Worker,
    "inference": InferenceServer,
}
QUICK = {"environment": "fetch", "base_model": "tiny", "steps": 5, "learning_rate": 2e-3, "eval_tasks": 16}


class Reachable:
    def __init__(self, url):
        self.url = url
        self.http = httpx2.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=30)

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        return next(s.value for family in families for s in family.samples if s.name == name and s.labels == labels)

    async def stop(self):
        await self.http.aclose()


class Running(Reachable):
    def __init__(self, process):
        self.process = process
        self._stopping = asyncio.Event()
        listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}")
        self._task = asyncio.create_task(process.serve(listener, self._stopping))

    async def health(self):
        response = await self.http.get("/healthz")
        return response.status_code, response.json()

    async def wait_health(self, code):
        async def reached():
            assert not self._task.done(), self._task.exception()
            found, body = await self.health()
            return found == code and body

        return await until(reached)

    async def stop(self):
        self._stopping.set()
        await self._task
        await super().stop()


class Mesh:
    def __init__(self, broker, home):
        self.broker = broker
        self.home = home
        self.settings = {}
        self.running = {}

    def __getattr__(self, role):
        return self.running[role]

    async def start(self, *roles, wait=True, **settings):
        for role in roles:
            values = (
                {"NATS_URL": self.broker.url, "EVOMESH_HOME": self.home, "EVOMESH_DRAIN_SECONDS": 0}
                | self.settings
                | settings
            )
            self.running[role] = Running(ROLES[role](Settings(**values)))
        if wait:
            for role in roles:
                await self.running[role].wait_health(200)

    async def stop(self, *roles):
        await asyncio.gather(*(self.running.pop(role).stop() for role in roles or list(self.running)))

    async def train(self, run_id, **fields):
        """A field that is None is left out."""
        request = without_none(QUICK | {"training_run_id": run_id} | fields)
        response = await self.coordinator.http.post("/agentgym/train/start", json=request)
        return response.raise_for_status().json()

    async def command(self, *arguments, **settings):
        return await asyncio.to_thread(
            evomesh, *arguments, EVOMESH_URL=self.coordinator.url, NATS_URL=self.broker.url, **settings
        )

    async def status(self, run_id):
        return (await self.coordinator.http.get(f"/agentgym/train/status/{run_id}")).json()

    async def jobs(self):
        return (await self.coordinator.http.get("/agentgym/train/jobs", params={"limit": 1000})).json()["jobs"]

    async def rejected(self):
        return (await self.coordinator.http.get("/events/rejected")).json()["rejected"]
