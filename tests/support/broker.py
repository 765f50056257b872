"""A real nats-server, and a plain client that hears everything on it."""

import asyncio
import json
import shutil
import socket
import subprocess
import time
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from uuid import uuid4

import nats
from jsonschema import Draft7Validator

ROOT = Path(__file__).parents[2]
CONTRACTS = ROOT / "contracts"
BENCHMARK = "skills.pipeline.model-benchmark-viz.v1"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def until(check, timeout=60):
    """The first true answer of a plain or async function. The timeout only ends a test that has failed."""
    started = time.monotonic()
    while True:
        answer = check()
        answer = await answer if asyncio.iscoroutine(answer) else answer
        if answer:
            return answer
        waited = time.monotonic() - started
        assert waited < timeout, "It never happened."
        await asyncio.sleep(min(0.03 + waited / 50, 0.2))  # polling takes the CPU from what it waits for


def subject(name):
    return name if name.count(".") >= 2 else f"agentgym.{name}.v1"


def envelope(name, payload, **fields):
    head = {"id": str(uuid4()), "topic": subject(name), "ts": datetime.now(UTC).isoformat(), "version": "v1"}
    return head | {"source": "test", "payload": payload} | fields


@cache
def contract(name):
    topics = json.loads((CONTRACTS / "topics.json").read_text())["topics"]
    path = "schemas/envelope.schema.json" if name == "envelope" else topics[subject(name)]["schema"]
    return Draft7Validator(json.loads((CONTRACTS / path).read_text()), format_checker=Draft7Validator.FORMAT_CHECKER)


class Broker:
    def __init__(self, program, store):
        self.program = program
        self.store = store
        self.port = free_port()
        self.process = None
        self.url = f"nats://127.0.0.1:{self.port}"

    def start(self, *options, jetstream=True):
        store = ["-js", "-sd", self.store] if jetstream else []
        command = [self.program, "-a", "127.0.0.1", "-p", str(self.port), *store, *options]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while not is_listening(self.port):
            assert self.process.poll() is None
            time.sleep(0.01)

    def kill(self, *, lose_store=False):
        self.process.kill()
        self.process.wait()
        if lose_store:
            shutil.rmtree(self.store)


class Outsider:
    """Knows only NATS and `contracts/`, and checks every event that it hands to a test."""

    def __init__(self):
        self.heard = []
        self._checked = set()

    async def connect(self, url):
        async def ignore(_):
            pass

        async def hear(message):
            self.heard.append((message.subject, message.data))

        self.client = await nats.connect(
            url, no_echo=True, reconnect_time_wait=0.05, max_reconnect_attempts=-1, error_cb=ignore
        )
        self.jetstream = self.client.jetstream()
        for pattern in ("agentgym.>", "skills.>"):
            await self.client.subscribe(pattern, cb=hear)
        await self.client.flush()
        return self

    async def send(self, name, body):
        await self.client.publish(subject(name), body if isinstance(body, bytes) else json.dumps(body).encode())
        await self.client.flush()

    async def ask(self, method, body):
        reply = await self.client.request(f"evomesh.rpc.coordinator.{method}", json.dumps(body).encode(), timeout=10)
        return json.loads(reply.data)

    def documents(self, name):
        return [json.loads(body) for heard_on, body in self.heard if heard_on == subject(name)]

    def events(self, name, run_id=None):
        payloads = []
        for message in [one for one in self.heard if one[0] == subject(name)]:
            document = json.loads(message[1])
            payloads.append(document["payload"] if "topic" in document else document)
            if message not in self._checked:  # tests poll
                if "topic" in document:
                    contract("envelope").validate(document)
                contract(name).validate(payloads[-1])
                self._checked.add(message)
        return [payload for payload in payloads if run_id in (None, payload.get("training_run_id"))]

    async def wait(self, name, run_id=None, count=1, timeout=60):
        await until(lambda: len(self.events(name, run_id)) >= count, timeout)
        return self.events(name, run_id)[count - 1]

    async def stored(self, name, stream="EVOMESH"):
        """What a stream holds on a subject."""
        state = (await self.jetstream.stream_info(stream)).state
        messages = [await self.jetstream.get_msg(stream, n) for n in range(1, state.last_seq + 1)]
        return [json.loads(message.data) for message in messages if message.subject == subject(name)]

    async def drained(self, service, name, stream="EVOMESH"):
        """Returns once the service has acknowledged all that was sent on the subject."""
        consumer = f"evomesh-{service}-{subject(name).replace('.', '-')}"

        async def idle():
            info = await self.jetstream.consumer_info(stream, consumer)
            return not (info.num_pending or info.num_ack_pending)

        await asyncio.sleep(0.1)  # a plain publish is stored a moment after the server has read it
        await until(idle)
