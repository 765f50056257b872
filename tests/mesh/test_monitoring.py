"""Metrics, alerts and Grafana's queries against a real Prometheus, and the webhook."""

import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2
import pytest
import yaml

from evomesh.infra.messaging.streams import consumer_name
from tests.support.agents import order, report
from tests.support.broker import ROOT, envelope, free_port, subject, until
from tests.support.postgres import listening
from tests.support.traffic import Application, thumbs
from tests.support.web import website

DEPLOY = ROOT / "deploy"
SELECTOR = re.compile(r"(?:evomesh_\w+|^up)(?:{.*?})?")  # of a series, in a PromQL expression
ROLE_OF_JOB = {
    "evo-controller": "controller",
    "rl-coordinator": "coordinator",
    "hf-publisher": "publisher",
    "inference-server": "inference",
    "worker": "worker",
}


def program(name):
    path = shutil.which(name)
    if not path:
        pytest.skip(f"Prometheus's `{name}` is not installed.")
    return path


def promtool(*arguments, **options):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def alerts():
    return yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]


@contextmanager
def prometheus(mesh):
    """With Compose's configuration, pointed at this mesh."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    scrape_configs = []
    for job in config["scrape_configs"]:
        service = mesh.running[ROLE_OF_JOB[job["job_name"]]]
        target = service.url.removeprefix("http://")
        scrape_configs.append({"job_name": job["job_name"], "static_configs": [{"targets": [target]}]})
    config["scrape_configs"] = scrape_configs
    Path("prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", ".")
    port = free_port()
    address = f"127.0.0.1:{port}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with listening([program("prometheus"), *flags, "--log.level=error"], port):
        yield f"http://{address}/api/v1"


def test_every_alert_is_tested_and_passes():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    test_file = DEPLOY / "prometheus/alerts.test.yml"
    promtool("test", "rules", test_file)
    cases = [case for test in yaml.safe_load(test_file.read_text())["tests"] for case in test["alert_rule_test"]]
    tested = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tested == {(rule["alert"], fires) for rule in alerts() for fires in (True, False)}


async def test_every_query_of_grafana_and_of_the_alerts_finds_its_series(mesh, outsider, novice):
    async def values(query):
        response = await http.get("/query", params={"query": query.replace("$__rate_interval", "1m")})
        assert response.status_code in (200, 503), response.text  # it may still be starting
        if not response.is_success:
            return []
        return [float(series["value"][1]) for series in response.json()["data"]["result"]]

    async def all_are_up():
        return await values("count(count_over_time(evomesh_nats_connected[1m]) > 1)") == [5]

    async def published():
        return await values('evomesh_publications_total{outcome="with_weights"} > 0')

    async def has_a_live_score():
        await Application(mesh.coordinator.http, "fetch").use(1, thumbs)
        return await values("evomesh_live_score")

    defaults = {"AGENTGYM_BASE_MODEL": "tiny", "AGENTGYM_DEFAULT_EPOCHS": 5, "AGENTGYM_DEFAULT_LR": 2e-3}
    await mesh.start(*ROLE_OF_JOB.values(), EVOMESH_MODEL_ALIASES={"tiny": novice}, **defaults)
    with prometheus(mesh) as api:
        async with httpx2.AsyncClient(base_url=api, trust_env=False) as http:
            await until(all_are_up)
            await outsider.send("train.requested", b"{")
            await report(outsider, [0.5] * 5)
            await until(published)
            await order(mesh, "agents/improve", environment="fetch")
            await until(lambda: values("evomesh_live_score_fallen"))
            await until(has_a_live_score)

            dashboard = json.loads((DEPLOY / "grafana/dashboards/evomesh.json").read_text())
            [source] = yaml.safe_load((DEPLOY / "grafana/datasources/prometheus.yml").read_text())["datasources"]
            panels = [panel for panel in dashboard["panels"] if panel["type"] != "row"]
            assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
            queries = [target["expr"] for panel in panels for target in panel["targets"]]
            for rule in alerts():
                queries += SELECTOR.findall(rule["expr"])
            without_series = [query for query in queries if not await values(query)]
            assert without_series == []
            loaded = await http.get("/rules")
            assert len(loaded.json()["data"]["groups"][0]["rules"]) == len(alerts())

            sampled = sum(event["metrics"]["sampled_tokens"] for event in outsider.events("train.progress"))
            expected_values = {
                'evomesh_triggers_total{reason="fitness_plateau"}': 1,
                'sum(evomesh_events_received_total{outcome="rejected"})': 1,
                f'evomesh_event_latency_seconds_count{{subject="{subject("fitness.reported")}"}}': 5,
                'evomesh_episodes_total{split="train"}': 5 * 32,
                f'evomesh_tokens_total{{kind="sampled"}} > bool {sampled}': 1,  # the tests' are counted too
                "evomesh_step_duration_seconds_count": 5,
            }
            for query, expected in expected_values.items():
                assert await values(query) == [expected], query

    manual = (ROOT / "docs/monitoring.md").read_text()
    for running in mesh.running.values():
        text = (await running.http.get("/metrics")).text
        promtool("check", "metrics", input=text)
        undocumented = [name for name in re.findall(r"# TYPE evomesh_(\w+)", text) if f"`{name}" not in manual]
        assert undocumented == []


async def test_lag_and_health_show_a_service_that_cannot_commit_and_a_redelivery_is_counted(mesh, outsider):
    def metric(name, **labels):
        labels = labels or {"subject": subject("fitness.reported")}
        return mesh.controller.metric(f"evomesh_{name}", **labels)

    async def lag_is(count):
        return await metric("consumer_lag_events") == count

    mesh.settings.pop("DATABASE_URL", None)  # the test locks SQLite's file
    await mesh.start("controller")
    await mesh.stop()
    for _ in range(3):
        await outsider.send("fitness.reported", {"environment": "fetch", "fitness": 1})
    consumer = consumer_name("evo-controller", subject("fitness.reported"))
    subscription = await outsider.jetstream.pull_subscribe_bind(consumer, "EVOMESH")
    [unacknowledged] = await subscription.fetch(1)
    await mesh.start("controller")
    await until(lambda: lag_is(1))
    with closing(sqlite3.connect(mesh.home / "databases" / "controller.sqlite3", isolation_level=None)) as locker:
        locker.execute("BEGIN EXCLUSIVE")
        await unacknowledged.nak()
        for _ in range(2):
            await outsider.send("fitness.reported", {"environment": "fetch", "fitness": 1})
        await until(lambda: lag_is(3))
        assert await metric("health", status="unhealthy") == 1
    await until(lambda: lag_is(0))
    assert await metric("health", status="ok") == 1
    assert await metric("events_redelivered_total") == 1


async def test_the_webhook_gets_each_event_once_through_outages_and_none_from_before_it_was_set(mesh, outsider):
    attempts = []
    next_statuses = [500, 404]

    def answer(request):
        status = next_statuses.pop(0) if next_statuses else 204
        attempts.append((status, json.loads(request.body)))
        return status, {}, b""

    def delivered():
        return [body for status, body in attempts if status == 204]

    def failure(run_id, reason="Why."):
        return envelope("train.failed", {"training_run_id": run_id, "reason": reason}, correlation_id="chain")

    await mesh.start("coordinator")
    await mesh.coordinator.http.post("/events/publish", json=failure("before"))
    await outsider.wait("train.failed")
    await mesh.stop()
    with website(answer) as url:
        secret = f"{url}/hooks/only-we-know-this"
        await mesh.start("coordinator", EVOMESH_WEBHOOK_URL=secret)
        first = failure("first", f"<!channel> & {secret}")
        await mesh.coordinator.http.post("/events/publish", json=first)
        await until(lambda: len(attempts) == 2)
        _, health = await mesh.coordinator.health()
        assert "The webhook answers with HTTP" in health["reason"]
        assert "only-we" not in health["reason"]
        [body] = await until(delivered)
        assert body["text"] == "Run first has failed. &lt;!channel&gt; &amp; [REDACTED]"
        assert body["id"] == first["id"]
        assert body["correlation_id"] == "chain"
        assert "only-we" not in json.dumps(body)

        await outsider.drained("webhook", "train.failed")
        mesh.broker.kill(lose_store=True)  # so the outbox sends both again
        mesh.broker.start()
        await outsider.wait("train.failed", "first", count=2)
        next_statuses.append(400)
        await outsider.send("train.failed", failure("refused"))
        await until(lambda: not next_statuses)
        new_champion = {
            "environment": "fetch",
            "base_model": None,
            "training_run_id": "best",
            "gate": None,
            "model_url": "u",
        }
        await outsider.send("champion.changed", new_champion | {"reason": "republished"})
        await outsider.send("champion.changed", new_champion | {"reason": "promoted"})
        await outsider.send("model.published", {"training_run_id": "best", "model_url": "u"})
        await outsider.send("train.failed", failure("last"))
        await until(lambda: len(delivered()) >= 4)
    assert sorted(body["text"] for body in delivered()[1:]) == [
        "Run best has published its model at u.",
        "Run last has failed. Why.",
        "fetch has a new champion: best, at u",
    ]
