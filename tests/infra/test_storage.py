import asyncio
import gzip
import io
import threading
from functools import partial
from importlib import import_module

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, func, insert, select

from evomesh.cli.checks import storage as doctor
from evomesh.core.clock import now
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.settings import Settings
from evomesh.data.trajectories.shards import lines_of
from evomesh.infra.storage import engines
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.database import Database
from hf_publisher.tables import jobs
from tests.support.broker import free_port, until
from tests.support.databases import migrated
from tests.support.episodes import chat, upload


@pytest.mark.parametrize("service", ["rl-coordinator", "hf-publisher", "evo-controller"])
async def test_migrations_make_the_tables_that_the_code_uses(service, tmp_path, database_url):
    migrated(service, tmp_path, database_url)
    mailbox = migrated(service, tmp_path, database_url)
    expected = [mailbox.tables.metadata, import_module(f"{service.replace('-', '_')}.tables").metadata]
    changes = await mailbox.database.run(lambda sql: compare_metadata(MigrationContext.configure(sql), expected))
    prefix = service.partition("-")[2]
    assert sorted(change[1].name for change in changes) == [f"{prefix}_mailbox_version", f"{prefix}_version"]


async def test_a_newer_database_is_refused(tmp_path, database_url):
    mailbox = migrated("hf-publisher", tmp_path, database_url)
    await mailbox.database.run(lambda sql: sql.exec_driver_sql("UPDATE publisher_version SET version_num = '99'"))
    with pytest.raises(Invalid, match="newer evomesh"):
        migrated("hf-publisher", tmp_path, database_url)


async def test_two_processes_of_a_service_take_turns_and_one_that_holds_on_is_an_outage(tmp_path, database_url):
    first, second = (migrated("hf-publisher", tmp_path, database_url) for _ in range(2))
    inbox = first.tables.inbox
    holding = threading.Event()
    release = threading.Event()

    def add_next(sql):
        sql.execute(insert(inbox), {"key": str(sql.scalar(select(func.count()).select_from(inbox))), "seen_at": now()})

    await asyncio.gather(*(one.database.run(add_next) for one in [first, second] * 10))
    held = asyncio.create_task(first.database.run(lambda sql: holding.set() or release.wait(30)))
    await asyncio.to_thread(holding.wait)
    with pytest.raises(Unavailable, match="is unavailable"):
        await second.database.run(add_next)
    release.set()
    await held
    await second.database.run(add_next)


async def test_work_that_shares_a_commit_fails_alone_and_odd_values_are_stored(tmp_path, database_url):
    database = migrated("hf-publisher", tmp_path, database_url).database
    row = {
        "requested": True,
        "status": "",
        "own_run": False,
        "not_before": now(),
        "created_at": now(),
        "failures": 2**40,
    }

    def add(name, sql):
        sql.execute(insert(jobs), row | {"id": name, "request": {"text": "\0", "n": float("nan")}, "reason": "a\0b"})

    outcomes = await asyncio.gather(
        *(database.run_grouped(partial(add, name)) for name in "aBab"), return_exceptions=True
    )
    found = await database.run(lambda sql: sql.execute(select(jobs).order_by(jobs.c.id)).all())
    assert [outcome is None for outcome in outcomes] == [True, True, False, True]
    assert [one.id for one in found] == ["B", "a", "b"]
    assert found[0].request["text"] == "\0"
    assert found[0].reason[::2] == "ab"
    assert found[0].created_at == row["created_at"]


async def test_postgresql_that_drops_us_is_an_outage_that_passes(tmp_path, postgres_server):
    url = postgres_server.fresh()
    database = Database(tmp_path / "x.sqlite3", url)
    await database.run(lambda sql: sql.scalar(select(1)))
    postgres_server.run(
        f"select pg_terminate_backend(pid, 5000) from pg_stat_activity where datname = '{url.rpartition('/')[2]}'"
    )
    with pytest.raises(Unavailable):
        await database.run(lambda sql: sql.scalar(select(1)))
    assert await database.run(lambda sql: sql.scalar(select(1))) == 1


@pytest.mark.parametrize(
    "url",
    ["mysql://me:hunter2@host/db", "hunter2", "postgresql://me:hunter2@x@host/db", "postgres://me:hunter2@h:port/d"],
)
def test_a_wrong_database_url_is_named_and_not_shown(tmp_path, url):
    with pytest.raises(Invalid, match="DATABASE_URL must be like") as refused:
        Database(tmp_path / "x.sqlite3", url)
    assert "hunter2" not in str(refused.value)


def test_newer_trajectories_are_refused():
    with pytest.raises(Invalid, match="newer evomesh"):
        list(lines_of(io.BytesIO(gzip.compress(b'{"format": 99}\n'))))


def test_the_doctor_tries_postgresql_and_s3_and_leaves_nothing(postgres_server, s3):
    url = postgres_server.fresh()
    store = s3.settings()
    assert doctor.database(Settings(DATABASE_URL=url)).status == "ok"
    assert doctor.store(Settings(**store)).status == "ok"
    assert postgres_server.rows("select * from pg_tables where schemaname = 'public'", url.rpartition("/")[2]) == []
    assert list(Artifacts.of(Settings(**store)).files()) == []
    postgres_server.run("create role guest login")
    assert "GRANT CREATE" in doctor.database(Settings(DATABASE_URL=url.replace("postgres@", "guest@"))).fix
    assert doctor.store(Settings(**store | {"AWS_SECRET_ACCESS_KEY": "wrong"})).status == "failed"


async def test_a_sum_is_a_number_in_json(mesh, database_url):
    await mesh.start("coordinator", DATABASE_URL=database_url)
    await upload(mesh, [chat("Why?", "So.")])
    assert (await mesh.coordinator.http.get("/agentgym/stats")).json()["total_events"] == 2


@pytest.mark.parametrize("role", ["controller", "coordinator", "publisher"])
async def test_a_service_that_starts_before_its_database_says_so_and_then_works(mesh, postgres_server, role):
    name = f"late_{role}"
    await mesh.start(role, wait=False, DATABASE_URL=postgres_server.url(name))
    service = mesh.running[role]

    async def explained():
        code, health = await service.health()
        return (code, health["database"]) if f'"{name}" does not exist' in health["reason"] else None

    assert await until(explained) == (503, "disconnected")
    assert await service.metric("evomesh_health", status="unhealthy") == 1
    if role == "coordinator":
        assert (await service.http.post("/agentgym/train/start", json={"environment": "fetch"})).status_code == 503
    await asyncio.to_thread(postgres_server.run, f"create database {name}")
    assert (await service.wait_health(200))["database"] == "connected"


async def test_a_service_that_waits_for_its_database_can_be_stopped(mesh):
    await mesh.start("coordinator", wait=False, DATABASE_URL=f"postgres://127.0.0.1:{free_port()}/none")
    assert (await mesh.coordinator.wait_health(503))["database"] == "disconnected"
    await mesh.stop("coordinator")


async def test_another_programs_database_is_refused_until_the_operator_confirms_it_or_names_a_schema(
    mesh, postgres_server
):
    url = postgres_server.fresh()
    name = url.rpartition("/")[2]
    postgres_server.run("create table customers (id int)", name)

    def schemas():
        found = postgres_server.rows("select schemaname from pg_tables where tablename = 'publisher_jobs'", name)
        return sorted(row["schemaname"] for row in found)

    await mesh.start("publisher", wait=False, DATABASE_URL=url)
    with pytest.raises(Invalid, match="another program's tables, such as customers"):
        await mesh.running.pop("publisher")._task
    assert schemas() == []
    for settings, expected in (
        ({"EVOMESH_DATABASE_SCHEMA": "ours"}, ["ours"]),
        ({"EVOMESH_DATABASE_SHARED": True}, ["ours", "public"]),
        ({}, ["ours", "public"]),
    ):
        await mesh.start("publisher", DATABASE_URL=url, **settings)
        await mesh.stop()
        assert schemas() == expected


def test_a_search_path_that_the_server_never_got_is_refused(postgres_server):
    engine = engines.postgres(postgres_server.fresh() + "?options=-csearch_path%3Dours", "publisher")
    # As a pooler does.
    event.listen(engine, "do_connect", lambda _dialect, _record, _args, options: options.pop("options") and None)
    with pytest.raises(Invalid, match="EVOMESH_DATABASE_SCHEMA"), engine.begin() as sql:
        engines.prepare_postgres(sql, None, is_shared=False)
    engine.dispose()
