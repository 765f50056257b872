"""Each check of the doctor, when all is well and when something is broken."""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from evomesh.cli.checks import device, storage
from evomesh.cli.checks import mesh as checks
from evomesh.core.settings import Settings
from evomesh.model.kernels import library
from tests.support.broker import Broker, free_port
from tests.support.hub import TOKEN


def status_of(check, words, **settings):
    """Run a check, whose finding must have these words. A warning or a failure must also say what to do."""
    finding = check(Settings(**settings))
    assert words in f"{finding.detail} {finding.fix}"
    assert finding.fix or finding.status in ("ok", "skipped")
    return finding.status


async def test_the_command_passes_a_healthy_mesh_and_shows_no_secret(mesh):
    await mesh.start("coordinator", "controller", "publisher", "worker", EVOMESH_API_TOKEN="let-me-in-0123")
    healthy = await mesh.command("doctor", "--json", EVOMESH_API_TOKEN="let-me-in-0123", EVOMESH_HOME=str(mesh.home))
    found = {report["check"]: report["status"] for report in json.loads(healthy.stdout)["checks"]}
    assert healthy.returncode == 0
    assert found["hub_token"] == "skipped"
    assert found["supabase"] == "skipped"
    assert [found[name] for name in ("broker", "api_token", "mesh")] == ["ok"] * 3
    assert {found[name] for name in ("database", "store", "device")} <= {"ok", "warning"}  # the machine may be full

    Path("torch.py").write_text("raise ImportError('libcudart.so is missing')")
    url = f"postgresql://me:hunter2-hunter2@127.0.0.1:{free_port()}/none"
    broken = await mesh.command(
        "doctor", EVOMESH_API_TOKEN="wrong-token-0123", DATABASE_URL=url, PYTHONPATH=str(Path.cwd())
    )
    assert broken.returncode == 1
    assert broken.stdout.count(" failed  ") == 3
    assert "hunter2" not in broken.stdout
    for words in ("The token is wrong", "fix DATABASE_URL", "libcudart.so"):
        assert words in broken.stdout
    assert not Path(".evomesh").exists()


def test_the_broker_and_the_mesh(nats_server, tmp_path):
    broker = Broker(nats_server, tmp_path / "store")
    nobody = f"http://127.0.0.1:{free_port()}"
    assert status_of(checks.broker, "fix NATS_URL", NATS_URL=broker.url) == "failed"
    broker.start("--auth", "sesame", jetstream=False)
    try:
        assert status_of(checks.broker, "Set NATS_TOKEN", NATS_URL=broker.url) == "failed"
        assert status_of(checks.broker, "nats-server -js", NATS_URL=broker.url, NATS_TOKEN="sesame") == "failed"
    finally:
        broker.kill()
    assert status_of(checks.processes, "point EVOMESH_URL", EVOMESH_URL=nobody) == "warning"
    assert (
        status_of(checks.api_token, "Set EVOMESH_API_TOKEN", EVOMESH_URL=nobody, EVOMESH_HOST="192.0.2.1") == "failed"
    )


async def test_a_service_that_is_down_is_named(mesh):
    await mesh.start("coordinator")
    status = await asyncio.to_thread(status_of, checks.processes, "publisher is down", EVOMESH_URL=mesh.coordinator.url)
    assert status == "failed"


@pytest.mark.parametrize(
    ("cuda", "smi", "visible", "status", "words"),
    [
        ("13.0", "No devices were found", None, "ok", "cpu"),
        (None, "580.65.06", None, "warning", "built for CPUs only"),
        ("13.0", "550.54.15", None, "warning", "580 or later, or install a torch that is built for CUDA 12"),
        ("12.8", "470.82.01", None, "warning", "Update the driver to 525 or later."),
        ("13.0", "580.65.06", "", "warning", "Unset CUDA_VISIBLE_DEVICES"),
        ("12.8", "550.54.15", None, "warning", "torch.cuda.init()"),
    ],
)
def test_a_gpu_that_is_unused_is_explained(tmp_path, monkeypatch, cuda, smi, visible, status, words):
    report = {"device": "cpu", "name": "2 threads", "free_gb": 8, "torch": "2.13.0", "cuda": cuda, "model": "m"}
    report["lacks_kernels"] = False
    for program, output in {"nvidia-smi": smi, "python": json.dumps(report)}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert status_of(device.device, words) == status


def test_folders_and_sqlite(tmp_path):
    file = tmp_path / "databases" / "coordinator.sqlite3"
    file.parent.mkdir()
    with closing(sqlite3.connect(file)) as database:
        database.execute("CREATE TABLE one (number)")
    assert status_of(storage.database, "SQLite", EVOMESH_HOME=tmp_path) != "failed"
    file.write_bytes(file.read_bytes()[:200])
    assert status_of(storage.database, "from a backup", EVOMESH_HOME=tmp_path) == "failed"
    assert status_of(storage.store, "set EVOMESH_HOME", EVOMESH_HOME=file) == "failed"


def test_the_hubs_token(hub):
    both = {"HF_TOKEN": TOKEN, "HF_ORG": "acme"}
    assert status_of(storage.hub_token, "go to acme", **both) == "ok"
    assert status_of(storage.hub_token, "serves downloads", HF_TOKEN=TOKEN) == "ok"
    assert status_of(storage.hub_token, "Set both", HF_ORG="acme") == "warning"
    assert status_of(storage.hub_token, "no member", **both | {"HF_ORG": "other"}) == "failed"
    assert status_of(storage.hub_token, "refuses HF_TOKEN", **both | {"HF_TOKEN": "wrong"}) == "failed"
    hub.account["auth"]["accessToken"]["role"] = "read"
    assert status_of(storage.hub_token, "may only read", **both) == "failed"
    hub.meddle = lambda *_: None
    assert status_of(storage.hub_token, "Check the network", **both) == "failed"


@pytest.mark.slow
def test_a_missing_compiler_is_reported_where_it_would_speed_up_training(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(device, "_MIN_FREE_GB", 0)
    finding = device.device(Settings())
    assert ("Install gcc" in (finding.fix or "")) == library.suit_this_machine()
