"""Writes a small state folder for `tests/states`: `python -m tests.support.states tests/states/N.tar.xz`.

Add one whenever a stored format changes. Never change or remove one: every later version must open them all.
"""

import asyncio
import json
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from evomesh.cli.local.nats_server import find_nats_server
from tests.support import models
from tests.support.broker import Broker, Outsider
from tests.support.mesh import ROLES, Mesh
from tests.support.runners import Runners, whole_run
from tests.support.traffic import Application, thumbs

READ = (
    "/agentgym/train/jobs",
    "/agentgym/train/status/champion",
    "/agentgym/train/status/collapsed",
    "/agentgym/train/status/student",
    "/agentgym/train/status/preferring",
    "/agentgym/champions",
    "/agentgym/decisions",
    "/agentgym/populations/pop/lineage",
    "/agentgym/populations/search",
    "/agentgym/datasets",
    "/agentgym/trajectories/stats",
    "/agentgym/trajectories?run_id=imported",
    "/agentgym/trajectories?run_id=champion&limit=2",
    "/agentgym/rollouts",
    "/events/rejected",
    "/agentgym/traffic/fetch",
    "/agentgym/traffic/fetch/calls",
)


async def fill(mesh, outsider):
    # The tracker's folder is a file, so its runs still wait to be copied.
    trackers = {"EVOMESH_TRACKERS": "tensorboard", "EVOMESH_TENSORBOARD_DIR": "tiny/config.json"}
    await mesh.start(*ROLES, EVOMESH_MODEL_ALIASES={"tiny": Path("tiny")}, **trackers)
    http = mesh.coordinator.http
    runners = Runners(mesh)
    await outsider.send("fitness.reported", {"environment": "fetch", "base_model": "tiny", "fitness": 1})
    await outsider.send("train.requested", b"{")
    await outsider.send("geometry.event.v1", {"session_id": "session", "type": "step"})
    await mesh.train("champion", eval_tasks=8)
    await outsider.wait("champion.changed")
    app = Application(http, "fetch")
    await app.improve(base_model="tiny", keep_days=36_500)
    await app.use(4, thumbs, user="someone")
    await app.use(2)
    await http.put(
        "/agentgym/tasks/sums?prompt_column=question",
        content="question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(20)),
    )
    await http.post("/agentgym/trajectories/import?run_id=imported", json={"query": "Why?", "final_output": "So."})
    await runners.start(lambda task, context: context.emit("seen") or 1, resources={"prompt": "Go."})
    await whole_run(mesh, "played", algorithm="baseline", base_model="tiny", eval_tasks=1)
    await runners.stop()
    collapsing = {"learning_rate": 0.05, "steps": 16, "validate_every": 2, "eval_tasks": 8, "publish": "none"}
    await whole_run(mesh, "collapsed", environment="fetch", base_model="tiny", **collapsing)
    assert list(Path("home").rglob("best.safetensors")), "No checkpoint holds an earlier step's weights."
    brief = {"base_model": "tiny", "steps": 1, "eval_tasks": 2, "publish": "none"}
    await whole_run(mesh, "student", environment="fetch", teacher="champion", warm_start=1, group_size=2, **brief)
    pairs = [{"prompt": f"go {number}", "chosen": "find", "rejected": "seek"} for number in range(12)]
    await http.post("/agentgym/trajectories/import?run_id=pairs", json=pairs)
    await whole_run(mesh, "preferring", environment="pairs", max_new_tokens=2, **brief)
    search = {"population_id": "search", "environment": "sums", "base_model": "tiny", "budget": 1000}
    await outsider.send("evolution.requested", search | {"training": {"max_new_tokens": 2}})
    await outsider.wait("evolution.completed")
    await outsider.wait("model.published", "search-winner")
    generations = len(outsider.events("evolution.generation"))
    population = {"population_id": "pop", "environment": "fetch", "base_model": "tiny", "population_size": 2}
    population |= {"interval": 1, "generations": 2, "validation_tasks": 8, "target": 2, "training": {"eval_tasks": 8}}
    await outsider.send("evolution.requested", population)
    await outsider.wait("train.started", count=len(outsider.events("train.started")) + 1)
    await mesh.train("unfinished", steps=8, publish="dataset", eval_tasks=8)
    await outsider.wait("train.progress", "unfinished")
    await mesh.stop("worker")
    await outsider.wait("evolution.generation", count=generations + 1)  # the second generation now waits for a worker
    await mesh.train("queued", steps=1, publish="none", eval_tasks=8)
    await asyncio.sleep(2)  # for the garbage collector
    Path("seen.json").write_text(json.dumps({path: (await http.get(path)).raise_for_status().json() for path in READ}))


async def make():
    broker = Broker(find_nats_server(print), Path("broker"))
    broker.start()
    mesh = Mesh(broker, Path("home"))
    outsider = await Outsider().connect(broker.url)
    try:
        await fill(mesh, outsider)
    finally:
        await mesh.stop()
        await outsider.client.close()
        broker.kill()


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, TemporaryDirectory() as folder, chdir(folder):
        models.novice(Path("tiny"))
        with patch("socket.gethostname", return_value="host"):
            asyncio.run(make())
        for name in ("home", "tiny", "seen.json"):
            archive.add(name)
