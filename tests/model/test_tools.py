"""Tool calls and reasoning, written and read back under real models' chat templates."""

from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from evomesh.chat.plain_tools import read_calls, without_tools
from evomesh.chat.reasoning import split_reasoning
from evomesh.core.messages import function_tool, number_calls, text_message, tool_call_message
from evomesh.model.renderer import ChatRenderer

FIELDS = {"city": {"type": "string"}, "days": {"type": "integer"}, "where": {"type": "object"}}
TOOLS = [
    function_tool("get-weather", "Forecast.", {"type": "object", "properties": FIELDS, "required": ["city"]}),
    function_tool("ping", "Check.", {"type": "object", "properties": {}}),
]
CALL = {"name": "get-weather", "arguments": {"city": '12 "St." Étienne)', "days": 3, "where": {"x": [1.5, None]}}}
PING = {"name": "ping", "arguments": {}}
ASKED = [text_message("system", "Help."), text_message("user", "Rain?")]
# The token that ends a turn, and whether the template knows tools.
FAMILIES = {
    "qwen3": ("<|im_end|>", True),
    "qwen2_5": ("<|im_end|>", True),
    "qwen3_5_think": ("<|im_end|>", True),
    "llama3_1": ("<|eot_id|>", True),
    "mistral_medium_3_5": ("</s>", True),
    "glm4moe": ("<|observation|>", True),
    "smollm2": ("<|im_end|>", False),
    "gemma3": ("<end_of_turn>", False),
}


def chat_of(family, end=None):
    """Every byte is a token, and the marks of calls and reasoning are special ones."""
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token=end or FAMILIES[family][0],
        extra_special_tokens=["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"],
        chat_template=(files("trl") / "chat_templates" / f"{family}.jinja").read_text(),
    )
    return ChatRenderer(tokenizer, {tokenizer.eos_token_id})


def sampled(chat, text):
    return [*chat.tokenizer.encode(text, add_special_tokens=False), chat.tokenizer.eos_token_id]


def calls_in(reply):
    return [call["function"] for call in reply.get("tool_calls", ())]


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_are_read_back_and_the_model_sees_tools_and_results(family):
    chat = chat_of(family)
    assert chat.knows_tools == FAMILIES[family][1]
    for calls in ([CALL], [PING], [CALL, PING])[: 2 if family == "llama3_1" else 3]:  # it allows one call a turn
        reply = chat.read(chat.encode_reply(ASKED, number_calls(tool_call_message(calls), []), TOOLS), TOOLS)
        assert (reply["content"], calls_in(reply)) == ("", calls)
    plain = chat.read(chat.encode_reply(ASKED, text_message("assistant", "No rain."), TOOLS), TOOLS)
    assert (plain["content"].strip(), calls_in(plain)) == ("No rain.", [])

    result = text_message("tool", "Drizzle") | {"tool_call_id": "call00000", "name": "get-weather"}
    context = chat.tokenizer.decode(chat.encode([*ASKED, number_calls(tool_call_message([CALL]), []), result], TOOLS))
    assert [word in context for word in ("Help.", "Forecast.", "Check.", "Étienne", "Drizzle")] == [True] * 5


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4moe", "smollm2"])
def test_awkward_arguments_come_back_as_they_were(family):
    fields = {"note": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "mode": {"$ref": "#/$defs/Mode"}, **FIELDS}
    tools = [function_tool("f", "F.", {"properties": fields, "$defs": {"Mode": {"type": "string", "enum": ["1"]}}})]
    arguments = {"note": None, "mode": "1", "city": "<reasoning>a</reasoning>" + "print(len(str(i)))\n" * 9 + "."}
    chat, call = chat_of(family), {"name": "f", "arguments": arguments}
    assert calls_in(chat.read(chat.encode_reply(ASKED, number_calls(tool_call_message([call]), []), tools), tools)) == [
        call
    ]


def test_qwen_as_it_really_writes():
    chat = chat_of("qwen3")
    text = (
        '<think>\nTry <tool_call> first.\n</think>\n\nOne moment.<tool_call>{"name":"ping","arguments":{}}</tool_call>'
    )
    assert chat.read(sampled(chat, text), TOOLS) == tool_call_message([PING], "One moment.") | {
        "reasoning_content": "Try  first."
    }
    broken = chat.read(sampled(chat, '<tool_call>\n{"name": "ping", "arguments": {]}\n</tool_call>'), TOOLS)
    assert calls_in(broken) == []


def test_a_tokenizers_own_parser_is_used_where_it_has_one():
    from trl.chat_template_utils import gemma4_template

    without, with_ = (chat_of("gemma4", "<|tool_response>") for _ in range(2))
    with_.tokenizer.response_template = gemma4_template
    assert (without.knows_tools, with_.knows_tools) == (False, True)
    call = {"name": "ping", "arguments": {"city": "Oslo", "days": 3}}
    assert calls_in(
        with_.read(with_.encode_reply(ASKED, number_calls(tool_call_message([call]), []), TOOLS), TOOLS)
    ) == [call]


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ("get-weather('Oslo', 2)", "", [{"city": "Oslo", "days": 2}]),
        (
            'Let me see.\n```python\nget-weather(city="a)", where={"x": true})\n```',
            "Let me see.",
            [{"city": "a)", "where": {"x": True}}],
        ),
        ("I would ping() it.", "I would ping() it.", []),
        ("get-weather(city=open('/etc/passwd'))", "get-weather(city=open('/etc/passwd'))", []),
        ("get-weather(city=b'x')", "get-weather(city=b'x')", []),
        ("ping(", "ping(", []),
    ],
)
def test_plain_calls_as_models_write_them(text, content, arguments):
    before, calls = read_calls(text, TOOLS)
    assert (before, [call["arguments"] for call in calls]) == (content, arguments)


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=4)


@given(st.dictionaries(st.text(max_size=5) | st.just("from"), VALUES, max_size=3))
def test_any_plain_call_is_read_back(arguments):
    call = {"name": "ping", "arguments": arguments}
    assert read_calls(without_tools([tool_call_message([call])], [])[0]["content"], TOOLS) == ("", [call])


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (" 4 ", (None, " 4 ")),
        ("<think>Maybe 5.</think>\n4", ("Maybe 5.", "4")),
        ("Maybe 5.</think>4", ("Maybe 5.", "4")),
        ("<think>It is 4", ("It is 4", "")),
        ("[THINK]a[/THINK]4<think>b</think>", ("a\n\nb", "4")),
        ("<|channel|>analysis<|message|>5<|end|><|start|>assistant<|channel|>final<|message|>4", ("5", "4")),
    ],
)
def test_reasoning_is_set_apart(text, parts):
    assert split_reasoning(text) == parts
