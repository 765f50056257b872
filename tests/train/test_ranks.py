"""One run on two processes, with gloo."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load

from evomesh.infra.storage.artifacts import Artifacts
from tests.support.broker import free_port
from tests.support.commands import EVOMESH
from tests.support.judges import judging
from tests.support.runners import model_server


@contextmanager
def two_ranks(**settings):
    """What torchrun does for `evomesh serve worker`, but with its store on loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    shared = settings | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": loopback,
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [*EVOMESH, "serve", "worker", "--port", str(free_port())]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        yield
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@pytest.fixture
def judge(monkeypatch):
    with model_server(judging(lambda replies: 9 * replies[0].startswith("find"))) as server:
        monkeypatch.setenv("EVOMESH_MODEL_SERVERS", json.dumps({"critic": {"url": server.url}}))
        yield


async def test_two_ranks_make_the_update_of_one_and_outlive_runs_that_end_badly(mesh, broker, outsider, novice, judge):
    # Three groups on two ranks, so one group is cut in the middle.
    runs = {"grpo": {"kl_coef": 0.1}, "ppo": {"algorithm": "ppo", "passes": 2}}
    runs["dpo"] = {"algorithm": "dpo", "trajectories_from": "one-grpo"}
    runs["distill"] = {"algorithm": "distill", "teacher": "one-grpo", "warm_start": 1}
    runs["judged"] = {"judge": "critic", "rubric": "Any.", "validate_every": 2}

    async def train(prefix):
        weights = {}
        metrics = {}
        for name, fields in runs.items():
            await mesh.train(prefix + name, steps=3, batch_size=3, **fields)
            key = (await outsider.wait("train.completed", prefix + name, timeout=120))["model_key"]
            weights[name] = load(Artifacts(mesh.home).read(f"{key}/adapter_model.safetensors"))
            metrics[name] = (await mesh.status(prefix + name))["metrics"] | {"seconds": 0}
        return weights, metrics

    await mesh.start("coordinator", "worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    weights, metrics = await train("one-")
    await mesh.stop("worker")

    with two_ranks(NATS_URL=broker.url, EVOMESH_HOME=str(mesh.home), EVOMESH_MODEL_ALIASES=f'{{"tiny": "{novice}"}}'):
        await mesh.train("hopeless", max_new_tokens=5000)
        await mesh.train("cancelled", steps=100_000, patience=100_000)
        await outsider.wait("train.progress", "cancelled", timeout=120)
        await outsider.ask("cancel", {"run_id": "cancelled"})
        shared_weights, shared_metrics = await train("two-")

    assert "Lower max_new_tokens" in (await outsider.wait("train.failed", "hopeless"))["reason"]
    torch.testing.assert_close(shared_weights, weights, atol=2e-5, rtol=0)
    for name in runs:
        assert shared_metrics[name] == pytest.approx(metrics[name], abs=1e-4, rel=1e-3)
