"""Each model family on the prefix tree, against stock transformers and peft."""

from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from evomesh.core.run_config import RunConfig
from evomesh.model import hardware
from evomesh.model.engines import attention, delta_net, plain, recurrent, sdpa_attention, tree
from evomesh.model.memory import Limits
from evomesh.model.ranks import ALONE
from evomesh.model.sampler import draw_tokens
from evomesh.model.sampling import SamplingParams, Turn
from evomesh.train.learner import Example, Learner
from tests.model.test_engines import gradients, padded, turns_of
from tests.support.families import FAMILIES, WINDOWED, family_model
from tests.support.models import load_policy, random_model, word_tokenizer
from tests.support.runners import ended

ROOMY = Limits(cached_nodes=1000, prefill_nodes=1000, chunk_nodes=1000, logit_rows=1000)
# It holds few turns and four recurrent states, and a prompt takes several passes.
SMALL = Limits(cached_nodes=50, prefill_nodes=6, chunk_nodes=16, logit_rows=5)
FULLY_TUNED = ["gemma4_text", "lfm2", "gpt_oss", "qwen3_5_text"]
PROMPT = list(range(3, 14))
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "init_std": 0.1}
SHORT_RUN = {"steps": 1, "batch_size": 1, "group_size": 2, "max_new_tokens": 2, "horizon": 2, "eval_tasks": 1}
tokenizer = cache(word_tokenizer)


@pytest.fixture(scope="module", autouse=True)
def exact():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_block_rows", lambda _: 7)
        patch.setattr(delta_net, "_CHUNK_TOKENS", 8)
        patch.setattr(tree, "_RESERVED_TOKENS", 2)
        patch.setattr(hardware, "precision", lambda: torch.float32)
        yield


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def build(family):
        folder = tmp_path_factory.mktemp(family)
        family_model(folder, family, tokenizer())
        return folder

    return build


@pytest.fixture(
    scope="module",
    params=[*((family, "lora") for family in FAMILIES), *((family, "all") for family in FULLY_TUNED)],
    ids="-".join,
)
def pair(request, folder_of, tmp_path_factory):
    """A policy that has moved from its start, and the same weights as stock transformers and peft load them."""
    family, tune = request.param
    policy = load_policy(folder_of(family), tune=tune)
    assert policy.engine.name == "tree"
    for parameter in policy.parameters.values():
        parameter.data += 0.03 * torch.randn_like(parameter)
    saved = tmp_path_factory.mktemp("saved")
    policy.save(saved)
    if tune == "all":
        return policy, load_stock(saved)
    return policy, PeftModel.from_pretrained(load_stock(folder_of(family)), saved, is_trainable=True).eval()


def load_stock(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", use_kernels=False)
    return model.to(hardware.device())


def limited(policy, limits):
    policy.engine.limits = limits
    policy.engine.clear_caches()
    return policy.engine


def branching_turns():
    """They branch at the root, within a window of it, in the prompt, in a reply and in a later turn."""
    first = (PROMPT, [20, 21, 22])
    return turns_of(
        [
            [first, ([23, 24], [25, 26, 27, 28, 29, 30])],
            [first, ([23, 31], [32])],
            [(PROMPT, [20, 33]), (list(range(30, 50)), [34, 35])],
            [([*PROMPT[:6], 36], [37, 38, 39])],
            [(PROMPT[:1], [40, 41])],
            [([42, 43], [44, 45, 46, 47, 48])],
        ]
    )


def play(engine, *, keep=False):
    """Three turns of episodes whose histories grow, are asked again, or lose their ends, as when reasoning is cut."""
    prompts = [PROMPT, PROMPT, PROMPT, [*PROMPT[:7], 20, 21], [*PROMPT[:2], 22], [23]]
    played = []
    for number in range(3):
        turns = [Turn(prompt, Random(f"{number}/{index}")) for index, prompt in enumerate(prompts)]
        engine.sample(turns, SamplingParams(1.0, 5, frozenset(range(3, 12))), lambda: None, keep=keep)
        played += turns
        prompts = [
            ([*turn.context, *turn.sampled, 4, 5], turn.context, [*turn.context[:-2], 6, 7, 8])[(index + number) % 3]
            for index, turn in enumerate(turns)
        ]
    return played


def reported(turns):
    return torch.tensor([logprob for turn in turns for logprob in turn.logprobs], device=hardware.device())


def assert_plain_gradient(policy, stock, turns):
    loss = -padded(stock, turns, 1.0)[0].mean()
    expected = torch.autograd.grad(loss, [parameter for parameter in stock.parameters() if parameter.requires_grad])
    learner = Learner(policy, RunConfig(), ALONE, lambda: None)
    _, found = gradients(learner, policy, [Example(turn, 1.0) for turn in turns])
    torch.testing.assert_close(found, list(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("recompute", [False, True])
def test_log_probabilities_and_gradients_equal_the_plain_ones(pair, recompute):
    policy, stock = pair
    turns = branching_turns()
    logprobs = limited(policy, replace(ROOMY, recompute=recompute)).logprobs(turns, lambda: None)
    torch.testing.assert_close(torch.cat(logprobs), padded(stock, turns, 1.0)[0], atol=1e-4, rtol=0)
    assert_plain_gradient(policy, stock, turns)


@pytest.mark.slow
def test_a_small_cache_gives_the_plain_log_probabilities_over_several_turns(pair):
    policy, stock = pair
    turns = play(limited(policy, SMALL))
    torch.testing.assert_close(reported(turns), padded(stock, turns, 1.0)[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_update_that_draws_on_the_samplers_work_has_the_plain_gradient(pair):
    policy, stock = pair
    turns = play(limited(policy, ROOMY), keep=True)
    torch.testing.assert_close(reported(turns), padded(stock, turns, 1.0)[0], atol=1e-4, rtol=0)
    assert_plain_gradient(policy, stock, turns)


def test_a_shared_prefix_is_computed_once(pair):
    policy, _ = pair
    engine = limited(policy, ROOMY)
    computed = []
    turns = [Turn([3] * 20 + [4 + index % 2], Random(index)) for index in range(8)]
    with policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel())):
        engine.sample(turns, SamplingParams(1.0, 1, frozenset()), lambda: None)
        engine.sample([Turn([3] * 10 + [6], Random())], SamplingParams(1.0, 1, frozenset()), lambda: None)
        engine.score(turns, 1.0)
    assert computed == [22, 1, 22]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tune"), [*((family, "lora") for family in FAMILIES), *((family, "all") for family in FULLY_TUNED)]
)
def test_it_samples_and_updates_in_bf16(folder_of, monkeypatch, family, tune):
    monkeypatch.setattr(hardware, "precision", lambda: torch.bfloat16)
    policy = load_policy(folder_of(family), tune=tune)
    assert policy.engine.name == "tree"
    turns = [Turn(context, Random(0)) for context in (PROMPT, [*PROMPT, 20], [*PROMPT[:5], 21])]
    for turn in turns:  # the last one branches off inside what is cached
        policy.engine.sample([turn], SamplingParams(1.0, 4, frozenset()), lambda: None, keep=True)
    learner = Learner(policy, RunConfig(), ALONE, lambda: None)
    _, found = gradients(learner, policy, [Example(turn, 1.0) for turn in turns])
    assert (reported(turns) - padded(load_stock(folder_of(family)), turns, 1.0)[0]).abs().mean() < 0.1
    assert 0 < torch.nn.utils.get_total_norm(found) < torch.inf


def forget_the_window(monkeypatch):
    monkeypatch.setattr(attention, "_window", lambda *_: None)


def forget_the_sinks(monkeypatch):
    attend = sdpa_attention.attend
    monkeypatch.setattr(sdpa_attention, "attend", lambda *given: attend(*given[:-1], None))


def forget_the_state(monkeypatch):
    advance = delta_net._advance

    def from_zero(layer, wave, state, *inputs):
        return advance(layer, wave, (state[0], 0 * state[1]), *inputs)

    monkeypatch.setattr(delta_net, "_advance", from_zero)


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        *((family, forget_the_window) for family in ("gemma3_text", "gemma4_text", "olmo3", "gpt_oss")),
        ("gpt_oss", forget_the_sinks),
        ("qwen3_5_text", forget_the_state),
    ],
)
def test_the_comparison_would_show_a_fault(folder_of, monkeypatch, family, fault):
    policy = load_policy(folder_of(family))
    turns = branching_turns()
    right = torch.cat(policy.engine.logprobs(turns, lambda: None))
    fault(monkeypatch)
    assert (torch.cat(policy.engine.logprobs(turns, lambda: None)) - right).abs().max() > 0.05


def test_recurrent_rows_decode_as_one_batch_from_kept_states(folder_of, monkeypatch):
    engine = limited(load_policy(folder_of("qwen3_5_text")), ROOMY)
    rows = []
    replayed = []
    step = delta_net._step
    recur = recurrent.recur
    monkeypatch.setattr(delta_net, "_step", lambda *given: rows.append(len(given[0])) or step(*given))
    monkeypatch.setattr(recurrent, "recur", lambda *given: replayed.append(given[1].shape[1]) or recur(*given))
    sampling = SamplingParams(1.0, 10, frozenset())

    turns = [Turn([*PROMPT, 20 + index], Random(index)) for index in range(6)]
    engine.sample(turns, sampling, lambda: None)
    assert rows == [6] * 10 * 2  # in each of two layers
    assert len(engine._state_cache._slots) == 6 + 1  # the tips, and the end of the prompt

    engine.sample([Turn([*turn.context, *turn.sampled, 4], Random(0)) for turn in turns], sampling, lambda: None)
    assert replayed == []
    engine.sample([Turn([*turns[0].context, *turns[0].sampled[:2], 0], Random(0))], sampling, lambda: None)
    assert replayed == [3] * 2  # from the end of the prompt


def test_sampling_goes_on_rightly_after_it_was_cancelled(folder_of):
    engine = limited(load_policy(folder_of("qwen3_5_text")), SMALL)

    def cancel():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        engine.sample(
            [Turn([3 + index, 4], Random()) for index in range(4)], SamplingParams(1.0, 2, frozenset()), cancel
        )
    turns = play(engine)
    expected = padded(load_stock(folder_of("qwen3_5_text")), turns, 1.0)[0]
    torch.testing.assert_close(reported(turns), expected, atol=1e-4, rtol=0)


def test_layers_that_share_keys_and_values_share_their_cache(folder_of):
    engine = load_policy(folder_of("gemma4_text")).engine
    engine.sample([Turn(PROMPT, Random())], SamplingParams(1.0, 2, frozenset()), lambda: None)
    assert len(engine._cache._buffers) == 2 * 2  # of four layers


@pytest.mark.parametrize(
    ("kind", "options", "engine"),
    [
        ("phi3", {"sliding_window": 8}, "tree"),
        # Its layers learn of the window only through the mask.
        ("phimoe", {"sliding_window": 8, "num_local_experts": 2}, "tree"),
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"], "num_dense_layers": 2}, "tree"),
        ("llama4_text", {"attention_chunk_size": 8, "intermediate_size_mlp": 64, "num_local_experts": 2}, "plain"),
        ("gemma2", WINDOWED | {"attn_logit_softcapping": 50.0}, "plain"),
    ],
)
def test_a_window_beyond_the_parity_check_is_never_ignored(tmp_path, kind, options, engine):
    random_model(tmp_path, kind, tokenizer(), **options)
    policy = load_policy(tmp_path)
    assert policy.engine.name == engine
    turns = branching_turns()
    logprobs = torch.cat(policy.engine.logprobs(turns, lambda: None))
    torch.testing.assert_close(logprobs, padded(load_stock(tmp_path), turns, 1.0)[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options", "batches"),
    [
        ("mamba", {"state_size": 4}, [5]),
        ("diffllama", {}, [5]),
        ("rwkv", {"attention_hidden_size": 64}, [1] * 5),  # its cached steps mix up the rows
        ("bart", BART, [1, 2, 1, 1]),  # its positions count the padding
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}, [4, 1]),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_the_plain_engine_pads_wherever_that_is_exact(tmp_path, monkeypatch, kind, options, batches, dtype, tolerance):
    monkeypatch.setattr(hardware, "precision", lambda: dtype)
    random_model(tmp_path, kind, tokenizer(), **options)
    policy = load_policy(tmp_path)
    assert policy.engine.name == "plain"
    rows = []
    monkeypatch.setattr(plain, "draw_tokens", lambda *given: rows.append(len(given[0])) or draw_tokens(*given))
    turns = [Turn(list(range(3, 3 + length)), Random(length)) for length in (5, 1, 20, 5, 9)]
    policy.engine.sample(turns, SamplingParams(1.0, 3, frozenset()), lambda: None)
    assert rows[::3] == batches
    stock = load_stock(tmp_path)
    expected = torch.cat([padded(stock, [turn], 1.0)[0] for turn in turns])
    torch.testing.assert_close(reported(turns), expected, atol=tolerance, rtol=0)


async def test_a_run_of_each_family_completes_on_the_tree(mesh, folder_of):
    families = ["gemma3", "gemma4", "olmo3", "granitemoehybrid", "lfm2", "gpt_oss", "qwen3_5"]
    mesh.settings["EVOMESH_MODEL_ALIASES"] = {family: folder_of(family) for family in families}
    await mesh.start("coordinator", "worker")
    for family in families:
        await mesh.train(family, base_model=family, **SHORT_RUN)
        status = await ended(mesh, family)
        assert (status["status"], status["engine"]) == ("completed", "tree"), status
