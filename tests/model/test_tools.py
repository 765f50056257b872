"""Tool calls and reasoning, written and read back under real models' chat templates."""

from importlib.resources import files

import pytest
from hypothesis import example, given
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
PROMPT = [text_message("system", "Help."), text_message("user", "Rain?")]
EOS_TOKENS = {
    "qwen3": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "mistral_medium_3_5": "</s>",
    "glm4moe": "<|observation|>",
    "smollm2": "<|im_end|>",
    "gemma3": "<end_of_turn>",
}
WITHOUT_TOOLS = {"smollm2", "gemma3"}  # in their chat templates


def renderer_for(family, eos_token=None):
    """Every byte is a token, and the marks of calls and reasoning are special tokens."""
    vocabulary = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token=eos_token or EOS_TOKENS[family],
        extra_special_tokens=["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"],
        chat_template=(files("trl") / "chat_templates" / f"{family}.jinja").read_text(),
    )
    return ChatRenderer(tokenizer, {tokenizer.eos_token_id})


def parse_text(renderer, text):
    """The message of a model that samples this text and then ends its turn."""
    tokens = renderer.tokenizer.encode(text, add_special_tokens=False)
    return renderer.parse([*tokens, renderer.tokenizer.eos_token_id], TOOLS).message


def round_trip(renderer, reply, tools=TOOLS):
    tokens = renderer.encode_reply(PROMPT, reply, tools)
    return renderer.parse(tokens, tools).message


def reply_with(calls):
    return number_calls(tool_call_message(calls), [])


def calls_in(reply):
    return [call["function"] for call in reply.get("tool_calls", ())]


@pytest.mark.parametrize("family", EOS_TOKENS)
def test_calls_are_read_back_and_the_model_sees_tools_and_results(family):
    renderer = renderer_for(family)
    assert renderer.knows_tools == (family not in WITHOUT_TOOLS)

    turns = [[CALL], [PING]]
    if family != "llama3_1":  # which allows one call a turn
        turns.append([CALL, PING])
    for calls in turns:
        reply = round_trip(renderer, reply_with(calls))
        assert reply["content"] == ""
        assert calls_in(reply) == calls
    text_reply = round_trip(renderer, text_message("assistant", "No rain."))
    assert text_reply["content"].strip() == "No rain."
    assert calls_in(text_reply) == []

    result = text_message("tool", "Drizzle") | {"tool_call_id": "call00000", "name": "get-weather"}
    tokens = renderer.encode([*PROMPT, reply_with([CALL]), result], TOOLS)
    context = renderer.tokenizer.decode(tokens)
    for word in ("Help.", "Forecast.", "Check.", "Étienne", "Drizzle"):
        assert word in context


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4moe", "smollm2"])
def test_awkward_arguments_come_back_as_they_were(family):
    fields = {"note": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "mode": {"$ref": "#/$defs/Mode"}, **FIELDS}
    tools = [function_tool("f", "F.", {"properties": fields, "$defs": {"Mode": {"type": "string", "enum": ["1"]}}})]
    arguments = {"note": None, "mode": "1", "city": "<reasoning>a</reasoning>" + "print(len(str(i)))\n" * 9 + "."}
    call = {"name": "f", "arguments": arguments}
    reply = round_trip(renderer_for(family), reply_with([call]), tools)
    assert calls_in(reply) == [call]


def test_qwen_as_it_really_writes():
    renderer = renderer_for("qwen3")
    reasoning = "<think>\nTry <tool_call> first.\n</think>\n\n"
    reply = parse_text(renderer, reasoning + 'One moment.<tool_call>{"name":"ping","arguments":{}}</tool_call>')
    assert reply == tool_call_message([PING], "One moment.") | {"reasoning_content": "Try  first."}

    broken = parse_text(renderer, '<tool_call>\n{"name": "ping", "arguments": {]}\n</tool_call>')
    assert calls_in(broken) == []


def test_a_tokenizers_own_parser_is_used_for_a_syntax_that_cannot_be_learnt():
    name_last = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call>{{ c.function | tojson(sort_keys=true) }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer = renderer_for("qwen3").tokenizer
    tokenizer.chat_template = name_last
    assert not ChatRenderer(tokenizer, {tokenizer.eos_token_id}).knows_tools

    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    tokenizer.response_template = {
        "start_anchor": "assistant:",
        "fields": {"tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}}},
    }
    with_parser = ChatRenderer(tokenizer, {tokenizer.eos_token_id})
    assert with_parser.knows_tools
    assert calls_in(round_trip(with_parser, reply_with([CALL]))) == [CALL]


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
    assert before == content
    assert [call["arguments"] for call in calls] == arguments


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=4)


@given(st.dictionaries(st.text(max_size=5) | st.just("from"), VALUES, max_size=3))
@example({"\N{MICRO SIGN}m": 1})
def test_any_plain_call_is_read_back(arguments):
    call = {"name": "ping", "arguments": arguments}
    [message] = without_tools([tool_call_message([call])], [])
    assert read_calls(message["content"], TOOLS) == ("", [call])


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
def test_reasoning_is_separated_from_the_text(text, parts):
    assert split_reasoning(text) == parts
