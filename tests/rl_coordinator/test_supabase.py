"""The record, with the real client, Supabase's local server and PostgreSQL."""

import base64
import json
import threading
from uuid import uuid4

import httpx2
import pytest

from evomesh.cli.checks import storage as doctor
from evomesh.core.secret_patterns import REDACTED
from evomesh.core.settings import Settings
from evomesh.infra.storage.supabase import EVENTS, PUBLICATIONS, RUNS, TRAJECTORIES, connect_supabase
from tests.support import supabase as servers
from tests.support.agents import listed
from tests.support.broker import BENCHMARK, subject, until
from tests.support.episodes import chat, export, files_in, load, publish, upload
from tests.support.postgres import postgres as own_postgres
from tests.support.supabase import KEY, MIGRATION, PUBLIC_KEY

TABLES = RUNS, TRAJECTORIES, PUBLICATIONS, EVENTS
# Tables as a deployment from before evomesh may have them.
EARLIER = f"""
create table {RUNS} (
  id uuid primary key, run_id text unique not null, config jsonb, status text, current_epoch int, total_epochs int,
  checkpoint_path text, final_reward float, mean_reward float, std_reward float, started_at timestamptz,
  completed_at timestamptz, created_at timestamptz, updated_at timestamptz, error_message text, exit_code int,
  check (current_epoch <= total_epochs));
create table {TRAJECTORIES} (
  id uuid primary key, session_id uuid not null unique, trajectory_data jsonb not null, event_count int, task_type text,
  environment text, agent_id text, published_to_hf bool, hf_dataset_id text, hf_repo_url text, created_at timestamptz,
  updated_at timestamptz);
create table {EVENTS} (id bigserial primary key, event_type text, payload jsonb);
insert into {RUNS} (id, run_id) values (gen_random_uuid(), 'old');
insert into {TRAJECTORIES} (id, session_id, trajectory_data) values (gen_random_uuid(), gen_random_uuid(), '{{}}');
insert into {EVENTS} (event_type, payload) values ('old', '{{}}'), ('old', '{{}}');
"""


@pytest.fixture(scope="module")
def postgres():
    with own_postgres() as postgres:
        yield postgres


@pytest.fixture(scope="module")
def lite(postgres, tmp_path_factory):
    with servers.lite(postgres, tmp_path_factory.mktemp("lite")) as url:
        yield url


@pytest.fixture
def proxy(postgres, lite):
    postgres.run(f"truncate {', '.join(TABLES)}")
    with servers.Proxy(lite) as proxy:
        yield proxy


@pytest.fixture
async def mesh(proxy, mesh, novice):
    mesh.settings = {
        "EVOMESH_MODEL_ALIASES": {"tiny": novice},
        "SUPABASE_URL": f"{proxy.url}/rest/v1/",
        "SUPABASE_KEY": KEY,
    }
    await mesh.start("coordinator", "publisher")
    return mesh


async def recorded(postgres, table, count, where="true"):
    await until(lambda: postgres.rows(f"select count(*) from {table} where {where}")[0]["count"] >= count)
    rows = postgres.rows(f"select * from {table} where {where}")
    assert len(rows) == count
    return rows


async def health(mesh, state, words=""):
    async def reached():
        _, report = await mesh.coordinator.health()
        matches = report["supabase"] == state and words in report.get("reason", "")
        return report if matches else None

    return await until(reached)


@pytest.mark.parametrize("earlier", ["", EARLIER], ids=["empty", "earlier"])
def test_the_migration_keeps_rows_and_lets_only_the_service_role_in(postgres, earlier):
    database = "earlier" if earlier else "empty"
    postgres.run(f"create database {database}")
    for role in ("anon", "authenticated", "service_role"):
        if not postgres.rows(f"select from pg_roles where rolname = '{role}'"):
            options = "bypassrls" if role == "service_role" else ""
            postgres.run(f"create role {role} {options}")
    postgres.run(earlier + MIGRATION.read_text() * 2, database)
    for table, count in zip(TABLES, (1, 1, 0, 2), strict=True):
        rights = [
            f"has_table_privilege('service_role', '{table}', '{right}')" for right in ("select", "insert", "update")
        ]
        facts = f"{' and '.join(rights)}, relrowsecurity, has_table_privilege('anon', '{table}', 'select')"
        assert postgres.run(f"select {facts} from pg_class where relname = '{table}'", database) == "t|t|f\n"
        assert len(postgres.rows(f"select * from {table}", database)) == (count if earlier else 0)
    writes = (
        f"insert into {EVENTS} (event_type, payload) values ('new', '1'); insert into {RUNS} (run_id) values ('new')"
    )
    postgres.run(f"set role service_role; {writes}", database)


async def test_a_run_goes_on_through_an_outage_and_the_record_catches_up(mesh, proxy, postgres, outsider, lite):
    await health(mesh, "connected")
    proxy.meddle = lambda *_: None
    await mesh.start("worker")
    await mesh.train("run")
    published = await outsider.wait("model.published")
    assert (await health(mesh, "disconnected", "Supabase does not answer"))["status"] == "degraded"
    await mesh.stop("coordinator")
    proxy.meddle = lambda _, forward: forward()
    await mesh.start("coordinator")

    [run] = await recorded(postgres, RUNS, 1)
    assert run["run_id"] == "run"
    assert run["status"] == "completed"
    assert run["current_epoch"] == 5
    assert run["config"]["steps"] == 5
    [publication] = await recorded(postgres, PUBLICATIONS, 1)
    assert publication["model_url"] == published["model_url"]
    assert publication["gate"] == published["gate"]
    rows = await recorded(postgres, TRAJECTORIES, 192, "published_to_hf")
    assert {row["id"]: row["trajectory_data"] for row in rows} == {row["id"]: row for row in await export(mesh)}
    chain = ["train.started", *["train.progress"] * 5, "train.completed", "model.published", BENCHMARK]
    assert sorted(row["event_type"] for row in await recorded(postgres, EVENTS, 9)) == sorted(map(subject, chain))
    await health(mesh, "connected")
    assert await mesh.coordinator.metric("agentgym_supabase_connected") == 1
    public = httpx2.get(f"{lite}/rest/v1/{TRAJECTORIES}", headers={"apikey": PUBLIC_KEY}, trust_env=False)
    assert public.is_error or public.json() == []


async def test_a_wrong_key_is_named(mesh):
    await mesh.stop("coordinator")
    await mesh.start("coordinator", SUPABASE_KEY="sb_secret_" + "x" * 31)
    assert (await health(mesh, "disconnected", "service role key"))["status"] == "degraded"


async def test_a_write_whose_answer_is_lost_leaves_one_row(mesh, proxy, postgres, outsider):
    writes = []

    def drop_each_tables_first(request, forward):
        response = forward()
        if request.method != "POST":
            return response
        writes.append(request.path)
        return None if writes.count(request.path) == 1 else response

    proxy.meddle = drop_each_tables_first
    await outsider.send("hf.model.downloaded.v1", {"model_id": "org/model"})
    await mesh.train("run")
    await upload(mesh, [chat("q", "a")])
    await publish(mesh, "set")
    await until(lambda: all(writes.count(f"/rest/v1/{table}") > 1 for table in TABLES))
    for table in TABLES:
        await recorded(postgres, table, 1)


@pytest.mark.parametrize("cap", [1000, 77])
async def test_ids_that_only_supabase_holds_are_each_published_once(mesh, proxy, postgres, outsider, cap):
    def capped(request, forward):
        status, headers, body = forward()
        if request.method == "GET":
            body = json.dumps(json.loads(body)[:cap]).encode()
        return status, headers, body

    # As an object, as a string, and as an array of strings.
    data = "jsonb_build_object('e', jsonb_build_object('n', n))"
    forms = f"case n % 3 when 0 then {data} when 1 then to_jsonb({data}::text) else jsonb_build_array({data}::text) end"
    columns = f"{TRAJECTORIES} (session_id, trajectory_data)"
    postgres.run(f"insert into {columns} select gen_random_uuid(), {forms} from generate_series(1, 2501) n")
    ids = [row["id"] for row in postgres.rows(f"select id from {TRAJECTORIES}")]
    proxy.meddle = capped
    assert (await mesh.coordinator.http.get(f"/agentgym/trajectories/{ids[0]}")).json()["id"] == ids[0]
    await outsider.send("train.completed", {"training_run_id": "theirs", "trajectory_ids": [*ids, ids[0]]})
    train = load(files_in((await outsider.wait("model.published"))["repo_url"]))["train"]
    assert sorted(metadata["events"]["e"]["n"] for metadata in train["metadata"]) == list(range(1, 2502))
    await recorded(postgres, TRAJECTORIES, 2501, "hf_dataset_id = 'local/agentgym-theirs'")


async def test_awkward_text_is_stored_by_rule_and_a_refused_row_harms_no_other(mesh, postgres):
    postgres.run(f"alter table {TRAJECTORIES} add constraint ours check (environment <> 'banned')")
    texts = "a\0b", "a\ud83db", "a\\u0000b", "plain 🙂"
    await upload(
        mesh, [chat("no", "no", environment="banned"), *(chat("q", text, score=float("nan")) for text in texts)]
    )
    rows = await recorded(postgres, TRAJECTORIES, 4)
    postgres.run(f"alter table {TRAJECTORIES} drop constraint ours")
    assert sorted(row["trajectory_data"]["final_output"] for row in rows) == [
        "a\\u0000b",
        "a\ufffdb",
        "a\ufffdb",
        "plain 🙂",
    ]
    assert [row["final_output"] for row in await export(mesh)] == ["no", "a\0b", "a\ufffdb", *texts[2:]]
    assert await until(lambda: mesh.coordinator.metric("evomesh_supabase_refused_total")) == 1
    await mesh.stop("coordinator")
    await mesh.start("coordinator")
    await recorded(postgres, TRAJECTORIES, 5)


async def test_a_session_that_began_before_keeps_its_row_and_its_events(mesh, postgres, outsider):
    session = uuid4()
    row_id = str(uuid4())
    values = f"'{row_id}', '{session}', to_jsonb('{{\"first\": {{}}}}'::text), 'hop'"
    postgres.run(f"insert into {TRAJECTORIES} (id, session_id, trajectory_data, task_type) values ({values})")
    await outsider.send("geometry.event.v1", {"session_id": str(session)})
    [row] = await recorded(postgres, TRAJECTORIES, 1, "event_count = 2")
    assert row["id"] == row_id
    assert row["task_type"] == "hop"
    assert "first" in row["trajectory_data"]
    [published] = load(files_in((await publish(mesh, "set", session_id=session)).json()["repo_url"]))["train"]
    assert published["metadata"]["events"] == row["trajectory_data"]


async def test_look_ups_that_hang_hold_up_no_other_publication(mesh, proxy, outsider, monkeypatch):
    monkeypatch.setattr("rl_coordinator.trajectories.selections._REPLY_SECONDS", 1.2)
    back = threading.Event()
    proxy.meddle = lambda _, forward: back.wait(90) and forward()
    await upload(mesh, [chat("q", "a")], run_id="ours")
    for run_id in "ab":
        await outsider.send("train.completed", {"training_run_id": run_id, "trajectory_ids": [str(uuid4())]})
    await outsider.drained("hf-publisher", "train.completed")
    await outsider.send("publish.requested", {"training_run_id": "ours"})
    try:
        await outsider.wait("model.published", "ours")
    finally:
        back.set()
    await outsider.wait("publish.failed", count=2)


async def test_the_controller_reads_each_geometry_packet_once_and_in_order(mesh, postgres, outsider, tmp_path):
    often = {"EVOSWARM_POLL_SECONDS": 0.1, "EVOSWARM_NAMESPACE": "ours", "AGENTGYM_TRIGGER_ON_NEW_CONSTELLATION": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evomesh.infra.storage.supabase.PACKETS", "no_such_view")
        assert connect_supabase(Settings(**mesh.settings)).newest_packets(5, None) == []

    def add(*packets):
        rows = (f"('{json.dumps(packet)}', clock_timestamp())" for packet in packets)
        postgres.run(";".join(f"insert into packets values {row}" for row in rows))

    def ours(fitness):
        return {"namespace": "ours", "meta": {"fitness": fitness}}

    async def heard(count):
        reports = await listed(mesh, "fitness")
        return [report["fitness"] for report in reversed(reports)] if len(reports) == count else None

    postgres.run(
        "create table packets (payload jsonb, created_at timestamptz);"
        "create view geometry_cgp_v1 as select * from packets; grant select on geometry_cgp_v1 to service_role"
    )
    add(*map(ours, (0.1, 0.3, None, 0.5)), {"namespace": "theirs", "meta": {"fitness": 0.9}})
    with servers.lite(postgres, tmp_path / "with the view") as url:
        await mesh.start("controller", SUPABASE_URL=url, **often)
        assert await until(lambda: heard(4)) == [0.1, 0.3, None, 0.5]
        await mesh.stop("controller")
        add(*[ours(0.5)] * 4)
        await mesh.start("controller", SUPABASE_URL=url, **often)
        request = await outsider.wait("train.requested")
        assert request["environment"] == "pmoves-hirag"
        assert request["trigger_reason"] == "fitness_plateau"
        assert (await heard(8))[3:] == [0.5] * 5
    await until(lambda: degraded(mesh))


async def degraded(mesh):
    status, health = await mesh.controller.health()
    return status == 200 and health["status"] == "degraded" and "Supabase does not answer" in health["reason"]


def test_the_doctor_tries_the_key(proxy):
    claims = base64.urlsafe_b64encode(json.dumps({"role": "anon"}).encode()).decode().rstrip("=")
    anon = f"head.{claims}.signature"
    keys = {KEY: "takes the key", PUBLIC_KEY: "the public one", anon: "the public one", "": "no key", "x": "answered"}
    for key, words in keys.items():
        finding = doctor.supabase(Settings(SUPABASE_URL=proxy.url, SUPABASE_KEY=key))
        assert words in finding.detail
        assert finding.status == ("ok" if key == KEY else "failed")


async def test_secrets_reach_no_table(mesh, postgres, outsider):
    secret = "plum-tree-river-0042"
    await upload(mesh, [chat("What is in the file?", f"DB_PASS={secret}")])
    await outsider.send("hf.model.downloaded.v1", {"model_id": "org/model", "api_key": secret})
    for table in (TRAJECTORIES, EVENTS):
        stored = json.dumps(await recorded(postgres, table, 1))
        assert secret not in stored
        assert REDACTED in stored
