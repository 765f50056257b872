"""Task files whose replies must fit a JSON Schema."""

import csv
import gzip
import io
import json
import socket
from pathlib import Path

import pytest

from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.data.task_files import schemas
from evomesh.data.task_files.for_agents import read_agent_tasks
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.data.task_files.schemas import read_schema_file
from evomesh.data.task_files.task_set import TaskSet
from evomesh.scorers import as_reply
from tests.support.browser import chromium, region, shows

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
WORDS = {"type": "array", "items": {"type": "string"}}


def people(count=3, **more):
    return [{"prompt": f"Zoë is {n}.", "answer": {"age": n, "name": "Zoë"}, **more} for n in range(count)]


def as_jsonl(rows):
    return "\n".join(map(json.dumps, rows)).encode()


def as_csv(rows, write=json.dumps):
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(rows[0])
    writer.writerows([value if isinstance(value, str) else write(value) for value in row.values()] for row in rows)
    return file.getvalue().encode()


def parse(rows, **options):
    return read_tasks(rows if isinstance(rows, bytes) else as_jsonl(rows), TaskFileOptions(**options))


def target(answer, schema):
    (row,) = parse([{"prompt": "Go.", "answer": answer}], json_schema=schema).rows
    return as_reply(row.answer)


def conversations():
    rows = []
    for row in people():
        reply = f"<think>Easy.</think>```json\n{json.dumps(row['answer'], indent=2)}\n```"
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": reply}]
        rows.append({"messages": messages, "schema": json.dumps(PERSON)})
    return rows


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(as_jsonl(people(schema=PERSON)), id="objects"),
        pytest.param(as_csv(people(JSON_Schema=PERSON)), id="csv"),
        pytest.param(as_csv(people(schema=PERSON), write=repr), id="pandas"),
        pytest.param(as_jsonl(conversations()), id="conversations"),
        pytest.param(
            as_jsonl(people(response_format={"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}})),
            id="openai",
        ),
    ],
)
def test_a_column_of_schemas_is_found(data):
    parsed = parse(data)
    assert parsed.scorer == "json"
    assert [row.json_schema for row in parsed.rows] == [PERSON] * 3
    assert as_reply(parsed.rows[2].answer) == '{"name": "Zoë", "age": 2}'
    assert "Not used" not in " ".join(parsed.notes)


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ("CREATE TABLE people (name TEXT)", "SELECT name FROM people"),
        ("CREATE TABLE people (name TEXT)", {"sql": "SELECT name FROM people"}),
        ({"people": ["name", "age"]}, {"name": "Zoë"}),
        ({"name": "string", "type": "string"}, {"name": "Zoë", "type": "guest"}),
        (PERSON, "db.people.find()"),
        (PERSON, {"find": "people"}),
        (["name", "age"], ["name"]),
        (7, "seven"),
    ],
)
def test_a_column_named_schema_that_describes_something_else_is_left_alone(schema, answer):
    rows = people(schema=schema, answer=answer)
    tasks, notes = parse(rows).task_set()
    assert not tasks.has_schemas
    assert tasks.scorer == "exact"
    assert tasks.pack() == parse(people(answer=answer)).task_set()[0].pack()
    assert "Not used: 'schema'" in " ".join(notes)


@pytest.mark.parametrize(
    "options",
    [{"schema_column": "none"}, {"scorer": "exact"}, {"scorer": "mine"}, {"prompt_column": ["schema", "prompt"]}],
)
def test_flags_that_leave_a_column_of_schemas_alone(options):
    assert not parse(people(schema=PERSON), **options).task_set()[0].has_schemas


def test_a_named_column_is_used_with_any_scorer_and_a_plug_in_still_gets_it():
    tasks, _ = parse(people(form=PERSON), schema_column="form", scorer="mine").task_set()
    assert tasks.task(0).data["json_schema"] == PERSON
    assert tasks.task(0).data["form"] == PERSON


def test_json_answers_without_a_schema_are_compared_whole_unless_json_is_named():
    parsed = parse(people())
    assert parsed.scorer == "exact"
    assert "--scorer json" in " ".join(parsed.notes)
    assert parse(people(answer=["a", "b"]), scorer="json").rows[0].answer == '["a", "b"]'
    with pytest.raises(Invalid, match="line 1: the answer 'Zoë' is no JSON"):
        parse(people(answer="Zoë"), scorer="json")


def test_tasks_without_schemas_are_stored_without_the_field_and_keep_their_ids():
    tasks, _ = parse(people()).task_set()
    assert b"schema" not in gzip.decompress(tasks.pack()[1])
    assert tasks.task(0).id == digest("Zoë is 0.")
    assert tasks.task(0).data.keys() == {"prompt", "answer"}


def test_the_schema_of_a_whole_file_is_stored_once_and_in_its_order():
    _, packed = parse(people(), json_schema=PERSON).task_set()[0].pack()
    assert gzip.decompress(packed).count(b"properties") == 1
    assert json.dumps(TaskSet.unpack(packed).task(1).data["json_schema"]) == json.dumps(PERSON)


def test_one_prompt_with_two_schemas_is_two_tasks_of_one_split():
    rows = people(20, schema=PERSON) + people(20, schema=WORDS, answer=["Zoë"])
    tasks, _ = parse(rows).task_set()
    assert len({tasks.task(index).id for index in range(40)}) == 40
    held_out = tasks.splits().draw("test", 40, None)
    assert {index + 20 for index in held_out if index < 20} == {index for index in held_out if index >= 20}


def test_rows_without_a_schema_are_counted():
    rows = people(schema=PERSON)
    del rows[1]["schema"]
    tasks, notes = parse(rows).task_set()
    assert [tasks.task(index).data["json_schema"] for index in range(3)] == [PERSON, None, PERSON]
    assert "Warning: rows without a schema are sampled freely: 1, such as line 2." in notes


def test_a_row_whose_schema_allows_anything_gets_a_warning():
    rows = people(schema=PERSON)
    rows[2]["schema"] = {"Person": PERSON}
    (warning,) = [note for note in parse(rows).notes if note.startswith("Warning")]
    assert "allow any JSON" in warning
    assert warning.endswith("1, such as line 3.")


REVERSED = {"age": 3.0, "name": "Zoë"}
IN_ORDER = '{"name": "Zoë", "age": 3}'


@pytest.mark.parametrize(
    ("schema", "answer", "expected"),
    [
        (PERSON, {"z": 1.0, **REVERSED}, '{"name": "Zoë", "age": 3, "z": 1.0}'),
        ({"type": "object", "required": ["b", "a"]}, {"c": 1, "a": 2, "b": 3}, '{"b": 3, "a": 2, "c": 1}'),
        ({"type": "array", "items": {"$ref": "#/$defs/p"}, "$defs": {"p": PERSON}}, [REVERSED], f"[{IN_ORDER}]"),
        ({"prefixItems": [True, PERSON]}, [1, REVERSED], f"[1, {IN_ORDER}]"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [PERSON]}, [REVERSED], f"[{IN_ORDER}]"),
        ({"anyOf": [{"properties": {"age": {"type": "null"}}}, PERSON]}, REVERSED, IN_ORDER),
        (
            {"allOf": [{"properties": {"name": {}}}], "properties": {"age": PERSON["properties"]["age"]}},
            REVERSED,
            IN_ORDER,
        ),
        ({"type": "object", "additionalProperties": PERSON}, {"k": REVERSED}, f'{{"k": {IN_ORDER}}}'),
        (
            {"properties": {"a": {}, "b": {"$ref": "#"}}},
            {"b": {"b": {}, "a": 2}, "a": 1},
            '{"a": 1, "b": {"a": 2, "b": {}}}',
        ),
        ({"enum": [{"name": "Zoë", "age": 3}]}, REVERSED, IN_ORDER),
        ({"additionalProperties": False, "allOf": [{"properties": {"age": {}}}], **PERSON}, REVERSED, IN_ORDER),
        (WORDS, ["a", "b"], '["a", "b"]'),
        (WORDS, [], "[]"),
        ({"properties": {"text": WORDS}}, {"text": ["a"]}, '{"text": ["a"]}'),
        ({"type": "array"}, [{"role": "admin"}], '[{"role": "admin"}]'),
        ({"enum": ["yes", "no"]}, "yes", '"yes"'),
        ({"type": "string"}, "7", '"7"'),
        ({"type": "integer"}, 7, "7"),
        ({"type": "string", "pattern": r"^\p{Lu}"}, "Éva", '"Éva"'),
    ],
)
def test_an_answer_is_written_as_sampling_would_write_it(schema, answer, expected):
    assert target(answer, schema) == expected


def test_a_list_that_does_not_fit_may_hold_several_right_answers():
    (row,) = parse(people(1, answer=[REVERSED, {"name": "Zoe", "age": 3}]), json_schema=PERSON).rows
    assert list(map(as_reply, row.answer)) == [IN_ORDER, '{"name": "Zoe", "age": 3}']


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": {"name": "Zoë", "age": "3"}}, r"does not fit the schema at \$.age: '3' is not of type 'integer'"),
        ({"answer": {"name": "Zoë", "age": True}}, r"at \$.age: True is not of type 'integer'"),
        ({"answer": {"name": "Zoë"}}, "'age' is a required property"),
        ({"answer": '{"name": "Zoë"'}, "is no JSON"),
        ({"schema": {"properties": {"name": {"format": "date"}}}}, "'Zoë' is not a 'date'"),
        ({"schema": {"properties": {"name": {"type": "str"}}}}, r"not valid at \$.properties.name.type: 'str'"),
        ({"schema": json.dumps(PERSON)[:-9]}, "must be a JSON object"),
    ],
)
def test_a_row_with_a_mistake_is_refused_by_its_line(changes, message):
    rows = people(schema=PERSON)
    rows[1] |= changes
    with pytest.raises(Invalid, match=f"line 2: .*{message}.*--schema-column none"):
        parse(rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        ("[]", "must be a JSON object"),
        ('{"name": "string"}', "is no JSON Schema"),
        ('{"type": "object", "required": "name"}', r"not valid at \$.required"),
        ('{"type": "object", "$schema": 7}', r"not valid at \$.\$schema"),
        ('{"type": "object", "$schema": "http://json-schema.org/draft-03/schema#"}', "draft 3"),
        ('{"properties": {"a": {"pattern": "("}}}', "no regular expression"),
        ('{"properties": {"a": {"$ref": "#/$defs/b"}}}', "'#/.defs/b', which is not in it"),
        ('{"$ref": "#/parts/a", "parts": {"a": {"type": 7}}}', "not valid"),
        ('{"type": "object", "$schema": "http://["}', "can't be applied"),
        pytest.param(" " * 10**6 + "{}", "over the limit", id="large"),
    ],
)
def test_a_bad_schema_file_is_refused(text, message):
    with pytest.raises(Invalid, match=message):
        read_schema_file(text.encode())


def test_a_schema_that_never_finishes_is_refused():
    schema = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    for _ in range(5):  # the depth at which the stack runs out decides which error the library raises
        schema = {"allOf": [schema]}
        with pytest.raises(Invalid, match="refers to itself"):
            target({}, schema)
    with pytest.raises(Invalid, match="took over 1 s"):
        target("a" * 60 + "!", {"type": "string", "pattern": "^(a|aa)+$"})


def test_a_reference_is_never_fetched():
    file = Path("person.json").resolve()
    file.write_text(json.dumps(PERSON))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/person.json"
        for schema in (
            {"$ref": url},
            {"$ref": file.as_uri()},
            {"$id": url, "properties": {"unused": {"$ref": "other.json"}}},
            {"properties": {"unused": {"$ref": "#/parts/a"}}, "parts": {"a": {"$ref": url}}},
        ):
            with pytest.raises(Invalid, match="Nothing is fetched"):
                target(REVERSED, schema)
        assert target(REVERSED, PERSON | {"$schema": url}) == IN_ORDER
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_flags_that_do_not_go_with_a_schema():
    data = as_jsonl(people(form=PERSON))
    with pytest.raises(Invalid, match="not both"):
        parse(data, json_schema=PERSON, schema_column="form")
    with pytest.raises(Invalid, match="--corpus"):
        read_tasks(data, TaskFileOptions(json_schema=PERSON), searched=True)
    with pytest.raises(Invalid, match="takes no schema"):
        read_agent_tasks(data, TaskFileOptions(json_schema=PERSON, scorer="none"))


def test_the_base_install_leaves_the_check_to_the_upload(monkeypatch):
    monkeypatch.setattr(schemas, "find_spec", lambda name: None)
    parsed = parse(people(schema=PERSON))
    assert parsed.rows[0].json_schema == PERSON
    assert "not checked here" in " ".join(parsed.notes)


async def test_a_schema_is_uploaded_by_the_command_and_over_http(mesh):
    await mesh.start("coordinator")
    http = mesh.coordinator.http
    Path("people.csv").write_bytes(as_csv(people(30)))
    Path("person.json").write_text(json.dumps(PERSON), encoding="utf-16")
    await mesh.command("train", "--tasks", "people.csv", "--schema", "person.json", "--detach")
    stored = (await http.get("/internal/tasks/people")).content
    assert TaskSet.unpack(stored).json_schema == PERSON
    assert TaskSet.unpack(stored).scorer == "json"

    tasks = ("tasks", ("people.csv", as_csv(people(30))))
    schema = ("schema", ("person.json", json.dumps(PERSON)))
    (await http.put("/agentgym/tasks/again", files=[schema, tasks])).raise_for_status()
    assert (await http.get("/internal/tasks/again")).content == stored

    for request, message in (
        ({"files": [tasks, ("schema", ("bad.json", '{"type": 7}'))]}, "bad.json: the schema is not valid"),
        ({"files": [tasks, ("schema", ("words.json", json.dumps(WORDS)))]}, "people.csv: line 2: the answer does not"),
        ({"files": [tasks, schema, schema]}, "send one file"),
        ({"files": [tasks], "params": {"schema": "{}"}}, "not in the query"),
    ):
        refused = await http.put("/agentgym/tasks/bad", **request)
        assert refused.status_code == 422
        assert message in refused.json()["detail"]


async def test_the_dashboards_form_sends_a_schema(mesh):
    await mesh.start("coordinator", "controller")
    Path("people.csv").write_bytes(as_csv(people(30)))
    Path("person.json").write_text(json.dumps(PERSON))
    async with chromium(mesh.coordinator.url) as page:
        await page.goto("/#/start")
        await page.get_by_text("JSON replies").click()
        await page.get_by_label("JSON Schema").set_input_files(Path("person.json").resolve())
        await page.get_by_label("file", exact=True).set_input_files(Path("people.csv").resolve())
        await shows(region(page, "Your own tasks"), "stored as people", "must fit the schema", "scorer is json")
