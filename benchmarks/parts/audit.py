"""Judging a chaos run from outside: by the events, the routes and the Hub."""

import asyncio
import hashlib
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import nats
from nats.aio.msg import Msg

from evomesh.contracts.workers import attempt_folder
from evomesh.infra.messaging.streams import OUR_STREAM
from evomesh.infra.storage.artifacts import Artifacts
from tests.support.hub import Hub

WEIGHTS = "adapter_model.safetensors"


class Witness:
    """Hears every event. Two with one id are one event."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.heard = dict[str, tuple[str, bytes]]()

    async def connect(self) -> None:
        async def ignore(_: Exception) -> None:
            pass

        self.client = await nats.connect(
            self._url.split(","), reconnect_time_wait=0.1, max_reconnect_attempts=-1, error_cb=ignore
        )
        await self.client.subscribe("agentgym.>", cb=self._hear)

    async def _hear(self, message: Msg) -> None:
        self.heard.setdefault(json.loads(message.data)["id"], (message.subject, message.data))

    def payloads(self, name: str) -> list[Any]:
        subject = f"agentgym.{name}.v1"
        return [json.loads(body)["payload"] for heard_on, body in self.heard.values() if heard_on == subject]

    async def catch_up(self) -> None:
        """Read the stream as a consumer would that was away, until it falls quiet."""
        for _ in range(100):
            with suppress(nats.errors.Error, TimeoutError):
                stream = await self.client.jetstream().subscribe("agentgym.>", stream=OUR_STREAM, ordered_consumer=True)
                break
            await asyncio.sleep(0.3)
        with suppress(TimeoutError):
            while True:
                await self._hear(await stream.next_msg(timeout=3))


@dataclass
class Findings:
    lost: list[str] = field(default_factory=list)
    duplicated: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)  # published with other weights than the right ones
    withheld: int = 0  # runs whose damaged weights the publisher refused

    def count(self, owner: str, what: str, count: int, wanted: int) -> None:
        if count != wanted:
            (self.lost if count < wanted else self.duplicated).append(f"{owner} has {count} {what}, and not {wanted}")


def weights_of(artifacts: Artifacts, status: Any) -> str:
    key = f"{attempt_folder(status['id'], status['attempt'])}/model/{WEIGHTS}"
    return hashlib.sha256(artifacts.read(key)).hexdigest()


def audit(
    artifacts: Artifacts, hub: Hub, witness: Witness, statuses: dict[str, Any], right: dict[str, str], harmed: set[str]
) -> Findings:
    """`right` has the weights of undisturbed runs, where there are such. The `harmed` had their weights damaged."""
    events = defaultdict[tuple[str, str], int](int)
    for subject, body in witness.heard.values():
        payload = json.loads(body)["payload"]
        name = subject.removeprefix("agentgym.").removesuffix(".v1")
        events[payload.get("training_run_id"), f"{name} {payload.get('step', '')}".strip()] += 1
    found = Findings(lost=[f"an event was rejected: {one['reason']}" for one in witness.payloads("event.rejected")])
    for run, status in statuses.items():
        publication = (status or {}).get("publication") or {}
        is_withheld = run in harmed and publication.get("status") == "failed" and "checksum" in publication["reason"]
        if not status or status["status"] != "completed" or not (is_withheld or publication["status"] == "published"):
            why = status and (status["error_message"] or status["phase"], publication)
            found.lost.append(f"{run} is not completed and published: {why}")
            continue
        found.withheld += is_withheld
        steps = (f"train.progress {step}" for step in range(1, status["total_epochs"] + 1))
        wanted = dict.fromkeys(("train.started", *steps, "train.completed"), 1)
        wanted |= {"train.failed": 0, "train.cancelled": 0}
        wanted |= {"model.published": int(not is_withheld), "publish.failed": int(is_withheld)}
        for name, count in wanted.items():
            found.count(run, name, events[run, name], count)

        stored = weights_of(artifacts, status)
        expected = right.get(run, stored)
        if stored != expected and run not in harmed:
            found.lost.append(f"{run} has other weights than an undisturbed run")
        commits = {kind: _commits(hub, kind, run) for kind in ("dataset", "model")}
        if any(hashlib.sha256(files[WEIGHTS]).hexdigest() != expected for files in commits["model"]):
            found.damaged.append(f"{run} was published with wrong weights")
        if not is_withheld:
            event = publication["event"]
            config = status["config"]
            found.count(run, "commits of its dataset", len(commits["dataset"]), 1)
            found.count(run, "commits of its model", len(commits["model"]), int(event["gate"]["passed"]))
            episodes = 2 * config["eval_tasks"] + config["batch_size"] * config["group_size"] * status["total_epochs"]
            found.count(run, "episodes in its dataset", event["trajectory_count"], episodes)
    return found


def _commits(hub: Hub, kind: str, run: str) -> list[dict[str, bytes]]:
    """Without the one that a new repository has."""
    return [
        files
        for (of, name), repository in hub.repositories.items()
        if (of, name.partition(".")[0]) == (kind, f"acme/agentgym-{run}")
        for files in repository.commits[1:]
    ]
