"""Replies under a schema or a forced tool call, in each family's own syntax, and their log-probabilities."""

import json
import pickle
from functools import cache
from random import Random
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from evomesh.core.completions import ChatRequest, ChatRequestError
from evomesh.core.messages import function_tool
from evomesh.model.renderer import ChatRenderer
from evomesh.model.sampler import decode_completion, encode_request
from evomesh.model.sampling import SamplingParams
from tests.model.test_family_calls import ASKED, FAMILIES, TOOLS, WEATHER, calls_in, tokenizer_of
from tests.support.models import load_policy, random_model, word_tokenizer

SHORT_TEXT = {"type": "string", "maxLength": 4}
PLACE = {
    "$defs": {"Floor": {"type": "integer", "minimum": 0, "maximum": 20}},
    "type": "object",
    "properties": {
        "name": SHORT_TEXT | {"format": "city"},
        "floors": {"type": "array", "items": {"$ref": "#/$defs/Floor"}, "maxItems": 2},
        "max-age": {"anyOf": [{"enum": ["a</think>b", 'c")']}, {"type": "null"}]},
        "open": {"type": "boolean"},
    },
    "required": ["floors"],
}
EITHER = {"anyOf": [{"properties": {key: SHORT_TEXT}, "required": [key]} for key in "ab"]}
OWN_TOOLS = [
    function_tool("go", "", PLACE),
    function_tool("go_on", "", {"type": "object", "properties": {}}),
    function_tool("either", "", EITHER),
]
NAMES = [*FAMILIES, "qwen3", "llama3_1", "glm4moe"]
ENDS = {"qwen3": "<|im_end|>", "llama3_1": "<|eot_id|>"}


def as_json(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def named(name):
    return {"tool_choice": {"type": "function", "function": {"name": name}}}


@cache
def codec_of(name):
    tokenizer = tokenizer_of(name)
    if name in ENDS:
        tokenizer.add_special_tokens({"eos_token": ENDS[name]})
    return SimpleNamespace(name=name, chat=ChatRenderer(tokenizer, {tokenizer.eos_token_id}), context_limit=None)


def allowed(turn):
    mask = turn.constraint.mask_after(turn.sampled)
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def reply_to(name, choose, tools=(), thinking=None, **parameters):
    """`choose` picks among the allowed tokens, given the tokens so far."""
    codec = codec_of(name)
    request = ChatRequest(messages=ASKED, tools=list(tools), parameters=parameters, thinking=thinking)
    sampling = SamplingParams(1, 3000, codec.chat.stop_ids)
    turn = encode_request(codec, request, "", sampling)
    while not sampling.finished(turn):
        turn.sampled.append(choose(allowed(turn), turn.sampled))
    return decode_completion(codec, request, turn, sampling)


def at_random(name, seed):
    """It ends its reasoning after a few tokens, as a model would."""
    rng = Random(seed)
    tokenizer = codec_of(name).chat.tokenizer
    closer = tokenizer.encode("</think>", add_special_tokens=False)
    closing = []

    def choose(tokens, _):
        special = [token for token in tokens if token > 255]
        is_free_text = tokenizer.convert_tokens_to_ids("Ċ") in tokens and len(tokens) > 100
        if is_free_text and not closing and rng.random() < 0.3:
            closing.extend(special[:1] or closer)
        return closing.pop(0) if closing else rng.choice(tokens)

    return choose


def writing(name, text):
    wanted = codec_of(name).chat.tokenizer.encode(text, add_special_tokens=False)

    def choose(tokens, sampled):
        token = wanted[len(sampled)] if len(sampled) < len(wanted) else tokens[0]
        assert token in tokens, f"It may not go on after {text[: len(sampled)]!r}."
        return token

    return choose


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_whatever_is_allowed_fits_the_schema_or_calls_a_tool(name, thinking):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in OWN_TOOLS}
    kinds = set()
    for seed in range(6):
        choose = at_random(name, seed)
        text = reply_to(name, choose, thinking=thinking, **as_json(PLACE))
        assert text.finish_reason == "stop"
        jsonschema.validate(json.loads(text.message["content"]), PLACE | {"additionalProperties": False})

        (call,) = calls_in(reply_to(name, choose, OWN_TOOLS, thinking, tool_choice="required").message)
        jsonschema.validate(call["arguments"], schemas[call["name"]])
        wanted = list(schemas)[seed % 3]
        (call,) = calls_in(reply_to(name, choose, OWN_TOOLS, thinking, **named(wanted)).message)
        assert call["name"] == wanted
        jsonschema.validate(call["arguments"], schemas[wanted])

    for seed in range(100):
        either = reply_to(name, at_random(name, seed), OWN_TOOLS[:2], thinking, **as_json(EITHER))
        called = [call["name"] for call in calls_in(either.message)]
        if not called:
            jsonschema.validate(json.loads(either.message["content"]), EITHER)
        kinds.add(called[0] if called else "json")
        if len(kinds) == 3:
            break
    assert kinds == {"json", "go", "go_on"}


@pytest.mark.parametrize("name", ["granite", "olmo3_instruct", "lfm2", "lfm2_2_5_v4", "gemma3", "qwen3", "llama3_1"])
def test_a_forced_call_is_written_as_an_imitated_one(name):
    chat = codec_of(name).chat
    reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": WEATHER}]}
    text = chat.tokenizer.decode(chat.encode_reply(ASKED, reply, TOOLS)).replace("'Oslo'", '"Oslo"')
    assert calls_in(reply_to(name, writing(name, text), TOOLS, tool_choice="required").message) == [WEATHER]


def test_reasoning_is_free_and_a_mark_in_the_json_is_text():
    text = '<think>\nSo {"a": 1}.\n</think>\n\n{"floors": [], "max-age": "a</think>b"}'
    message = reply_to("qwen3", writing("qwen3", text), thinking=True, **as_json(PLACE)).message
    assert message["reasoning_content"] == 'So {"a": 1}.'
    assert json.loads(message["content"]) == {"floors": [], "max-age": "a</think>b"}


@pytest.mark.parametrize("text", ['{"name": "go", "floors": []}', '{"floors": [3]}'])
def test_a_json_reply_may_begin_like_a_call_that_is_bare_json(text):
    assert reply_to("llama3_1", writing("llama3_1", text), OWN_TOOLS, **as_json(PLACE)).message["content"] == text


def test_a_call_that_is_bare_json_may_begin_like_a_json_reply():
    choose = writing("llama3_1", '{"name": "go", "parameters": {"floors": [3]}}')
    reply = reply_to("llama3_1", choose, OWN_TOOLS, **as_json(PLACE))
    assert calls_in(reply.message) == [{"name": "go", "arguments": {"floors": [3]}}]


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"allOf": [{"properties": {key: SHORT_TEXT}, "required": [key]} for key in "ab"]}, '{"a": "", "b": ""}'),
        ({"properties": {"a": SHORT_TEXT}, "required": ["b"]}, '{"b": 1}'),
        ({"properties": {}, "additionalProperties": True}, '{"any": [1.5, null]}'),
        ({"properties": {"next": {"$ref": "#"}}}, '{"next": {"next": {}}}'),
        ({"type": "array", "items": {"type": "string", "format": "date"}}, '["2026-02-28"]'),
        ({}, '{"a": "é\\n"}'),
    ],
)
def test_schemas_of_any_shape_allow_what_they_mean(schema, text):
    assert reply_to("granite", writing("granite", text), **as_json(schema)).message["content"] == text


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "https://example.invalid/schema"}, "example.invalid"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "text"}, "text"),
        ({"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}}, "too deep"),
        ({"properties": [], "required": 3, "format": []}, "properties|required"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    with pytest.raises(ChatRequestError, match=f"The schema can't be enforced: .*({cause})"):
        reply_to("granite", None, **as_json(schema))
    with pytest.raises(ChatRequestError, match="The schema can't be enforced"):
        reply_to("gemma3", None, [function_tool("f", "", {"properties": {"a": schema}})], tool_choice="required")


def test_a_tokenizer_that_cannot_spell_bytes_is_refused():
    tokenizer = word_tokenizer()
    codec = SimpleNamespace(name="", chat=ChatRenderer(tokenizer, {2}), context_limit=None)
    with pytest.raises(ChatRequestError, match="because of its tokenizer"):
        encode_request(codec, ChatRequest(messages=ASKED, parameters=as_json(PLACE)), "", SamplingParams(1, 9, {2}))


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize(("kind", "engine"), [("llama", "tree"), ("diffllama", "plain")])
def test_the_update_has_the_log_probabilities_and_gradients_of_the_constrained_policy(tmp_path, kind, engine, entropy):
    tokenizer = tokenizer_of("granite")
    random_model(tmp_path, kind, tokenizer, eos_token_id=tokenizer.eos_token_id, vocab_size=320)
    policy = load_policy(tmp_path, tune="all")
    adapted = load_policy(tmp_path)
    assert adapted.engine.name == engine
    sampling = SamplingParams(0.7, 12, policy.chat.stop_ids)
    # One prompt under two schemas and under none, so that a node of the tree has several masks.
    requests = [ChatRequest(messages=ASKED, parameters=each) for each in (as_json(PLACE), as_json(EITHER), {})] * 2
    turns = [encode_request(adapted, request, str(seed), sampling) for seed, request in enumerate(requests)]
    adapted.engine.sample(turns, sampling, lambda: None, keep=True)
    for request, turn in zip(requests, turns, strict=True):
        decode_completion(adapted, request, turn, sampling)
    turns = pickle.loads(pickle.dumps(turns))  # as between ranks

    stock = AutoModelForCausalLM.from_pretrained(tmp_path).to(policy.model.device)
    expected = []
    entropies = []
    for turn in turns:
        logits = stock(torch.tensor([turn.inputs], device=stock.device)).logits[0, len(turn.context) - 1 :] / 0.7
        for row, token, mask in zip(logits, turn.sampled, turn.mask_of_each_token, strict=True):
            ids = [id for id in range(320) if mask is None or int.from_bytes(mask, "little") >> id & 1]
            choices = torch.distributions.Categorical(logits=row[ids])
            expected.append(choices.logits[ids.index(token)])
            entropies.append(choices.entropy())
    expected = torch.stack(expected)
    entropies = torch.stack(entropies) * entropy
    (expected + entropies).sum().backward()
    assert (expected == 0).any(), "some tokens are forced"

    sampled = expected.new_tensor([logprob for turn in turns for logprob in turn.logprobs])
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)
    for each in (policy, adapted):
        scores = each.engine.score(turns, 0.7, entropy=entropy)
        torch.testing.assert_close([scores.logprobs_T, scores.entropies_T], [expected, entropies], atol=1e-4, rtol=0)
        (scores.logprobs_T + scores.entropies_T).sum().backward()
    layer = "model.layers.1.mlp.down_proj"
    gradient = stock.get_parameter(f"{layer}.weight").grad
    torch.testing.assert_close(policy.parameters[f"{layer}.weight"].grad, gradient, atol=1e-3, rtol=1e-3)
    of_adapter = 2 * gradient @ adapted.parameters[f"{layer}.lora_A.default.weight"].T
    torch.testing.assert_close(
        adapted.parameters[f"{layer}.lora_B.default.weight"].grad, of_adapter, atol=1e-3, rtol=1e-3
    )
