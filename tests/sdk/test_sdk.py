"""Agents as users write them: functions, commands, their tasks and their results."""

import asyncio
import json
import subprocess
import sys
import time
from argparse import Namespace
from decimal import Decimal
from pathlib import Path

import numpy as np
import psutil
import pytest

from evomesh import Context
from evomesh.cli.own_agent import OwnAgent
from evomesh.core.errors import Fault, Invalid
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.sdk.commands import CommandAgent
from evomesh.sdk.results import AttemptRecorder, PrintedNumber
from tests.support.broker import until
from tests.support.commands import alive, evomesh
from tests.support.runners import NO_FLAGS, exported, model_server, own_agent, whole_run


def new_recorder():
    return AttemptRecorder(count_turns=lambda: 0, redact=lambda value: value)


def context(recorder=None):
    return Context(
        recorder, base_url="url", api_key="key", resources={"p": "é $HOME"}, run_id="", rollout_id="", attempt=1
    )


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (None, {}),
        (True, {"reward": 1}),
        (np.float32(0.5), {"reward": 0.5}),
        ("1", {"answer": "1"}),
        ([{"name": "a"}], {}),
        (
            {"reward": {"a": np.True_, "b": Decimal("0.5")}, "success": False},
            {"reward": {"a": 1, "b": 0.5}, "success": False},
        ),
        ({"turn_rewards": np.array([0, 1])}, {"turn_rewards": [{"task_success": 0}, {"task_success": 1}]}),
        (float("inf"), "finite"),
        ({"rewrad": 1}, "the nearest known one is reward"),
        ([{"name": "a", "rollout_id": "r"}], "span.rollout_id: unknown key"),
        ((1, "a"), "it must return a reward"),
        ("x" * 500_000, "over the limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_an_agent_returns(returned, expected):
    if isinstance(expected, str):
        with pytest.raises(Invalid, match=expected):
            new_recorder().result(returned)
    else:
        assert new_recorder().result(returned).model_dump(exclude_defaults=True) == expected


def test_spans_take_any_attributes_and_note_an_error():
    loop = []
    loop.append(loop)
    recorder = new_recorder()
    mine = context(recorder)
    mine.emit("odd", name=float("nan"), path=Path("a"), text="\ud800", loop=loop, array=np.arange(2))
    mine.emit("huge", text="x" * 70_000)
    with pytest.raises(KeyError), mine.span("tool", a=1) as attributes:  # noqa: PT012
        attributes["b"] = 2
        raise KeyError
    (spans,) = recorder.unsent_batches()
    odd, tool = (json.loads(span.model_dump_json()) for span in spans)
    assert [odd["attributes"][key] for key in ("name", "text", "array")] == [None, "\ufffd", [0, 1]]
    assert tool["status"] == "error"
    assert tool["attributes"] == {"a": 1, "b": 2}
    assert recorder.dropped_spans == 1
    with pytest.raises(Invalid, match="there has been none"):
        mine.reward(1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(task, context): ...", "Name the function"),
        ("@evomesh.agent\ndef f(task): ...", "must take two arguments"),
        ("import nothing_such", r"ModuleNotFoundError.*line 2"),
        ("@evomesh.agent('f')\ndef f(task, context): ...", "takes its settings by name"),
        ("@evomesh.agent(task=[1])\ndef f(task, context): ...", "The nearest is `tasks`"),
        ("@evomesh.agent(name='a b')\ndef f(task, context): ...", "name: must be"),
        ("@evomesh.agent(retry_on=['always'])\ndef f(task, context): ...", "retry_on"),
        ("@evomesh.agent(tasks='a.csv')\ndef f(task, context): ...", "give --tasks FILE"),
        ("@evomesh.agent(tasks=[{1}])\ndef f(task, context): ...", "what JSON can hold"),
        (
            "@evomesh.agent(tasks=['a'], scorer='exact')\ndef f(task, context): ...",
            "`answer` of the task 'a' is missing",
        ),
    ],
)
def test_a_mistake_in_an_agents_file_is_named(source, message):
    with pytest.raises(Invalid, match=message):
        own_agent(source)


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_an_agent_that_exits_ends_only_its_attempt(kind):
    agent = own_agent(f"@evomesh.agent\n{kind} f(task, context):\n    if task: raise SystemExit(3)\n    return 7")
    with pytest.raises(Invalid, match="SystemExit: 3"):
        await agent.play(True, context())
    assert await agent.play(False, context()) == 7


@pytest.mark.parametrize(
    ("text", "scorer", "first"),
    [
        ("question,answer,db\nA?,1,x\nB?,2,y", "number", {"prompt": "A?", "answer": "1", "db": "x"}),
        (
            'Cities,,\ncity,note,split\nOslo,"a, b",test\nRome,,train',
            "none",
            {"city": "Oslo", "note": "a, b", "split": "test"},
        ),
        ("Details,,Values\ncity,land,size\nOslo ,NO,1\nTotal,,1", "none", {"city": "Oslo", "land": "NO", "size": "1"}),
        ("sep=;\ncity;size\nOslo;1,5", "none", {"city": "Oslo", "size": "1,5"}),
        ("prompt\tid\nOne, two, three, four\t1", "none", {"prompt": "One, two, three, four", "id": "1"}),
        ('{"board": [[1, 2]], "goal": {"x": 1}}\n{"board": []}', "none", {"board": [[1, 2]], "goal": {"x": 1}}),
    ],
)
def test_a_file_gives_an_agent_every_column_and_needs_prompts_only(text, scorer, first):
    parsed = read_agent_tasks(text.encode(), TaskFileOptions())
    row = parsed.rows[0]
    task = row.more["task"] if parsed.verbatim else row.task().data
    assert task == first
    assert parsed.scorer == scorer
    assert "Total" not in str(parsed.rows)


def test_a_file_that_would_lose_a_value_is_refused():
    for text, message in (
        ("a,b,a\n1,2,3", "Two columns"),
        ("city,size\nOslo,1,5", "line 2"),
        ("city", "no tasks"),
        ("city,split\nOslo,train\nBern,tset", "the split 'tset'"),
    ):
        with pytest.raises(Invalid, match=message):
            read_agent_tasks(text.encode(), TaskFileOptions())


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cat", {"text": "$(é)"}),
        (
            'echo a log; echo "[\\"$OPENAI_BASE_URL\\", \\"$OPENAI_API_KEY\\", $EVOMESH_RESOURCES]"; echo',
            ["url", "key", {"p": "é $HOME"}],
        ),
        ("printf '{\\r\\n \"reward\": 1\\r\\n}'", {"reward": 1}),
        ("sleep 600 & echo 1", PrintedNumber(1, "1")),
        ("true", None),
        ("echo [$OPENAI_AGENTS_DISABLE_TRACING]", [True]),
        ('echo "[$EVOMESH_API_TOKEN]"', []),
        ("echo Oslo", Invalid("must be JSON")),
        ("echo 1; echo why >&2; exit 3", Fault("status 3. why")),
    ],
)
async def test_a_command_gets_its_task_and_endpoint_and_gives_json(script, expected, monkeypatch):
    monkeypatch.setenv("EVOMESH_API_TOKEN", "1")
    playing = CommandAgent(["sh", "-c", script])({"text": "$(é)"}, context())
    if isinstance(expected, Exception):
        with pytest.raises(type(expected), match=str(expected)):
            await playing
    else:
        assert await playing == expected


@pytest.mark.parametrize("turns", [2, 20], ids=["as it starts", "later"])
async def test_a_cancelled_command_is_killed_with_its_children(turns):
    playing = asyncio.create_task(
        CommandAgent(["sh", "-c", "sleep 600 & echo $! >pid; wait"])("x" * 300_000, context())
    )
    for _ in range(turns):
        await asyncio.sleep(0)
    time.sleep(0.5)
    child = psutil.Process(int(await until(lambda: Path("pid").exists() and Path("pid").read_text())))
    playing.cancel()
    await until(lambda: not alive([child]))


async def test_a_command_plays_a_file_that_train_gives_it_and_is_scored(mesh, runners):
    Path("agent.py").write_text(
        "import json, os, sys, urllib.request as web\n"
        "body = json.dumps({'messages': [{'role': 'user', 'content': json.load(sys.stdin)['prompt']}]}).encode()\n"
        "key = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}\n"
        "request = web.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, key)\n"
        "reply = json.load(web.build_opener(web.ProxyHandler({})).open(request))['choices'][0]['message']\n"
        "print(json.dumps(reply['content'].upper()) if reply['content'][-1] in '13579' else 42)\n"
    )
    Path("words.csv").write_text("question,answer\n" + "".join(f"w{n},{'W' if n % 2 else 'V'}{n}\n" for n in range(40)))
    with model_server(lambda body: body["messages"][0]["content"]) as server:
        await mesh.start("coordinator", "worker", EVOMESH_MODEL_SERVERS={"echo": {"url": server.url}})
        await runners.serve(OwnAgent(Namespace(**NO_FLAGS), [sys.executable, "agent.py"], "mine", is_command=True))
        done = await mesh.command("eval", "mine", "--tasks", "words.csv", "--base-model", "echo", "--run-id", "run")
        await runners.serve(OwnAgent(Namespace(**NO_FLAGS), ["true"], "mine", is_command=True), concurrency=1)
        again = await whole_run(mesh, "again", algorithm="baseline", base_model="echo", eval_tasks=1)
    rows = await exported(mesh, "run")
    assert done.returncode == 0, done.stderr
    assert again["status"] == "completed"
    assert {(row["final_output"] == row["task"]["answer"], row["reward"]) for row in rows} == {(True, 1), (False, 0)}
    assert (await mesh.command("rollouts", "run")).stdout.count("succeeded") == len(rows)

    (await mesh.coordinator.http.put("/agentgym/tasks/plain", content="q,a\nx,1\ny,2")).raise_for_status()
    for name, message in (("fetch", "The workers have an environment"), ("plain", "Uploaded tasks are named")):
        with pytest.raises(Exception, match=message):
            await runners.start(lambda task, context: 1, name=name)


@pytest.mark.slow
def test_the_runner_needs_no_torch_and_shows_its_tasks_without_a_mesh():
    Path("mine.py").write_text("import sys\ndef f(task, context): ...\nprint(sys.modules.keys() & {'torch', 'numpy'})")
    done = evomesh("runner", "mine.py:f", "--tasks", "-", "--dry-run", input="city\nOslo\nRome\n")
    assert done.stdout == '{"city":"Oslo"}\n{"city":"Rome"}\n'
    assert "set()" in done.stderr
    imported = subprocess.check_output([sys.executable, "-c", "import evomesh, sys; print('nats' in sys.modules)"])
    assert imported.strip() == b"False"
