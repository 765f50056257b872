"""The tree engine at its edges: in bf16, and when a model falls back to the plain engine after packing."""

import gc
import weakref
from dataclasses import replace
from random import Random

import pytest
import torch

from evomesh.core.run_config import RunConfig
from evomesh.model import hardware, policy
from evomesh.model.engines import frozen
from evomesh.model.ranks import ALONE
from evomesh.model.sampling import SamplingParams, Turn
from evomesh.train.learner import Example, Learner
from tests.support.models import load_policy, random_model, word_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return word_tokenizer()


def sampled_by(engine):
    turns = [Turn([3, 4, 5, 6 + seed % 2], Random(seed)) for seed in range(6)]
    engine.sample(turns, SamplingParams(0.7, 5, frozenset()), lambda: None, keep=True)
    return turns


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_layers_that_share_weights_give_the_models_own_results(tmp_path, monkeypatch, tokenizer, precision):
    hardware.set_precision(precision)
    random_model(tmp_path, tokenizer=tokenizer)
    load = policy.load_model

    def load_tied(*arguments, **options):
        model = load(*arguments, **options)
        first, second = model.model.layers
        second.mlp.down_proj.weight = first.mlp.down_proj.weight
        return model

    monkeypatch.setattr(policy, "load_model", load_tied)
    engine = load_policy(tmp_path).engine
    turn = Turn([3, 4, 5], Random(), [6])
    stock = load_tied(tmp_path, torch.float32, hardware.device())
    expected = stock(torch.tensor([turn.context], device=stock.device)).logits[0, -1].log_softmax(-1)[6]
    assert engine.score([turn], 1.0).logprobs_T.item() == pytest.approx(expected.item(), abs=0.1)


def test_the_plain_engine_keeps_no_packed_weights(tmp_path, monkeypatch, tokenizer):
    hardware.set_precision("bfloat16")
    random_model(tmp_path, "diffllama", tokenizer)
    made = []
    initialize = frozen.FrozenWeights.__init__

    def note(self, *arguments):
        made.append(weakref.ref(self))
        initialize(self, *arguments)

    monkeypatch.setattr(frozen.FrozenWeights, "__init__", note)
    engine = load_policy(tmp_path).engine
    gc.collect()
    assert engine.name == "plain"
    assert made
    assert not any(reference() for reference in made)
    assert all(len(turn.sampled) == 5 for turn in sampled_by(engine))


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("tune", ["lora", "all"])
def test_a_gradient_in_bf16_is_near_that_in_fp32(tmp_path, tokenizer, tune, recompute):
    random_model(tmp_path, "qwen3", tokenizer, num_hidden_layers=3)
    settings = {"tune": tune, "kl_coef": 0.1, "temperature": 0.7}
    turns = None
    gradients = []
    for precision in ("bfloat16", "float32"):
        hardware.set_precision(precision)
        trained = load_policy(tmp_path, **settings)
        assert trained.engine.name == "tree"
        trained.engine.limits = replace(trained.engine.limits, recompute=recompute, logit_rows=7)
        torch.manual_seed(1)
        for parameter in trained.parameters.values():
            parameter.data += 0.02 * torch.randn_like(parameter)
        turns = turns or sampled_by(trained.engine)
        examples = [Example(turn, index - 2.5) for index, turn in enumerate(turns)]
        Learner(trained, RunConfig(**settings), ALONE, lambda: None)._gradients(examples, 30, len(turns))
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in trained.parameters.values()]))
    rounded, exact = gradients
    assert (rounded - exact).norm() < 0.1 * exact.norm()


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_reads_any_strides(dtype):
    """Autograd hands on slices and expanded tensors."""
    torch.manual_seed(0)
    inputs = torch.randn(8, 5).to(dtype).T
    wide = torch.randn(8, 32).to(dtype)
    for weight in (wide[:, 4:20], wide[:, ::2], wide[:1].expand(8, -1), wide[:, :1].expand(-1, 16)):
        torch.testing.assert_close(frozen.product(inputs, weight), inputs @ weight, atol=0.05, rtol=0.02)
