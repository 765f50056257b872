"""Reading a file's prompts as a run's tasks had them, and writing the file again."""

import csv
import io
import json
from pathlib import Path

import pandas
import pytest
from openpyxl import load_workbook

from evomesh.contracts.environments import TaskForm
from evomesh.core.errors import Invalid
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.prompts import read_prompts
from evomesh.data.task_files.reading import read_tasks
from evomesh.data.task_files.writing import TableWriter

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
REPLIES = ["=cmd|' /C calc'!A0", "-5", "007", "naïve\x1b\nreply"]


def trained_on(text, **options):
    tasks, _ = read_tasks(text.encode(), TaskFileOptions(**options)).task_set()
    return tasks, TaskForm(prompt_form=tasks.prompt_form, json_schema=tasks.json_schema)


@pytest.mark.parametrize(
    ("header", "cells", "answer", "options"),
    [
        ("text", "Hi", "a", {}),
        ("Customer message", "Hi", "a", {"prompt_column": ["Customer message"]}),
        ("system,context,question", "Be brief.,A passage.,Why?", "a", {}),
        ("subject,body,other", "Bill,It is late.,x", "a", {"prompt_column": ["body", "subject"]}),
        ("question,a,b", "Which?,up,down", "B", {}),
        ("question,option1,option2", "Which?,up,down", "down", {}),
        ("question,options", "Which?,cheap", "a", {"choices_column": ["none"]}),
        ("question,a,b,c", "Sum?,1,2,3", "6000", {}),
        ("text", "One", '"{""n"": 1}"', {"json_schema": SCHEMA}),
        ("text,schema", 'One,"{""type"": ""object""}"', '"{""n"": 1}"', {}),
    ],
)
def test_a_row_without_its_answer_gets_the_prompt_that_it_had_as_a_task(header, cells, answer, options):
    tasks, form = trained_on(f"{header},answer\n{cells},{answer}", **options)
    for text in (f"{header}\n{cells}", f"{header},answer\n{cells},{answer}"):
        (row,) = read_prompts(text.encode(), TaskFileOptions(), form).rows.values()
        assert (row.messages, row.json_schema) == (tasks.rows[0].messages, tasks.task(0).data.get("json_schema"))


def prompts_of(text, form, **options):
    return [row.prompt for row in read_prompts(text.encode(), TaskFileOptions(**options), form).rows.values()]


def test_no_other_column_gets_into_a_prompt_and_least_of_all_the_answer():
    _, form = trained_on("question,text\nWhy?,gold", answer_column="text")
    assert prompts_of("question,text,context,system,split\nWhy?,gold,note,Be brief.,unlabeled", form) == ["Why?"]
    assert prompts_of("prompt,context\nWhy?,note", form) == ["Why?"]
    assert prompts_of("Their words\nWell, why?", form, prompt_column=["Their words"]) == ["Well, why?"]


def test_the_system_message_of_all_tasks_is_added_and_another_missing_part_is_refused():
    conversation = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    for text in ("system,text,answer\nBe brief.,Hi,a", json.dumps({"messages": conversation, "answer": "a"})):
        assert prompts_of("text\nHi", trained_on(text)[1]) == [conversation]

    _, form = trained_on("system,text,answer\nBe brief.,Hi,a\nBe kind.,Ho,b")
    with pytest.raises(Invalid, match="also had 'system', which this file lacks"):
        prompts_of("text\nHi", form)
    assert prompts_of("text\nHi", form, prompt_column=["text"]) == ["Hi"]
    with pytest.raises(Invalid, match=r"made of 'context', 'question'.* no column 'context'"):
        prompts_of("id,question\n1,Why?", trained_on("context,question,answer\nA passage.,Why?,a")[1])


def written(data, name, replies=REPLIES, column="reply"):
    prompts = read_prompts(data, TaskFileOptions(), TaskForm())
    writer = TableWriter(data, prompts.options, column, Path(name))
    return writer.with_replies(dict(zip(prompts.rows, replies, strict=True)))


def test_a_csv_keeps_every_cell_and_runs_no_formula():
    data = b',text,note,note\n1,@you hi,a,b\n2,"two\nlines",,\n\n3,+3,c\n4,four,d,e\n'
    content = written(data, "out.csv")
    assert content.startswith(b"\xef\xbb\xbf")
    assert list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))) == [
        ["", "text", "note", "note", "reply"],
        ["1", "'@you hi", "a", "b", f"'{REPLIES[0]}"],
        ["2", "two\nlines", "", "", "-5"],
        ["", "", "", "", ""],
        ["3", "+3", "c", "", "007"],
        ["4", "four", "d", "e", REPLIES[3]],
    ]


def test_a_workbook_holds_each_reply_as_its_exact_text():
    content = written(b"text\n=a\nb\nc\nd", "out.xlsx")
    cells = [cell for row in load_workbook(io.BytesIO(content)).active for cell in row]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [row.answer for row in read_tasks(content, TaskFileOptions(answer_column="reply")).rows] == REPLIES


def test_json_and_parquet_keep_their_values_and_types():
    rows = [{"text": "Hi", "meta": {"id": 7}}, {"text": "", "meta": {"id": 8}}]
    data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    expected = [rows[0] | {"reply": "=a"}, rows[1] | {"reply": None}]
    assert json.loads(written(data, "out.json", ["=a", None])) == expected
    assert [json.loads(line) for line in written(data, "out.jsonl", ["=a", None]).splitlines()] == expected

    frame = pandas.DataFrame({"text": ["Hi"], "when": pandas.to_datetime(["2024-03-05"])})
    again = pandas.read_parquet(io.BytesIO(written(frame.to_parquet(), "out.parquet", ["a"])))
    pandas.testing.assert_frame_equal(again, frame.assign(reply="a"))


def test_columns_without_a_name_of_their_own_are_kept_as_json():
    assert json.loads(written(b"text,n,n,\nHi,1,2,3", "out.jsonl", ["a"])) == {
        "text": "Hi",
        "n": "1",
        "n_3": "2",
        "_4": "3",
        "reply": "a",
    }


def test_what_cannot_be_written_is_refused_before_any_reply():
    data = b'{"text": "a", "id": 1}\n{"text": "b", "id": 99999999999999999999999}'
    with pytest.raises(Invalid, match="don't fit a Parquet file"):
        TableWriter(data, read_prompts(data, TaskFileOptions(), TaskForm()).options, "reply", Path("out.parquet"))


def test_a_column_is_never_overwritten():
    with pytest.raises(Invalid, match="has a column 'reply' already"):
        written(b"text,Reply\nHi,x", "out.csv", ["a"])
    with pytest.raises(Invalid, match="must end in one of"):
        written(b"text\nHi", "out.xls", ["a"])
