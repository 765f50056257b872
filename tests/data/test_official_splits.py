"""Several files as one set of tasks: more training files, and official validation and test files."""

import json
from pathlib import Path
from random import Random

import pytest

from evomesh.core.errors import Invalid
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.data.task_files.sources import Source
from evomesh.data.task_files.task_set import TaskSet
from tests.support.commands import evomesh

TRAIN = "text,label\n" + "".join(f"Parcel {number} is late,delay\n" for number in range(200))
TEST = "text,label\nWhere is it?,tracking\nIt broke,damage\n"
VALIDATION = "text,label\nSend it back,refund\n"


def sources(train=TRAIN, **held_out):
    others = [Source(text.encode(), f"{split}.csv", split) for split, text in held_out.items()]
    return [Source(train.encode(), "train.csv"), *others]


def answers_in(tasks, split):
    rows = [tasks.rows[number] for number in tasks.splits().draw(split, 10**6, Random(0))]
    return {row.prompt: row.answer for row in rows}


def task_set(*train, **held_out):
    return read_tasks(sources(*train, **held_out), TaskFileOptions()).task_set()


def test_a_test_file_is_the_whole_test_and_validation_is_drawn_as_without_it():
    alone, _ = task_set()
    tasks, _ = task_set(test=TEST)
    assert answers_in(tasks, "test") == {"Where is it?": "tracking", "It broke": "damage"}
    assert answers_in(tasks, "validation") == answers_in(alone, "validation")
    assert answers_in(tasks, "train") == answers_in(alone, "train") | answers_in(alone, "test")


def test_with_both_files_every_training_row_is_trained_on():
    tasks, _ = task_set(test=TEST, validation=VALIDATION)
    assert tasks.splits().sizes() == {"train": 200, "validation": 1, "test": 2}


def test_a_validation_file_alone_leaves_the_test_as_it_was():
    tasks, _ = task_set(validation=VALIDATION)
    assert answers_in(tasks, "validation") == {"Send it back": "refund"}
    assert answers_in(tasks, "test") == answers_in(task_set()[0], "test")


@pytest.mark.parametrize("copy", ["It broke", "it  BROKE!"])
def test_a_copy_of_a_held_out_task_is_taken_out_with_its_answer(copy):
    train = f"{TRAIN}{copy},delay\nSend it back,delay\n"
    tasks, notes = task_set(train, validation=f"{VALIDATION}{copy},refund\n", test=TEST)
    assert answers_in(tasks, "test") == {"Where is it?": "tracking", "It broke": "damage"}
    assert answers_in(tasks, "validation") == {"Send it back": "refund"}
    assert len(answers_in(tasks, "train")) == 200
    assert notes[-3:] == [
        "Training rows that are also test tasks are taken out of training: 1.",
        "Training rows that are also validation tasks are taken out of training: 1.",
        "Validation rows that are also test tasks are taken out of validation: 1.",
    ]


def test_a_split_column_keeps_training_answers_out_of_the_test_too():
    tasks, _ = task_set("q,a,split\nx,up,train\ny,in,train\nx,down,test")
    assert answers_in(tasks, "test") == {"x": "down"}


def test_repeats_in_a_test_file_count_once_and_add_no_answer():
    tasks, notes = task_set(test=f"{TEST}It broke,delay\nwhere is it,tracking\n")
    assert answers_in(tasks, "test") == {"Where is it?": "tracking", "It broke": "damage"}
    assert "of which the first counts: 1, such as 'It broke'" in notes[-2]
    assert notes[-1].endswith("count once: 1.")


def test_files_of_different_formats_share_a_scorer():
    parsed = read_tasks(sources("q,a\nx,1\ny,2", test='{"Q": "z", "A": "none"}'), TaskFileOptions())
    assert parsed.scorer == "exact"
    assert [(row.prompt, row.split) for row in parsed.rows] == [("x", None), ("y", None), ("z", "test")]


def test_two_files_of_one_name_are_both_read():
    files = [Source(b"q,a\nx,up", "part.csv"), Source(b"q,a\ny,down", "part.csv")]
    assert [row.prompt for row in read_tasks(files, TaskFileOptions()).rows] == ["x", "y"]


@pytest.mark.parametrize(
    ("test", "complaint"),
    [
        (f"{TEST}Why?,\n", "^test.csv: line 4: the answer"),
        ("text,label\n", "^test.csv: The file has no tasks"),
        ("text,kind\nWhy?,other", "^test.csv: No column holds the answer"),
        ("question,label\nWhy?,other", "^train.csv: There is no column 'question', which another file has"),
    ],
)
def test_an_error_names_its_file(test, complaint):
    with pytest.raises(Invalid, match=complaint):
        task_set(test=test)


def test_an_agents_rows_take_official_splits():
    files = sources("city,size\nOslo,1\nRome,2\nBern,3", test="city,size\nRome,2")
    tasks, notes = read_agent_tasks(files, TaskFileOptions()).task_set()
    assert [json.loads(prompt)["city"] for prompt in answers_in(tasks, "test")] == ["Rome"]
    assert notes[-1].endswith("taken out of training: 1.")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "eval", "demo"])
def test_a_command_reads_every_file(tmp_path, command):
    flags = []
    files = [("--tasks", TRAIN), ("--tasks", "text,label\nHello,other"), ("--test-file", TEST)]
    for number, (flag, text) in enumerate([*files, ("--validation-file", VALIDATION)]):
        path = tmp_path / f"{number}.csv"
        path.write_text(text)
        flags += [flag, path]
    done = evomesh(command, *flags, "--dry-run")
    assert len(done.stdout.splitlines()) == 204
    assert "201 for training, 1 for validation and 2 for the test" in done.stderr


def test_a_test_file_needs_tasks():
    assert "--test-file goes with --tasks" in evomesh("train", "fetch", "--test-file", "test.csv").stderr


async def test_an_upload_takes_the_files_as_parts(mesh):
    await mesh.start("coordinator")
    http = mesh.coordinator.http
    parts = {"test_file": ("b.csv", TEST), "tasks": ("a.csv", TRAIN), "validation_file": ("c.csv", VALIDATION)}
    stored = await http.put("/agentgym/tasks/parcels", files=parts)
    assert stored.json()["sizes"] == {"train": 200, "validation": 1, "test": 2}

    for request, complaint in [
        ({"files": parts | {"test_file": ("b.csv", f"{TEST}Why?,")}}, "b.csv: line 4"),
        ({"files": {"test_file": parts["test_file"]}}, "tasks: "),
        ({"files": parts, "data": {"scorer": "exact"}}, "Options go in the query"),
        ({"content": TRAIN, "headers": {"Content-Type": "multipart/form-data"}}, "can't be read"),
        ({"content": TRAIN, "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, "can't be read"),
    ]:
        refused = await http.put("/agentgym/tasks/parcels", **request)
        assert refused.status_code == 422
        assert complaint in refused.json()["detail"]


async def test_train_uploads_the_test_file_under_the_first_files_name(mesh, novice):
    mesh.settings |= {"EVOMESH_MODEL_ALIASES": {"tiny": novice}}
    await mesh.start("coordinator")
    Path("parcels.csv").write_text(TRAIN)
    Path("held.csv").write_text(TEST)
    await mesh.command("train", "--test-file", "held.csv", "--tasks", "parcels.csv", "--base-model", "tiny", "--detach")
    stored = await mesh.coordinator.http.get("/internal/tasks/parcels")
    assert answers_in(TaskSet.unpack(stored.content), "test") == {"Where is it?": "tracking", "It broke": "damage"}
