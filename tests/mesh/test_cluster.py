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
        (folder / "one").write_bytes(b"one")
        (folder / "two").write_bytes(large)
        (folder / ".DS_Store").write_bytes(b"")
        (folder / "one (copy)").write_bytes(b"")
    store.write("a/bb", b"old")
    store.write("a/bb", b"new")
    store.write("a/empty", b"")

    assert store.names("a") == ["b", "bb", "empty"]
    assert store.read("a/bb") == b"new"
    assert sorted(store.files_of("a/b")) == ["one", "two"]
    for key in ("a/b", "a/b/one", "a/empty"):
        assert store.exists(key)
    for key in ("a/b/on", "z"):
        assert not store.exists(key)
    with store.reading("a/b") as folder:
        assert (folder / "two").read_bytes() == large
    assert store.read("a/b/two") == large

    store.delete("a/b")
    store.delete("a/b")  # deleting is idempotent
    store.delete("a/empty")
    assert [(key, size) for key, size, _ in store.files()] == [("a/bb", 3)]
    with pytest.raises(FileNotFoundError):
        store.read("a/b/one")
    with pytest.raises(FileNotFoundError), store.reading("a/b/one"):
        pass


def test_a_store_that_fails_is_an_outage_and_not_a_missing_file(s3, tmp_path):
    (tmp_path / "artifacts").touch()  # a file where the store's folder should be
    wrong_secret = s3.settings() | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    unreachable = s3.settings() | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    stores = [Artifacts(tmp_path), Artifacts.of(Settings(**wrong_secret)), Artifacts.of(Settings(**unreachable))]
    outage = "The artifact store is unavailable"
    for store in stores:
        with pytest.raises(StoreDown, match=outage):
            store.read("a/b")
        with pytest.raises(StoreDown, match=outage):
            store.exists("a/b")
        with pytest.raises(StoreDown, match=outage):
            store.write("a/b", b"")


async def test_a_run_survives_the_loss_of_its_streams_leader_with_a_worker_that_shares_no_folder(
    mesh, nats_server, postgres_server, s3, novice, tmp_path, caplog
):
    async def published_event():
        status = await mesh.status("interrupted")
        return (status["publication"] or {}).get("event")

    async def final_weights(run_id):
        status = await ended(mesh, run_id)
        return mesh.coordinator.process.artifacts.read(f"{status['result']['model_key']}/adapter_model.safetensors")

    with nats_cluster(nats_server, tmp_path / "cluster") as nodes:
        mesh.settings = s3.settings() | {"NATS_URL": ",".join(node.url for node in nodes.values())}
        database = postgres_server.fresh()
        for role in ("coordinator", "publisher", "controller"):
            await mesh.start(role, wait=False, DATABASE_URL=database, EVOMESH_HOME=tmp_path / role)
        await mesh.start("worker", EVOMESH_HOME=tmp_path / "far", EVOMESH_MODEL_ALIASES={"tiny": novice})
        await asyncio.gather(*(service.wait_health(200) for service in mesh.running.values()))
        outsider = await Outsider().connect([node.url for node in nodes.values()])

        await mesh.train("interrupted", steps=12)
        await outsider.wait("train.progress")
        stream = await outsider.jetstream.stream_info("EVOMESH")
        nodes[stream.cluster.leader].kill()
        assert stream.config.num_replicas == 3
        assert (await mesh.status("interrupted"))["status"] == "running"
        published = await until(published_event, timeout=120)
        assert published["gate"]["passed"]

        await mesh.train("undisturbed", steps=12)
        assert await final_weights("interrupted") == await final_weights("undisturbed")
        await outsider.wait("model.published", "undisturbed")
        for name, count in (("train.progress", 12), ("train.completed", 1), ("model.published", 1)):
            run_ids = [event["payload"]["training_run_id"] for event in await outsider.stored(name)]
            assert run_ids.count("interrupted") == count
        await outsider.client.close()
        for local_state in ("*/artifacts", "*/databases", "far/*/*"):
            assert list(tmp_path.glob(local_state)) == []

        gc = await mesh.coordinator.http.post("/agentgym/gc", json={"budget_gb": 1e-9, "dry_run": True})
        assert "interrupted" in gc.json()["runs"]
        assert [key for key, *_ in mesh.coordinator.process.artifacts.files() if "checkpoint-3/" in key] == []
        assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []

        trajectories = await exported(mesh, "interrupted")
        await mesh.stop()

    # A backup, restored into another database and beside another broker.
    dump = subprocess.check_output([postgres_server.programs / "pg_dump", database], text=True)
    restored = postgres_server.fresh()
    _, _, database_name = restored.rpartition("/")
    postgres_server.run(dump, database_name)
    await mesh.start("coordinator", "publisher", DATABASE_URL=restored, NATS_URL=mesh.broker.url)
    assert await exported(mesh, "interrupted") == trajectories
    assert await published_event()
