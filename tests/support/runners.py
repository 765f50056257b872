"""Runners inside the test's event loop, a worker's part for tests that play it, and a scripted model server."""

import asyncio
import json
import textwrap
from argparse import Namespace
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

from evomesh.cli.own_agent import OwnAgent
from evomesh.core.settings import Settings
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.sdk.api import Api
from evomesh.sdk.runner import Runner
from tests.support.broker import until
from tests.support.web import website

NO_FLAGS = dict.fromkeys(("tasks", "test_file", "validation_file", "corpus", "dry_run", *TaskFileOptions.model_fields))


def own_agent(source, **flags):
    """`source` is a file's text, which has `evomesh` imported already."""
    file = f"agent_{uuid4().hex}.py"
    Path(file).write_text("import evomesh\n" + textwrap.dedent(source))
    return OwnAgent(Namespace(**NO_FLAGS | flags), [file], None, is_command=False)


class Runners:
    def __init__(self, mesh):
        self._mesh = mesh
        self._running = []

    async def start(self, function, concurrency=32, drain=0, direct=False, **declared):
        """A function of the test's, with what `@agent` would declare."""
        agent = own_agent(f"@evomesh.agent(**{ {'name': 'mine', 'tasks': range(200)} | declared!r})\ndef f(_, __): ...")
        agent.play._function = function
        return await self.serve(agent, concurrency, drain, direct)

    async def serve(self, agent, concurrency=32, drain=0, direct=False):
        url = self._mesh.coordinator.url
        stopping = asyncio.Event()
        settings = Settings(**self._mesh.settings, EVOMESH_URL=url, NATS_URL=self._mesh.broker.url)
        register = partial(asyncio.to_thread, agent.register, Api(settings))
        await register()
        runner = Runner(agent.name, agent.play, url, settings, concurrency, register, direct=direct)
        one = SimpleNamespace(stopping=stopping, task=asyncio.create_task(runner.serve(stopping, drain)))
        self._running.append(one)
        return one

    async def stop(self):
        for one in self._running:
            one.stopping.set()
        await asyncio.gather(*(one.task for one in self._running), return_exceptions=True)


class FakeWorker:
    """Holds a run as a worker would, and queues rollouts for it."""

    def __init__(self, mesh, outsider):
        self._mesh = mesh
        self._ask = outsider.ask

    async def claim_run(self):
        await self._mesh.train("run")
        lease = await self._ask("claim", {"id": "a", "worker": "a", "device": "cpu", "default_model": "m"})
        self.attempt = {"run_id": "run", "attempt": lease["attempt"]}
        self.beating = asyncio.create_task(self._beat())
        return self

    async def _beat(self):
        while True:
            await asyncio.sleep(0.2)
            await asyncio.gather(
                self._ask("heartbeat", self.attempt | {"worker": "a", "phase": ""}), return_exceptions=True
            )

    async def enqueue(self, *ids, **settings):
        tasks = [{"id": name, "task_id": name, "task": name} for name in ids]
        settings = {"agent": "mine", "resources": {}, "timeout": 60} | settings
        assert await self._ask("enqueue", self.attempt | {"address": "a", "settings": settings, "tasks": tasks}) is None

    async def collect(self, *taken):
        return await self._ask("collect", self.attempt | {"taken": list(taken)})

    async def rollout(self, name):
        return (await self._mesh.coordinator.http.get(f"/agentgym/rollouts/{name}")).json()

    async def wait(self, name, status):
        async def reached():
            found = await self.rollout(name)
            return found if found["status"] == status else None

        return await until(reached)


def history(rollout):
    return [attempt["status"] for attempt in rollout["attempts"]]


def calls(*pairs):
    made = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in pairs]
    return [{"id": f"call_{uuid4().hex[:8]}", "type": "function", "function": function} for function in made]


@contextmanager
def model_server(script):
    """Yields its `url`, `requests` and `script`. `script(body)` gives a text, a message, or a status and a body."""

    def answer(request):
        body = json.loads(request.body) | {"headers": request.headers, "path": request.path}
        server.requests.append(body)
        reply = server.script(body)
        if isinstance(reply, tuple):
            return reply[0], {"Retry-After": 0}, json.dumps(reply[1]).encode()
        message = {"role": "assistant"} | (reply if isinstance(reply, dict) else {"content": reply})
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        document = {"choices": [choice], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}
        return 200, {"Content-Type": "application/json"}, json.dumps(document).encode()

    with website(answer) as url:
        server = SimpleNamespace(url=f"{url}/v1", requests=[], script=script)
        yield server


async def ended(mesh, run_id):
    async def final():
        status = await mesh.status(run_id)
        return status if status["status"] not in ("pending", "running") else None

    return await until(final, timeout=120)


async def exported(mesh, run_id, **query):
    response = await mesh.coordinator.http.get("/agentgym/trajectories/export", params={"run_id": run_id} | query)
    return [json.loads(line) for line in response.raise_for_status().text.splitlines()]


async def start_run(mesh, run_id, **fields):
    request = {"environment": "mine", "training_run_id": run_id} | fields
    response = await mesh.coordinator.http.post("/agentgym/train/start", json=request)
    assert response.is_success, response.text


async def whole_run(mesh, run_id, **fields):
    await start_run(mesh, run_id, **fields)
    return await ended(mesh, run_id)


FETCHER = """
import asyncio, time
from pathlib import Path
from random import Random
from openai import OpenAI
from evomesh.core.tasks import Task
from evomesh.envs.fetch import Fetch

shared = OpenAI(api_key="none", max_retries=0)

tasks = {split: [task.data for task in Fetch().tasks(split, 40, Random(0))] for split in ("train", "test")}

@evomesh.agent(tasks=tasks, max_new_tokens=4)
def fetcher(task, context):
    client = shared.with_options(base_url=context.base_url, api_key=context.api_key)
    episode = Fetch().episode(Task("", task))
    messages = asyncio.run(episode.reset())
    while True:
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, temperature=0).choices[0].message
        while Path("hold").exists():
            Path(f"held-{context.rollout_id}").touch()
            time.sleep(0.05)
        feedback = asyncio.run(episode.step(reply.content))
        if feedback.done:
            return feedback.success
        messages += [reply, {"role": "user", "content": feedback.observation}]
"""
