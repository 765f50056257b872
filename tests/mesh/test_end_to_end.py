"""One `evomesh up`, with real processes, used from outside."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from uuid import uuid4

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.broker import BENCHMARK, ROOT, Outsider, envelope, subject
from tests.support.commands import EVOMESH, Up, wait_for_line
from tests.support.episodes import folder
from tests.support.mesh import QUICK

QUICK_FLAGS = ("fetch", "--steps", 5, "--learning-rate", 2e-3, "--eval-tasks", 16)


@pytest.fixture(scope="module")
def up(novice, nats_server, tmp_path_factory):
    settings = {"EVOMESH_MODEL_ALIASES": json.dumps({"tiny": str(novice)}), "AGENTGYM_BASE_MODEL": "tiny"}
    settings["EVOMESH_PRECISION"] = "auto"  # as users run it
    with Up(tmp_path_factory.mktemp("up"), EVOMESH_LEASE_SECONDS="4", OMP_NUM_THREADS="1", **settings) as up:
        yield up


@pytest.fixture
async def outsider(up):
    outsider = await Outsider().connect(up.nats_url)
    yield outsider
    await outsider.client.close()


def test_every_process_serves_health_and_metrics_on_loopback_alone(up):
    for port in (8112, 8113, 8114, 8115, 8116):
        with httpx2.Client(base_url=f"http://127.0.0.1:{port + up.offset}", trust_env=False) as http:
            assert http.get("/healthz").json()["nats"] == "connected"
            families = text_string_to_metric_families(http.get("/metrics").text)
        metrics = {family.name: family.samples for family in families}
        assert metrics["evomesh_nats_connected"][0].value == 1
    connections = [connection for child in up.children() for connection in child.net_connections()]
    listening = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    assert sorted(listening) == [("127.0.0.1", port + up.offset) for port in (4222, 8112, 8113, 8114, 8115, 8116)]


@pytest.mark.parametrize("name", ["train.requested", "train.started"])
@pytest.mark.parametrize("enveloped", [False, True])
async def test_a_plain_client_sees_every_event_of_a_run_in_order(outsider, name, enveloped):
    run_id = uuid4().hex
    payload = QUICK | {"training_run_id": run_id}
    await outsider.send(name, envelope(name, payload, correlation_id="chain") if enveloped else payload)
    await outsider.wait(BENCHMARK, run_id)

    chain = ["train.started", *["train.progress"] * 5, "train.completed", "model.published", BENCHMARK]
    assert [heard_on for heard_on, _ in outsider.heard] == [subject(link) for link in chain]
    for link in chain:
        assert outsider.events(link, run_id), link
    published = outsider.events("model.published")[0]
    assert (folder(published["model_url"]) / "adapter_model.safetensors").is_file()

    envelopes = [json.loads(body) for _, body in outsider.heard]
    for parent, child in pairwise(envelopes):
        assert child["parent_id"] == parent["id"]
    [correlation_id] = {event["correlation_id"] for event in envelopes}
    assert (correlation_id == "chain") == enveloped


@pytest.mark.parametrize("victims", [["worker"], ["nats-server", "rl_coordinator", "hf_publisher"]], ids=str)
async def test_kill_9_in_mid_run_ends_in_one_published_model_equal_to_an_unbroken_runs(up, outsider, victims):
    unbroken_id = uuid4().hex
    killed_id = uuid4().hex
    request = QUICK | {"steps": 30, "patience": 30, "learning_rate": 4e-4}
    for run_id in (unbroken_id, killed_id):
        await outsider.send("train.requested", request | {"training_run_id": run_id})
    await outsider.wait("train.progress", killed_id, count=3)
    up.kill(*victims)

    unbroken = final_status(up, unbroken_id)
    killed = final_status(up, killed_id)
    assert published_weights(killed) == published_weights(unbroken)
    assert killed["attempt"] == (2 if "worker" in victims else 1)

    reconnected = await Outsider().connect(up.nats_url)
    for name, count in (("train.started", 1), ("train.progress", 30), ("train.completed", 1), ("model.published", 1)):
        events = await reconnected.stored(name)
        ids = {event["id"] for event in events if event.get("payload", {}).get("training_run_id") == killed_id}
        assert len(ids) == count, name
    await reconnected.client.close()


def final_status(up, run_id):
    """Follow a run to its end, also while the coordinator is restarting."""
    while True:
        shown = up("show", run_id, "--follow", "--json")
        if shown.returncode == 0:
            return json.loads(shown.stdout)
        assert "No coordinator answers" in shown.stderr


def published_weights(status):
    model = folder(status["publication"]["event"]["model_url"])
    return (model / "adapter_model.safetensors").read_bytes()


def test_train_runs_and_show(up):
    trained = up("train", *QUICK_FLAGS, "--run-id", "by-command")
    assert trained.returncode == 0, trained.stderr
    for part in ("completed", "0% before", "Model         file://", "192 episodes"):
        assert part in trained.stdout

    summary, _, plan = up("show", "by-command").stdout.partition("\nThe plan\n")
    assert summary == trained.stdout
    assert plan in trained.stderr
    assert "5 steps of 4 tasks" in plan

    first_row = up("runs").stdout.splitlines()[1]
    assert first_row.split()[:4] == ["by-command", "completed", "fetch", "5/5"]
    listing = json.loads(up("runs", "--json", "--limit", 1).stdout)
    assert listing["jobs"][0]["config"]["learning_rate"] == 2e-3


def test_a_terminal_gets_a_progress_bar(up):
    screen, terminal = pty.openpty()
    command = [*EVOMESH, "train", "fetch", "--steps", "20"]
    settings = os.environ | {"EVOMESH_URL": up.url, "TERM": "xterm", "COLUMNS": "120"}
    shown = b""
    with subprocess.Popen(command, env=settings, stdout=terminal, stderr=terminal), suppress(OSError):
        os.close(terminal)
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    for part in ("━", "/20", "success in the last step", "20 of 20"):
        assert part in shown.decode()


def test_detach_and_cancel(up):
    run_id = up("train", "fetch", "--steps", 100_000, "--patience", 100_000, "--detach").stdout.strip()
    assert up("cancel", run_id).stdout == f"Run {run_id} is cancelled.\n"
    assert up("show", run_id, "--follow").returncode == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "chess"), "no environment named 'chess'"),
        (("train", "fetch", "--steps", 0), "steps: "),
        (("show", "no/such"), "no run"),
        (("show", "nothing"), "There is no run 'nothing'"),
        (("events", "send", "agentgym.train.requested.v1", "{oops"), "not JSON"),
        (("events", "send", "agentgym.train.requested.v1", "@missing.json"), "missing.json"),
        (("events", "tail", "agentgym.train"), "nearest known one"),
    ],
    ids=str,
)
def test_a_mistake_gets_a_message_and_no_traceback(up, arguments, message):
    done = up(*arguments)
    assert done.returncode == 1
    assert message in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


async def test_events_tail_send_rejected_and_replay(up, outsider, tmp_path):
    name = subject("fitness.reported")
    tail_output = tmp_path / "out"
    tail_log = tmp_path / "err"
    with tail_output.open("w") as stdout, tail_log.open("w") as stderr:
        command = [*EVOMESH, "events", "tail", name, "--json"]
        tail = subprocess.Popen(command, env=os.environ | {"NATS_URL": up.nats_url}, stdout=stdout, stderr=stderr)
    try:
        wait_for_line(tail_log, "Listening", tail)
        (tmp_path / "saved.json").write_text('{"environment": "fetch", "fitness": 0.2}', encoding="utf-16")
        from_file = up("events", "send", name, "@saved.json")
        assert from_file.returncode == 0
        from_stdin = up("events", "send", name, "-", input='{"environment": "fetch", "fitness": 0.4}')
        assert from_stdin.returncode == 0

        await outsider.send(name, {"environment": "fetch", "fitness": "\x1b[2J[red]"})
        await outsider.send("train.requested", {"environment": "fetch", "\x1b[2J[red]": 1})
        await outsider.wait("event.rejected", count=2)
        listing = up("events", "rejected").stdout
        assert listing.count("[red]") == 2
        assert "\x1b" not in listing

        rejection_id = next(line.split()[0] for line in listing.splitlines() if name in line)
        assert "still invalid" in up("events", "replay", rejection_id).stderr
        corrected = up("events", "replay", rejection_id, "--payload", '{"environment": "fetch", "fitness": 0.6}')
        assert corrected.returncode == 0
        wait_for_line(tail_output, '"fitness": 0.6', tail)
    finally:
        tail.send_signal(signal.SIGTERM)
        tail.wait()
    tailed = [json.loads(line)["payload"]["fitness"] for line in tail_output.read_text().splitlines()]
    assert tailed == [0.2, 0.4, "\x1b[2J[red]", 0.6]


def test_the_stack_check_passes_here_and_fails_without_prometheus(up):
    check = [sys.executable, ROOT / "deploy" / "check_stack.py", "--nats", up.nats_url, "--coordinator", up.url]
    passed = subprocess.run([*check, "--prometheus", ""], capture_output=True, text=True)
    assert passed.returncode == 0
    assert "Weights are published at file://" in passed.stdout
    failed = subprocess.run([*check, "--prometheus", up.url], capture_output=True)
    assert failed.returncode == 1


async def test_the_logs_are_json_and_follow_a_report_from_its_trigger_to_the_publication(up, outsider):
    if json.loads(up("watch", "--json").stdout)["agents"]:  # the stack check's run competes, and must be judged first
        for run in json.loads(up("runs", "--json").stdout)["jobs"]:
            if run["run_id"].startswith("check-"):
                wait_for_line(up.log, f"(promote|keep) {run['run_id']}", up.process)

    report = {"environment": "fetch", "fitness": 0.1, "constellation_id": "new"}
    await outsider.send("fitness.reported", envelope("fitness.reported", report, correlation_id="the-chain"))
    requested = await outsider.wait("train.requested")
    run_id = requested["training_run_id"]
    wait_for_line(up.log, f"Sending agentgym.model.published.v1 for {run_id}", up.process)

    records = [json.loads(line) for line in up.log.read_text().splitlines() if run_id in line]
    assert {record.get("run_id") for record in records} == {run_id}
    assert {record["correlation_id"] for record in records} == {"the-chain"}
    services = list(dict.fromkeys(record["service"] for record in records))  # in order of first appearance
    assert services[::3] == ["controller", "publisher"]  # with the coordinator and the worker in between
    assert sum(f"Run {run_id}: step" in record["message"] for record in records) == 15
