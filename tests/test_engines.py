"""The prefix tree against the plain computation."""

from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from evomesh.training import attention, engines
from evomesh.training.engines import PlainEngine, TreeEngine
from evomesh.training.sampling import Sampling, Turn
from tests.support.models import load_policy, random_model

KINDS = {
    "llama": ({}, TreeEngine),
    "qwen3": ({}, TreeEngine),
    "gpt2": ({}, TreeEngine),
    "mistral": ({"sliding_window": 4}, PlainEngine),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, PlainEngine),
}
TOKENS = st.lists(st.integers(3, 5), min_size=1, max_size=5)


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """A policy, and the same weights in a stock model."""
    folder = tmp_path_factory.mktemp(request.param)
    options, engine = KINDS[request.param]
    random_model(folder, request.param, **options)
    policy, stock = load_policy(folder), load_policy(folder)
    assert type(policy.engine) is engine
    stock._adapted.set_attn_implementation("eager")
    for name, parameter in policy.parameters.items():
        stock.parameters[name].data = parameter.data.normal_(std=0.05).clone()
    return policy, stock


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that short sequences cross every boundary."""
    monkeypatch.setattr(attention, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(engines, "_PREFILL_NODES", 6)
    monkeypatch.setattr(engines, "_CACHED_NODES", 40)


def padded_logprobs(stock, turns, temperature):
    rows = [torch.tensor(turn.context + turn.sampled) for turn in turns]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    logprobs = (stock._adapted(input_ids=ids, attention_mask=ids > 0).logits / temperature).log_softmax(-1)
    picked = logprobs[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
    return torch.cat([picked[row, len(turn.context) - 1 : len(rows[row]) - 1] for row, turn in enumerate(turns)])


@settings(max_examples=15)
@given(st.lists(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=3), min_size=1, max_size=5))
def test_logprobs_and_gradients_equal_a_plain_padded_computation(pair, episodes):
    policy, stock = pair
    turns = []
    for episode in episodes:
        history = []
        for observation, reply in episode:
            turns.append(Turn(history + observation, Random(), reply))
            history = history + observation + reply
    ours, theirs = policy.engine.logprobs(turns, 0.7), padded_logprobs(stock, turns, 0.7)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(ours))
    gradients = [
        torch.autograd.grad(lp @ weights, list(p.parameters.values())) for lp, p in ((ours, policy), (theirs, stock))
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@settings(max_examples=10)
@given(st.lists(TOKENS, min_size=1, max_size=6))
def test_the_sampler_reports_what_a_plain_computation_gives_over_several_turns(pair, prompts):
    policy, stock = pair
    sampling, played = Sampling(0.7, 4, frozenset(range(3, 40))), []
    policy.engine.forget()
    for number in range(3):
        turns = [Turn(prompt, Random(f"{number}/{index}")) for index, prompt in enumerate(prompts)]
        policy.engine.sample(turns, sampling, lambda: None)
        played += turns
        # Some histories grow, and some are asked again as they were.
        prompts = [turn.context + ([*turn.sampled, 4] if index % 2 else []) for index, turn in enumerate(turns)]
    played = [turn for turn in played if 0 not in turn.context + turn.sampled]  # the reference pads with 0
    reported = torch.tensor([logprob for turn in played for logprob in turn.logprobs])
    torch.testing.assert_close(reported, padded_logprobs(stock, played, 0.7), atol=1e-4, rtol=0)
    assert all(sampling.finished(turn) and not sampling.stop_ids & set(turn.sampled[:-1]) for turn in played)


def test_a_shared_prefix_is_computed_once(tmp_path):
    random_model(tmp_path)
    policy, computed = load_policy(tmp_path), []
    policy._adapted.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    turns = [Turn([3] * 20 + [4 + index % 2], Random(index)) for index in range(8)]
    policy.engine.sample(turns, Sampling(1.0, 1, frozenset({2})), lambda: None)
    policy.engine.logprobs(turns, 1.0)
    assert (sum(computed[:-1]), computed[-1]) == (22, 22)
