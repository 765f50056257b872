"""Which layers are adapted, in models with experts and with towers for images."""

from random import Random

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from evomesh.core.run_config import RunConfig
from evomesh.model import hardware, memory
from evomesh.model.base_models import BaseModelFiles
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from tests.support.models import SIZES, load_policy, random_model, word_tokenizer

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
PER_LAYER = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
WRAPPERS = {
    "gemma3": (TWO_KINDS, TOWER | {"image_size": 28, "patch_size": 14}),
    "gemma4": (TWO_KINDS | PER_LAYER | {"global_head_dim": 32}, TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
    "qwen3_5": (
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
    ),
}
IDS = torch.tensor([[3, 4, 5, 6, 7]])


@pytest.fixture(autouse=True)
def in_fp32_on_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "device", lambda: torch.device("cpu"))
    monkeypatch.setattr(hardware, "precision", lambda: torch.float32)


def make_model(folder, kind):
    if kind == "gpt_oss":
        random_model(folder, kind, num_local_experts=4, num_experts_per_tok=2)
    elif kind == "qwen2_moe":  # it has shared experts, and enough layers for peft to shorten their names
        random_model(folder, kind, num_hidden_layers=3, shared_expert_intermediate_size=16, **EXPERTS)
    else:
        text, vision = WRAPPERS[kind]
        config = AutoConfig.for_model(kind, text_config=SIZES | text | {"vocab_size": 512}, vision_config=vision)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)
    return folder


def stock_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def randomise(parameters):
    torch.manual_seed(1)
    for parameter in parameters:
        parameter.data.normal_(std=0.1)


def assert_same_scores(policy, stock):
    turn = Turn(IDS[0, :2].tolist(), Random(), IDS[0, 2:].tolist())
    expected = stock(input_ids=IDS).logits[0, 1:-1].log_softmax(-1).gather(1, IDS[0, 2:, None]).flatten()
    (found,) = policy.engine.logprobs([turn], lambda: None)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("kind", "experts"),
    [*((kind, False) for kind in WRAPPERS), ("qwen2_moe", False), ("qwen2_moe", True), ("gpt_oss", True)],
)
def test_towers_and_routers_stay_frozen_and_stock_peft_loads_the_adapter(tmp_path, kind, experts):
    base = make_model(tmp_path / "base", kind)
    policy = load_policy(base, lora_experts=experts)
    names = " ".join(policy.parameters)
    assert policy.context_limit == 512
    assert "q_proj" in names
    assert (".experts." in names) == experts
    assert not any(part in names for part in ("vision", "visual", "router", ".gate.", "shared_expert_gate"))

    randomise(policy.parameters.values())
    policy.save(tmp_path)
    stock = PeftModel.from_pretrained(stock_model(base), tmp_path, is_trainable=True)
    assert stock.get_nb_trainable_parameters()[0] == sum(weight.numel() for weight in policy.parameters.values())
    assert_same_scores(policy, stock)
    assert load_policy(base, tmp_path, lora_experts=experts).parameters.keys() == policy.parameters.keys()


@pytest.mark.parametrize(("kind", "part"), [("gemma3", "vision_tower"), ("qwen2_moe", ".experts.")])
def test_a_stored_adapter_on_every_linear_layer_resumes_and_serves_whole(tmp_path, kind, part):
    base = make_model(tmp_path / "base", kind)
    stored = tmp_path / "stored"
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    stock = get_peft_model(stock_model(base), lora).eval()
    weights = {name: weight for name, weight in stock.get_base_model().named_parameters() if weight.requires_grad}
    assert any(part in name for name in weights)
    randomise(weights.values())
    stock.save_pretrained(stored)

    served = load_policy(base, stored)
    resumed = Policy(BaseModelFiles("tiny", base), RunConfig(), None, (stored / "adapter_config.json").read_bytes())
    resumed.load(stored)
    for policy in (served, resumed):
        assert list(policy.parameters) == list(weights)  # the optimiser's state goes by this order
        torch.testing.assert_close(policy.parameters, weights)
        assert_same_scores(policy, stock)
    resumed.save(tmp_path)
    torch.testing.assert_close(load_policy(base, tmp_path).parameters, weights)


def limits_of(kind, **sizes):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **(SIZES | sizes)))
    return memory.limits(model, RunConfig(memory_budget_gb=1))


def test_the_limits_follow_sizes_that_differ_by_layer():
    llama = limits_of("llama")
    gemma4 = limits_of("gemma4_text", global_head_dim=48, **TWO_KINDS)
    assert gemma4.cached_nodes == pytest.approx(llama.cached_nodes / 2, abs=1)

    gemma3n = limits_of("gemma3n_text", intermediate_size=[64, 256], num_kv_shared_layers=0, **TWO_KINDS)
    assert gemma3n.chunk_nodes == limits_of("llama", intermediate_size=256).chunk_nodes


def test_a_chunk_is_smaller_if_a_token_passes_through_more_experts():
    few = limits_of("gpt_oss", num_local_experts=8, num_experts_per_tok=1)
    many = limits_of("gpt_oss", num_local_experts=8, num_experts_per_tok=8)
    assert many.chunk_nodes < few.chunk_nodes / 2
