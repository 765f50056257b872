"""Judging a chaos run from outside: by the events, the routes and the Hub."""

import asyncio
import hashlib
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import nats
from nats.aio.msg import Msg

from evomesh.messaging.streams import OUR_STREAM
from evomesh.storage.artifacts import Artifacts
from tests.support.hub import Hub

WEIGHTS = "adapter_model.safetensors"
NEVER = ("train.failed", "train.cancelled", "publish.failed")


class Witness:
    """Hears every event. Two with one id are one event."""

    def __init__(self, url: str) -> None:
        self._url, self.heard = url, dict[str, tuple[str, bytes]]()

    async def connect(self) -> None:
        async def ignore(_: Exception) -> None:
            pass

        self.client = await nats.connect(self._url, reconnect_time_wait=0.1, max_reconnect_attempts=-1, error_cb=ignore)
        await self.client.subscribe("agentgym.>", cb=self._hear)

    async def _hear(self, message: Msg) -> None:
        self.heard.setdefault(json.loads(message.data)["id"], (message.subject, message.data))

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


def weights_of(home: Path, status: Any) -> str:
    return hashlib.sha256(Artifacts(home).read(f"{status['result']['model_key']}/{WEIGHTS}")).hexdigest()


def audit(
    home: Path, hub: Hub, witness: Witness, statuses: dict[str, Any], right: dict[str, str]
) -> tuple[list[str], list[str]]:
    """What was lost, and what was done twice. Weights that differ from an undisturbed run's count as lost."""
    events = defaultdict[tuple[str, str], int](int)
    for subject, body in witness.heard.values():
        payload, name = json.loads(body)["payload"], subject.removeprefix("agentgym.").removesuffix(".v1")
        events[payload.get("training_run_id"), f"{name} {payload.get('step', '')}".strip()] += 1
    lost, doubled = (
        [f"{count} events were rejected" for (_, name), count in events.items() if name == "event.rejected"],
        [],
    )
    for run, status in statuses.items():
        if not status or status["status"] != "completed" or status["publication"]["status"] != "published":
            why = status and (status["error_message"] or status["phase"], status["publication"])
            lost.append(f"{run} is not completed and published: {why}")
            continue
        steps = (f"train.progress {step}" for step in range(1, status["total_epochs"] + 1))
        counts = {
            name: (events[run, name], 1) for name in ("train.started", *steps, "train.completed", "model.published")
        }
        counts |= {name: (events[run, name], 0) for name in NEVER}
        event, found = status["publication"]["event"], {weights_of(home, status)}
        for kind, wanted in (("dataset", 1), ("model", int(event["gate"]["passed"]))):
            own = [
                one
                for (of, name), one in hub.repositories.items()
                if (of, name.partition(".")[0]) == (kind, f"acme/agentgym-{run}")
            ]
            counts[f"commits of its {kind}"] = sum(len(one.commits) - 1 for one in own), wanted
            found |= {hashlib.sha256(one.files[WEIGHTS]).hexdigest() for one in own if WEIGHTS in one.files}
        counts["episodes in its dataset"] = (
            event["trajectory_count"],
            2 * status["config"]["eval_tasks"] + 32 * status["total_epochs"],
        )
        for what, (count, wanted) in counts.items():
            if count != wanted:
                (lost if count < wanted else doubled).append(f"{run} has {count} {what}, and not {wanted}")
        if found != {right[run]}:
            lost.append(f"{run} has other weights than an undisturbed run")
    return lost, doubled
