"""The artifact store as a folder and on S3, and a mesh that is spread over what several machines can share."""

import asyncio
import subprocess

import pytest

from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings
from evomesh.infra.storage.artifacts import Artifacts, StoreDown
from tests.support.broker import Outsider, free_port, until
from tests.support.cluster import nats_cluster
from tests.support.runners import ended, exported


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    settings = request.getfixturevalue("s3").settings() if request.param == "s3" else {}
    return Artifacts.of(Settings(EVOMESH_HOME=tmp_path / "a [1] 50% *? é::x", **settings))


@pytest.mark.parametrize("key", ["../x", "/etc/passwd", "a/../../x", "a//b", "", "a/*"])
def test_a_key_stays_inside_the_store(store, key):
    with pytest.raises(Invalid, match="no key"):
        store.write(key, b"")


def test_files_and_folders_are_written_read_listed_and_deleted(store):
    large = bytes(range(256)) * 40_000  # uploaded in parts
    with store.writing("a/b") as folder:
        for name, data in (("one", b"one"), ("two", large), (".DS_Store", b""), ("one (copy)", b"")):
            (folder / name).write_bytes(data)
    for key, data in (("a/bb", b"old"), ("a/bb", b"new"), ("a/empty", b"")):
        store.write(key, data)
    assert (store.names("a"), store.read("a/bb")) == (["b", "bb", "empty"], b"new")
    assert sorted(store.files_of("a/b")) == ["one", "two"]
    assert [store.exists(key) for key in ("a/b", "a/b/one", "a/b/on", "a/empty", "z")] == [
        True,
        True,
        False,
        True,
        False,
    ]
    with store.reading("a/b") as folder:
        assert (folder / "two").read_bytes() == store.read("a/b/two") == large
    for _ in range(2):
        store.delete("a/b")
    store.delete("a/empty")
    assert [(key, size) for key, size, _ in store.files()] == [("a/bb", 3)]
    for read in (store.read, lambda key: store.reading(key).__enter__()):
        with pytest.raises(FileNotFoundError):
            read("a/b/one")


def test_a_store_that_fails_is_an_outage_and_no_missing_file(s3, tmp_path):
    (tmp_path / "artifacts").touch()
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong"}, {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    for store in (Artifacts(tmp_path), *(Artifacts.of(Settings(**s3.settings() | one)) for one in wrong)):
        for use in (store.read, store.exists, lambda key, store=store: store.write(key, b"")):
            with pytest.raises(StoreDown, match="The artifact store is unavailable"):
                use("a/b")


async def test_a_run_survives_its_streams_leader_with_a_worker_that_shares_no_folder(
    mesh, nats_server, postgres_server, s3, novice, tmp_path, caplog
):
    with nats_cluster(nats_server, tmp_path / "cluster") as nodes:
        mesh.settings = s3.settings() | {"NATS_URL": ",".join(node.url for node in nodes.values())}
        database = postgres_server.fresh()
        for role in ("coordinator", "publisher", "controller"):
            await mesh.start(role, wait=False, DATABASE_URL=database, EVOMESH_HOME=tmp_path / role)
        await mesh.start("worker", EVOMESH_HOME=tmp_path / "far", EVOMESH_MODEL_ALIASES={"tiny": novice})
        await asyncio.gather(*(one.wait_health(200) for one in mesh.running.values()))
        outsider = await Outsider().connect([node.url for node in nodes.values()])
        await mesh.train("shaken", steps=12)
        await outsider.wait("train.progress")
        stream = await outsider.jetstream.stream_info("EVOMESH")
        nodes[stream.cluster.leader].kill()
        assert (stream.config.num_replicas, (await mesh.status("shaken"))["status"]) == (3, "running")

        async def published():
            return ((await mesh.status("shaken"))["publication"] or {}).get("event")

        assert (await until(published, timeout=120))["gate"]["passed"]
        await mesh.train("calm", steps=12)
        keys = [(await ended(mesh, run))["result"]["model_key"] for run in ("shaken", "calm")]
        assert len({mesh.coordinator.process.artifacts.read(f"{key}/adapter_model.safetensors") for key in keys}) == 1
        await outsider.wait("model.published", "calm")
        for name, count in (("train.progress", 12), ("train.completed", 1), ("model.published", 1)):
            assert [one["payload"]["training_run_id"] for one in await outsider.stored(name)].count("shaken") == count
        await outsider.client.close()
        assert not [*tmp_path.glob("*/artifacts"), *tmp_path.glob("*/databases"), *tmp_path.glob("far/*/*")]

        report = (await mesh.coordinator.http.post("/agentgym/gc", json={"budget_gb": 1e-9, "dry_run": True})).json()
        left = [key for key, *_ in mesh.coordinator.process.artifacts.files() if "checkpoint-3/" in key]
        assert (
            "shaken" in report["runs"],
            left,
            [one.message for one in caplog.records if one.levelname == "ERROR"],
        ) == (True, [], [])

        # A backup, restored into another database and beside another broker.
        rows = await exported(mesh, "shaken")
        await mesh.stop()
    dump = subprocess.check_output([postgres_server.programs / "pg_dump", database], text=True)
    postgres_server.run(dump, (restored := postgres_server.fresh()).rpartition("/")[2])
    await mesh.start("coordinator", "publisher", DATABASE_URL=restored, NATS_URL=mesh.broker.url)
    assert (await exported(mesh, "shaken"), bool(await published())) == (rows, True)
