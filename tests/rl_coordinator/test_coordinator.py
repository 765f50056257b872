"""Asking for runs: by event, by NATS request and over HTTP. No worker takes part."""

import pytest
from sqlalchemy import select, update

from rl_coordinator.tables import runs
from tests.support.broker import envelope, subject, until

FETCH = {"environment": "fetch"}
START = "/agentgym/train/start"


@pytest.fixture
async def http(mesh):
    await mesh.start("coordinator")
    return mesh.coordinator.http


async def test_a_known_run_id_is_that_run_unless_the_settings_differ(http, mesh, outsider):
    request = FETCH | {"training_run_id": "one", "steps": 3}
    for body in (request, envelope("train.requested", request), FETCH | {"training_run_id": "one", "num_epochs": 3}):
        await outsider.send("train.requested", body)
    await outsider.send("train.requested", request | {"steps": 4})
    rejected = await outsider.wait("event.rejected")
    assert "training_run_id: one exists with other settings (steps)" in rejected["reason"]
    [job] = await mesh.jobs()
    assert (await http.post(START, json=request)).json()["run_uuid"] == job["id"]
    assert (await http.post(START, json=request | {"seed": 1})).status_code == 409
    assert len(outsider.events("event.rejected")) == 1


async def test_settings_are_compared_as_sent_not_with_todays_defaults(mesh):
    request = FETCH | {"training_run_id": "one"}
    for default in ("org/first", "org/second"):
        await mesh.start("coordinator", AGENTGYM_BASE_MODEL=default)
        assert (await mesh.coordinator.http.post(START, json=request)).json()["config"]["base_model"] == "org/first"
        await mesh.stop()


async def test_a_config_that_an_earlier_version_stored_without_later_settings_still_loads(http, mesh, outsider):
    def drop_later_settings(sql):
        config = sql.scalar(select(runs.c.config))
        for name in ("early_stopping", "epochs", "metric"):
            del config[name]
        sql.execute(update(runs).values(config=config))

    await mesh.train("old")
    await mesh.coordinator.process.database.run(drop_later_settings)
    status = await mesh.status("old")
    assert status["metric"] == "success_rate"
    assert "early_stopping" not in status["config"]
    record = await outsider.ask("record", {"run_id": "old"})
    assert record["config"]["early_stopping"] == 0


async def test_a_request_with_no_id_of_any_kind_is_a_new_run(http, mesh, outsider):
    wrapped = envelope("train.requested", FETCH)
    for body in (FETCH, FETCH, wrapped, wrapped):
        await outsider.send("train.requested", body)
    await outsider.drained("rl-coordinator", "train.requested")
    assert len(await mesh.jobs()) == 3


@pytest.mark.parametrize(("setting", "steps_by_run"), [(True, {"ours": 5, "theirs": 7}), (False, {"ours": 5})])
async def test_an_outside_started_is_a_request_only_for_an_unknown_run(mesh, outsider, setting, steps_by_run):
    await mesh.start("coordinator", EVOMESH_STARTED_IS_REQUEST=setting)
    await mesh.train("ours")
    for run_id in ("ours", "theirs"):
        await outsider.send("train.started", FETCH | {"training_run_id": run_id, "num_epochs": 7, "their_key": 1})
    await outsider.drained("rl-coordinator", "train.started")
    assert {job["run_id"]: job["total_epochs"] for job in await mesh.jobs()} == steps_by_run
    assert {job["status"] for job in await mesh.jobs()} == {"pending"}
    assert await mesh.rejected() == []


async def test_start_with_a_body_in_sections(http):
    body = {
        "environment": "fetch",
        "base_model": "org/model",
        "population_id": "pop-9",
        "training_config": {
            "algorithm": "grpo",
            "horizon": 6,
            "num_epochs": 11,
            "learning_rate": 1e-6,
            "kl_coef": 0.01,
        },
        "geometry_config": {"task_success_weight": 0.7, "parameter_pack_id": None, "namespace": "ours"},
    }
    reply = (await http.post(START, json=body)).json()
    assert reply["training_run_id"] == reply["run_id"]
    assert reply["status"] == "pending"
    assert reply["environment"] == "fetch"
    assert reply["population_id"] == "pop-9"
    assert reply["config"]["steps"] == 11
    assert reply["config"]["horizon"] == 6
    assert reply["config"]["kl_coef"] == 0.01
    [warning] = reply["warnings"]
    assert "hardly learns" in warning


async def test_start_with_a_run_id_in_the_query(http, mesh):
    assert (await http.post(START, params={"run_id": "bare"})).json()["environment"] == "fetch"
    body = {"trainer": {"total_epochs": 13, "nnodes": 2}, "critic": {"strategy": "fsdp"}}
    await http.post(START, params={"run_id": "full"}, json=body)
    status = await mesh.status("full")
    assert status["total_epochs"] == 13
    assert status["current_epoch"] == 0
    assert status["phase"] == "waiting for a worker"
    assert "critic, trainer.nnodes" in status["warnings"][0]


@pytest.mark.parametrize(
    ("path", "body", "detail"),
    [
        (START, "{}", "environment: required"),
        (START, "[1]", "JSON object"),
        (START, "{", "not JSON"),
        (START, '{"environment": "fetch", "training_config": 5}', "training_config: "),
        (START, '{"environment": "fetch", "training_config": {"stepz": 1}}', "nearest known one is steps"),
        (START, '{"environment": "fetch", "seed": 1, "training_config": {"seed": 2}}', "seed: given twice"),
        (f"{START}?run_id=a%20b", "", "training_run_id: "),
        ("/events/publish", '{"topic": "agentgym.train.request.v1", "payload": {}}', "nearest known one"),
        ("/events/publish", '{"topic": "agentgym.train.requested.v1", "payload": {}}', "payload.environment: required"),
        ("/events/publish", '{"payload": {}}', "topic: required"),
    ],
    ids=lambda value: value[:40],
)
async def test_a_bad_request_gets_a_reason_and_starts_nothing(http, mesh, path, body, detail):
    response = await http.post(path, content=body)
    assert response.status_code == 422
    assert detail in response.json()["detail"]
    assert await mesh.jobs() == []


async def test_jobs_status_and_cancel_over_http(http, mesh, outsider):
    for run_id in "abc":
        await mesh.train(run_id)
    for _ in range(2):
        assert (await http.post("/agentgym/train/cancel/b")).json() == {"run_id": "b", "status": "cancelled"}

    async def listed(**query):
        reply = (await http.get("/agentgym/train/jobs", params=query)).json()
        return "".join(job["run_id"] for job in reply["jobs"]), reply["count"]

    assert await listed() == ("cba", 3)
    assert await listed(limit=1) == ("c", 1)
    assert await listed(status="pending") == ("ca", 2)
    await outsider.wait("train.cancelled", "b")
    assert await mesh.coordinator.metric("evomesh_events_sent_total", subject=subject("train.cancelled")) == 1
    assert await mesh.coordinator.metric("evomesh_runs", status="pending") == 2
    for name, value in (("status", "done"), ("limit", 0), ("limit", "many")):
        response = await http.get("/agentgym/train/jobs", params={name: value})
        assert name in response.json()["detail"]
    for run_id in ("nothing", "no%00such"):
        assert (await http.get(f"/agentgym/train/status/{run_id}")).status_code == 404
        assert (await http.post(f"/agentgym/train/cancel/{run_id}")).status_code == 404


async def test_start_status_jobs_and_cancel_over_nats(http, outsider):
    run = {"run_id": (await outsider.ask("start", FETCH))["run_id"]}
    assert (await outsider.ask("status", run))["status"] == "pending"
    assert await outsider.ask("cancel", run) == run | {"status": "cancelled"}
    assert [job["status"] for job in (await outsider.ask("jobs", {}))["jobs"]] == ["cancelled"]
    assert (await outsider.ask("status", {"run_id": "nothing"}))["status"] == 404
    assert await outsider.ask("start", {}) == {"detail": "environment: required", "status": 422}
    assert (await outsider.ask("dance", {}))["status"] == 404


async def test_any_valid_event_can_be_sent_as_curl_sends_it(http, outsider):
    body = '{"topic": "agentgym.fitness.reported.v1", "source": "me", "correlation_id": "c", "payload": %s}'
    payload = '{"environment": "fetch", "fitness": 0.5, "mine": [1]}'
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = (await http.post("/events/publish", content=body % payload, headers=form)).json()
    assert await outsider.wait("fitness.reported") == FETCH | {"fitness": 0.5, "mine": [1]}
    [sent] = outsider.documents("fitness.reported")
    assert reply == {"published": sent["topic"], "id": sent["id"]}
    assert sent["source"] == "me"
    assert sent["correlation_id"] == "c"


async def test_health_is_degraded_until_a_worker_comes(http, mesh):
    code, health = await mesh.coordinator.health()
    assert code == 200
    assert health["status"] == "degraded"
    assert health["nats"] == "connected"
    await mesh.start("worker")
    await until(lambda: mesh.coordinator.metric("evomesh_workers"))
    _, health = await mesh.coordinator.health()
    assert health["status"] == "ok"
    assert START in (await http.get("/openapi.json")).json()["paths"]


async def test_openapi_describes_the_reply_of_every_public_json_route(http):
    document = (await http.get("/openapi.json")).json()

    def is_described(schema):
        """FastAPI gives an untyped reply an empty schema, and a plain dictionary one that allows any value."""
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            return is_described(document["components"]["schemas"][name])
        if "anyOf" in schema:
            return all(is_described(option) for option in schema["anyOf"])
        if schema.get("type") == "array":
            return is_described(schema["items"])
        return "properties" in schema or isinstance(schema.get("additionalProperties"), dict)

    replies = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            content = operation["responses"]["200"].get("content", {})
            if "application/json" in content and "internal" not in operation.get("tags", []):
                replies[f"{method.upper()} {path}"] = content["application/json"]["schema"]

    free_form = {route for route, schema in replies.items() if not is_described(schema)}
    assert free_form == {
        "GET /agentgym/resources/{version}",  # an agent's own keys and values
        "GET /agentgym/trajectories/{trajectory_id}",  # our model, or a row that another program wrote to Supabase
    }
