"""Leaner forward passes for linear layers, which is where nearly all of a step's time goes."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

_FEW_ROWS = 64


def streamline(model: nn.Module) -> None:
    """The results stay those of peft and torch, up to rounding."""
    for module in model.modules():
        if isinstance(module, LoraLinear) and type(module.base_layer) is nn.Linear:
            down, up = module.lora_A["default"], module.lora_B["default"]
            vars(module)["forward"] = partial(_adapted, module.base_layer, down, up, module.scaling["default"])
        elif type(module) is nn.Linear:
            vars(module)["forward"] = partial(_linear, module)


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    return _product(layer, inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)


def _adapted(base: Any, down: Any, up: Any, scale: float, inputs: Tensor) -> Tensor:
    inputs_RD = inputs.reshape(-1, inputs.shape[-1])
    outputs_RD = _product(base, inputs_RD)
    low_RD = (inputs_RD @ down.weight.T.to(inputs.dtype)).to(outputs_RD.dtype)
    return outputs_RD.addmm_(low_RD, up.weight.T.to(outputs_RD.dtype), alpha=scale).view(*inputs.shape[:-1], -1)


def _product(layer: Any, inputs_RD: Tensor) -> Tensor:
    if len(inputs_RD) > _FEW_ROWS or len(inputs_RD) == 1 or not inputs_RD.is_cpu or torch.is_grad_enabled():
        return nn.functional.linear(inputs_RD, layer.weight, layer.bias)
    # With few rows, the CPU's BLAS is faster when the weights are the left operand.
    outputs_RD: Tensor = (layer.weight @ inputs_RD.T).T.contiguous()
    return outputs_RD if layer.bias is None else outputs_RD.add_(layer.bias)
