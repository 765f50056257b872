"""Leaner passes through linear layers, which is where nearly all of a step's time goes.

The results stay those of peft and torch, up to rounding. K is the adapter's rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from evomesh.model.engines.activation_cache import ActivationCache


class Linears:
    """Takes over a model's linear layers."""

    def __init__(self, model: Any) -> None:
        self._memo: ActivationCache | None = None
        adapted = (m for m in model.modules() if isinstance(m, LoraLinear) and type(m.base_layer) is nn.Linear)
        self.layers = [_Adapted(module) for module in adapted]
        for layer in self.layers:
            vars(layer.module)["forward"] = partial(self._forward, layer)
        head = model.get_output_embeddings()
        if type(head) is nn.Linear and _suits_onednn(head.weight):
            vars(head)["forward"] = partial(_Head.apply, head)

    @contextmanager
    def using(self, memo: ActivationCache | None) -> Iterator[None]:
        """A pass without gradients fills the memo, and one with them draws on it."""
        self._memo = memo
        try:
            yield
        finally:
            self._memo = None

    def _forward(self, layer: "_Adapted", inputs: Tensor) -> Tensor:
        inputs_RD = inputs.reshape(-1, inputs.shape[-1]).to(layer.base.weight.dtype)
        memo = self._memo if self._memo and layer.module in self._memo.covered else None
        if torch.is_grad_enabled():
            differentiably: Any = _Differentiable.apply
            outputs_RD: Tensor = differentiably(layer, memo, inputs_RD, layer.down_KD, layer.up_DK)
        else:
            outputs_RD, low_RK = layer.compute(inputs_RD)
            if memo:
                memo.keep(layer.module, outputs_RD, low_RK)
        return outputs_RD.view(*inputs.shape[:-1], -1)


class _Adapted:
    """A frozen layer and its adapter."""

    def __init__(self, module: Any) -> None:
        self.module, self.base, self.scale = module, module.base_layer, module.scaling["default"]
        self.down_KD, self.up_DK = module.lora_A["default"].weight, module.lora_B["default"].weight
        self._packed: Tensor | None = None

    def pack(self) -> None:
        """Hold the weights as oneDNN reads them. With a decoder's few rows, packing them for each product is slow."""
        if _suits_onednn(weight := self.base.weight):
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
            # One copy is enough. A model that reads the weights itself shows in the engine's trial.
            weight.data = weight.new_full((), torch.nan).expand_as(weight)

    def unpack(self) -> None:
        self.base.weight.data, self._packed = self.weight(), None

    def weight(self) -> Tensor:
        return self.base.weight.data if self._packed is None else self._packed.to_dense()

    def compute(self, inputs_RD: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the adapter's inner values."""
        low_RK = product(inputs_RD, self.down_KD.detach().to(inputs_RD.dtype).T)
        if self._packed is None:
            outputs_RD = nn.functional.linear(inputs_RD, self.base.weight, self.base.bias)
        else:
            outputs_RD = _by_onednn(inputs_RD, self._packed, self.base.bias)
        return outputs_RD.addmm_(low_RK, self.up_DK.T.to(inputs_RD.dtype), alpha=self.scale), low_RK


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, layer: _Adapted, memo: ActivationCache | None, inputs_RD: Tensor, *adapter: Tensor
    ) -> Tensor:
        outputs_RD, low_RK = memo.take(layer.module) if memo else layer.compute(inputs_RD)
        if memo and len(memo.fresh):
            outputs_RD[memo.fresh], low_RK[memo.fresh] = layer.compute(inputs_RD[memo.fresh])
        context.layer = layer
        context.save_for_backward(inputs_RD, low_RK, *adapter)
        return outputs_RD

    @staticmethod
    def backward(context: Any, outer_RD: Tensor) -> tuple[Tensor | None, ...]:
        inputs_RD, low_RK, down_KD, up_DK = (saved.detach().to(outer_RD.dtype) for saved in context.saved_tensors)
        scale = context.layer.scale
        inner_RK = product(outer_RD, up_DK).mul_(scale)
        onward_RD = None
        if context.needs_input_grad[2]:
            onward_RD = product(outer_RD, context.layer.weight()).addmm_(inner_RK, down_KD)
        return None, None, onward_RD, product(inner_RK.T, inputs_RD), product(low_RK.T, outer_RD).mul_(scale).T


class _Head(torch.autograd.Function):
    """A frozen layer as wide as a vocabulary, on which oneDNN is up to twice as fast as the BLAS."""

    @staticmethod
    def forward(context: Any, layer: Any, inputs: Tensor) -> Tensor:
        context.weight = layer.weight
        return _by_onednn(inputs, layer.weight, layer.bias)

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[None, Tensor]:
        return None, product(outer, context.weight)


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight`, outside autograd. oneDNN is up to three times as fast as the BLAS."""
    return _by_onednn(inputs, weight.T, None) if _suits_onednn(weight) else inputs @ weight


def _suits_onednn(weight: Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return usable and weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad


def _by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
