import json
from uuid import uuid4

import pytest

from evomesh.redaction import MARK, Redactor
from evomesh.trajectories.record import Trajectory
from tests.support.episodes import calling, chat, files_in, jsonl, load, publish, read, tool, upload

# Put together here, so that no scanner takes this file for a leak.
BODY = "A1b2C3d4E5f6G7h8I9j0K1l2M3n4O5p6Q7r8"
KEYS = [
    *(prefix + BODY for prefix in ("hf_", "sk-", "sk-ant-api03-", "sk_live_", "ghp_", "xoxb-", "sb_secret_")),
    "AKIA" + BODY[:16].upper(),
    "AIza" + BODY[:35],
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{BODY}\n-----END RSA PRIVATE KEY-----",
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
    ],
)
def test_a_secret_goes_and_the_text_around_it_stays(text, secret):
    redactor = Redactor({"MAIL_PASSWORD": "quite-unremarkable", "HOME": "unremarkable"})
    assert redactor.clean(text) == text.replace(secret, f":{MARK}@" if secret == ":pw@" else MARK)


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
    ],
    ids=range(7),
)
def test_ordinary_text_is_left_alone(value):
    assert Redactor({}).clean(value) is value


def test_a_password_that_is_a_plain_word_goes_only_where_it_is_named():
    given = [{"password": "content", "pin_password": 123456}, {"content": "password='assistant'", "role": "assistant"}]
    assert Redactor({}).clean(given) == [
        {"password": MARK, "pin_password": MARK},
        {"content": f"password='{MARK}'", "role": "assistant"},
    ]


def test_token_ids_go_with_a_secret_and_stay_without():
    rows = [chat("q", answer, sampled_ids=[[1, 2]], logprobs=[[-1, -2]]) for answer in (KEYS[0], "a")]
    cleaned = [Redactor({}).trajectory(one) for one in read(jsonl(rows))]
    assert [(one.final_output, one.sampled_ids, len(one.logprobs)) for one in cleaned] == [
        (MARK, [], 0),
        ("a", [[1, 2]], 1),
    ]


async def test_p5_no_key_is_in_a_published_file(mesh, outsider):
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
    assert rows[0]["messages"][1] == calling("login", {"password": MARK, "url": MARK}, reasoning_content=f"Try {MARK}")
    assert rows[1]["sampled_ids"] == []
    assert (await publish(mesh, "again", run_id="theirs")).json()["trajectory_count"] == 2


def test_a_secret_in_a_branch_alone_goes_too():
    branch = {"messages": [{"role": "user", "content": "hf_" + "a1" * 17}], "prompt_length": 1, "turns": [0]}
    cleaned = Redactor({}).trajectory(Trajectory(id=uuid4(), task_id="t", branches=[branch], sampled_ids=[[1]]))
    assert (cleaned.model_dump()["branches"][0]["messages"][0]["content"], cleaned.sampled_ids) == ("[REDACTED]", [])
