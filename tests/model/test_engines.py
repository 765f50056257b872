"""The prefix tree against the plain computation. On a machine with a GPU these run on it, in fp32."""

from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from evomesh.core.run_config import RunConfig
from evomesh.model import hardware
from evomesh.model.engines import PlainEngine, TreeEngine, attention, blocks, cpu_attention, linear, plain, tree
from evomesh.model.engines.kv_cache import KeyValueCache
from evomesh.model.engines.trie import PrefixTree
from evomesh.model.kernels import attention as attention_kernels
from evomesh.model.memory import Limits
from evomesh.model.ranks import ALONE
from evomesh.model.sampler import draw_tokens
from evomesh.model.sampling import SamplingParams, Turn
from evomesh.train.learner import Example, Learner
from tests.support.models import load_policy, random_model

KINDS = {
    "llama": ({}, TreeEngine),
    "qwen3": ({}, TreeEngine),
    "gpt2": ({}, TreeEngine),
    "mistral": ({"sliding_window": 4}, TreeEngine),
    "mamba": ({"state_size": 4}, PlainEngine),
    "diffllama": ({}, PlainEngine),  # it attends twice in a layer, which only the parity check shows
    "qwen2": ({}, TreeEngine),  # with biases
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, TreeEngine),
}
TOKENS = st.lists(st.integers(3, 5), min_size=1, max_size=5)
EPISODES = st.lists(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=3), min_size=1, max_size=5)
# So small that short sequences cross every boundary.
SMALL = Limits(cached_nodes=40, prefill_nodes=6, chunk_nodes=16, logit_rows=5)


@pytest.fixture(scope="module", autouse=True)
def exact():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_block_rows", lambda _: 7)
        patch.setattr(hardware, "precision", lambda: torch.float32)
        yield


@pytest.fixture(scope="module", params=[*((kind, "lora") for kind in KINDS), ("llama", "all")], ids="-".join)
def pair(request, tmp_path_factory):
    """A policy that has moved from its start, and the same weights as stock transformers and peft load them."""
    kind, tune = request.param
    folder = tmp_path_factory.mktemp("base")
    saved = tmp_path_factory.mktemp("saved")
    options, engine = KINDS[kind]
    random_model(folder, kind, **options)
    policy = load_policy(folder, tune=tune, kl_coef=0.3)
    assert type(policy.engine) is engine
    policy.engine.limits = SMALL
    for parameter in policy.parameters.values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    policy.save(saved)

    def load(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", use_kernels=False)
        return model.to(hardware.device())

    stock = load(saved) if tune == "all" else PeftModel.from_pretrained(load(folder), saved, is_trainable=True)
    return policy, stock.eval(), load(folder)


def padded(model, turns, temperature):
    """Each sampled token's log-probability, and the entropy where it was sampled."""
    rows = [torch.tensor(turn.context + turn.sampled) for turn in turns]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device)
    logits = model(input_ids=ids.clamp(min=0), attention_mask=ids >= 0).logits / temperature
    acting = torch.cat([logits[row, len(turn.context) - 1 : len(rows[row]) - 1] for row, turn in enumerate(turns)])
    choices = torch.distributions.Categorical(logits=acting)
    return choices.log_prob(ids.new_tensor([token for turn in turns for token in turn.sampled])), choices.entropy()


def turns_of(episodes):
    turns = []
    for episode in episodes:
        history = []
        for observation, reply in episode:
            turns.append(Turn(history + observation, Random(), reply))
            history = history + observation + reply
    return turns


def gradients(learner, policy, examples):
    """The metrics and the gradient of an update, before it is clipped and applied."""
    tokens = sum(len(example.turn.sampled) for example in examples)
    metrics = learner._gradients(examples, tokens, len(examples))
    found = [parameter.grad for parameter in policy.parameters.values()]
    policy.model.zero_grad()
    return metrics, found


@pytest.mark.slow
@settings(max_examples=15)
@given(EPISODES, st.integers(0, 1000))
def test_the_loss_and_its_gradient_equal_a_plain_padded_computation(pair, episodes, seed):
    policy, stock, start = pair
    rng = Random(seed)
    turns = turns_of(episodes)
    logprobs, entropies = padded(stock, turns, 0.7)
    # As on a later pass: some ratios lie inside the clip, and some outside.
    old = logprobs.detach() + logprobs.new_tensor([rng.choice((-0.5, -0.1, 0, 0.1, 0.5)) for _ in logprobs])
    parts = old.split([len(turn.sampled) for turn in turns])
    examples = [Example(turn, rng.uniform(-2, 2), old_T=part) for turn, part in zip(turns, parts, strict=True)]

    advantages = logprobs.new_tensor([example.advantage for example in examples for _ in example.turn.sampled])
    ratios = (logprobs - old).exp()
    gaps = padded(start, turns, 0.7)[0].detach() - logprobs
    gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    loss = (-gains + 0.3 * (gaps.exp() - gaps - 1) - 0.05 * entropies).mean()
    expected = torch.autograd.grad(loss, [parameter for parameter in stock.parameters() if parameter.requires_grad])

    learner = Learner(policy, RunConfig(temperature=0.7, kl_coef=0.3, entropy_coef=0.05), ALONE, lambda: None)
    metrics, found = gradients(learner, policy, examples)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4, rel=1e-4)
    torch.testing.assert_close(found, list(expected), atol=2e-4, rtol=1e-3)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(TOKENS, min_size=1, max_size=6))
def test_the_sampler_reports_what_a_plain_computation_gives_over_several_turns(pair, prompts):
    policy, stock, _ = pair
    sampling = SamplingParams(0.7, 4, frozenset(range(3, 40)))
    played = []
    policy.engine.clear_caches()
    for number in range(3):
        turns = [Turn(prompt, Random(f"{number}/{index}")) for index, prompt in enumerate(prompts)]
        policy.engine.sample(turns, sampling, lambda: None)
        played += turns
        # Some histories grow, and some are asked again as they were.
        prompts = [turn.context + ([*turn.sampled, 4] if index % 2 else []) for index, turn in enumerate(turns)]
    reported = torch.tensor([logprob for turn in played for logprob in turn.logprobs])
    torch.testing.assert_close(reported, padded(stock, played, 0.7)[0].cpu(), atol=1e-4, rtol=0)
    assert all(sampling.finished(turn) and not sampling.stop_ids & set(turn.sampled[:-1]) for turn in played)


def test_the_sampler_scores_given_tokens_as_a_plain_computation_does(pair):
    policy, stock, _ = pair
    turns = [example.turn for example in uneven_examples()]
    logprobs = policy.sampler.logprobs(turns, lambda: None)
    assert [len(part) for part in logprobs] == [len(turn.sampled) for turn in turns]
    torch.testing.assert_close(torch.cat(logprobs), padded(stock, turns, 1.0)[0], atol=1e-4, rtol=0)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(TOKENS, min_size=1, max_size=4), st.sampled_from([8, 20, 200]), st.integers(1, 2))
def test_an_update_that_draws_on_the_samplers_work_has_the_plain_gradient(pair, prompts, room, kept_turns):
    policy, stock, _ = pair
    sampling = SamplingParams(1.0, 3, frozenset({2}))
    played = []
    policy.engine.clear_caches()
    policy.engine.limits = replace(SMALL, chunk_nodes=room, cached_nodes=2 * room)
    for number in range(2):
        turns = [Turn(prompt, Random(f"{number}/{index}")) for index, prompt in enumerate(prompts)]
        policy.engine.sample(turns, sampling, lambda: None, keep=number < kept_turns)
        played = played + turns
        prompts = [[*turn.context, *turn.sampled, 4] for turn in turns]
    policy.engine.release_memory()

    loss = -padded(stock, played[::-1], 1.0)[0].mean()
    expected = torch.autograd.grad(loss, [parameter for parameter in stock.parameters() if parameter.requires_grad])
    learner = Learner(policy, RunConfig(), ALONE, lambda: None)
    metrics, found = gradients(learner, policy, [Example(turn, 1.0) for turn in played[::-1]])
    policy.engine.limits = SMALL
    assert metrics["sampler_gap"] < 1e-4
    torch.testing.assert_close(found, list(expected), atol=2e-4, rtol=1e-3)


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_rows_that_read_only_their_own_ancestors_give_the_masked_result_and_gradient(tmp_path, monkeypatch, kind):
    random_model(tmp_path, kind, num_hidden_layers=3)
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cpu"))
    policy = load_policy(tmp_path)
    for parameter in policy.parameters.values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    gathered = []
    attend = cpu_attention._attend_to_own_ancestors
    monkeypatch.setattr(cpu_attention, "_attend_to_own_ancestors", lambda *given: gathered.append(1) or attend(*given))
    monkeypatch.setattr(cpu_attention, "_MAX_GATHERED", 2000)
    monkeypatch.setattr(blocks, "_GATHERED_PAIR_COST", 2)

    def play():
        turns = [Turn([3, 4, *range(5 + index, 8 + 2 * index)], Random(index)) for index in range(7)]
        policy.engine.clear_caches()
        policy.engine.sample(turns, SamplingParams(1.0, 6, frozenset()), lambda: None, keep=True)
        learner = Learner(policy, RunConfig(), ALONE, lambda: None)
        return [turn.logprobs for turn in turns], gradients(learner, policy, [Example(t, 1.0) for t in turns])[1]

    own = play()
    assert gathered
    gathered.clear()
    monkeypatch.setattr(blocks, "_GATHERED_PAIR_COST", 1e9)
    torch.testing.assert_close(own, play(), atol=1e-5, rtol=1e-3)
    assert not gathered
    monkeypatch.setattr(attention, "_uses_sdpa", lambda _: True)  # as on a GPU
    torch.testing.assert_close(own, play(), atol=1e-5, rtol=1e-3)


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("pair_cost", [0, 1e9])
@pytest.mark.parametrize("cached", [False, True])
def test_attention_in_bf16_is_not_spoilt_by_a_large_part_that_all_keys_share(monkeypatch, pair_cost, cached):
    """As the key biases of Qwen2.5 give, whose scores are in the thousands."""
    monkeypatch.setattr(hardware, "precision", lambda: torch.bfloat16)
    monkeypatch.setattr(blocks, "_GATHERED_PAIR_COST", pair_cost)
    monkeypatch.setattr(attention_kernels, "_SPARSE_PAIR_COST", pair_cost)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 12, 16).bfloat16()
    query[..., 0] = 40
    key[..., 0] = 200
    layer = torch.nn.Module()
    sequence = PrefixTree()
    cache = KeyValueCache(12) if cached else None
    parts = []
    for nodes in [range(5), range(5, 12)] if cached else [range(12)]:
        sequence.add(range(nodes.stop))
        tree_pass = attention.TreePass(sequence, nodes, query.device, kv_cache=cache)
        inputs = [states[:, :, nodes] for states in (query, key, value)]
        parts.append(attention._attend(layer, *inputs, None, tree_pass=tree_pass)[0])
        if cached:
            cache.nodes = nodes.stop
    found = torch.cat(parts, 1)
    exact = scaled_dot_product_attention(query.float(), key.float(), value.float(), is_causal=True)
    torch.testing.assert_close(found.transpose(1, 2).float(), exact, atol=0.03, rtol=0)


def sample_in_a_cache(policy, monkeypatch, cached_nodes, stop_ids=()):
    """The turns, the rows of each decoding pass, and the most nodes that the cache held."""
    monkeypatch.setattr(tree, "_RESERVED_TOKENS", 2)
    policy.engine.limits = replace(SMALL, cached_nodes=cached_nodes)
    policy.engine.clear_caches()
    turns = [Turn([3, 4, 5, 6 + index], Random(index)) for index in range(8)]
    rows = []
    nodes = []

    def watch(drawing, *arguments):
        rows.append(len(drawing))
        nodes.append(policy.engine._cache.nodes)
        draw_tokens(drawing, *arguments)

    monkeypatch.setattr(tree, "draw_tokens", watch)
    policy.engine.sample(turns, SamplingParams(1.0, 30, frozenset(stop_ids)), lambda: None)
    return turns, rows, max(nodes)


@pytest.mark.slow
@pytest.mark.parametrize("cached_nodes", [40, 70, 150])
def test_turns_that_outgrow_the_cache_take_turns_and_sample_the_same_tokens(tmp_path, monkeypatch, cached_nodes):
    random_model(tmp_path)
    policy = load_policy(tmp_path)
    expected, _, _ = sample_in_a_cache(policy, monkeypatch, 1000)
    turns, rows, max_nodes = sample_in_a_cache(policy, monkeypatch, cached_nodes)
    assert [turn.sampled for turn in turns] == [turn.sampled for turn in expected]
    torch.testing.assert_close([t.logprobs for t in turns], [t.logprobs for t in expected], atol=1e-4, rtol=0)
    assert rows[0] == 8
    assert max_nodes <= cached_nodes


def test_a_reply_stays_cached_when_its_prompt_comes_again(pair):
    policy, stock, _ = pair
    engine = policy.engine.fork()
    engine.limits = replace(SMALL, cached_nodes=24)
    played = []

    def sample(turn, tokens):
        engine.sample([turn], SamplingParams(0.7, tokens, frozenset()), lambda: None)
        played.append(turn)
        return turn

    first = sample(Turn([3, 4, 5], Random(0)), 8)
    assert sample(Turn([3, 4, 5], Random(0)), 4).sampled == first.sampled[:4]
    sample(Turn([3, 4, 5], Random(1)), 4)
    assert engine.uncached(first.inputs) == 0
    sample(first, 16)  # the cache is full, and keeps only this reply
    reported = torch.tensor([logprob for turn in played for logprob in turn.logprobs])
    torch.testing.assert_close(reported, padded(stock, played, 0.7)[0].cpu(), atol=1e-4, rtol=0)


def test_on_the_plain_path_a_high_limit_keeps_nobody_out_of_the_batch(tmp_path, monkeypatch):
    def sample():
        turns = [Turn([3, 4, 5 + index], Random(index), max_new_tokens=30 if index else 2) for index in range(3)]
        size = engine.batch_size(turns)
        engine.sample(turns, SamplingParams(1.0, 30, frozenset()), lambda: None)
        return size, [turn.sampled for turn in turns]

    random_model(tmp_path, "diffllama")
    engine = load_policy(tmp_path).engine
    engine.limits = SMALL
    size, expected = sample()
    assert size == 1
    monkeypatch.setattr(plain, "_TOKENS_PER_ROUND", 7)
    assert sample() == (3, expected)


def test_short_replies_decode_together_however_long_they_might_have_been(tmp_path, monkeypatch):
    random_model(tmp_path)
    turns, rows, _ = sample_in_a_cache(load_policy(tmp_path), monkeypatch, 60, stop_ids=range(0, 1000, 2))
    assert len(rows) == max(len(turn.sampled) for turn in turns)


@pytest.mark.parametrize("keep", [False, True])
def test_the_update_computes_only_the_last_block_again_and_the_gap_still_shows_a_fault(tmp_path, monkeypatch, keep):
    random_model(tmp_path, num_hidden_layers=3)
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cpu"))
    policy = load_policy(tmp_path)
    computed = []
    compute = linear._Adapted.compute
    turns = [Turn([3] * 20, Random(index)) for index in range(4)]
    policy.engine.sample(turns, SamplingParams(1.0, 4, frozenset()), lambda: None, keep=keep)

    monkeypatch.setattr(linear._Adapted, "compute", lambda *given: computed.append(1) or compute(*given))
    policy.parameters["model.layers.2.self_attn.v_proj.lora_B.default.weight"].data.normal_()
    metrics, _ = gradients(Learner(policy, RunConfig(), ALONE, lambda: None), policy, [Example(t, 1.0) for t in turns])
    assert len(computed) == (4 if keep else 12)  # q, k and v are one layer, and so are gate and up
    assert metrics["sampler_gap"] > 0.01


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_the_fused_loss_has_the_plain_gradient_where_replies_branch(pair, temperature):
    policy, stock, _ = pair
    turns = [Turn([3, 4, 5], Random(), reply) for reply in ([6, 7, 8], [6, 9], [10, 7, 8, 9, 3, 4])]
    loss = -padded(stock, turns, temperature)[0].mean()
    expected = torch.autograd.grad(loss, [parameter for parameter in stock.parameters() if parameter.requires_grad])
    learner = Learner(policy, RunConfig(temperature=temperature), ALONE, lambda: None)
    metrics, found = gradients(learner, policy, [Example(turn, None) for turn in turns])
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(found, list(expected), atol=2e-4, rtol=1e-3)


def uneven_examples():
    rng = Random(0)
    tokens = [[rng.randrange(3, 50) for _ in range(length)] for length in (2, 5, 40, 90)]
    return [Example(Turn(ids[: len(ids) // 2], rng, ids[len(ids) // 2 :]), rng.uniform(-1, 1)) for ids in tokens]


@pytest.mark.slow
@pytest.mark.parametrize("limits", [SMALL, replace(SMALL, chunk_nodes=50), replace(SMALL, recompute=True)])
def test_the_gradient_does_not_depend_on_how_the_batch_is_cut(pair, limits, monkeypatch):
    policy, *_ = pair
    learner = Learner(policy, RunConfig(), ALONE, lambda: None)
    monkeypatch.setattr(policy.engine, "limits", Limits(1000, 1000, 1000, 1000))
    whole = gradients(learner, policy, uneven_examples())[1]
    policy.engine.limits = limits
    torch.testing.assert_close(gradients(learner, policy, uneven_examples())[1], whole, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_running_out_of_memory_gives_smaller_chunks_and_the_same_update(tmp_path, caplog):
    random_model(tmp_path)
    policy = load_policy(tmp_path)
    passes = []
    learner = Learner(policy, RunConfig(), ALONE, lambda: None)
    whole = gradients(learner, policy, uneven_examples())[1]

    def allocate(_, ids):
        passes.append(ids[0].numel())
        if len(passes) == 2 or len(passes) > 9:  # in the middle of the first update, and all through the second
            torch.empty(2**60, dtype=torch.uint8, device=hardware.device())

    policy.model.get_input_embeddings().register_forward_pre_hook(allocate)
    policy.engine.limits = replace(policy.engine.limits, chunk_nodes=100)
    torch.testing.assert_close(gradients(learner, policy, uneven_examples())[1], whole, atol=1e-5, rtol=1e-3)
    assert "smaller chunks" in caplog.text

    passes += [0] * 9
    with pytest.raises(RuntimeError, match="memory"):
        gradients(learner, policy, uneven_examples())


def test_a_shared_prefix_is_computed_once(tmp_path):
    random_model(tmp_path)
    policy = load_policy(tmp_path)
    computed = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    turns = [Turn([3] * 20 + [4 + index % 2], Random(index)) for index in range(8)]
    policy.engine.sample(turns, SamplingParams(1.0, 1, frozenset({2})), lambda: None)
    policy.engine.score(turns, 1.0)
    assert sum(computed[:-1]) == 22
    assert computed[-1] == 22


@pytest.mark.parametrize(
    ("kind", "reason"), [("mamba", "layers of type linear_attention"), ("diffllama", "parity check")]
)
def test_the_log_says_when_and_why_the_plain_path_runs(tmp_path, caplog, kind, reason):
    random_model(tmp_path, kind, **KINDS[kind][0])
    load_policy(tmp_path)
    assert "plain path" in caplog.text
    assert reason in caplog.text
