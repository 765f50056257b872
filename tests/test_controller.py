from datetime import timedelta

import pytest
from sqlalchemy import insert, select

from evo_controller import service
from evo_controller.tables import fitness as reports
from evo_controller.tables import launches
from evo_controller.triggers import is_plateau
from evomesh.clock import now
from tests.support.broker import until


@pytest.mark.parametrize(
    ("fitness", "flat"),
    [
        ([0.5] * 5, True),
        ([0.0] * 5, True),
        ([0.1, 0.9, 0.5, 0.52, 0.49, 0.5, 0.51], True),
        ([-10, -10, -10, -10.1, -10.19], True),
        ([0.5] * 4, False),
        ([0.5, 0.5, 0.5, 0.5, 0.52], False),
        ([0.6, 0.58, 0.56, 0.54, 0.52], False),
        ([0.5, 0.9, 0.1, 0.9, 0.5], False),
        ([0.5] * 5 + [0.7], False),
    ],
)
def test_the_plateau_rule(fitness, flat):
    assert is_plateau(fitness, 5) == flat


async def report(outsider, values, **agent):
    for value in values:
        await outsider.send("fitness.reported", {"environment": "fetch", "fitness": value} | agent)
    await outsider.drained("evo-controller", "fitness.reported")


def launched(mesh):
    return mesh.controller.metric("evomesh_triggered_runs_in_flight")


async def test_flat_fitness_ends_in_a_published_model_and_the_next_plateau_in_another_run(mesh, outsider, novice):
    await mesh.start("controller", "coordinator", "publisher", "worker", EVOMESH_MODEL_ALIASES={"tiny": novice})
    await report(outsider, [0.3] * 7, base_model="tiny")
    request = await outsider.wait("train.requested")
    assert (request["trigger_reason"], request["algorithm"]) == ("fitness_plateau", "grpo")
    assert (await outsider.wait("model.published", request["training_run_id"]))["gate"]["passed"]
    await until(lambda: mesh.controller.metric("evomesh_triggered_runs_ended_total", outcome="completed"))

    await mesh.stop("worker")
    await report(outsider, [0.3] * 4, base_model="tiny")
    assert await launched(mesh) == 0, "reports from before the run's end don't count again"
    await report(outsider, [0.3], base_model="tiny")
    assert (await outsider.wait("train.requested", count=2))["training_run_id"] != request["training_run_id"]


async def test_rising_fitness_and_other_agents_reports_start_nothing(mesh, outsider):
    await mesh.start("controller")
    await report(outsider, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    await report(outsider, [0.6] * 3, base_model="org/a")
    await report(outsider, [0.6] * 3, environment="other")
    assert await launched(mesh) == 0


@pytest.mark.parametrize("setting", ["AGENTGYM_ENABLE", "AGENTGYM_TRIGGER_ON_PLATEAU"])
async def test_it_can_be_turned_off(mesh, outsider, setting):
    await mesh.start("controller", **{setting: False})
    await report(outsider, [0.5] * 6)
    assert await launched(mesh) == 0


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
    assert (await launched(mesh), len(outsider.events("train.requested"))) == (1, 1)

    await mesh.stop("controller")
    await mesh.coordinator.http.post(f"/agentgym/train/cancel/{run_id}")
    await mesh.start("controller")
    await report(outsider, [0.5] * 3)
    await outsider.wait("train.requested", count=2)


async def test_a_request_that_never_arrived_is_sent_again(mesh, outsider, monkeypatch):
    monkeypatch.setattr(service, "_ASK_AGAIN_AFTER", timedelta())
    await mesh.start("controller")
    await report(outsider, [0.5] * 5)
    run_id = (await outsider.wait("train.requested"))["training_run_id"]
    await outsider.jetstream.purge_stream("EVOMESH")
    await mesh.start("coordinator")
    assert [job["run_id"] for job in await until(mesh.jobs)] == [run_id]


async def test_one_bad_launch_does_not_hold_up_the_others(mesh, caplog):
    await mesh.start("coordinator", "controller")
    common = {"environment": "fetch", "window": [], "sent_at": now() - timedelta(hours=1)}
    rows = [
        common | {"run_id": name, "base_model": name, "request": {"training_run_id": name} | request}
        for name, request in (("bad", {}), ("good", {"environment": "fetch"}))
    ]
    await mesh.controller.process.database.run(lambda sql: sql.execute(insert(launches), rows))
    assert [job["run_id"] for job in await until(mesh.jobs)] == ["good"]
    assert "Following run bad failed" in caplog.text


async def test_old_reports_go_but_each_agent_keeps_a_window(mesh):
    mesh.settings["AGENTGYM_PLATEAU_WINDOW"] = 2
    await mesh.start("controller")
    ages = {"busy": [31, 29, 2, 1], "seldom": [40, 90, 60]}
    rows = [
        {"environment": "fetch", "base_model": agent, "fitness": age, "reported_at": now() - timedelta(days=age)}
        for agent in ages
        for age in ages[agent]
    ]
    await mesh.controller.process.database.run(lambda sql: sql.execute(insert(reports), rows))
    await mesh.stop()
    await mesh.start("controller")
    kept = await mesh.controller.process.database.run(lambda sql: list(sql.scalars(select(reports.c.fitness))))
    assert sorted(kept) == [1, 2, 29, 40, 60]
