"""What is streamed while a reply is sampled is the start of what the whole reply is read as."""

import pytest
import torch

from evomesh.chat.openai_responses import ChatWriter
from evomesh.core.completions import ChatRequest, Completion, Delta, SamplingOptions
from evomesh.model.logits import apply_options
from evomesh.model.streaming import TextStream
from tests.model.test_family_calls import ASKED, FAMILIES, TOOLS, chat_of, each_family, tokens_of


def streamed(name, text, **request):
    """The deltas' texts by field, and the whole message."""
    chat = chat_of(name)
    deltas = {"reasoning_content": [], "content": []}
    request = ChatRequest(messages=ASKED, on_delta=lambda delta: deltas[delta.field].append(delta.text), **request)
    stream = TextStream(name, chat, request, prompt=[])
    tokens = tokens_of(name, text + FAMILIES[name].stop)
    for end in range(1, len(tokens) + 1):
        stream(tokens[:end])
    return deltas, chat.parse(tokens, request.tools, request.stop).message


@each_family
def test_reasoning_and_text_come_as_they_are_sampled_and_calls_never_as_text(name):
    family = FAMILIES[name]
    reasoning = family.reasoning.format("Rain? 雨 <b>")
    for reply, text in [
        (reasoning + family.answer.format("Yes, a < b: 🌧 [1]."), "Yes, a < b: 🌧 [1]."),
        (reasoning + family.text_before_call.format("Let me see.") + family.call, "Let me see."),
        (reasoning + family.call, ""),
    ]:
        deltas, message = streamed(name, reply, tools=TOOLS)
        assert "".join(deltas["reasoning_content"]) == message["reasoning_content"] == "Rain? 雨 <b>"
        assert "".join(deltas["content"]) == message["content"] == text
        assert len(deltas["content"]) >= len(text) / 2


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("one EN two END three", "one EN two"),
        ("<think>END</think>So END", "So"),
        ("a<end_of_turn b", "a<end_of_turn b"),
    ],
)
def test_no_part_of_a_stop_string_is_streamed(reply, text):
    deltas, message = streamed("gemma3", reply, stop=["END"])
    assert "".join(deltas["content"]) == message["content"].rstrip() == text


def test_text_that_turns_out_to_have_been_reasoning_does_not_fail_the_stream():
    writer = ChatWriter(usage=False)
    list(writer.delta(0, Delta(model="m", field="reasoning_content", start=0, text="First.")))
    list(writer.delta(0, Delta(model="m", field="content", start=0, text="Second.")))
    message = {"role": "assistant", "reasoning_content": "First.\nSecond.", "content": "Yes."}
    completion = Completion(message=message, finish_reason="stop", prompt_tokens=1, completion_tokens=9, model="m")
    assert rb'"content":"\n\nYes."' in b"".join(writer.finish([completion]))


@pytest.mark.parametrize(
    ("options", "sampled", "expected"),
    [
        ({}, [], [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0}, [], [1, 0, 0, 0]),
        ({"temperature": 0.5}, [], [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 3}, [], [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.79}, [], [0.5, 0.3, 0, 0]),
        ({"top_p": 0.81}, [], [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0}, [], [1, 0, 0, 0]),
        ({"logit_bias": {"0": -100, "3": 1}}, [], [0, 0.3, 0.15, 0.05 * torch.e]),
        ({"presence_penalty": 1}, [0, 0], [0.5 / torch.e, 0.3, 0.15, 0.05]),
        ({"frequency_penalty": 1}, [0, 0], [0.5 / torch.e**2, 0.3, 0.15, 0.05]),
        ({"frequency_penalty": 1, "temperature": 0}, [0], [0, 1, 0, 0]),
    ],
)
def test_a_served_requests_options_give_openais_distribution(options, sampled, expected):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    apply_options(logits, SamplingOptions(**options), sampled)
    assert logits.softmax(0).tolist() == pytest.approx([share / sum(expected) for share in expected], abs=1e-6)
