"""Reading other programs' rows, however their file was saved."""

import codecs
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomesh.core.errors import Invalid
from evomesh.data.formats import json_rows
from evomesh.data.trajectories.export_forms import encode, rows_in
from tests.support.episodes import YOUTU, calling, chat, jsonl, read, tool

ROWS = [*YOUTU, chat("a\u2028b", "c\\n", reward=0.1 + 0.2)]
TEXT = jsonl(ROWS).decode()
GOOD = jsonl([chat("q", "a")])
SAVED = {
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    **{name: TEXT.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + TEXT.replace("\n", "\n\t\n")).encode(),
    "no last newline": TEXT.strip().encode(),
    "joined files": b"".join(codecs.BOM_UTF8 + jsonl([row]) for row in ROWS),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2, sort_keys=True).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "wrapped": json.dumps({"version": 1, "data": ROWS}).encode(),
    "nulls for what is missing": jsonl([dict.fromkeys(("error", "tools", "reward", "messages")) | row for row in ROWS]),
    "lists as strings": jsonl(
        [{key: json.dumps(item) if isinstance(item, list) else item for key, item in row.items()} for row in ROWS]
    ),
    "pasted": f"// three rows\n```json\n{TEXT}# the end\n```".encode(),
    "numbers as pandas leaves them": TEXT.replace('"task_id": 7', '"task_id": 7.0').replace("30.0", '"30"').encode(),
    "gzip": gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(name):
    assert read(SAVED[name]) == read(TEXT.encode())


@given(chunk=st.integers(1, 40))
def test_a_row_may_be_cut_anywhere_by_the_end_of_a_chunk(chunk):
    whole = read(TEXT.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_SIZE", chunk)
        for name in ("indented array", "array", "pasted"):
            assert read(SAVED[name]) == whole


def test_youtu_rows_and_plain_messages_get_one_shape():
    solved, failed, plain = read(TEXT.encode(), run_id="theirs", split="test")
    assert solved.task_id == "7"
    assert solved.task == {"query": "Höhe des Säntis?"}
    assert solved.metadata == {"trace_id": "t-1"}
    assert solved.system_prompt == "Use the atlas."
    assert solved.prompt_length == 2
    assert solved.reply_indices() == [2, 4]
    assert solved.messages[2] == calling("atlas", {"peak": "Säntis"}, reasoning_content="The atlas knows.")
    assert failed.messages == [{"role": "user", "content": "富士山は?"}]
    assert failed.error == "Timed out."
    assert failed.ending == "error"
    assert plain.final_output == "c\\n"
    assert plain.reward == 0.1 + 0.2
    assert plain.run_id == "theirs"
    assert plain.split == "test"


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_our_own_rows_come_back_as_they_went(format):
    ours = read(jsonl([*ROWS, chat("x", "y", started_at="2026-01-02T03:04:05+01:00", sampled_ids=[[1]], step=3)]))
    assert read(b"".join(encode(rows_in("rows", ours), "rows", format)), split="test") == ours


@pytest.mark.parametrize("labels", [{}, {"run_id": "x", "split": "train"}])
def test_an_id_depends_on_the_row_alone_and_stays_as_it_was_released(labels):
    [trajectory] = read(GOOD, **labels)
    assert str(trajectory.id) == "a40de858-5bce-5af9-8475-41a9b057eb86"


def test_what_another_program_means_by_our_names_is_kept_apart():
    same = "1d6f0c1e-52b7-4c1a-9a53-0f4b7c2e8d90"
    first, second = read(jsonl([chat("q", answer, id=same, step="final", task="sums", split="Dev") for answer in "ab"]))
    assert first.id != second.id
    assert first.task_id == second.task_id
    assert first.split == "validation"
    assert first.metadata == {"source_id": same, "step": "final", "task": "sums"}


def test_a_split_is_found_wherever_it_is_said():
    row = chat("q", "a")
    wrappers = (
        {"test": [row], "train_sft": [row]},
        {"split": "dev", "data": [row]},
        row | {"metadata": {"split": "test"}},
    )
    assert [trajectory.split for trajectory in read(jsonl(wrappers))] == ["test", "train", "validation", "test"]


def test_other_layouts_give_the_same_conversation():
    user, reply = chat("q", "a")["messages"]
    rows = [user, reply], {"query": "q", "final_output": "a"}, {"query": "q", "messages": [reply]}
    assert [trajectory.messages for trajectory in read(jsonl(rows))] == [[user, reply]] * 3
    older = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    [greeted] = read(jsonl([{"messages": [reply, user, older], "functions": [tool("f")["function"]]}]))
    assert greeted.prompt_length == 2
    assert greeted.tools == [tool("f")]
    assert greeted.messages[2]["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {}}}]


def test_a_malformed_call_is_kept_as_the_model_wrote_it_and_flat_tools_are_wrapped():
    flat = {"type": "function", **tool("f", x="string")["function"]}
    messages = [{"role": "user", "content": "q"}, calling("f", '{"x": '), calling("f", "")]
    [trajectory] = read(jsonl([{"messages": messages, "tools": [flat]}]))
    assert trajectory.messages[1:] == [calling("f", '{"x": '), calling("f", {})]
    assert trajectory.tools == [tool("f", x="string")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD + b"\n" + GOOD[:-9] + b"\n" + GOOD, "line 3: not JSON"),
        (GOOD + b'{"messages": [\n' + GOOD, "line 2: not JSON"),
        (GOOD + b'{"text": "hello"}\n', "line 2: messages: required.*has text"),
        (GOOD + b'"hello"\n', "line 2: a row must be a JSON object"),
        (b'[\n{"messages": [{"content": "q"}]}]', "line 2: messages.0.role: required"),
        (GOOD + jsonl([chat("q", "a", reward="good")]), "line 2: reward: "),
        (jsonl([chat("q", "a", split="hidden")]), "line 1: split: "),
        (GOOD + jsonl([chat("é", "a")]).decode().encode("cp1252"), "line 2: the text is not UTF-8"),
        (b"[" + GOOD + b"," + GOOD, "line 1: the array .* never ends"),
        (GOOD[:-2] + b', "x": ' + b"[" * 400 + b"]" * 400 + b"}", "line 1: .*nested too deeply"),
        (gzip.compress(GOOD)[:-9], "gzip file is cut short"),
        (b"PAR1 and no more", "Parquet file is cut short"),
        (b"PK\3\4", "zip archive"),
        (b"\n", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line_and_cause(data, message):
    with pytest.raises(Invalid, match=message):
        read(data)
