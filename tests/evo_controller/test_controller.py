"""The controller's loop, through NATS: reports in, runs out, and champions."""

import json
import re
import shutil
from contextlib import closing
from datetime import timedelta

import pytest
from sqlalchemy import insert, select

from evo_controller import run_tracker, store
from evo_controller.migrations import v1_fitness
from evo_controller.tables import contests, launches, unverified_completions
from evo_controller.tables import fitness as reports
from evomesh.core.clock import now
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.database import Database
from tests.support.agents import decided, listed, order, report, teach
from tests.support.broker import until
from tests.support.episodes import folder
from tests.support.hub import TOKEN, reply

ALL = ("controller", "coordinator", "publisher", "worker")
TINY = {"environment": "fetch", "base_model": "tiny"}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def mesh(mesh, novice):
    quick = {"AGENTGYM_DEFAULT_EPOCHS": 5, "AGENTGYM_DEFAULT_LR": 2e-3, "EVOMESH_COOLDOWN_SECONDS": 0}
    mesh.settings |= quick | {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "EVOMESH_PLUGINS": "."}
    return mesh


def runs_in_flight(mesh):
    return mesh.controller.metric("evomesh_triggered_runs_in_flight")


async def weights_of(mesh, run_id):
    return Artifacts(mesh.home).read(f"{(await mesh.status(run_id))['result']['model_key']}/{WEIGHTS}")


async def test_flat_fitness_makes_a_champion_and_the_next_run_starts_from_it(mesh, outsider):
    await mesh.start(*ALL)
    await report(outsider, [0.3] * 7, base_model="tiny")
    request = await outsider.wait("train.requested")
    first = request["training_run_id"]
    assert request["trigger_reason"] == "fitness_plateau"
    assert request["algorithm"] == "grpo"
    assert "from_run" not in request
    changed = await outsider.wait("champion.changed")
    published = await outsider.wait("model.published", first)
    assert changed["training_run_id"] == first
    assert changed["gate"] == published["gate"]
    assert changed["gate"]["level"] == 0.025
    assert (folder(changed["model_url"]) / WEIGHTS).read_bytes() == await weights_of(mesh, first)
    reasons = [decision["reason"] for decision in await listed(mesh, "decisions")][::-1]
    assert reasons == [*["no_trigger"] * 4, "fitness_plateau", "in_flight", "in_flight", "gate_passed"]

    await mesh.stop("controller")
    await mesh.start("controller")
    await report(outsider, [0.3] * 4, base_model="tiny")
    assert await runs_in_flight(mesh) == 0, "reports from before the run's end don't count again"
    await report(outsider, [0.3], base_model="tiny")
    second = await outsider.wait("train.requested", count=2)
    assert second["from_run"] == first
    assert second["seed"] == 1

    # It can't beat a champion that solves everything, so the next try waits, and has a harder test.
    kept = await decided(mesh, "gate_failed", second["training_run_id"])
    assert kept["numbers"]["baseline"] == changed["gate"]["trained"]
    await report(outsider, [0.3] * 5, base_model="tiny")
    assert (await decided(mesh, "backing_off"))["numbers"]["rest_seconds"] == 120
    (agent,) = await listed(mesh, "agents")
    assert agent["champion"] == first
    assert agent["next_gate_level"] == 0.05 / 6
    assert len(outsider.events("train.requested")) == 2


async def test_a_weaker_model_that_beats_only_the_base_displaces_no_champion(mesh, outsider):
    await mesh.start(*ALL)
    await teach(mesh, outsider, "before-it-was-an-agent", "rope")
    await report(outsider, [0.3], environment="school", base_model="tiny")
    await teach(mesh, outsider, "strong", "rope map")
    await outsider.wait("champion.changed")
    await teach(mesh, outsider, "weak", "rope")
    own_gate = (await outsider.wait("model.published", "weak"))["gate"]
    against_champion = (await decided(mesh, "gate_failed", "weak"))["numbers"]
    assert own_gate["passed"]
    assert [(gate["baseline"], gate["trained"]) for gate in (own_gate, against_champion)] == [(0, 0.5), (1, 0.5)]

    await outsider.send(
        "train.completed",
        {"training_run_id": "invented", "environment": "school", "fitness_metrics": {"task_success_rate": 1}},
    )
    await mesh.command("publish", "weak", "--override-gate")
    (champion,) = await listed(mesh, "champions")
    assert champion["run_id"] == "strong"
    assert champion["status"] == "champion"


async def test_promotion_and_rollback_move_one_repository_on_the_hub(mesh, outsider, hub):
    await mesh.start("controller", "coordinator", "worker")
    await report(outsider, [0.3], environment="school", base_model="tiny")
    await teach(mesh, outsider, "fair", "rope")
    await decided(mesh, "gate_passed", "fair")
    await mesh.start("publisher", HF_TOKEN=TOKEN, HF_ORG="acme")
    changes = [await outsider.wait("champion.changed")]
    await teach(mesh, outsider, "good", "rope map")
    changes.append(await outsider.wait("champion.changed", count=2))
    assert re.search(r"good +champion.*\n.*fair +replaced", (await mesh.command("champions")).stdout)

    assert "now fair" in (await mesh.command("champions", "school", "--rollback")).stdout
    changes.append(await outsider.wait("champion.changed", count=3))
    assert [(change["training_run_id"], change["reason"]) for change in changes] == [
        ("fair", "promoted"),
        ("good", "promoted"),
        ("fair", "rolled_back"),
    ]
    (repository,) = {change["hf_id"] for change in changes}
    assert hub["model", repository].commits[-1][WEIGHTS] == await weights_of(mesh, "fair")
    assert len({change["revision"] for change in changes}) == 3
    assert (await listed(mesh, "agents"))[0]["next_gate_level"] == 0.05 / 6, "the try against it still counts"

    assert "--to-base" in (await mesh.command("champions", "school", "--rollback")).stderr
    await mesh.command("champions", "school", "--rollback", "--to-base")
    assert (await outsider.wait("champion.changed", count=4))["training_run_id"] is None
    assert WEIGHTS not in hub["model", repository].commits[-1]


async def test_a_challenger_cannot_cut_the_champions_turns_or_come_from_a_rolled_back_champion(mesh, outsider, novice):
    await mesh.start(*ALL, AGENTGYM_BASE_MODEL="tiny", EVOMESH_MODEL_ALIASES={"tiny": novice})
    await report(outsider, [0.3], environment="school")
    await teach(mesh, outsider, "first", "rope", horizon=12)
    await teach(mesh, outsider, "hasty", "rope", from_run="first", horizon=1)
    await decided(mesh, "gate_failed", "hasty")
    assert (await outsider.wait("train.requested"))["horizon"] == 12

    await teach(mesh, outsider, "small", "rope map", from_run="first", horizon=12, eval_tasks=6)
    assert "must win 7" in (await decided(mesh, "not_judged", "small"))["explanation"]
    assert (await order(mesh, "champions/rollback", environment="school", to_base=True))["champion"] is None
    await teach(mesh, outsider, "child", "rope map", from_run="first")
    assert "which was rolled back" in (await decided(mesh, "not_judged", "child"))["explanation"]


async def test_a_run_that_inherits_a_named_model_does_not_compete_for_the_default_agent(mesh, outsider):
    await mesh.start(*ALL)
    await report(outsider, [0.3])
    await mesh.train("named", steps=1)
    await outsider.wait("train.completed")
    await mesh.train("child", from_run="named", base_model=None)
    await outsider.wait("model.published", "child")
    await outsider.drained("evo-controller", "train.completed")
    database = mesh.controller.process.database
    await until(lambda: database.run(lambda sql: not sql.execute(select(unverified_completions)).all()))
    assert await database.run(lambda sql: sql.execute(select(contests)).all()) == []


async def test_a_champion_follows_to_a_hub_that_is_set_later_and_a_failed_move_is_shown(
    mesh, outsider, hub, monkeypatch
):
    monkeypatch.setattr("evo_controller.service._CONSIDER_SECONDS", 0.2)
    await mesh.start(*ALL)
    await report(outsider, [0.3], environment="school", base_model="tiny")
    await teach(mesh, outsider, "first", "rope")
    assert (await outsider.wait("champion.changed"))["model_url"].startswith("file://")
    await mesh.stop("publisher")
    await mesh.start("publisher", HF_TOKEN=TOKEN, HF_ORG="acme")
    moved = await outsider.wait("champion.changed", count=2)
    assert moved["reason"] == "republished"
    assert WEIGHTS in hub["model", moved["hf_id"]].files

    hub.meddle = lambda step, act: reply({"error": "No."}, 401)
    await order(mesh, "champions/rollback", environment="school", to_base=True)
    await until(lambda: repository_problem(mesh))
    assert "has not moved yet. The Hub answered HTTP 401" in (await mesh.command("champions")).stderr


async def repository_problem(mesh):
    return (await listed(mesh, "agents"))[0]["repository_problem"]


async def test_reports_of_the_first_schema_are_kept(mesh, tmp_path):
    mesh.settings.pop("DATABASE_URL", None)  # it writes the file
    first = tmp_path / "migrations"
    first.mkdir()
    shutil.copy(v1_fitness.__file__, first)
    with closing(Database(mesh.home / "databases/controller.sqlite3")) as database:
        database.migrate(first, "controller", "controller_version")
        row = "insert into controller_fitness values (null, 'fetch', '', 0.5, null, '2126-01-01 00:00:00.000000')"
        await database.run(lambda sql: sql.exec_driver_sql(row))
    await mesh.start("controller")
    (agent,) = await listed(mesh, "agents")
    assert agent["environment"] == "fetch"
    assert agent["fitness"] == 0.5


async def test_a_watched_agent_needs_no_reporter_and_is_left_alone_at_its_target(mesh, outsider):
    await mesh.start(*ALL, AGENTGYM_PLATEAU_WINDOW=2)
    flags = ["--base-model", "tiny", "--every", "0.1", "--target", "0.8", "--eval-tasks", "16", "--steps", "6"]
    assert (await mesh.command("watch", "fetch", *flags)).returncode == 0
    assert (await decided(mesh, "at_target"))["numbers"]["mean"] >= 0.8
    await mesh.command("watch", "fetch", "--stop")
    requests = [event["payload"] for event in await outsider.stored("train.requested")]
    (retrain,) = (request for request in requests if request["trigger_reason"] != "watch")
    assert requests.index(retrain) == 2
    assert retrain["steps"] == 6
    assert requests[-1]["from_run"] == retrain["training_run_id"]
    rows = await mesh.coordinator.http.get(
        "/agentgym/trajectories/export", params={"run_id": requests[0]["training_run_id"]}
    )
    assert {json.loads(row)["split"] for row in rows.text.splitlines()} == {"validation"}
    assert re.search(r"fetch +tiny +- +[\d.]+ +plateau-", (await mesh.command("watch")).stdout)
    assert "Fitness is flat at" in (await mesh.command("decisions", "fetch")).stdout


async def test_a_check_that_fails_is_no_fitness(mesh):
    await mesh.start("controller", "coordinator", "worker")
    await order(mesh, "agents/watch", environment="chess")
    assert "no environment named 'chess'" in (await decided(mesh, "check_failed"))["explanation"]
    assert await listed(mesh, "fitness") == []


async def test_rising_fitness_and_other_agents_reports_start_nothing(mesh, outsider):
    await mesh.start("controller")
    await report(outsider, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    await report(outsider, [0.6] * 3, base_model="org/a")
    await report(outsider, [0.6] * 3, environment="other")
    assert await runs_in_flight(mesh) == 0
    assert {decision["action"] for decision in await listed(mesh, "decisions")} == {"wait"}
    (newest,) = await listed(mesh, "decisions", base_model="org/a", limit=1)
    (earlier,) = await listed(mesh, "decisions", environment="fetch", limit=1, before=newest["number"])
    assert newest["numbers"]["window"] == [0.6] * 3
    assert earlier["numbers"]["window"] == [0.6] * 2


async def test_a_restart_forgets_nothing_and_only_the_coordinator_ends_a_run(mesh, outsider):
    mesh.settings["AGENTGYM_PLATEAU_WINDOW"] = 3
    await mesh.start("coordinator")
    for _ in range(2):
        await mesh.start("controller")
        await report(outsider, [0.5] * 2)
        await mesh.stop("controller")
    await mesh.start("controller")
    run_id = (await outsider.wait("train.requested"))["training_run_id"]
    await until(mesh.jobs)

    await outsider.send("train.completed", {"training_run_id": run_id})
    await outsider.drained("evo-controller", "train.completed")
    await report(outsider, [0.5] * 5)
    assert await runs_in_flight(mesh) == 1
    assert len(outsider.events("train.requested")) == 1

    await mesh.stop("controller")
    await mesh.coordinator.http.post(f"/agentgym/train/cancel/{run_id}")
    await mesh.start("controller")
    await decided(mesh, "run_cancelled", run_id)
    await mesh.stop("controller")
    await mesh.start("controller")
    await report(outsider, [0.5] * 3)
    assert (await listed(mesh, "decisions"))[0]["reason"] == "backing_off"


async def test_reports_from_a_clock_that_is_ahead_start_only_one_run(mesh, outsider, monkeypatch):
    monkeypatch.setattr("evo_controller.monitoring.triggers._MIN_BACKOFF_SECONDS", 0)
    await mesh.start("controller", "coordinator")

    def add(sql):
        agent = store.get_or_add_agent(sql, "fetch", None).number
        row = {"agent": agent, "source": "report", "fitness": 0.5, "reported_at": now() + timedelta(hours=1)}
        sql.execute(insert(reports), [row] * 5)

    await mesh.controller.process.database.run(add)
    await report(outsider, [0.5])
    run_id = (await outsider.wait("train.requested"))["training_run_id"]
    await until(mesh.jobs)
    await mesh.coordinator.http.post(f"/agentgym/train/cancel/{run_id}")
    await decided(mesh, "run_cancelled", run_id)
    await report(outsider, [0.5] * 4)
    assert await runs_in_flight(mesh) == 0

    await report(outsider, [0.5])
    assert await runs_in_flight(mesh) == 1, "later reports count, though they are dated before the old ones"


async def test_a_new_champion_does_not_show_the_fitness_of_reports_that_are_dated_ahead(mesh, outsider):
    await mesh.start(*ALL)

    def add(sql):
        agent = store.get_or_add_agent(sql, "fetch", "tiny").number
        row = {"agent": agent, "source": "report", "fitness": 0.3, "reported_at": now() + timedelta(hours=1)}
        sql.execute(insert(reports), row)

    await mesh.controller.process.database.run(add)
    await mesh.train("run")
    await decided(mesh, "gate_passed")
    (agent,) = await listed(mesh, "agents")
    assert agent["fitness"] is None


async def test_a_constellation_stays_new_until_a_run_has_trained_on_it_and_the_budget_holds(
    mesh, outsider, monkeypatch
):
    monkeypatch.setattr("evo_controller.monitoring.triggers._MIN_BACKOFF_SECONDS", 0)
    await mesh.start("controller", "coordinator", "worker", EVOSWARM_POLL_SECONDS=0.1, EVOMESH_DAILY_RUNS=2)
    await report(outsider, [0.1], environment="chess", constellation_id="c")
    assert (await decided(mesh, "daily_budget"))["numbers"]["trigger"] == "new_constellation"
    assert [job["status"] for job in await mesh.jobs()] == ["failed"] * 2

    await report(outsider, [0.1], base_model="tiny", constellation_id="c")
    await decided(mesh, "gate_passed")
    await report(outsider, [0.9], base_model="tiny", constellation_id="c")
    assert (await listed(mesh, "decisions", environment="fetch"))[0]["numbers"]["new_constellations"] == 0


async def test_time_alone_triggers_a_scheduled_run(mesh, outsider):
    await mesh.start("controller", EVOSWARM_POLL_SECONDS=0.1, AGENTGYM_PERIODIC_TRAINING_INTERVAL=10)
    await report(outsider, [0.1])
    assert (await outsider.wait("train.requested"))["trigger_reason"] == "scheduled"


async def test_a_request_that_never_arrived_is_made_again(mesh, outsider, monkeypatch):
    monkeypatch.setattr(run_tracker, "_RESEND_AFTER", timedelta())
    await mesh.start("controller")
    await report(outsider, [0.5] * 5)
    run_id = (await outsider.wait("train.requested"))["training_run_id"]
    await outsider.jetstream.purge_stream("EVOMESH")
    await mesh.start("coordinator")
    assert [job["run_id"] for job in await until(mesh.jobs)] == [run_id]


async def test_neither_a_broken_launch_nor_a_refused_one_holds_up_the_others(mesh, caplog):
    await mesh.start("coordinator", "controller")
    requests = {"bad": {}, "refused": TINY | {"from_run": "gone"}, "good": TINY}

    def add(sql):
        common = {"kind": "retrain", "to_cancel": False, "sent_at": now() - timedelta(hours=1)}
        for name, request in requests.items():
            own = {"agent": store.get_or_add_agent(sql, "fetch", name).number, "run_id": name}
            sql.execute(insert(launches), common | own | {"request": {"training_run_id": name} | request})

    await mesh.controller.process.database.run(add)
    assert [job["run_id"] for job in await until(mesh.jobs)] == ["good"]
    assert "there is no run 'gone'" in (await decided(mesh, "run_failed", "refused"))["explanation"]
    assert "Following bad failed" in caplog.text


async def test_old_reports_go_but_each_agent_keeps_two_windows(mesh):
    mesh.settings["AGENTGYM_PLATEAU_WINDOW"] = 2
    await mesh.start("controller")

    def add(sql):
        for model, ages in {"busy": [31, 29, 4, 3, 2, 1], "seldom": [40, 90, 60, 50, 70]}.items():
            common = {"agent": store.get_or_add_agent(sql, "fetch", model).number, "source": "report"}
            rows = [common | {"fitness": days, "reported_at": now() - timedelta(days)} for days in ages]
            sql.execute(insert(reports), rows)

    await mesh.controller.process.database.run(add)
    await mesh.stop()
    await mesh.start("controller")
    kept = await mesh.controller.process.database.run(lambda sql: list(sql.scalars(select(reports.c.fitness))))
    assert sorted(kept) == [1, 2, 3, 4, 29, 40, 50, 60, 70]


async def test_the_routes_that_pmoves_knows(mesh, outsider):
    await mesh.start("controller", EVOSWARM_NAMESPACE="ours", HF_TOKEN="hf_secret")
    http = mesh.controller.http
    for path in ("/health", "/healthz"):
        assert (await http.get(path)).json().items() >= {"ok": True, "loop_running": True}.items()
    config = (await http.get("/config")).json()
    expected = {"poll_seconds": 300, "sample_limit": 25, "namespace": "ours", "rest_url_configured": False}
    assert config.items() >= expected.items()
    assert config["agentgym"]["defaults"]["steps"] == 5
    assert "hf_secret" not in str(config)
    idle = {
        "status": "idle",
        "current_generation": 0,
        "population_size": 0,
        "best_fitness": None,
        "last_evolution": None,
    }
    assert (await http.get("/swarm/status")).json().items() >= idle.items()
    assert (await http.post("/swarm/force-evolution")).status_code == 422

    await report(outsider, [0.5], base_model="tiny")
    assert (await http.post("/swarm/force-evolution")).json().items() >= TINY.items()
    await outsider.wait("train.requested", count=8)
    status = (await http.get("/swarm/status")).json()
    assert status["status"] == "evolving"
    assert status["current_generation"] == 1
    assert status["population_size"] == 8
