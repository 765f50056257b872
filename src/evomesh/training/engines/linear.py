"""Leaner passes through linear layers, which is where nearly all of a step's time goes.

The update's forward pass would multiply the same tokens by the same frozen weights as the sampler has just done. So
the sampler keeps those products, and the update computes only the rest.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

_Multiply = Callable[[Any, Tensor], Tensor]


class Linears:
    """Takes over a model's linear layers. The results stay those of peft and torch, up to rounding."""

    def __init__(self, model: Any) -> None:
        self._multiply: _Multiply = _product
        for name, module in model.named_modules():
            if isinstance(module, LoraLinear) and type(module.base_layer) is nn.Linear:
                # Attention's result is always multiplied anew, or `sampler_gap` could not show a fault in it.
                multiply = _product if name.endswith("o_proj") else lambda *given: self._multiply(*given)
                parts = module.base_layer, module.lora_A["default"], module.lora_B["default"], module.scaling["default"]
                vars(module)["forward"] = partial(_adapted, multiply, *parts)
        head = model.get_output_embeddings()
        suits = head.weight.is_cpu and head.weight.dtype == torch.float32 and not head.weight.requires_grad
        if type(head) is nn.Linear and suits and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
            vars(head)["forward"] = partial(_Head.apply, head)

    @contextmanager
    def using(self, multiply: _Multiply) -> Iterator[None]:
        self._multiply = multiply
        try:
            yield
        finally:
            self._multiply = _product


class Products:
    """Each frozen layer's outputs, for the first nodes of a tree."""

    def __init__(self, room: int) -> None:
        self.nodes, self.room = 0, room
        self._buffers: dict[nn.Module, Tensor] = {}

    def keep(self, layer: Any, inputs_RD: Tensor) -> Tensor:
        outputs_RD = _product(layer, inputs_RD)
        if layer not in self._buffers:
            self._buffers[layer] = outputs_RD.new_empty(self.room, outputs_RD.shape[1])
        self._buffers[layer][self.nodes : self.nodes + len(outputs_RD)] = outputs_RD
        return outputs_RD

    def reuse(self, sources_R: Tensor, fresh: Tensor, layer: Any, inputs_RD: Tensor) -> Tensor:
        """Each row's kept product, but for the `fresh` rows. Its memory goes, which makes room for activations."""
        outputs_RD = self._buffers.pop(layer).index_select(0, sources_R)
        if len(fresh):
            outputs_RD.index_copy_(0, fresh, _product(layer, inputs_RD.index_select(0, fresh)))
        return outputs_RD


def _product(layer: Any, inputs_RD: Tensor) -> Tensor:
    return nn.functional.linear(inputs_RD, layer.weight, layer.bias)


def _adapted(multiply: _Multiply, base: Any, down: Any, up: Any, scale: float, inputs: Tensor) -> Tensor:
    inputs_RD = inputs.reshape(-1, inputs.shape[-1]).to(base.weight.dtype)
    given = inputs_RD, down.weight.to(inputs_RD.dtype), up.weight.to(inputs_RD.dtype), scale, base, multiply
    apply: Any = _Adapted.apply
    outputs_RD: Tensor = apply(*given) if torch.is_grad_enabled() else _adapt(*given)[0]
    return outputs_RD.view(*inputs.shape[:-1], -1)


def _adapt(
    inputs_RD: Tensor, down_KD: Tensor, up_DK: Tensor, scale: float, base: Any, multiply: _Multiply
) -> tuple[Tensor, Tensor]:
    low_KR = down_KD @ inputs_RD.T
    return multiply(base, inputs_RD).addmm_(low_KR.T, up_DK.T, alpha=scale), low_KR


class _Adapted(torch.autograd.Function):
    """A frozen layer and its adapter of rank K. The BLAS is several times as fast with K as the first axis."""

    @staticmethod
    def forward(context: Any, *given: Any) -> Tensor:
        outputs_RD, low_KR = _adapt(*given)
        inputs_RD, down_KD, up_DK, context.scale, context.base, _ = given
        context.save_for_backward(inputs_RD, down_KD, up_DK, low_KR)
        return outputs_RD

    @staticmethod
    def backward(context: Any, outer_RD: Tensor) -> tuple[Tensor | None, ...]:
        inputs_RD, down_KD, up_DK, low_KR = context.saved_tensors
        inner_KR = (up_DK.T @ outer_RD.T).mul_(context.scale)
        onward_RD = (
            (outer_RD @ context.base.weight).addmm_(inner_KR.T, down_KD) if context.needs_input_grad[0] else None
        )
        return onward_RD, inner_KR @ inputs_RD, (low_KR @ outer_RD).mul_(context.scale).T, None, None, None


class _Head(torch.autograd.Function):
    """A frozen layer as wide as a vocabulary, on which oneDNN is up to twice as fast as the BLAS."""

    @staticmethod
    def forward(context: Any, layer: Any, inputs: Tensor) -> Any:
        context.weight = layer.weight
        return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[None, Tensor]:
        return None, outer @ context.weight
