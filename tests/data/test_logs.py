"""Logs in other programs' forms give the conversation that they hold, or are refused."""

import io
import json

import pyarrow.parquet
import pytest

from evomesh.core.errors import Invalid
from evomesh.data.task_files.held_out_prompts import HeldOutPrompts
from evomesh.data.task_files.task_set import TaskRow, TaskSet
from evomesh.data.trajectories.export_forms import rows_in
from tests.support.episodes import chat, jsonl, read

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Rain in Oslo?"}
FUNCTION = {"name": "rain", "arguments": {"city": "Oslo"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": "4 mm", "tool_call_id": "c"}
REPLY = {"role": "assistant", "content": "Yes."}
WORSE = {"role": "assistant", "content": "Ask later."}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FLAT_TOOL = {"name": "rain", "parameters": PARAMETERS}


def only(row, **options):
    (trajectory,) = read(jsonl([row]), **options)
    return trajectory


def as_exported(trajectory):
    (row,) = rows_in("sft", [trajectory])
    return row["messages"], json.loads(row["tools"])


def parts(role, *items):
    return {"role": role, "parts": [{"type": "text", "content": it} if isinstance(it, str) else it for it in items]}


def span(start, inputs, output, trace="t", operation="chat"):
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.system_instructions": json.dumps(parts("", "Be brief.")["parts"]),
        "gen_ai.tool.definitions": json.dumps([FLAT_TOOL]),
        "gen_ai.input.messages": json.dumps(inputs),
        "gen_ai.output.messages": json.dumps([output]),
    }
    typed = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    return {"traceId": trace, "name": "chat", "startTimeUnixNano": str(start), "attributes": typed}


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


ASKED = parts("user", USER["content"])
CALLED = parts("assistant", {"type": "tool_call", "id": "c"} | FUNCTION)
HISTORY = [ASKED, CALLED, parts("tool", {"type": "tool_call_response", "id": "c", "response": "4 mm"})]
WITH_A_CALL = {
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "rain", "input_schema": PARAMETERS}],
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "rain", "input": {"city": "Oslo"}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "4 mm"}]}],
            },
            {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
        ],
    },
    "responses": {
        "request": {"instructions": "Be brief.", "input": USER["content"], "tools": [FLAT_TOOL]},
        "response": {
            "output": [
                {"type": "function_call", "call_id": "c", "name": "rain", "arguments": '{"city": "Oslo"}'},
                {"type": "function_call_output", "call_id": "c", "output": "4 mm"},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
            ]
        },
    },
    "sharegpt": {
        "system": "Be brief.",
        "tools": json.dumps([FLAT_TOOL]),
        "conversations": [
            {"from": "human", "value": USER["content"]},
            {"from": "function_call", "value": json.dumps({"id": "c"} | FUNCTION)},
            {"from": "observation", "value": "4 mm", "tool_call_id": "c"},
            {"from": "gpt", "value": "Yes."},
        ],
    },
    "spans, out of order": otlp(
        span(10, HISTORY, parts("assistant", "Yes.")),
        {"name": "GET /", "attributes": [{"key": "status", "value": {"intValue": "200"}}]},
        span(1, [ASKED], parts("assistant", "Yes."), operation="invoke_agent"),
        span(9, [ASKED], CALLED),
    ),
}


@pytest.mark.parametrize("name", WITH_A_CALL)
def test_a_system_prompt_a_call_and_its_result_are_kept(name):
    trajectory = only(WITH_A_CALL[name])
    assert as_exported(trajectory) == (
        [SYSTEM, USER, CALL, RESULT, REPLY],
        [{"type": "function", "function": FLAT_TOOL}],
    )
    assert trajectory.reply_indices() == [2, 4]


def test_each_trace_is_a_conversation_and_a_lone_span_trains_only_its_own_reply():
    first, second = read(jsonl([otlp(span(1, [ASKED], CALLED), span(2, HISTORY, parts("assistant", "Yes."), "u"))]))
    assert (first.reply_indices(), second.reply_indices()) == ([2], [4])
    thought = parts("assistant", {"type": "reasoning", "content": "Hm."}, "Yes.")
    attributes = {"gen_ai.input.messages": [ASKED], "gen_ai.output.messages": [thought]}
    printed = only({"name": "chat", "context": {"trace_id": "0x1"}, "attributes": attributes})
    assert printed.messages == [USER, REPLY | {"reasoning_content": "Hm."}]


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"messages": [USER], "response": {"choices": [{"message": REPLY}]}}, None),
        ({"request": {"messages": [USER]}, "response": {"body": {"choices": [{"message": REPLY}]}}}, None),
        ({"messages": [USER], "response": {"type": "message", "role": "assistant", "content": "Yes."}}, None),
        ({"prompt": USER["content"], "completion": "Yes."}, None),
        ({"prompt": [USER], "completion": [REPLY]}, None),
        ([{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": "Yes."}], None),
        ({"steps": [USER, REPLY]}, "steps"),
        ({"data": [{"steps": json.dumps([USER, REPLY])}]}, "steps"),
        ({"body": {"messages": [USER]}, "output": "Yes."}, "body.messages"),
        ({"output": "No.", "calls": [{"input": {"city": "Oslo"}}, {"input": [USER], "output": "Yes."}]}, "calls.input"),
    ],
)
def test_a_reply_beside_its_prompt_is_found_and_a_flag_opens_any_wrapper(row, field):
    messages = only(row, messages_field=field).messages
    assert [(message["role"], message["content"]) for message in messages] == [(*USER.values(),), (*REPLY.values(),)]


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [WORSE]},
        {"prompt": USER["content"], "chosen": "Yes.", "rejected": "Ask later."},
        {"prompt": [USER], "chosen": REPLY, "rejected": WORSE},
        {"prompt": USER["content"], "messages": [USER, REPLY], "chosen": [USER, REPLY], "rejected": [USER, WORSE]},
        {"messages": [USER, WORSE], "chosen": "Yes.", "rejected": "Ask later.", "success": True},
        {"messages": [USER, REPLY], "chosen": "Yes.", "rejected": "Ask later."},
        {
            "conversations": [{"from": "human", "value": USER["content"]}],
            "chosen": {"from": "gpt", "value": "Yes."},
            "rejected": {"from": "gpt", "value": "Ask later."},
        },
        {
            "chosen": "\n\nHuman: Rain in Oslo?\n\nAssistant: Yes.",
            "rejected": "\n\nHuman: Rain in Oslo?\n\nAssistant: Ask later.",
        },
    ],
)
def test_a_preference_row_comes_back_as_the_same_pair(row):
    both = read(jsonl([row]))
    assert [trajectory.is_good for trajectory in both] == [True, False]
    assert list(rows_in("dpo", both)) == [{"prompt": [USER], "chosen": [REPLY], "rejected": [WORSE], "tools": "[]"}]


@pytest.mark.parametrize(
    ("row", "is_good"),
    [
        (chat("q", "a", label=False), False),
        (chat("q", "a", kto_tag=1.0), True),
        (chat("q", "a", rating="Down"), False),
        (chat("q", "a", reward=0), False),
        (chat("q", "a", reward=0, success=True), True),
        ({"prompt": "q", "completion": "a", "label": 0}, False),
        (chat("q", "a", label=0), None),
        ({"input": "I hate it", "output": "negative", "label": 0}, None),
        (chat("q", "a", rating=1), None),
    ],
)
def test_a_rating_is_read_unless_it_may_be_a_class_or_on_a_scale(row, is_good):
    assert only(row).is_good is is_good


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": "How many boats?", "query": "SELECT count(*) FROM boat"}, "holds no conversation"),
        ({"log": {"turns": [USER]}}, "Try --messages-field log.turns"),
        ({"instruction": "Translate.", "input": "Regn", "output": "Rain"}, "`input` and `instruction` may both"),
        ({"messages": [USER], "response": {"text": "Yes."}}, "response: must be a reply"),
        ({"messages": [{"role": "narrator", "content": "Once"}]}, "'narrator' is unknown"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "messages.0.content: required"),
        ({"messages": [USER, {"role": "assistant", "text": "Hi"}]}, "messages.1.content: required"),
        ({"messages": [USER, REPLY | {"content": [{"type": "server_tool_use"}]}]}, "'server_tool_use' can't be read"),
        ({"messages": [USER, {"role": "model", "parts": [{"functionCall": {}}]}]}, "'functionCall' can't be read"),
        ({"input": [USER], "output": [{"type": "reasoning"}, {"type": "web_search_call"}]}, "web_search_call"),
        ({"request": {"input": "And?", "previous_response_id": "r"}, "response": "No."}, "start is not in this row"),
        ({"prompt": [USER], "history": [["Hi", "Hello"]], "completion": "Yes."}, "`history` and `prompt`"),
        ({"chosen": "Yes.", "rejected": "No."}, "no prompt that both answer"),
        (otlp({"name": "GET /"}), "No span has"),
        (otlp(span(1, [{"role": "user", "parts": [{"type": "text"}]}], CALLED)), "record the content"),
        (otlp({"attributes": {"gen_ai.prompt.0.role": "user"}}), "another convention"),
    ],
)
def test_what_is_not_understood_is_refused(row, words):
    with pytest.raises(Invalid, match=words):
        read(jsonl([row]))


def test_held_out_questions_are_found_in_other_peoples_templates():
    splits = {"Where is my new card?": "test", "2+2": "validation", "What is the fee abroad?": "train"}
    rows = [TaskRow(prompt=prompt, answer="a", split=split) for prompt, split in splits.items()]
    held_out = HeldOutPrompts([TaskSet(scorer="exact", rows=rows)])
    asks = {
        "Ticket 7: where is my NEW card. Thanks": True,
        "2 + 2?": True,
        "2-2": False,
        "Is 2+2 even?": False,
        "Where is my card?": False,
        "What is the fee abroad?": False,
    }
    assert {text: bool(held_out.asked_in(only(chat(text, "a")))) for text in asks} == asks


def test_held_out_questions_are_found_without_the_task_files_template():
    splits = {"Hvor er kortet\nmitt?": "test", "Привет": "test", "Где карта": "train"}
    rows = [TaskRow(prompt=f"Classify: {text} One word.", answer="a", split=split) for text, split in splits.items()]
    held_out = HeldOutPrompts([TaskSet(scorer="exact", rows=rows)])
    asks = {
        json.dumps({"ticket": "Hvor er kortet\nmitt?"}): {rows[0].id},
        "привет!": {rows[1].id},
        "Привет, где я?": set(),
    }
    assert {text: held_out.asked_in(only(chat(text, "a"))) for text in asks} == asks


@pytest.mark.parametrize(
    "row",
    [
        {"test": [otlp(span(1, [ASKED], CALLED))]},
        {"metadata": {"split": "test"}, "request": {"messages": [USER], "metadata": {"user": "u"}}, "response": "Yes."},
        {"input": "a.jsonl", "output": "out", "test": [{"messages": [USER, REPLY]}]},
    ],
)
def test_a_split_survives_every_wrapper(row):
    assert only(row).split == "test"


@pytest.mark.parametrize(
    "text", ['[{"from": "Oslo"}]', '[{"role": "user"}]', '[{"message": "bad"}]', "[]", '{"error": 1}']
)
def test_an_answer_in_json_stays_text(text):
    assert only({"prompt": "q", "completion": text}).final_output == text


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"messages": [USER, REPLY | {"content": "Ye"}]}, "response": REPLY | {"content": "s."}},
        {"prompt": "\n\nHuman: Rain in Oslo?\n\nAssistant: ", "completion": "Yes."},
        {"input": {"messages": [USER]}, "output": [USER, REPLY]},
        {"messages": [USER], "response": json.dumps({"done": True, "message": REPLY})},
        {"messages": [USER], "response": "", "completion": "Yes."},
        {"messages": [USER, REPLY], "response": {"choices": [{"message": REPLY}]}},
        {"messages": [USER, REPLY], "chosen": "large", "rejected": "small", "instructions": "Rate it.", "output": "x"},
    ],
)
def test_nothing_is_doubled_invented_or_left_half_written(row):
    assert only(row).messages == [USER, REPLY]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER], "response": json.dumps({"error": {"message": "Slow down."}})},
        {"messages": [USER], "response": {"choices": [{"message": REPLY | {"content": None}}]}},
        {"prompt": "q", "output": ""},
    ],
)
def test_a_call_that_gave_no_reply_is_a_failed_episode(row):
    assert only(row).ending == "error"


def test_parquet_adds_no_arguments_to_a_call():
    def asking(arguments):
        return {"messages": [{"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": arguments}]}]}

    arguments = [{"city": "Oslo"}, {"days": 1}]
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([asking(each) for each in arguments]), file)
    assert [each.messages[0]["tool_calls"][0]["function"]["arguments"] for each in read(file.getvalue())] == arguments
