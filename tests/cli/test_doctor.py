"""Each check of the doctor, on what is sound and on what is broken."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from evomesh.cli.checks import mesh as checks
from evomesh.cli.checks import storage
from evomesh.core.settings import Settings
from tests.support.broker import Broker, free_port
from tests.support.hub import TOKEN


def says(check, words, **settings):
    """The status, if the finding has those words. What is not well must come with a cure."""
    finding = check(Settings(**settings))
    assert words in f"{finding.detail} {finding.cure}"
    assert finding.cure or finding.status in ("ok", "skipped")
    return finding.status


async def test_the_command_finds_a_sound_mesh_sound_and_shows_no_secret(mesh):
    await mesh.start("coordinator", "controller", "publisher", "worker", EVOMESH_API_TOKEN="let-me-in-0123")
    well = await mesh.command("doctor", "--json", EVOMESH_API_TOKEN="let-me-in-0123", EVOMESH_HOME=str(mesh.home))
    found = {one["check"]: one["status"] for one in json.loads(well.stdout)["checks"]}
    assert (well.returncode, found["hub_token"], found["supabase"]) == (0, "skipped", "skipped")
    assert [found[name] for name in ("broker", "api_token", "mesh")] == ["ok"] * 3
    assert {found[name] for name in ("database", "store", "device")} <= {"ok", "warning"}  # the machine may be full

    Path("torch.py").write_text("raise ImportError('libcudart.so is missing')")
    url = f"postgresql://me:hunter2-hunter2@127.0.0.1:{free_port()}/none"
    ill = await mesh.command("doctor", EVOMESH_API_TOKEN="wrong-token-0123", DATABASE_URL=url, PYTHONPATH=os.getcwd())  # noqa: PTH109
    assert (ill.returncode, ill.stdout.count(" failed  "), "hunter2" in ill.stdout) == (1, 3, False)
    assert all(words in ill.stdout for words in ("The token is wrong", "mend DATABASE_URL", "libcudart.so"))
    assert not Path(".evomesh").exists()


def test_the_broker_and_the_mesh(nats_server, tmp_path):
    broker, nobody = Broker(nats_server, tmp_path / "store"), f"http://127.0.0.1:{free_port()}"
    assert says(checks.broker, "mend NATS_URL", NATS_URL=broker.url) == "failed"
    broker.start("--auth", "sesame", jetstream=False)
    try:
        assert says(checks.broker, "Set NATS_TOKEN", NATS_URL=broker.url) == "failed"
        assert says(checks.broker, "nats-server -js", NATS_URL=broker.url, NATS_TOKEN="sesame") == "failed"
    finally:
        broker.kill()
    assert says(checks.processes, "point EVOMESH_URL", EVOMESH_URL=nobody) == "warning"
    assert says(checks.api_token, "Set EVOMESH_API_TOKEN", EVOMESH_URL=nobody, EVOMESH_HOST="192.0.2.1") == "failed"


def test_folders_and_sqlite(tmp_path):
    (file := tmp_path / "databases" / "coordinator.sqlite3").parent.mkdir()
    with closing(sqlite3.connect(file)) as database:
        database.execute("CREATE TABLE one (number)")
    assert says(storage.database, "SQLite", EVOMESH_HOME=tmp_path) != "failed"
    file.write_bytes(file.read_bytes()[:200])
    assert says(storage.database, "from a backup", EVOMESH_HOME=tmp_path) == "failed"
    assert says(storage.store, "set EVOMESH_HOME", EVOMESH_HOME=file) == "failed"


def test_the_hubs_token(hub):
    both = {"HF_TOKEN": TOKEN, "HF_ORG": "acme"}
    assert says(storage.hub_token, "go to acme", **both) == "ok"
    assert says(storage.hub_token, "serves downloads", HF_TOKEN=TOKEN) == "ok"
    assert says(storage.hub_token, "Set both", HF_ORG="acme") == "warning"
    assert says(storage.hub_token, "no member", **both | {"HF_ORG": "other"}) == "failed"
    assert says(storage.hub_token, "refuses HF_TOKEN", **both | {"HF_TOKEN": "wrong"}) == "failed"
    hub.account["auth"]["accessToken"]["role"] = "read"
    assert says(storage.hub_token, "may only read", **both) == "failed"
    hub.meddle = lambda *_: None
    assert says(storage.hub_token, "Check the network", **both) == "failed"
