"""Starting and stopping: `up`, `demo` and `serve`."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, nullcontext

import psutil
import pytest
from nats.js.api import RetentionPolicy

from evomesh.cli.local.health import HealthMonitor
from evomesh.core.errors import Unavailable
from evomesh.core.settings import Settings
from evomesh.infra.messaging.bus import connect
from tests.support.broker import ROOT, contract, free_port, is_listening, subject, until
from tests.support.commands import EVOMESH, Up, alive, evomesh, free_offset, wait_for_line

pytestmark = pytest.mark.usefixtures("nats_server")

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform == "linux":  # only there do children end with a parent that is killed
    STOP_SIGNALS.append(signal.SIGKILL)


@pytest.mark.parametrize("how", STOP_SIGNALS)
async def test_stopping_leaves_no_process_behind(tmp_path, how):
    with Up(tmp_path, "--workers", "0") as up:
        children = up.children()
        assert len(children) == 5
        up.process.send_signal(how)
        assert up.process.wait() == (-how if how == signal.SIGKILL else 0)
        if how == signal.SIGKILL:
            await until(lambda: not alive(children))
        assert alive(children) == []
        assert "Traceback" not in up.log.read_text()


@pytest.mark.parametrize(("port", "purpose"), [(4222, "NATS"), (8115, "the publisher"), (8117, "the worker-2")])
def test_a_taken_port_gets_a_plain_message(port, purpose):
    offset = free_offset()
    with socket.create_server(("127.0.0.1", port + offset)):
        done = evomesh("up", "--workers", 2, "--port-offset", offset)
    assert done.returncode == 1
    assert done.stderr.startswith(f"evomesh: Port {port + offset}, for {purpose}, is taken.")


def test_a_broker_without_jetstream_gets_a_plain_message(broker):
    broker.kill()
    broker.start(jetstream=False)
    done = evomesh("up", "--port-offset", free_offset(), NATS_URL=broker.url)
    assert done.returncode == 1
    assert done.stderr.startswith("evomesh: The NATS server has no JetStream.")


def test_two_meshes_share_neither_a_home_nor_a_broker(broker, tmp_path):
    with Up(tmp_path, "--workers", "0", NATS_URL=broker.url) as up:
        assert len(up.children()) == 4
        assert "Another mesh uses" in evomesh("up", "--port-offset", free_offset()).stderr
        assert "A mesh runs on" in evomesh("demo", "--port-offset", free_offset(), NATS_URL=broker.url).stderr


def test_a_process_that_cannot_start_stops_them_all(tmp_path):
    (tmp_path / ".evomesh" / "databases").mkdir(parents=True)
    (tmp_path / ".evomesh" / "databases" / "publisher.sqlite3").write_text("not a database" * 100)
    offset = free_offset()
    done = evomesh("demo", "--port-offset", offset)
    assert done.returncode == 1
    assert "The publisher did not start" in done.stderr
    assert "not a database" in done.stderr
    assert not is_listening(4222 + offset)


def test_the_demo_prints_both_events(novice):
    settings = {"EVOMESH_MODEL_ALIASES": json.dumps({"tiny": str(novice)}), "AGENTGYM_BASE_MODEL": "tiny"}
    offset = free_offset()
    settings["EVOMESH_TRACKERS"] = "mlflow"  # without a server, which must not hold up the demo
    done = evomesh("demo", "--json", "--seed", 3, "--port-offset", offset, EVOMESH_WIRE="bare", **settings)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    contract("train.completed").validate(printed["completed"])
    contract("model.published").validate(printed["published"])
    assert printed["published"]["gate"]["passed"]
    assert not any(is_listening(port + offset) for port in (4222, 8114, 8116))


async def test_serve_becomes_the_process(broker, monkeypatch):
    monkeypatch.setenv("NATS_URL", broker.url)
    port = free_port()
    with subprocess.Popen([*EVOMESH, "serve", "coordinator", "--port", str(port)]) as process:
        try:
            await until(lambda: is_listening(port))
            assert psutil.Process(process.pid).cmdline()[-2:] == ["-m", "rl_coordinator"]
            assert f"Port {port}, for the publisher, is taken" in evomesh("serve", "publisher", "--port", port).stderr
        finally:
            process.terminate()


def test_a_client_without_a_mesh_says_how_to_start_one():
    done = evomesh("runs", EVOMESH_URL=f"http://127.0.0.1:{free_port()}")
    assert done.returncode == 1
    assert "evomesh up" in done.stderr


async def test_a_stream_that_captures_requests_is_not_taken_for_a_mesh(broker, outsider):
    await outsider.jetstream.add_stream(name="THEIRS", subjects=["evomesh.>"])
    done = evomesh("up", "--port-offset", free_offset(), NATS_URL=broker.url)
    assert done.returncode == 1
    assert done.stderr.startswith("evomesh: The stream THEIRS captures evomesh.rpc.>")


async def test_up_says_what_it_waits_for(broker, outsider, tmp_path):
    await outsider.jetstream.add_stream(name="THEIRS", subjects=["agentgym.>"], retention=RetentionPolicy.WORK_QUEUE)
    command = [*EVOMESH, "up", "--workers", "0", "--port-offset", str(free_offset())]
    log = tmp_path / "log"
    with log.open("w") as out, subprocess.Popen(command, env=os.environ | {"NATS_URL": broker.url}, stderr=out) as up:
        try:
            wait_for_line(log, "Waiting for the publisher: The stream THEIRS refuses", up)
            await outsider.jetstream.delete_stream("THEIRS")
            wait_for_line(log, "evomesh is up", up)
        finally:
            up.terminate()


def test_the_demo_gives_up_on_a_mesh_that_stays_unhealthy():
    offset = free_offset()
    done = evomesh("demo", "--health-timeout", 1, "--port-offset", offset, NATS_URL=f"nats://127.0.0.1:{free_port()}")
    assert done.returncode == 1
    assert "The mesh is not healthy after 1 s. The controller: " in done.stderr
    assert not is_listening(8114 + offset)


async def test_a_degraded_process_is_enough_for_a_start_but_not_for_a_run(mesh):
    await mesh.start("coordinator")
    with closing(HealthMonitor({"coordinator": mesh.coordinator.url}, print, timeout=0)) as monitor:
        assert await asyncio.to_thread(monitor.check, allow_degraded=True)
        assert not await asyncio.to_thread(monitor.check, allow_degraded=False)
        with pytest.raises(Unavailable, match="The coordinator: No worker is connected"):
            await asyncio.to_thread(monitor.check, allow_degraded=False)


def test_hints_reach_this_mesh_and_the_demo_names_the_run_ahead(novice, tmp_path):
    with Up(tmp_path, "--workers", "0", _EVOMESH_COMMAND="./run") as up:
        wait_for_line(up.log, "train fetch", up.process)
        assert f"try: EVOMESH_URL={up.url} NATS_URL={up.nats_url} ./run train fetch" in up.log.read_text()
        up("train", "fetch", "--base-model", "tiny", "--steps", 100_000, "--run-id", "left", "--detach")
    settings = os.environ | {"EVOMESH_MODEL_ALIASES": json.dumps({"tiny": str(novice)})}
    command = [*EVOMESH, "demo", "--port-offset", str(up.offset)]
    log = tmp_path / "log"
    with log.open("w") as out, subprocess.Popen(command, env=settings, stderr=out) as demo:
        try:
            wait_for_line(log, f"(?s)The earlier run left .* is ahead.*{up.url} .*evomesh cancel left", demo)
        finally:
            demo.terminate()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("show", os.fsdecode(b"caf\xe9")), "evomesh: An argument is not UTF-8: caf\\xe9\n"),
        (("events", "replay", "x", "--payload", "@~nobody7/x"), "there is no home folder for ~nobody7\n"),
    ],
    ids=["bytes", "home"],
)
def test_an_unusable_argument_gets_one_line(arguments, message):
    done = evomesh(*arguments, EVOMESH_URL=f"http://127.0.0.1:{free_port()}")
    assert done.returncode == 1
    assert done.stderr.endswith(message)
    assert done.stderr.count("\n") == 1


async def test_the_local_broker_asks_for_the_token_and_our_commands_send_it(tmp_path):
    token = '#k9"$x\\-long-enough'
    with Up(tmp_path, "--workers", "0", EVOMESH_API_TOKEN=token) as up:
        with pytest.raises(Unavailable, match=r"(?i)authorization"):
            await connect(Settings(NATS_URL=up.nats_url), "stranger")
        payload = '{"environment": "fetch", "fitness": 1}'
        sent = up("events", "send", subject("fitness.reported"), payload, EVOMESH_API_TOKEN=token)
        assert sent.returncode == 0, sent.stderr
        assert [child for child in up.children() if token in " ".join(child.cmdline())] == []


@pytest.mark.parametrize("token", ["", '#k9"$x\\-long-enough'])
async def test_the_broker_of_compose_asks_for_the_token(nats_server, tmp_path, token):
    port = free_port()
    command = ["sh", ROOT / "deploy/nats/start.sh", "-a", "127.0.0.1", "-p", str(port)]
    variables = {"PATH": f"{nats_server.parent}:{os.environ['PATH']}", "EVOMESH_API_TOKEN": token}
    url = f"nats://127.0.0.1:{port}"
    with subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL) as process:
        try:
            await until(lambda: is_listening(port))
            ours = await connect(Settings(NATS_URL=url, EVOMESH_API_TOKEN=token), "ours")
            await ours.close()
            with pytest.raises(Unavailable) if token else nullcontext():
                stranger = await connect(Settings(NATS_URL=url), "stranger")
                await stranger.close()
        finally:
            process.kill()
