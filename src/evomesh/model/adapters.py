"""Which layers of a model get a LoRA adapter."""

import json
import re
from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from evomesh.core.run_config import RunConfig

ADAPTER_CONFIG = "adapter_config.json"

# By a module's name. Text never reaches a tower, and a router that learns upsets the balance of its experts.
_TOWER = re.compile(r"vision|visual|image|audio|multi_modal")
_ROUTER = re.compile(r"router|\.(gate|shared_expert_gate)(\.|$)")
_EXPERT = re.compile(r"\.experts\.")
_TARGET_FIELDS = ("target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern")


def add_adapter(model: Any, config: RunConfig, stored: bytes | None) -> Any:
    """Adapt the model in place, and return peft's wrapper.

    `stored` is the config file of an adapter that is to be loaded. That adapter's layers are then the ones adapted.
    """
    if stored:
        fields = json.loads(stored)
        targets = {name: fields[name] for name in _TARGET_FIELDS if fields.get(name)}
    else:
        targets = {"target_modules": list(adapted_layers(model, config))}
        if config.lora_experts:
            targets["target_parameters"] = list(stacked_experts(model))
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=2 * config.lora_rank,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **targets,
    )
    has_stacked_experts = bool(stacked_experts(model))
    adapted: Any = get_peft_model(model, lora)
    if has_stacked_experts:
        # peft shortens the names to such as `down_proj`, and on loading would take those for the experts' too.
        adapted.peft_config["default"].target_modules = set(targets["target_modules"])
    return adapted


def adapted_layers(model: Any, config: RunConfig) -> dict[str, nn.Module]:
    # Mamba's kernels read the weights of two kinds of layer themselves, and would skip an adapter there.
    is_mamba = any(hasattr(module, "A_log") for module in model.modules())
    layers: dict[str, nn.Module] = {}
    for name, layer in text_layers(model).items():
        if _EXPERT.search(name) and not config.lora_experts:
            continue
        if is_mamba and name.endswith((".out_proj", ".dt_proj")):
            continue
        layers[name] = layer
    return layers


def text_layers(model: Any) -> dict[str, nn.Module]:
    """The linear layers that text passes through, without routers and the output layer."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not head
        and not (_TOWER.search(name) or _ROUTER.search(name))
    }


def stacked_experts(model: Any) -> dict[str, nn.Parameter]:
    """The parameters that each hold one matrix for every expert of a layer."""
    return {
        name: parameter for name, parameter in model.named_parameters() if parameter.ndim == 3 and _EXPERT.search(name)
    }


def has_experts(model: Any) -> bool:
    return bool(stacked_experts(model)) or any(map(_EXPERT.search, text_layers(model)))
