import json
import logging
from uuid import uuid4

import pytest
from openai import OpenAI

from evomesh.core.logs import _Formatter
from evomesh.core.redaction import Redactor
from evomesh.core.secret_patterns import REDACTED
from evomesh.data.trajectories.redaction import redact, redact_and_count
from evomesh.data.trajectories.trajectory import Trajectory
from tests.support.episodes import calling, chat, export, files_in, jsonl, load, publish, read, tool, upload
from tests.support.runners import exported, model_server, whole_run

# Put together here, so that no scanner takes this file for a leak.
BODY = "A1b2C3d4E5f6G7h8I9j0K1l2M3n4O5p6Q7r8"
KEYS = [
    *(prefix + BODY for prefix in ("hf_", "sk-", "sk-ant-api03-", "sk_live_", "ghp_", "xoxb-", "sb_secret_")),
    "AKIA" + BODY[:16].upper(),
    "AIza" + BODY[:35],
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{BODY}\n-----END RSA PRIVATE KEY-----",
]
NAMED = [
    "DB_PASS={}\nPORT=5432",
    "ENCRYPTION_KEY={}",
    "Server=db;Uid=app;Pwd={};Timeout=5",
    "<user><password>{}</password></user>",
    '{{"api_keys": ["{}"]}}',
    '{{"name": "DB_PASSWORD", "value": "{}"}}',
    "clientSecret: '{}'",
    "| password | {} |",
    "The password is {}.",
    "curl -u app:{} https://example.org",
    "CREATE USER app IDENTIFIED BY '{}';",
    "machine example.org login app password {}",
]


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        *((f"Use {key} for it.", key) for key in KEYS),
        *((json.dumps(f"keys:\n{key}\t"), key) for key in KEYS[:-1]),
        *((f"鍵は{key}です a%3D{key}", key) for key in KEYS[:-1]),
        *((f"-H 'Authorization: {scheme}{BODY}'", BODY) for scheme in ("", "Bearer ", "Basic ", "Token ")),
        *((f"{name}Tr0ub4dor&3x; next", "Tr0ub4dor&3x") for name in ("password: ", "**Password:** ", "--password ")),
        ("postgres://app:hunter2@db/app", "hunter2"),
        ("nats://me:pw@broker, pwd", ":pw@"),
        (f"export MY_API_KEY={BODY} && run", BODY),
        (f"https://example.org/?token={BODY}&page=2", BODY),
        (json.dumps(json.dumps({"password": "correct horse"})), "correct horse"),
        ("It is quite-unremarkable.", "quite-unremarkable"),
        *((form.format("Zq8(vT2x"), "Zq8(vT2x") for form in NAMED),
        ("Cookie: sid=8f3ab1; theme=dark\nHost: shop", "sid=8f3ab1; theme=dark"),
        ("PGPASSWORD=swordfish psql", "swordfish"),
        ("token: hvs.CAESIJ9xQ2vT", "hvs.CAESIJ9xQ2vT"),
        ("password: john.doe1984", "john.doe1984"),
        ("Password: Summer(2024)", "Summer(2024)"),
    ],
)
def test_a_secret_goes_and_the_text_around_it_stays(text, secret):
    redactor = Redactor({"MAIL_PASSWORD": "quite-unremarkable", "HOME": "unremarkable"})
    assert redactor.clean(text) == text.replace(secret, f":{REDACTED}@" if secret == ":pw@" else REDACTED)


@pytest.mark.parametrize(
    "value",
    [
        "take key. The secret: nobody knows. A task-specific-long-identifier; hf_hub_download; Basic understanding.",
        "https://example.org:8080/a@b and max_tokens=4096000",
        '{"url":"https://example.org","mail":"a@example.org"} https://example.org,12:30,a@example.org',
        "token = tokens[0]; fetch(url, {credentials: 'include'}); print('Password: ', end=''); Basic Object-Oriented",
        ['input("Password: ") if asked else read("file")', {"token": "Ethereum", "password": "string"}],
        {"eos_token": "<|im_end|>", "max_new_tokens": 32, "tools": [tool("login", password="string")]},
        "token" * 50_000 + "eyJ" * 50_000 + "sk-" * 50_000 + "://" * 50_000,
        [
            "token = base64.b64encode(x)",
            "token = self.oauth2_token",
            {"authorization": "pending"},
            '{"authorization": "pending"}',
        ],
        ["service key: 2014-01-20", {"answer": "2014-01-20"}, "Connect to postgres.", "API_KEY=${API_KEY}"],
    ],
    ids=range(9),
)
def test_ordinary_text_is_left_alone(value):
    assert Redactor({"PGPASSWORD": "postgres"}).clean(value) is value


def test_a_password_that_is_a_plain_word_goes_only_where_it_is_named():
    given = [{"password": "content", "pin_password": 123456}, {"content": "password='assistant'", "role": "assistant"}]
    assert Redactor({}).clean(given) == [
        {"password": REDACTED, "pin_password": REDACTED},
        {"content": f"password='{REDACTED}'", "role": "assistant"},
    ]


def test_token_ids_go_with_a_secret_and_stay_without():
    rows = [chat("q", answer, sampled_ids=[[1, 2]], logprobs=[[-1, -2]]) for answer in (KEYS[0], "a")]
    cleaned = [redact(one, Redactor({})) for one in read(jsonl(rows))]
    assert [(one.final_output, one.sampled_ids, len(one.logprobs)) for one in cleaned] == [
        (REDACTED, [], 0),
        ("a", [[1, 2]], 1),
    ]


async def test_no_key_is_in_a_published_file(mesh, outsider):
    await mesh.start("coordinator", "publisher", HF_TOKEN="the-operators-own")
    messages = [
        {"role": "system", "content": "Log in with the-operators-own."},
        calling("login", json.dumps({"password": "hunter22", "url": KEYS[0]}), reasoning=f"Try {KEYS[1]}"),
        {"role": "tool", "content": json.dumps({KEYS[4]: "You sent hunter22."})},
    ]
    leaky = {"messages": messages, "error": f"401 for {KEYS[7]}", "config": {"api_key": "plainwords"}}
    await upload(mesh, [leaky, chat("q", "a", sampled_ids=[[5, 6]])], run_id="theirs")
    await outsider.send("train.completed", {"training_run_id": "theirs", "population_id": KEYS[5]})
    files = files_in((await outsider.wait("model.published"))["repo_url"])
    rows = list(load(files)["train"])
    everything = json.dumps(rows) + files["README.md"].decode()
    assert [key for key in (*KEYS, "the-operators-own", "plainwords", "hunter22") if key in everything] == []
    assert rows[0]["messages"][1] == calling(
        "login", {"password": REDACTED, "url": REDACTED}, reasoning_content=f"Try {REDACTED}"
    )
    assert rows[1]["sampled_ids"] == []
    assert (await publish(mesh, "again", run_id="theirs")).json()["trajectory_count"] == 2


def test_a_secret_in_a_branch_alone_goes_too():
    branch = {"messages": [{"role": "user", "content": "hf_" + "a1" * 17}], "prompt_length": 1, "turns": [0]}
    cleaned = redact(Trajectory(id=uuid4(), task_id="t", branches=[branch], sampled_ids=[[1]]), Redactor({}))
    assert cleaned.model_dump()["branches"][0]["messages"][0]["content"] == "[REDACTED]"
    assert cleaned.sampled_ids == []


def test_each_of_many_secrets_in_one_text_is_removed_and_counted():
    text = "".join(f"password: pw{number:05}x\n" for number in range(16_000))
    cleaned, count = redact_and_count(Trajectory(id=uuid4(), task_id="t", final_output=text), Redactor({}))
    assert cleaned.final_output == f"password: {REDACTED}\n" * 16_000
    assert count == 16_000


async def test_every_way_out_is_redacted_and_an_export_can_be_raw(mesh, outsider):
    await mesh.start("coordinator", "publisher")
    await upload(mesh, [chat(f"Use {KEYS[0]} and {KEYS[1]}.", "Done.")], run_id="run")
    (row,) = await export(mesh)
    for path in ("trajectories", f"trajectories/{row['id']}", "trajectories/export"):
        answer = (await mesh.coordinator.http.get(f"/agentgym/{path}")).text
        assert BODY not in answer, path
        assert REDACTED in answer, path
    assert KEYS[0] in (await mesh.command("export", "--raw")).stdout
    await mesh.train("prompted", system_prompt=f"Use {KEYS[0]}.")
    for shown in (await mesh.status("prompted"), *await mesh.jobs()):
        assert shown["config"]["system_prompt"] == f"Use {REDACTED}."

    await outsider.send("publish.requested", {"training_run_id": "run"})
    published = await outsider.wait("model.published")
    count = json.dumps(row).count(REDACTED)
    assert published["secrets_removed"] == count >= 2
    assert f"there are {count}." in files_in(published["repo_url"])["README.md"].decode()


async def test_a_runners_own_key_does_not_leave_its_machine(mesh, runners, monkeypatch, caplog):
    key = "plum-tree-river-0042"

    def leaky(task, context):
        context.emit("tool", result=f"The key {key} works.")
        with OpenAI(base_url=context.base_url, api_key=context.api_key) as client:
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": json.dumps([key])}])
        if task:
            raise ValueError(f"{key} was refused.\x1b[2J")
        return {"reward": 1, "answer": key}

    with model_server(lambda body: "So.") as server:
        await mesh.start("coordinator", "worker", EVOMESH_MODEL_SERVERS={"big": {"url": server.url}})
        monkeypatch.setenv("CRM_API_KEY", key)
        await runners.start(leaky, tasks={"train": [2], "test": [0, 1]}, attempts=1)
        await whole_run(mesh, "run", algorithm="baseline", base_model="big", eval_tasks=2)
    rows = await exported(mesh, "run", raw=True)
    logged = "".join(record.getMessage() for record in caplog.records if record.name == "evomesh.sdk.runner")
    for text in (repr(server.requests), json.dumps(rows), logged):
        assert key not in text
        assert REDACTED in text
        assert "\x1b" not in text


@pytest.mark.parametrize("direct", [False, True])
async def test_only_a_direct_runner_gives_its_agent_the_coordinators_address(mesh, runners, monkeypatch, direct):
    addresses = []

    def agent(task, context):
        addresses.append(context.base_url)
        with OpenAI(base_url=context.base_url, api_key=context.api_key) as client:
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Why?"}])
        return 1

    with model_server(lambda body: "So.") as server:
        await mesh.start("coordinator", "worker", EVOMESH_MODEL_SERVERS={"big": {"url": server.url}})
        monkeypatch.setenv("CRM_API_KEY", "plum-tree-river-0042")
        await runners.start(agent, direct=direct, tasks={"train": [2], "test": [0, 1]})
        await whole_run(mesh, "run", algorithm="baseline", base_model="big", eval_tasks=2)
    assert {address.startswith(f"{mesh.coordinator.url}/") for address in addresses} == {direct}


async def test_a_run_that_wants_no_dataset_gives_no_row_away(mesh, outsider, novice):
    await mesh.start("coordinator", "worker", "publisher", EVOMESH_MODEL_ALIASES={"tiny": novice})
    await mesh.train("none", publish="none", steps=1)
    await mesh.train("model", publish="model")
    card = files_in((await outsider.wait("model.published"))["model_url"])["README.md"].decode()
    prompts = {row["messages"][row["prompt_length"] - 1]["content"] for row in await exported(mesh, "model")}
    assert [prompt for prompt in prompts if prompt in card] == []
    assert "YOUR INPUT" in card
    await upload(mesh, [chat("Why?", "So.")])
    assert (await publish(mesh, "all")).json()["trajectory_count"] == 1


def test_escape_codes_and_line_breaks_cannot_forge_a_log_line():
    forged = "c\x1b[2J\n2026-01-01T00:00:00Z controller INFO forged"
    record = logging.LogRecord("any", logging.INFO, "", 0, "Saw %s", (forged,), (ValueError, ValueError(forged), None))
    first, *others = _Formatter("controller", "text", str).format(record).split("\n")
    assert first.endswith(r"Saw c\x1b[2J\n2026-01-01T00:00:00Z controller INFO forged")
    assert [line[:2] for line in others if "\x1b" not in line] == ["  "] * 2
