"""Base models in 4 bits, and checkpoints that come quantised."""

import json
import sys
from random import Random
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from evomesh.core.run_config import RunConfig
from evomesh.envs.fetch import Fetch
from evomesh.model import hardware, memory, quantization
from evomesh.model.construction import skeleton
from evomesh.model.sampling import Turn
from tests.support.models import load_policy, random_model
from tests.support.toys import WatchedTrainer

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
TURN = Turn([3, 4, 5], Random(), [6, 7, 8])
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])  # MXFP4's values, by code


@pytest.fixture
def in_fp32(monkeypatch):
    monkeypatch.setattr(hardware, "precision", lambda: torch.float32)


def logprobs_of(policy):
    return policy.engine.score([TURN], 1.0).logprobs_T


def stock_logprobs(model):
    ids = torch.tensor([TURN.context + TURN.sampled], device=model.device)
    return model(input_ids=ids).logits[0, 2:-1].log_softmax(-1).gather(1, ids[0, 3:, None]).flatten()


def success(trainer):
    return fmean(episode.success for episode in trainer.context.evaluate())


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_a_base_in_4_bits_learns_on_the_tree_and_resumes_to_the_same_weights(novice, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(hardware, "precision", lambda: precision)
    settings = {"load_in_4bit": True, "learning_rate": 2e-3, "eval_tasks": 32}
    unbroken = WatchedTrainer(novice, Fetch(), **settings)
    assert unbroken.policy.engine.name == "tree"
    before = success(unbroken)
    for number in range(1, 7):
        unbroken.step(number)
        if number == 4:
            unbroken.save(tmp_path)
    assert before < 0.3 < 0.8 < success(unbroken)

    resumed = WatchedTrainer(novice, Fetch(), **settings)
    resumed.restore(tmp_path)
    resumed.step(5)
    resumed.step(6)
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), atol=0, rtol=0)


def test_scores_and_gradients_in_4_bits_are_those_of_stock_peft(tmp_path, in_fp32):
    base = tmp_path / "base"
    unquantised, _ = random_model(base)
    policy = load_policy(base, load_in_4bit=True)
    assert not torch.allclose(logprobs_of(policy).cpu(), stock_logprobs(unquantised), atol=1e-2)
    for parameter in policy.parameters.values():
        parameter.data.normal_(std=0.1)
    policy.save(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(base, quantization_config=BitsAndBytesConfig(**NF4), use_kernels=False)
    expected = stock_logprobs(PeftModel.from_pretrained(stock, tmp_path, is_trainable=True).train())
    found = logprobs_of(policy)
    (expected.sum() + found.sum()).backward()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    for name, parameter in policy.parameters.items():
        torch.testing.assert_close(parameter.grad, stock.get_parameter(name).grad, atol=1e-4, rtol=1e-4)


def test_the_size_of_a_loaded_model_is_that_of_its_skeleton(tmp_path):
    model, _ = random_model(tmp_path)
    config = RunConfig(load_in_4bit=True)
    policy = load_policy(tmp_path, load_in_4bit=True)
    adapter = sum(parameter.numel() for parameter in policy.parameters.values())
    size = memory.size_of(skeleton(model.config), config)
    loaded = memory.size_of(policy.model, config)
    assert (loaded.parameters - adapter, loaded.linear - adapter) == (size.parameters, size.linear)
    assert sum(weight.nbytes for weight in policy.model.parameters() if weight.dtype == torch.uint8) == size.linear / 2


@pytest.mark.parametrize(
    "stored", [NF4 | {"bnb_4bit_compute_dtype": "float16"}, {"load_in_8bit": True}], ids=["4 bits", "8 bits"]
)
def test_a_base_that_comes_quantised_with_bitsandbytes_learns(tmp_path, stored):
    random_model(tmp_path / "whole")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "whole", quantization_config=BitsAndBytesConfig(**stored))
    random_model(tmp_path / "quantised")  # for its tokenizer
    model.save_pretrained(tmp_path / "quantised")
    policy = load_policy(tmp_path / "quantised")
    assert policy.engine.name == "tree" or "load_in_8bit" in stored
    optimizer = torch.optim.Adam(policy.parameters.values(), lr=1e-2)
    before = logprobs_of(policy).mean().item()
    for _ in range(5):
        (-logprobs_of(policy).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert logprobs_of(policy).mean() > before + 1


def store_in_mxfp4(folder):
    """Returns the model that the checkpoint stands for."""
    model, _ = random_model(folder, "gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        weights[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        weights[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        model.get_parameter(name).data = (E2M1[codes] / 2**5).flatten(2).transpose(1, 2).contiguous()
    overwrite(folder, weights, quant_method="mxfp4")
    return model


def store_in_fp8(folder):
    model, _ = random_model(folder, "qwen3")
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 1 / 64)
        model.get_parameter(name).data = weights[name].float() / 64
    overwrite(folder, weights, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[32, 32])
    return model


def overwrite(folder, weights, **quantization_config):
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


@pytest.mark.parametrize("settings", [{"merge": True}, {"tune": "all"}], ids=str)
@pytest.mark.parametrize(("store", "name"), [(store_in_mxfp4, "mxfp4"), (store_in_fp8, "fp8")])
def test_a_checkpoint_is_dequantised_and_exported_whole(tmp_path, in_fp32, store, name, settings):
    expected = stock_logprobs(store(tmp_path / "base"))
    policy = load_policy(tmp_path / "base", **settings)
    assert policy.dequantized_from == name
    torch.testing.assert_close(logprobs_of(policy).cpu(), expected, atol=1e-4, rtol=1e-4)

    policy.export(tmp_path / "exported")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported", use_kernels=False)
    assert quantization.stored_format(exported.config) is None
    torch.testing.assert_close(stock_logprobs(exported), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"merge": True}, {"tune": "all"}], ids=str)
def test_weights_in_4_bits_are_neither_tuned_nor_merged_into(settings):
    with pytest.raises(ValueError, match="load_in_4bit: weights in 4 bits can't change"):
        RunConfig(load_in_4bit=True, **settings)


def test_importing_bitsandbytes_asks_the_hub_for_no_kernel(monkeypatch):
    def import_as_bitsandbytes_does(name):
        if name == "bitsandbytes":
            with pytest.raises(ImportError):
                from kernels import get_kernel  # noqa: F401
        return sys.modules[name]

    monkeypatch.setattr(quantization, "import_module", import_as_bitsandbytes_does)
    assert quantization.import_bitsandbytes.__wrapped__().__name__ == "bitsandbytes"
    assert sys.modules["kernels"].get_kernel
