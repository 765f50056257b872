"""The tokens that are trained are the ones that were sampled, in the context that they were sampled in."""

import json
from itertools import pairwise

import pytest
import torch
from transformers import GenerationConfig

from evomesh.model import hardware
from evomesh.model.renderer import ChatRenderer, _with_parsed_calls
from tests.support.models import random_model
from tests.support.toys import PIECES, TEMPLATE, Scripted, WatchedTrainer, piece_tokenizer

END, NEWLINE, HEL, LO, THINK = map(PIECES.index, ("<|end|>", "\n", "hel", "lo", "</think>"))


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setattr(hardware, "precision", lambda: torch.float32)  # on a GPU too


def step(folder, *scripts, kind="llama", template=TEMPLATE, generation=None, observation="lo", sizes=None, **settings):
    random_model(folder, kind, piece_tokenizer(template), **sizes or {})
    if generation:
        GenerationConfig(**generation).save_pretrained(folder)
    trainer = WatchedTrainer(folder, Scripted(*scripts, observation=observation), **settings)
    return trainer, *trainer.step(1)


def turns_of(episodes):
    return [turn for episode in episodes for turn in episode.turns]


def test_the_sampled_ids_are_trained_even_where_the_tokenizer_prefers_others(tmp_path):
    trainer, episodes, metrics = step(tmp_path, [1], [0], batch_size=16)
    assert trainer.policy.chat.tokenizer.encode("hello") == [PIECES.index("hello")]
    assert any((HEL, LO) in pairwise(example.turn.sampled) for example in trainer.examples)
    assert [example.turn for example in trainer.examples] == turns_of(episodes)
    assert metrics["sampler_gap"] < 1e-4


def test_a_template_that_strips_earlier_reasoning(tmp_path):
    template = TEMPLATE.replace("m['content']", "m['content'].split('</think>')[-1]")
    _, episodes, metrics = step(tmp_path, [0, 0, 1], [0, 0, 0], template=template)
    reasoned = [episode for episode in episodes if THINK in episode.turns[0].sampled]
    assert reasoned
    for episode in reasoned:
        assert THINK not in episode.turns[1].context + episode.turns[2].context
        thought = PIECES[episode.turns[0].sampled[0]]
        assert thought in ("</think>", "\n", "<|unk|>") or episode.messages[2]["reasoning_content"].startswith(thought)
    assert metrics["trained_tokens"] == sum(len(turn.sampled) for turn in turns_of(episodes))
    assert metrics["sampler_gap"] < 1e-4


def test_contexts_equal_a_full_render_and_the_newline_after_a_turn_is_not_trained(tmp_path):
    trainer, episodes, _ = step(tmp_path, [0, 1], [0, 0])
    render = trainer.policy.chat.tokenizer.apply_chat_template
    for episode in episodes:
        assert episode.turns[1].context == render(episode.messages[:4], add_generation_prompt=True)["input_ids"]
    ended_at_once = [episode.turns for episode in episodes if episode.turns[0].sampled == [END]]
    assert ended_at_once
    for first, second in ended_at_once:
        assert second.context[: len(first.context) + 2] == [*first.context, END, NEWLINE]


@pytest.mark.parametrize("arguments", ['{"q":"a\\"b"}', {"q": 'a"b'}])
def test_a_tool_call_is_escaped_once_and_null_content_is_nothing(arguments):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}"
        "{% endfor %}{% endfor %}"
    )
    call = {"type": "function", "function": {"name": "search", "arguments": arguments}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    assert json.loads(
        ChatRenderer(piece_tokenizer(template), {END})._render([_with_parsed_calls(message)], (), prompt=False)
    ) == {"q": 'a"b'}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"), [("gpt2", {"resid_pdrop": 0.1}), ("mistral", {"sliding_window": 4, "attention_dropout": 0.1})]
)
def test_the_sampler_and_the_update_agree_whatever_the_models_own_settings(tmp_path, kind, sizes):
    generation = {"do_sample": True, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.5, "eos_token_id": END}
    trainer, episodes, _ = step(tmp_path, [1], [0], kind=kind, sizes=sizes, generation=generation, temperature=0.7)
    assert len({episode.turns[0].sampled[0] for episode in episodes}) > 2
    _, metrics = trainer.step(2)  # now that the adapter has an effect
    assert metrics["sampler_gap"] < 1e-4


def test_a_template_that_refuses_a_system_message_gets_its_text_from_the_user():
    template = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}"
    messages = [{"role": "system", "content": "hel"}, {"role": "user", "content": "lo"}]
    assert ChatRenderer(piece_tokenizer(template), {END}).encode(messages) == [HEL, NEWLINE, NEWLINE, LO]


def test_a_model_without_a_template_gets_its_opening_token():
    tokenizer = piece_tokenizer(None)
    tokenizer.bos_token = "<|start|>"
    assert ChatRenderer(tokenizer, {END}).encode([{"role": "user", "content": "lo"}])[0] == tokenizer.bos_token_id


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_either_stop_id_ends_the_turn_and_is_trained(tmp_path, kind, sizes):
    generation = {"eos_token_id": [END, THINK], "pad_token_id": END}
    trainer, *_ = step(tmp_path, [1], [0], kind=kind, sizes=sizes, generation=generation)
    trained = [example.turn.sampled for example in trainer.examples]
    assert {END, THINK} <= {tokens[-1] for tokens in trained}
    assert not {END, THINK} & {token for tokens in trained for token in tokens[:-1]}


def test_an_observation_longer_than_the_context_ends_the_episode_and_clips_nothing(tmp_path):
    trainer, episodes, _ = step(tmp_path, [1, 0], [0, 0], observation="lo" * 600)
    assert {(episode.ending, len(episode.turns)) for episode in episodes} == {("context_full", 1)}
    assert episodes[0].messages[-1]["content"] == "lo" * 600
    assert all(
        example.turn.context == trainer.policy.chat.encode(episodes[0].messages[:2]) for example in trainer.examples
    )


@pytest.mark.slow
def test_a_reply_that_the_template_refuses_is_the_models_failure_and_no_fault(tmp_path):
    template = "{% for m in messages if not m.content %}{{ raise_exception('Say something.') }}{% endfor %}" + TEMPLATE
    _, episodes, _ = step(tmp_path, [0, 1], template=template, batch_size=16)
    assert {(episode.ending, episode.reward) for episode in episodes} == {("done", 1), ("invalid_action", 0)}
