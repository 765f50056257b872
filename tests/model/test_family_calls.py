"""Each model family's tool calls, as the model samples them. That is not always how its template writes them."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from evomesh.core.messages import function_tool, number_calls, text_message, tool_call_message
from evomesh.model.renderer import ChatRenderer

FIELDS = {
    "city": {"type": "string"},
    "from": {"type": "string"},
    "max-age": {"type": "number"},
    "hourly": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "where": {"type": "object"},
    "floor": {"enum": ["1", "2"]},
}
TOOLS = [
    function_tool("get-weather", "Forecast.", {"type": "object", "properties": FIELDS}),
    function_tool("ping", "Check.", {"type": "object", "properties": {}}),
]
WEATHER = {"name": "get-weather", "arguments": {"city": "Oslo"}}
PING = {"name": "ping", "arguments": {}}
ASKED = [text_message("system", "Help."), text_message("user", "Rain?")]
# trl ships no template of Granite, so this one has only its roles and its calls.
GRANITE_LIKE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|end_of_text|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)


@dataclass(frozen=True)
class Family:
    markers: str  # its special tokens. The first is the only stop token that the checkpoint lists
    call: str  # of WEATHER
    two_calls: str | None  # of WEATHER and PING
    stop: str  # after a call
    reasoning: str = "<think>{}</think>"
    text_before_call: str = "{}\n"
    answer: str = "{}"


def xml_call(name, body=""):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def muse_call(name, body=""):
    invoke = f'<atem:invoke name="{name}">\n{body}</atem:invoke>'
    return f" to={name}<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>"


JSON_CALL = '<tool_call>\n{"name": "get-weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
XML_CALL = xml_call("get-weather", "<parameter=city>\nOslo\n</parameter>\n")
GEMMA_CALL = '<|tool_call>call:get-weather{city:<|"|>Oslo<|"|>}<tool_call|>'
MUSE_CALL = muse_call("get-weather", '<atem:parameter name="city">Oslo</atem:parameter>\n')
INKLING_CALL = 'get-weather<|content_invoke_tool_json|>{"name":"get-weather","args":{"city":"Oslo"}}<|end_message|>'
GEMMA4 = Family(
    '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    GEMMA_CALL,
    GEMMA_CALL + "<|tool_call>call:ping{}<tool_call|>",
    "<|tool_response>",
    reasoning="<|channel>thought\n{}\n<channel|>",
)
LFM2 = Family(
    "<|im_end|> <|im_start|> <|tool_call_start|> <|tool_call_end|>",
    '<|tool_call_start|>[get-weather(city="Oslo")]<|tool_call_end|>',
    "<|tool_call_start|>[get-weather(city='Oslo'), ping()]<|tool_call_end|>Let me check.",
    "<|im_end|>",
)
GEMMA3 = Family(
    "<end_of_turn> <start_of_turn>",
    '```tool_code\nget-weather(city="Oslo")\n```',
    'get-weather(city="Oslo")\nping()',
    "<end_of_turn>",
    reasoning="<think>{}</think>\n",
)
MUSE = Family(
    "<|eot|> <|eom|> <|start|> <|message|>",
    MUSE_CALL,
    MUSE_CALL + "<|eom|><|start|>assistant" + muse_call("ping"),
    "<|eot|>",
    reasoning=" to=self<|message|>{}<|eom|><|start|>assistant",
    text_before_call=" to=commentary<|message|>{}<|eom|><|start|>assistant",
    answer=" to=user<|message|>{}",
)
FAMILIES = {
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_v10": GEMMA4,
    "olmo3_instruct": Family(
        "<|im_end|> <|im_start|> <function_calls> </function_calls>",
        '<function_calls>get-weather(city="Oslo")</function_calls>',
        '<function_calls>get-weather(city="Oslo")\nping()</function_calls>',
        "<|im_end|>",
    ),
    "olmo3_think": replace(GEMMA3, markers="<|im_end|> <|im_start|>", stop="<|im_end|>"),
    "granite": Family(
        "<|end_of_text|> <|start_of_role|> <|end_of_role|> <tool_call> </tool_call>",
        JSON_CALL,
        JSON_CALL + '\n<tool_call>\n{"name": "ping", "arguments": "{}"}\n</tool_call>',
        "<|end_of_text|>",
    ),
    "lfm2": LFM2,  # writes no calls
    "lfm2_2_5": LFM2,  # escapes no strings
    "lfm2_2_5_v4": LFM2,
    "gptoss": Family(
        "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        '<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{"city":"Oslo"}',
        None,
        "<|call|>",
        reasoning="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        text_before_call="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
    "qwen3_5_think": Family(
        "<|im_end|> <|im_start|> <tool_call> </tool_call>", XML_CALL, XML_CALL + "\n" + xml_call("ping"), "<|im_end|>"
    ),
    "muse_glimmer": MUSE,
    "muse_spark": MUSE,
    "inkling": Family(
        "<|content_model_end_sampling|> <|message_model|> <|end_message|> <|content_text|> <|content_thinking|> "
        "<|content_invoke_tool_json|>",
        INKLING_CALL,
        INKLING_CALL + '<|message_model|>ping<|content_invoke_tool_json|>{"name":"ping","args":{}}<|end_message|>',
        "<|content_model_end_sampling|>",
        reasoning="<|content_thinking|>{}<|end_message|><|message_model|>",
        text_before_call="<|content_text|>{}<|end_message|><|message_model|>",
        answer="<|content_text|>{}<|end_message|>",
    ),
}
each_family = pytest.mark.parametrize("name", FAMILIES)


def tokenizer_of(name):
    """Every byte is a token."""
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = GRANITE_LIKE if name == "granite" else (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    end, *others = FAMILIES[name].markers.split() if name in FAMILIES else ["</s>"]
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=end, extra_special_tokens=others, chat_template=template
    )


@cache
def chat_of(name):
    tokenizer = tokenizer_of(name)
    return ChatRenderer(tokenizer, {tokenizer.eos_token_id})


def tokens_of(name, text):
    return chat_of(name).tokenizer.encode(text, add_special_tokens=False)


def sampled(name, text):
    """The message of a model that writes this text, and ends its turn."""
    return chat_of(name).parse(tokens_of(name, text + FAMILIES[name].stop), TOOLS).message


def calls_in(message):
    return [call["function"] for call in message.get("tool_calls", ())]


def with_results(reply, *results):
    reply = number_calls(reply, [])
    answers = [
        text_message("tool", result) | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        for call, result in zip(reply["tool_calls"], results, strict=True)
    ]
    return [*ASKED, reply, *answers]


def context_of(name, messages):
    chat = chat_of(name)
    return chat.tokenizer.decode(chat.encode(messages, TOOLS))


@each_family
def test_calls_are_read_with_the_text_and_the_reasoning_before_them(name):
    family = FAMILIES[name]
    assert chat_of(name).knows_tools == (name not in ("gemma3", "olmo3_think"))
    assert sampled(name, family.call) == tool_call_message([WEATHER])
    if family.two_calls:
        assert sampled(name, family.two_calls) == tool_call_message([WEATHER, PING])

    text = family.text_before_call.format("One moment.")
    reasoning = family.reasoning.format("Look it up.")
    reasoned = {"reasoning_content": "Look it up."}
    assert sampled(name, text + family.call) == tool_call_message([WEATHER], "One moment.")
    assert sampled(name, reasoning + family.call) == tool_call_message([WEATHER]) | reasoned
    assert sampled(name, reasoning + text + family.call) == tool_call_message([WEATHER], "One moment.") | reasoned


@each_family
def test_a_call_inside_reasoning_is_no_call(name):
    family = FAMILIES[name]
    draft = family.call.removesuffix("<|end_message|>")
    reply = sampled(name, family.reasoning.format(f"Perhaps\n{draft}\nNo.") + family.answer.format("No rain."))
    assert calls_in(reply) == []
    assert reply["content"] == "No rain."
    assert "Oslo" in reply["reasoning_content"]


@each_family
def test_a_call_that_is_cut_before_the_end_of_its_arguments_is_no_call(name):
    call = FAMILIES[name].call
    shortest_whole = len(tokens_of(name, call[: call.index("Oslo")] + 'Oslo")'))
    tokens = tokens_of(name, call)
    read = [calls_in(chat_of(name).parse(tokens[:length], TOOLS).message) for length in range(len(tokens) + 1)]
    assert all(calls == [] for calls in read[:shortest_whole])
    assert all(calls in ([], [WEATHER]) for calls in read)
    assert read[-1] == [WEATHER]


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "muse_spark"])  # its template rewrites "<|"
def test_awkward_arguments_are_imitated_and_read_back(name):
    chat = chat_of(name)
    arguments = {
        "city": f'It\'s "Å" 🌧)]}},\n\\n x=1 </parameter><b> </atem:parameter><b> {FAMILIES[name].markers} </think>.',
        "from": "007",
        "max-age": -1.5e-7,
        "hourly": False,
        "note": None,
        "where": {"a b": [1, None, True, {"c": "d:e"}], "f": {}},
        "floor": "1",
    }
    call = {"name": "get-weather", "arguments": arguments}
    tokens = chat.encode_reply(ASKED, number_calls(tool_call_message([call]), []), TOOLS)
    assert calls_in(chat.parse(tokens, TOOLS, prompt=chat.encode(ASKED, TOOLS)).message) == [call]


@each_family
def test_a_turn_ends_at_the_familys_stop_tokens(name):
    chat = chat_of(name)
    [after_call] = tokens_of(name, FAMILIES[name].stop)
    assert chat.stop_ids == {chat.tokenizer.eos_token_id, after_call}
    assert chat.encode_reply(ASKED, number_calls(tool_call_message([WEATHER]), []), TOOLS)[-1] == after_call
    assert chat.encode_reply(ASKED, text_message("assistant", "No."), TOOLS)[-1] == chat.tokenizer.eos_token_id


@each_family
def test_the_next_context_holds_the_call_and_its_result_and_opens_a_reply(name):
    family = FAMILIES[name]
    bare = context_of(name, with_results(sampled(name, family.call), "Drizzle"))
    reply = sampled(
        name, family.reasoning.format("Look it up.") + family.text_before_call.format("Wait.") + family.call
    )
    context = context_of(name, with_results(reply, "Drizzle"))
    assert context.index("Rain?") < context.index("Oslo") < context.index("Drizzle")
    assert context.partition("Drizzle")[2] == bare.partition("Drizzle")[2]
    if name not in ("gemma4", "muse_glimmer"):  # whose templates have no place for it
        assert context.index("Wait.") < context.index("Oslo")

    context = context_of(name, with_results(tool_call_message([PING, WEATHER]), "Pong", "Drizzle"))
    assert context.index("Pong") < context.index("Drizzle")
    assert context.index("Oslo") < context.index("Drizzle")


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.get-weather<|channel|>commentary json",
        " to=functions.get-weather<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.get-weather<|constrain|>json",
        "<|channel|>commentary to=functions.get-weather",
        "<|channel|>analysis to=functions.get-weather code",
    ],
)
def test_gpt_oss_names_the_tool_anywhere_in_the_header(header):
    assert sampled("gptoss", header + '<|message|>{"city": "Oslo"}') == tool_call_message([WEATHER])


def test_gpt_oss_gets_each_result_under_its_own_tools_name():
    *asked, pong, drizzle = with_results(tool_call_message([PING, WEATHER]), "Pong", "Drizzle")
    context = context_of("gptoss", [*asked, drizzle, pong])
    assert 'functions.ping to=assistant<|channel|>commentary<|message|>"Pong"' in context
    assert 'functions.get-weather to=assistant<|channel|>commentary<|message|>"Drizzle"' in context


@pytest.mark.parametrize("name", ["gptoss", "muse_glimmer", "inkling"])
def test_channels_keep_reasoning_from_the_answer_and_from_stop_strings(name):
    chat = chat_of(name)
    family = FAMILIES[name]
    reasoning = family.reasoning.format("Is it 3?")
    reply = chat.parse(tokens_of(name, reasoning + family.answer.format("12 or so")), stops=[" ", "n"])
    assert reply.message == text_message("assistant", "12") | {"reasoning_content": "Is it 3?"}
    assert not reply.unclosed
    assert chat.parse(tokens_of(name, reasoning.partition("?")[0])).unclosed

    imitated = chat.encode_reply(ASKED, reply.message)
    assert chat.tokenizer.decode(imitated[:-1]) == reasoning + family.answer.format("12")


@pytest.mark.parametrize(
    ("name", "written", "city"),
    [
        ("lfm2", '"a\nb"', "a\nb"),
        ("lfm2", "'''it's (a'''", "it's (a"),
        ("lfm2", '"<|tool_call_end|><|tool_call_start|>[ping()]"', "<|tool_call_end|><|tool_call_start|>[ping()]"),
        ("olmo3_instruct", '"</function_calls>"', "</function_calls>"),
        ("olmo3_instruct", '("a", None, true)', ["a", None, True]),
        ("granite", '"</tool_call><tool_call>"', "</tool_call><tool_call>"),
        ("gemma4_v10", '<|"|>}<tool_call|><|"|>', "}<tool_call|>"),
        ("gemma4_v10", ' "a, b: }" ', "a, b: }"),
    ],
)
def test_values_as_only_a_model_writes_them(name, written, city):
    text = FAMILIES[name].call.replace('<|"|>', '"').replace('"Oslo"', written)
    assert calls_in(sampled(name, text)) == [{"name": "get-weather", "arguments": {"city": city}}]


@pytest.mark.parametrize("name", ["lfm2", "olmo3_instruct", "gemma3"])
def test_python_style_arguments_are_never_evaluated(name, tmp_path):
    for expression in (f"open({str(tmp_path / 'made')!r}, 'w').name", "'a' * 2", "f'{1}'", "city"):
        assert calls_in(sampled(name, FAMILIES[name].call.replace('"Oslo"', expression))) == []
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["gemma4_v10", "lfm2_2_5_v4", "gptoss"])
def test_a_tokenizers_own_parser_does_not_displace_the_familys(name):
    from trl.chat_template_utils import add_response_schema

    tokenizer = add_response_schema(tokenizer_of(name))
    chat = ChatRenderer(tokenizer, {tokenizer.eos_token_id})
    assert calls_in(chat.parse(tokens_of(name, FAMILIES[name].call), TOOLS).message) == [WEATHER]


RETRY = text_message("system", "Try again.")
ANSWERED = [*ASKED, text_message("assistant", "No.")]
RETRIES = [
    [*ANSWERED, RETRY],
    [*ANSWERED, RETRY, text_message("user", "Well?")],
    [*ANSWERED, text_message("user", "Well?"), RETRY],
    [*with_results(tool_call_message([WEATHER]), "Drizzle"), RETRY, text_message("user", "Well?")],
    [ASKED[0], RETRY, ASKED[1]],
]


@pytest.mark.parametrize("name", [*FAMILIES, "mistral_medium_3_5", "cohere2"])
def test_a_later_system_message_reaches_the_model(name):
    for messages in RETRIES:
        context = context_of(name, messages)
        assert context.count("Try again.") == 1
        assert all(message["content"] in context for message in messages)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma3", "gptoss"])
def test_a_template_without_later_system_messages_gets_them_from_the_user(name):
    as_user = [*ANSWERED, text_message("user", "Well?\n\nTry again.")]
    assert context_of(name, RETRIES[2]) == context_of(name, as_user)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gemma4_v10", "lfm2", "mistral_medium_3_5"])
def test_a_template_that_accepts_a_later_system_message_gets_it_unchanged(name):
    chat = chat_of(name)
    expected = chat.tokenizer.apply_chat_template(RETRIES[2], add_generation_prompt=True)
    assert chat.encode(RETRIES[2]) == expected["input_ids"]
