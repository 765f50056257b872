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
from tests.support.agents import report
from tests.support.broker import ROOT, envelope, free_port, subject, until
from tests.support.postgres import listening
from tests.support.web import website

DEPLOY = ROOT / "deploy"
JOBS = {
    "evo-controller": "controller",
    "rl-coordinator": "coordinator",
    "hf-publisher": "publisher",
    "worker": "worker",
}


def program(name):
    return shutil.which(name) or pytest.skip(f"Prometheus's `{name}` is not installed.")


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
    config["scrape_configs"] = [
        {"job_name": name, "static_configs": [{"targets": [mesh.running[JOBS[name]].url.removeprefix("http://")]}]}
        for name in (job["job_name"] for job in config["scrape_configs"])
    ]
    Path("prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", ".")
    address = f"127.0.0.1:{(port := free_port())}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with listening([program("prometheus"), *flags, "--log.level=error"], port):
        yield f"http://{address}/api/v1"


def test_every_alert_is_tested_and_passes():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", file := DEPLOY / "prometheus/alerts.test.yml")
    cases = [case for test in yaml.safe_load(file.read_text())["tests"] for case in test["alert_rule_test"]]
    tested = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tested == {(rule["alert"], fires) for rule in alerts() for fires in (True, False)}


async def test_every_query_of_grafana_and_of_the_alerts_finds_its_series(mesh, outsider, novice):
    async def values(query):
        response = await http.get("/query", params={"query": query.replace("$__rate_interval", "1m")})
        assert response.status_code in (200, 503), response.text  # it may still be starting
        return [float(one["value"][1]) for one in response.json()["data"]["result"]] if response.is_success else []

    async def all_are_up():
        return await values("count(count_over_time(evomesh_nats_connected[1m]) > 1)") == [4]

    async def published():
        return await values('evomesh_publications_total{outcome="with_weights"} > 0')

    defaults = {"AGENTGYM_BASE_MODEL": "tiny", "AGENTGYM_DEFAULT_EPOCHS": 5, "AGENTGYM_DEFAULT_LR": 2e-3}
    await mesh.start(*JOBS.values(), EVOMESH_MODEL_ALIASES={"tiny": novice}, **defaults)
    with prometheus(mesh) as api:
        async with httpx2.AsyncClient(base_url=api, trust_env=False) as http:
            await until(all_are_up)
            await outsider.send("train.requested", b"{")
            await report(outsider, [0.5] * 5)
            await until(published)

            board = json.loads((DEPLOY / "grafana/dashboards/evomesh.json").read_text())
            [source] = yaml.safe_load((DEPLOY / "grafana/datasources/prometheus.yml").read_text())["datasources"]
            panels = [panel for panel in board["panels"] if panel["type"] != "row"]
            assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
            queries = [target["expr"] for panel in panels for target in panel["targets"]]
            selectors = [one for rule in alerts() for one in re.findall(r"(?:evomesh_\w+|^up)(?:{.*?})?", rule["expr"])]
            assert [query for query in (*queries, *selectors) if not await values(query)] == []
            assert len((await http.get("/rules")).json()["data"]["groups"][0]["rules"]) == len(alerts())

            sampled = sum(event["metrics"]["sampled_tokens"] for event in outsider.events("train.progress"))
            for query, expected in {
                'evomesh_triggers_total{reason="fitness_plateau"}': 1,
                'sum(evomesh_events_received_total{outcome="rejected"})': 1,
                f'evomesh_event_latency_seconds_count{{subject="{subject("fitness.reported")}"}}': 5,
                'evomesh_episodes_total{split="train"}': 5 * 32,
                f'evomesh_tokens_total{{kind="sampled"}} > bool {sampled}': 1,  # the tests' are counted too
                "evomesh_step_duration_seconds_count": 5,
            }.items():
                assert await values(query) == [expected], query

    manual = (ROOT / "docs/monitoring.md").read_text()
    for running in mesh.running.values():
        text = (await running.http.get("/metrics")).text
        promtool("check", "metrics", input=text)
        assert [name for name in re.findall(r"# TYPE evomesh_(\w+)", text) if f"`{name}" not in manual] == []


async def test_lag_and_health_show_a_service_that_cannot_commit_and_a_redelivery_is_counted(mesh, outsider):
    def metric(name, **labels):
        return mesh.controller.metric(f"evomesh_{name}", **labels or {"subject": subject("fitness.reported")})

    async def lag_is(count):
        return await metric("consumer_lag_events") == count

    mesh.settings.pop("DATABASE_URL", None)  # it locks the file
    await mesh.start("controller")
    await mesh.stop()
    for _ in range(3):
        await outsider.send("fitness.reported", {"environment": "fetch", "fitness": 1})
    consumer = consumer_name("evo-controller", subject("fitness.reported"))
    [taken] = await (await outsider.jetstream.pull_subscribe_bind(consumer, "EVOMESH")).fetch(1)
    await mesh.start("controller")
    await until(lambda: lag_is(1))
    with closing(sqlite3.connect(mesh.home / "databases" / "controller.sqlite3", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        await taken.nak()
        for _ in range(2):
            await outsider.send("fitness.reported", {"environment": "fetch", "fitness": 1})
        await until(lambda: lag_is(3))
        assert await metric("health", status="unhealthy") == 1
    await until(lambda: lag_is(0))
    assert (await metric("health", status="ok"), await metric("events_redelivered_total")) == (1, 1)


async def test_the_webhook_gets_each_piece_of_news_once_through_outages_and_none_from_before(mesh, outsider):
    def answer(request):
        status = statuses.pop(0) if statuses else 204
        tries.append((status, json.loads(request.body)))
        return status, {}, b""

    def posted():
        return [body for status, body in tries if status == 204]

    def failure(run_id, reason="Why."):
        return envelope("train.failed", {"training_run_id": run_id, "reason": reason}, correlation_id="chain")

    tries, statuses = [], [500, 404]
    await mesh.start("coordinator")
    await mesh.coordinator.http.post("/events/publish", json=failure("before"))
    await outsider.wait("train.failed")
    await mesh.stop()
    with website(answer) as url:
        await mesh.start("coordinator", EVOMESH_WEBHOOK_URL=(secret := f"{url}/hooks/only-we-know-this"))
        first = failure("first", f"<!channel> & {secret}")
        await mesh.coordinator.http.post("/events/publish", json=first)
        await until(lambda: len(tries) == 2)
        assert "The webhook answers with HTTP" in (reason := (await mesh.coordinator.health())[1]["reason"])
        [body] = await until(posted)
        assert body["text"] == "Run first has failed. &lt;!channel&gt; &amp; [REDACTED]"
        assert (body["id"], body["correlation_id"], "only-we" in reason + json.dumps(body)) == (
            first["id"],
            "chain",
            False,
        )

        await outsider.drained("webhook", "train.failed")
        mesh.broker.kill(lose_store=True)  # so the outbox sends both again
        mesh.broker.start()
        await outsider.wait("train.failed", "first", count=2)
        statuses.append(400)
        await outsider.send("train.failed", failure("refused"))
        await until(lambda: not statuses)
        crowned = {
            "environment": "fetch",
            "base_model": None,
            "training_run_id": "best",
            "gate": None,
            "model_url": "u",
        }
        await outsider.send("champion.changed", crowned | {"reason": "republished"})
        await outsider.send("champion.changed", crowned | {"reason": "promoted"})
        await outsider.send("model.published", {"training_run_id": "best", "model_url": "u"})
        await outsider.send("train.failed", failure("last"))
        await until(lambda: len(posted()) >= 4)
    assert sorted(body["text"] for body in posted()[1:]) == [
        "Run best has published its model at u.",
        "Run last has failed. Why.",
        "fetch has a new champion: best, at u",
    ]
