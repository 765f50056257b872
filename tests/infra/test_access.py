"""Who is let in, what is kept secret, and where the limits are."""

import base64
import gzip
import io
import json
import os
import subprocess
import time
from pathlib import Path

import nkeys
import pyarrow as pa
import pytest
from pyarrow import parquet

from evomesh.core.errors import EvomeshError
from evomesh.core.settings import Settings, load_settings
from evomesh.infra.messaging.bus import connect
from evomesh.infra.service.access import require_token_off_loopback
from tests.support.broker import Broker, free_port, until
from tests.support.commands import EVOMESH, evomesh
from tests.support.mesh import Reachable
from tests.support.runners import model_server, whole_run

TOKEN = "let-me-in-0123"


async def test_with_a_token_every_route_but_health_and_metrics_needs_it(mesh):
    await mesh.start("coordinator", "controller", "publisher", "worker", EVOMESH_API_TOKEN=TOKEN)
    for one in mesh.running.values():
        paths = one.process.api.openapi()["paths"] | {
            "/openapi.json": ["get"],
            "/healthz/../config": ["get"],
            "/x": ["get"],
            "/dashboard/staticx": ["get"],
        }
        for path, method in [(route, method) for route in paths for method in paths[route]]:
            for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": TOKEN}):
                response = await one.http.request(method, path.replace("{", "").replace("}", ""), headers=headers)
                assert response.status_code == (200 if path in ("/healthz", "/health", "/metrics") else 401), path
    for token, code in ((TOKEN, 0), ("", 1)):
        done = await mesh.command("runs", EVOMESH_API_TOKEN=token)
        assert done.returncode == code
        assert ("needs its EVOMESH_API_TOKEN" in done.stderr) == bool(code)


async def test_an_agent_needs_the_token_to_register_and_only_its_key_to_call(mesh, runners):
    def agent(task, context):
        from openai import OpenAI

        assert context.api_key != TOKEN
        return bool(OpenAI(base_url=context.base_url, api_key=context.api_key).models.list())

    with model_server(str) as server:
        mesh.settings |= {"EVOMESH_API_TOKEN": TOKEN, "EVOMESH_MODEL_SERVERS": {"far": {"url": server.url}}}
        await mesh.start("coordinator", "worker")
        mesh.coordinator.http.headers["Authorization"] = f"bearer {TOKEN}"
        await runners.start(agent)
        assert (await whole_run(mesh, "run", algorithm="baseline", base_model="far", eval_tasks=1))[
            "task_success_rate"
        ] == 1


async def test_a_web_page_cannot_drive_the_mesh(mesh):
    async def status(path="/agentgym/train/start", **headers):
        send = mesh.coordinator.http.post if "start" in path else mesh.coordinator.http.get
        return (
            await send(path, headers=headers, **({"content": '{"environment": "fetch"}'} if "start" in path else {}))
        ).status_code

    await mesh.start("coordinator", EVOMESH_ALLOWED_HOSTS="mesh.example, *.lab.example:8114")
    for origin in ("https://evil.example", "null", "http://127.0.0.1:3000", "https://mesh.example.evil.example"):
        assert await status(Origin=origin) == 403
    for host in (
        "evil.example",
        "evil.example:8114",
        "localhost.evil.example",
        "127.0.0.1.evil.example",
        "intranet",
        "[",
    ):
        assert [await status(Host=host, Origin=f"http://{host}"), await status("/metrics", Host=host)] == [403, 403]
    assert await mesh.jobs() == []
    for host in ("localhost:1", "LOCALHOST", "[::1]:8114", "mesh.example", "a.lab.example"):
        assert await status(Host=host, Origin=f"http://{host}") == 200

    await mesh.stop()
    await mesh.start(
        "coordinator", EVOMESH_HOST="0.0.0.0", EVOMESH_PRIVATE_NETWORK=True
    )  # the test's socket stays on loopback
    assert [await status(Host=host) for host in ("rl-coordinator:8114", "10.0.0.7", "evil.example")] == [200, 200, 403]
    assert await status("/healthz", Host="pod.cluster.example") == 200


def test_listening_beyond_loopback_is_refused_without_a_token():
    done = evomesh("serve", "controller", EVOMESH_HOST="192.0.2.1")  # no machine has this address
    assert done.returncode == 1
    assert "Set EVOMESH_API_TOKEN" in done.stderr
    for way in ({"EVOMESH_API_TOKEN": TOKEN}, {"EVOMESH_PRIVATE_NETWORK": "true"}, {"EVOMESH_HOST": "::1"}):
        assert require_token_off_loopback(Settings(**{"EVOMESH_HOST": "0.0.0.0"} | way)) is None


@pytest.mark.parametrize("word", ["Ab3/xYz9", "Ab3,xYz9", "Ab3#xYz9"])
def test_a_password_that_would_break_the_brokers_url_is_refused_unseen(monkeypatch, word):
    monkeypatch.setenv("NATS_URL", f"nats://app:{word}@127.0.0.1:1")
    with pytest.raises(EvomeshError, match="NATS_PASSWORD") as refused:
        load_settings()
    assert "Ab3" not in str(refused.value)


def signed(issuer, subject, **claims):
    def part(data):
        return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=")

    keys = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    text = (
        part({"typ": "JWT", "alg": "ed25519-nkey"})
        + b"."
        + part(keys | {"iat": int(time.time()), "nats": claims | {"version": 2}})
    )
    return (text + b"." + part(issuer.sign(text))).decode()


def operator_mode():
    kinds = nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER
    operator, account, user = (nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind)) for kind in kinds)
    free = dict.fromkeys(("subs", "data", "payload"), -1)
    blocks = {"NATS USER JWT": signed(account, user, type="user", **free), "USER NKEY SEED": user.seed.decode()}
    Path("user.creds").write_text(
        "".join(f"-----BEGIN {name}-----\n{text}\n------END {name}------\n\n" for name, text in blocks.items())
    )
    limits = free | {"conn": -1, "wildcards": True}
    preload = f'{account.public_key.decode()}: "{signed(operator, account, type="account", limits=limits)}"'
    config = (
        f'operator: "{signed(operator, operator, type="operator")}"\nresolver: MEMORY\nresolver_preload: {{{preload}}}'
    )
    return config, {"NATS_CREDS": "user.creds"}, {}


def mutual_tls():
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={0} -keyout {0}.key -out {0}.pem"
    for name in ("ours", "other"):
        subprocess.run(
            [*make.format(name).split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
        )
    right = {"NATS_CA": "ours.pem", "NATS_CERT": "ours.pem", "NATS_KEY": "ours.key"}
    return (
        'tls {cert_file: "ours.pem", key_file: "ours.key", ca_file: "ours.pem", verify: true}',
        right,
        right | {"NATS_CA": "other.pem"},
    )


@pytest.mark.parametrize(
    "way",
    [
        lambda: ('authorization {token: "t@k/n"}', {"NATS_TOKEN": "t@k/n"}, {"NATS_TOKEN": "wrong"}),
        lambda: (
            'authorization {user: me, password: "p:w"}',
            {"NATS_USER": "me", "NATS_PASSWORD": "p:w"},
            {"NATS_USER": "me"},
        ),
        operator_mode,
        mutual_tls,
    ],
)
async def test_nats_lets_us_in_by_token_password_credentials_and_tls(nats_server, tmp_path, way):
    config, right, wrong = way()
    Path("nats.conf").write_text(config)
    broker = Broker(nats_server, tmp_path)
    broker.start("-c", "nats.conf", jetstream=False)
    try:
        client = await connect(Settings(NATS_URL=broker.url, **right), "test")
        await client.flush()
        await client.close()
        with pytest.raises(EvomeshError, match="NATS"):
            await connect(Settings(NATS_URL=broker.url, **wrong), "test")
    finally:
        broker.kill()


async def test_no_secret_appears_in_a_log_an_event_an_error_or_the_config(mesh, broker, outsider, tmp_path):
    secrets = {
        name: f"the-{number}th-hidden-word"
        for number, name in enumerate(("EVOMESH_API_TOKEN", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY"))
    }
    every = [*secrets.values(), "the-brokers-word", "the-servers-word"]
    (tmp_path / "leaky.py").write_text(
        f"import evomesh\nraise ValueError({' '.join(every)!r})\nclass Leaky(evomesh.Environment): ..."
    )
    settings = secrets | {
        "NATS_URL": broker.url.replace("//", "//me:the-brokers-word@"),
        "EVOMESH_MODEL_SERVERS": json.dumps({"far": {"url": "http://127.0.0.1:1", "api_key": "the-servers-word"}}),
    }
    await mesh.start(
        "controller",
        "worker",
        EVOMESH_PLUGINS=tmp_path,
        **settings | {"EVOMESH_MODEL_SERVERS": json.loads(settings["EVOMESH_MODEL_SERVERS"])},
    )
    port = free_port()
    key = {"Authorization": f"Bearer {secrets['EVOMESH_API_TOKEN']}"}
    variables = os.environ | settings | {"EVOMESH_HOME": str(mesh.home), "LOG_LEVEL": "DEBUG"}
    with (
        Path("log").open("w") as log,
        subprocess.Popen([*EVOMESH, "serve", "coordinator", "--port", str(port)], env=variables, stderr=log) as served,
    ):
        try:
            await until(lambda: "Connected to NATS" in Path("log").read_text())
            coordinator = Reachable(f"http://127.0.0.1:{port}")
            http = coordinator.http
            await outsider.send(
                "train.requested", {"environment": "leaky", "base_model": "far", "algorithm": "baseline"}
            )
            for secret in every:
                await outsider.send("train.requested", {"environment": "fetch", "steps": secret})
                await outsider.send("hf.model.downloaded.v1", {"model_id": secret})
            await outsider.wait("event.rejected", count=len(every))
            assert "ValueError: [REDACTED]" in (await outsider.wait("train.failed"))["reason"]
            answers = [
                await http.post("/agentgym/train/start", json={"environment": "fetch", "seed": one}, headers=key)
                for one in every
            ]
            answers += [
                await http.get(path, headers=key) for path in ("/healthz", "/events/rejected", "/agentgym/train/jobs")
            ]
            answers += [await mesh.controller.http.get("/config", headers=key)]
            await coordinator.stop()
        finally:
            served.terminate()
    assert [answer.status_code for answer in answers] == [422] * len(every) + [200] * 4
    written = str([Path("log").read_text(), outsider.heard, *(answer.text for answer in answers)])
    assert [secret for secret in every if secret in written] == []


async def test_the_operator_limits_models_and_the_queue(mesh, outsider):
    async def start(**fields):
        response = await mesh.coordinator.http.post("/agentgym/train/start", json={"environment": "fetch"} | fields)
        return response.status_code, response.json().get("detail", "")[:24]

    await mesh.start("coordinator", EVOMESH_ALLOWED_MODELS="qwen/*, mine", EVOMESH_MAX_QUEUE=3)
    assert await start(base_model="Qwen2/x") == (422, "base_model: Qwen2/x is n")
    assert await start(algorithm="apo", critic_model="other") == (422, "critic_model: other is n")
    assert [
        await start(base_model=name, training_run_id=f"r{n}") for n, name in enumerate(("Qwen/Qwen3-8B", "mine", None))
    ] == [(200, "")] * 3
    assert await start() == (429, "The queue is full: 3 run")
    assert await start(training_run_id="r2") == (200, "")
    await outsider.send("train.requested", {"environment": "fetch"})
    rejected = await outsider.wait("event.rejected")
    await outsider.ask("cancel", {"run_id": "r0"})
    assert (await mesh.coordinator.http.post(f"/events/rejected/{rejected['rejection_id']}/replay")).status_code == 200


async def test_what_is_too_large_or_too_deep_is_refused_with_its_limit(mesh):
    await mesh.start("coordinator", EVOMESH_MAX_IMPORT_GB=0.001)
    row = json.dumps({"messages": [{"role": "user", "content": "x" * 1000}]})
    packed = io.BytesIO()
    parquet.write_table(pa.table({"query": ["x" * 100_000] * 100}), packed)
    nested = row.encode()
    for _ in range(2000):
        nested = gzip.compress(nested, 1)
    for path, body, status, words in (
        ("train/start", b" " * 1_000_000, 413, "921,600 bytes"),
        ("train/start", b"[" * 100_000, 422, "recursion limit"),
        ("train/start", b'{"environment": "fetch", "steps": 100001}', 422, "100000"),
        ("train/start", b'{"environment": "fetch", "batch_size": 1024, "group_size": 256}', 422, "16,384 episodes"),
        ("trajectories/import", b" " * 1_000_001, 413, "EVOMESH_MAX_IMPORT_GB"),
        ("trajectories/import", gzip.compress((row + "\n").encode() * 2000), 413, "1 MB, unpacked"),
        ("trajectories/import", packed.getvalue(), 413, "1 MB, unpacked"),
        ("trajectories/import", nested, 422, "gzipped over and over"),
        ("corpora", gzip.compress(b" " * 2**27, 1), 413, "unpacked"),
    ):
        response = await mesh.coordinator.http.post(f"/agentgym/{path}", content=body)
        assert response.status_code == status, response.text
        assert words in response.json()["detail"]
    assert (await mesh.coordinator.http.get("/agentgym/trajectories/stats")).json()["total_trajectories"] == 0
