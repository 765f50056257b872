"""`Client`, and the commands that are built on it, on a real mesh."""

import asyncio
import csv
import json
from pathlib import Path

import numpy
import pandas
import pyarrow
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from openpyxl import Workbook, load_workbook

from evomesh import AsyncClient, Client, EvomeshError, RunFailed
from evomesh.cli.main import parser
from evomesh.core.errors import Conflict, Invalid, NotFound, Unavailable
from evomesh.core.settings import load_settings
from evomesh.sdk import predictions
from evomesh.sdk.api import Api
from evomesh.sdk.task_files import TaskFiles
from tests.support.runners import model_server

THINGS = "apple bag ball basket bell belt blanket book boot bottle bowl box".split()  # noqa: SIM905
ROOMS = ("cave", "hall")
ROWS = [
    {"text": f"{first}, {second}. It is in the {room}.", "label": f"go {room}"}
    for first in THINGS
    for second in THINGS[:6]
    for room in ROOMS
]
LEARNING = {"epochs": 3, "tune": "all", "learning_rate": 0.005, "publish": "none"}
BRIEF = {"steps": 1, "eval_tasks": 4, "publish": "none"}


@pytest.fixture
async def mesh(mesh, novice, monkeypatch):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}, "AGENTGYM_BASE_MODEL": "tiny"}
    await mesh.start("coordinator")
    monkeypatch.setenv("EVOMESH_URL", mesh.coordinator.url)
    return mesh


@pytest.fixture
def command(capsys):
    async def run(line, exit_status=0):
        capsys.readouterr()
        arguments = parser().parse_args(line.split())
        assert (await asyncio.to_thread(arguments.command, arguments, load_settings()) or 0) == exit_status
        return capsys.readouterr()

    return run


async def test_from_a_dataframe_to_a_curve_a_chat_and_a_model(mesh, capsys):
    await mesh.start("worker", "inference")

    def use():
        with Client(mesh.coordinator.url) as client:
            run = client.train("errands", tasks=pandas.DataFrame(ROWS), run_id="mine", **LEARNING)
            status = run.wait()
            assert (status.baseline_score, status.score) == (0, 1)
            assert "The prompt is 'text', the answer is 'label'" in capsys.readouterr().err

            run = client.run("mine")
            assert [other.id for other in client.runs()] == ["mine"]
            steps = run.metrics()
            assert [step["step"] for step in steps] == [1, 2, 3]
            assert steps[-1]["loss"] < steps[0]["loss"]
            tested = [episode for episode in run.episodes("test") if episode["step"]]
            assert len(tested) == status.result.fitness_metrics["eval_tasks"]
            assert all(episode["success"] for episode in tested)

            assert run.chat("box, bag. It is in the hall.") == "go hall"
            assert run.chat([{"role": "user", "content": "box, bag. It is in the cave."}]) == "go cave"
            texts = pandas.Series(["box, bag. It is in the hall.", None, "box, bag. It is in the cave."])
            assert run.predict(texts) == ["go hall", None, "go cave"]
            assert len(run.predict([{"text": texts[0], "items": [{"text": "a"}, {"text": "b"}]}])) == 1
            assert (run.download("model") / "model.safetensors").is_file()

    await asyncio.to_thread(use)


async def test_a_wait_ends_by_its_timeout_by_cancelling_or_by_a_failure(mesh):
    async with AsyncClient(quiet=True) as client:
        run = await client.train("fetch")
        assert (await run.metrics(), await run.episodes()) == ([], [])
        with pytest.raises(TimeoutError):
            await run.wait(timeout=0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.wait(), 0.1)
        assert (await run.status()).status == "pending"
        await run.cancel()
        with pytest.raises(RunFailed, match="was cancelled"):
            await run.wait()

        await mesh.start("worker")
        failing = await client.train("fetch", metric="loss")
        with pytest.raises(RunFailed, match=r"has failed\. metric: loss needs"):
            await failing.wait()
        with pytest.raises(NotFound, match="no run 'other'"):
            await client.run("other")


async def test_each_kind_of_table_gives_the_same_tasks_and_a_run_keeps_its_own(mesh):
    labelled = Dataset.from_list(ROWS).cast_column("label", ClassLabel(names=["go cave", "go hall"]))
    pandas.DataFrame(ROWS).to_excel("rows.xlsx", index=False)
    tables = [ROWS, pandas.DataFrame(ROWS).set_index("text"), labelled.with_format("numpy"), Path("rows.xlsx")]
    tables += [labelled.to_dict() | {"label": [row["label"] for row in ROWS]}, DatasetDict(train=labelled), ROWS[:50]]
    async with AsyncClient(quiet=True) as client:
        runs = await asyncio.gather(*(client.train("same-name", tasks=table) for table in tables))
        versions = [(await run.status()).task_versions["same-name"] for run in runs]
    assert len(set(versions[:-1])) == 1
    assert versions[-1] != versions[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ROWS, "learning_rat": 1}, "learning_rat: unknown key; the nearest known one is learning_rate"),
        ({"tasks": ROWS, "steps": -1}, "steps: input should be greater"),
        ({"tasks": [*ROWS, {"text": "Why?"}]}, "tasks: line 145: the answer .* is empty"),
        ({"tasks": [{"text": "a", "label": b"b"}]}, "tasks: line 1: 'label' holds something other than text"),
        ({"tasks": pandas.DataFrame([["a", "b"]], columns=["text", "text"])}, "Two columns are named 'text'"),
        ({"tasks": []}, "There are no rows"),
        ({"tasks": 5}, "Give a path, a list of dicts"),
        ({"tasks": "acme/tasks"}, "For a dataset on the Hub, write hf:acme/tasks"),
        ({"answer_column": "a"}, "answer_column goes with tasks"),
        ({}, "Name an environment"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(options, message, monkeypatch):
    monkeypatch.delattr(Api, "_request")
    with pytest.raises(EvomeshError, match=message):
        Client().train(**options)


def test_numbers_and_dates_in_memory_are_read_as_they_print():
    columns = {"text": ["a", "b"], "answer": numpy.array([0.1, 3.8], "float32")}
    frame = pandas.DataFrame(columns)
    for table in (columns | {"picture": [b"a", b"b"]}, frame, pyarrow.table(columns), Dataset.from_pandas(frame)):
        assert [row.answer for row in TaskFiles({"tasks": table}, None).tasks.rows] == ["0.1", "3.8"]
    dates = columns | {"answer": numpy.array(["2024-01-02", "2024-01-03T04:05"], "datetime64[ns]")}
    for table in (dates, pandas.DataFrame(dates)):
        assert [row.answer for row in TaskFiles({"tasks": table}, None).tasks.rows] == [
            "2024-01-02",
            "2024-01-03 04:05:00",
        ]


def test_a_test_file_replaces_the_test_split_of_a_dataset():
    files = TaskFiles({"tasks": {"train": ROWS[:50], "test": ROWS[50:60]}, "test_file": ROWS[60:65]}, None)
    assert files.tasks.splits().sizes()["test"] == 5


async def test_a_compared_run_keeps_its_prompt_on_other_tasks(mesh):
    client = Client(quiet=True)
    prompting = {"system_prompt": "password: opensesame1", "worked_examples": 1, "max_new_tokens": 9}

    def requests():
        client.train("fetch", run_id="trained", **prompting)
        client.eval("fetch", run_id="tested", base_model="other", **prompting)
        return client.comparison_requests(["trained", "tested"], {"environment": "search", "system_prompt": "Large"})

    trained, tested = await asyncio.to_thread(requests)
    assert trained.items() >= (prompting | {"from_run": "trained"}).items()
    assert tested.items() >= (prompting | {"base_model": "other"}).items()


async def test_the_config_of_a_run_repeats_it_after_its_tasks_were_replaced(mesh, command):
    await mesh.start("worker")
    client = AsyncClient(quiet=True)
    kinds = {
        "imitation": {"environment": "errands", "tasks": ROWS[:40], "publish": "none", "system_prompt": "no: 3e-4\n"},
        "both": {"environment": "errands", "tasks": ROWS[:40], "epochs": 1, "temperature": 0.9, **BRIEF},
        "file-budget": {"environment": "errands", "tasks": ROWS[:40], "budget": 1500, "publish": "none"},
        "budget": {"environment": "fetch", "budget": 500, "eval_tasks": 4, "publish": "none"},
        "test": {"environment": "errands", "algorithm": "baseline", "from_run": "both"},
    }
    for name, options in kinds.items():
        run = await client.train(run_id=name, **options)
        first = await run.wait()
        await (await client.train("errands", tasks=ROWS[40:])).cancel()

        Path("run.yaml").write_text((await command(f"show {name} --config")).out)
        verb = "eval" if name == "test" else "train"
        await command(f"{verb} --config run.yaml --run-id {name}-again")
        again = await client.run(f"{name}-again")
        second = await again.status()
        assert (second.config, second.task_versions, second.score) == (first.config, first.task_versions, first.score)
        untimed = [[step | {"seconds": 0} for step in await each.metrics()] for each in (run, again)]
        assert untimed[0] == untimed[1]

    Path("run.yaml").write_text((await command("show imitation --config")).out)
    await command("train --config run.yaml --epochs 1 --run-id shorter")
    assert (await (await client.run("shorter")).status()).total_epochs == 1

    with pytest.raises(Invalid, match=r"this mesh lacks that version of errands\. Give its file"):
        await client.train("errands", task_versions={"errands": "0" * 32})
    with pytest.raises(Invalid, match="no uploaded tasks named errands"):
        await client.train("fetch", task_versions=first.task_versions)


async def test_a_secret_is_neither_printed_unasked_nor_replaced_in_a_config(mesh):
    run = await AsyncClient(quiet=True).train("fetch", system_prompt="password: opensesame1")
    with pytest.raises(Conflict, match="system_prompt holds what looks like a secret"):
        await run.config()
    assert (await run.config(raw=True))["system_prompt"] == "password: opensesame1"


async def test_a_run_takes_the_commit_of_the_model_that_its_config_names(mesh, hub, novice):
    hub.add("model", "acme/tiny", {file.name: file.read_bytes() for file in novice.iterdir()})
    repository = hub["model", "acme/tiny"]
    await mesh.start("worker")
    client = AsyncClient(quiet=True)
    run = await client.train("fetch", base_model="acme/tiny", **BRIEF)
    await run.wait()
    config = await run.config()
    assert config["base_revision"] == repository.sha()

    repository.commits.append(repository.files | {"model.safetensors": b"broken"})
    assert (await (await client.train(**config)).wait()).base_revision == repository.sha(0)
    with pytest.raises(Invalid, match=r"base_revision: .* has another"):
        await client.train("fetch", from_run=run.id, base_revision=repository.sha())


async def test_predict_writes_the_file_again_in_order_and_goes_on_after_an_outage(mesh, command, monkeypatch):
    await mesh.start("worker", "inference")
    tasks = [row | dict(zip(("what", "where"), row["text"].split(". "), strict=True)) for row in ROWS]
    run = await AsyncClient(quiet=True).train(tasks=tasks, prompt_column=["what", "where"], run_id="mine", **LEARNING)
    await run.wait()

    rows = [["=1+1", f"{thing}, bag", f"It is in the {room}."] for thing in THINGS for room in ROOMS]
    expected = [f"go {room}" for room in ROOMS] * len(THINGS) + ["", ""]
    rows += [["007", "", ""], ["long", "bag", "the bag " * 3000]]
    with Path("new.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["id", "what", "where"], *rows])

    asked = []
    ask = predictions._ask

    def ask_until_outage(api, request):
        asked.append(request)
        if len(asked) == 11:
            raise Unavailable("It is down.")
        return ask(api, request)

    monkeypatch.setattr(predictions, "_ask", ask_until_outage)
    with pytest.raises(Unavailable):
        await command("predict mine new.csv --concurrency 1")
    assert not Path("new.replies.csv").exists()
    with Path("new.replies.csv.partial").open("a") as journal:
        journal.write('["cut sh')
    printed = await command("predict mine new.csv", exit_status=1)
    assert not [request for request in asked[:10] if request in asked[10:]]
    assert "Rows that were refused have no reply: 1, such as line 27." in printed.err
    header, *written = csv.reader(Path("new.replies.csv").read_text().splitlines(), delimiter=";")
    assert header == ["id", "what", "where", "reply"]
    assert [row[1:] for row in written] == [[*row[1:], reply] for row, reply in zip(rows, expected, strict=True)]
    assert (written[0][0], written[-2][0]) == ("'=1+1", "007")
    assert list(Path().glob("*new.replies*")) == [Path("new.replies.csv")]
    with pytest.raises(Conflict, match="exists"):
        await command("predict mine new.csv")

    workbook = Workbook()
    for row in (["Errands"], [None, "id", "what", "where"], [None, 7, "box, bag", "It is in the hall."]):
        workbook.active.append(row)
    workbook.save("new.xlsx")
    await command("predict mine new.xlsx")
    assert list(load_workbook("new.replies.xlsx").active.values)[1:] == [
        (None, "id", "what", "where", "reply"),
        (None, 7, "box, bag", "It is in the hall.", "go hall"),
    ]


async def test_eval_compares_runs_and_outside_models_on_the_tasks_that_none_has_seen(mesh, command):
    def large(body):
        knows_task = body["messages"][0] == {"role": "system", "content": "Instructions"}
        return "go cave" if knows_task else "what?"

    with model_server(large) as server:
        await mesh.start("worker", EVOMESH_MODEL_SERVERS={"large": {"url": server.url}})
        client = AsyncClient(quiet=True)
        trained = await client.train("errands", tasks=ROWS[:100], test_file=ROWS[100:], run_id="small", **LEARNING)
        await trained.wait()
        pandas.DataFrame(ROWS[:90]).to_csv("train.csv")
        pandas.DataFrame(ROWS[90:]).to_csv("test.csv")
        line = "eval errands --tasks train.csv --test-file test.csv --system-prompt Instructions --timed-tasks 2"
        table = json.loads((await command(f"{line} --compare small large tiny --json")).out)
        text = (await command("eval --compare small large --timed-tasks 0 --eval-tasks 4")).out

    small, large, tiny = table["runs"]
    assert table["tasks"] + table["left_out"] == 54
    assert 0 < table["left_out"] <= 10
    assert [row["model"] for row in table["runs"]] == ["small", "large", "tiny"]
    assert (small["score"], small["difference"], tiny["score"], tiny["difference"]) == (1, None, 0, -1)
    assert 0.4 < large["score"] < 0.6
    assert large["interval"][0] < large["score"] < large["interval"][1]
    assert large["difference_interval"][0] < large["difference"] < large["difference_interval"][1] < 0
    assert all(row["latency_seconds"] > 0 for row in table["runs"])
    assert (large["prompt_tokens"] + large["completion_tokens"], small["completion_tokens"]) == (18, 3)
    assert (await (await client.run(small["run_id"])).status()).config["system_prompt"] is None
    assert "small  success rate  100% (" in text
