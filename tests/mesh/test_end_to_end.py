"""One `evomesh up`, with real processes, used from outside."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from uuid import uuid4

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.broker import BENCHMARK, ROOT, Outsider, envelope, subject
from tests.support.commands import EVOMESH, Up, wait_for_line
from tests.support.episodes import folder
from tests.support.mesh import QUICK

QUICK_FLAGS = "fetch", "--steps", 5, "--learning-rate", 2e-3, "--eval-tasks", 16


@pytest.fixture(scope="module")
def up(novice, nats_server, tmp_path_factory):
    settings = {"EVOMESH_MODEL_ALIASES": json.dumps({"tiny": str(novice)}), "AGENTGYM_BASE_MODEL": "tiny"}
    with Up(tmp_path_factory.mktemp("up"), EVOMESH_LEASE_SECONDS="4", OMP_NUM_THREADS="1", **settings) as up:
        yield up


@pytest.fixture
async def outsider(up):
    outsider = await Outsider().connect(up.nats_url)
    yield outsider
    await outsider.client.close()


def test_every_process_serves_health_and_metrics_on_loopback_alone(up):
    for port in (8113, 8114, 8115, 8116):
        with httpx2.Client(base_url=f"http://127.0.0.1:{port + up.offset}", trust_env=False) as http:
            assert http.get("/healthz").json()["nats"] == "connected"
            metrics = {f.name: f.samples for f in text_string_to_metric_families(http.get("/metrics").text)}
        assert metrics["evomesh_nats_connected"][0].value == 1
    listening = [c.laddr for child in up.children() for c in child.net_connections() if c.status == "LISTEN"]
    assert sorted(listening) == [("127.0.0.1", port + up.offset) for port in (4222, 8113, 8114, 8115, 8116)]


@pytest.mark.parametrize("name", ["train.requested", "train.started"])
@pytest.mark.parametrize("enveloped", [False, True])
async def test_a_plain_client_sees_the_chain_through(outsider, name, enveloped):
    run_id = uuid4().hex
    payload = QUICK | {"training_run_id": run_id}
    await outsider.send(name, envelope(name, payload, correlation_id="chain") if enveloped else payload)
    await outsider.wait(BENCHMARK, run_id)

    chain = ["train.started", *["train.progress"] * 5, "train.completed", "model.published", BENCHMARK]
    assert [heard_on for heard_on, _ in outsider.heard] == [subject(link) for link in chain]
    assert all(outsider.events(link, run_id) for link in chain)
    assert (folder(outsider.events("model.published")[0]["model_url"]) / "adapter_model.safetensors").is_file()
    envelopes = [json.loads(body) for _, body in outsider.heard]
    assert [one["parent_id"] for one in envelopes[1:]] == [one["id"] for one in envelopes[:-1]]
    [correlation] = {one["correlation_id"] for one in envelopes}
    assert (correlation == "chain") == enveloped


@pytest.mark.parametrize("victims", [["worker"], ["nats-server", "rl_coordinator", "hf_publisher"]], ids=str)
async def test_kill_9_in_mid_run_ends_in_one_published_model_equal_to_an_unbroken_runs(up, outsider, victims):
    calm, rough = uuid4().hex, uuid4().hex
    for run_id in (calm, rough):
        await outsider.send(
            "train.requested", QUICK | {"training_run_id": run_id, "steps": 30, "patience": 30, "learning_rate": 4e-4}
        )
    await outsider.wait("train.progress", rough, count=3)
    up.kill(*victims)
    statuses = [json.loads(await_end(up, run_id)) for run_id in (calm, rough)]

    adapters = [
        folder(status["publication"]["event"]["model_url"]) / "adapter_model.safetensors" for status in statuses
    ]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    assert statuses[1]["attempt"] == (2 if "worker" in victims else 1)
    fresh = await Outsider().connect(up.nats_url)
    for name, count in (("train.started", 1), ("train.progress", 30), ("train.completed", 1), ("model.published", 1)):
        sent = {one["id"] for one in await fresh.stored(name) if one.get("payload", {}).get("training_run_id") == rough}
        assert len(sent) == count, name
    await fresh.client.close()


def await_end(up, run_id):
    while (done := up("show", run_id, "--follow", "--json")).returncode:
        assert "No coordinator answers" in done.stderr
    return done.stdout


def test_train_runs_and_show(up):
    trained = up("train", *QUICK_FLAGS, "--run-id", "by-command")
    assert trained.returncode == 0, trained.stderr
    assert all(
        part in trained.stdout for part in ("completed", "0% before", "Model         file://", "192 episodes")
    ), trained.stdout
    summary, _, plan = up("show", "by-command").stdout.partition("\nThe plan\n")
    assert (summary, plan in trained.stderr, "5 steps of 4 tasks" in plan) == (trained.stdout, True, True)
    assert up("runs").stdout.splitlines()[1].split()[:4] == ["by-command", "completed", "fetch", "5/5"]
    assert json.loads(up("runs", "--json", "--limit", 1).stdout)["jobs"][0]["config"]["learning_rate"] == 2e-3


def test_a_terminal_gets_a_progress_bar(up):
    ours, theirs = pty.openpty()
    command = [*EVOMESH, "train", "fetch", "--steps", "20"]
    settings = os.environ | {"EVOMESH_URL": up.url, "TERM": "xterm", "COLUMNS": "120"}
    shown = b""
    with subprocess.Popen(command, env=settings, stdout=theirs, stderr=theirs), suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert all(part in shown.decode() for part in ("━", "/20", "success in the last step", "20 of 20"))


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
    assert (done.returncode, message in done.stdout + done.stderr, "Traceback" in done.stderr) == (1, True, False)


async def test_events_tail_send_rejected_and_replay(up, outsider, tmp_path):
    name, out, err = subject("fitness.reported"), tmp_path / "out", tmp_path / "err"
    with out.open("w") as stdout, err.open("w") as stderr:
        command = [*EVOMESH, "events", "tail", name, "--json"]
        tail = subprocess.Popen(command, env=os.environ | {"NATS_URL": up.nats_url}, stdout=stdout, stderr=stderr)
    try:
        wait_for_line(err, "Listening", tail)
        (tmp_path / "saved.json").write_text('{"environment": "fetch", "fitness": 0.2}', encoding="utf-16")
        assert up("events", "send", name, "@saved.json").returncode == 0
        assert up("events", "send", name, "-", input='{"environment": "fetch", "fitness": 0.4}').returncode == 0
        await outsider.send(name, {"environment": "fetch", "fitness": "\x1b[2J[red]"})
        await outsider.send("train.requested", {"environment": "fetch", "\x1b[2J[red]": 1})
        await outsider.wait("event.rejected", count=2)
        listed = up("events", "rejected").stdout
        assert (listed.count("[red]"), "\x1b" in listed) == (2, False)
        rejection = next(line.split()[0] for line in listed.splitlines() if name in line)
        assert "still invalid" in up("events", "replay", rejection).stderr
        assert (
            up("events", "replay", rejection, "--payload", '{"environment": "fetch", "fitness": 0.6}').returncode == 0
        )
        wait_for_line(out, '"fitness": 0.6', tail)
    finally:
        tail.send_signal(signal.SIGTERM)
        tail.wait()
    assert [json.loads(line)["payload"]["fitness"] for line in out.read_text().splitlines()] == [
        0.2,
        0.4,
        "\x1b[2J[red]",
        0.6,
    ]


def test_the_stack_check_passes_here_and_fails_without_prometheus(up):
    check = [sys.executable, ROOT / "deploy" / "check_stack.py", "--nats", up.nats_url, "--coordinator", up.url]
    passed = subprocess.run([*check, "--prometheus", ""], capture_output=True, text=True)
    assert (passed.returncode, "Weights are published at file://" in passed.stdout) == (0, True)
    assert subprocess.run([*check, "--prometheus", up.url], capture_output=True).returncode == 1


async def test_the_logs_are_json_and_follow_a_report_from_its_trigger_to_the_publication(up, outsider):
    if json.loads(up("watch", "--json").stdout)["agents"]:  # the stack check's run competes, and must be judged first
        for run in json.loads(up("runs", "--json").stdout)["jobs"]:
            if run["run_id"].startswith("check-"):
                wait_for_line(up.log, f"(promote|keep) {run['run_id']}", up.process)
    report = {"environment": "fetch", "fitness": 0.1, "constellation_id": "new"}
    await outsider.send("fitness.reported", envelope("fitness.reported", report, correlation_id="the-chain"))
    run_id = (await outsider.wait("train.requested"))["training_run_id"]
    wait_for_line(up.log, f"Announcing agentgym.model.published.v1 for {run_id}", up.process)
    lines = [line for line in up.log.read_text().splitlines() if run_id in line]
    ours = [line for line in map(json.loads, lines) if line.get("run_id") == run_id]
    assert ({line["correlation_id"] for line in ours}, len(ours)) == ({"the-chain"}, len(lines))
    assert list(dict.fromkeys(line["service"] for line in ours))[::3] == ["controller", "publisher"]
    assert sum(f"Run {run_id}: step" in line["message"] for line in ours) == 15
