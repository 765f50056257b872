"""Leaner passes through linear layers, which is where nearly all of a step's time goes.

The results stay those of peft and torch, up to rounding. K is the adapter's rank.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from evomesh.model.engines.activation_cache import ActivationCache


class FastLinears:
    """Replaces the forward pass of a model's adapted linear layers, and of its output layer."""

    def __init__(self, model: Any) -> None:
        self._activations: ActivationCache | None = None
        self.layers = [
            _Adapted(module)
            for module in model.modules()
            if isinstance(module, LoraLinear) and type(module.base_layer) is nn.Linear
        ]
        for layer in self.layers:
            vars(layer.module)["forward"] = partial(self._forward, layer)
        head = model.get_output_embeddings()
        if type(head) is nn.Linear and _suits_onednn(head.weight):
            vars(head)["forward"] = partial(_OutputLayerFunction.apply, head)

    @contextmanager
    def using(self, activations: ActivationCache | None) -> Iterator[None]:
        """A pass without gradients fills the activation cache, and a pass with gradients reads from it."""
        self._activations = activations
        try:
            yield
        finally:
            self._activations = None

    def _forward(self, layer: "_Adapted", inputs: Tensor) -> Tensor:
        inputs_RD = inputs.reshape(-1, inputs.shape[-1]).to(layer.base.weight.dtype)
        activations = self._activations if self._activations and layer.module in self._activations.covered else None
        if torch.is_grad_enabled():
            apply: Callable[..., Tensor] = _AdaptedFunction.apply
            outputs_RD = apply(layer, activations, inputs_RD, layer.down_KD, layer.up_DK)
        else:
            outputs_RD, low_RK = layer.compute(inputs_RD)
            if activations:
                activations.keep(layer.module, outputs_RD, low_RK)
        return outputs_RD.view(*inputs.shape[:-1], -1)


class _Adapted:
    """A frozen layer and its adapter."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.base = module.base_layer
        self.scale = module.scaling["default"]
        self.down_KD = module.lora_A["default"].weight
        self.up_DK = module.lora_B["default"].weight
        self._packed: Tensor | None = None

    def pack(self) -> None:
        """Hold the weights as oneDNN reads them. With a decoder's few rows, packing them for each product is slow."""
        weight = self.base.weight
        if _suits_onednn(weight):
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
            # One copy is enough. A model that reads the weights itself gets NaN, and fails the parity check.
            weight.data = weight.new_full((), torch.nan).expand_as(weight)

    def unpack(self) -> None:
        self.base.weight.data = self.weight()
        self._packed = None

    def weight(self) -> Tensor:
        return self.base.weight.data if self._packed is None else self._packed.to_dense()

    def compute(self, inputs_RD: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the adapter's low-rank activations."""
        low_RK = product(inputs_RD, self.down_KD.detach().to(inputs_RD.dtype).T)
        if self._packed is None:
            outputs_RD = nn.functional.linear(inputs_RD, self.base.weight, self.base.bias)
        else:
            outputs_RD = _onednn_linear(inputs_RD, self._packed, self.base.bias)
        outputs_RD.addmm_(low_RK, self.up_DK.T.to(inputs_RD.dtype), alpha=self.scale)
        return outputs_RD, low_RK


class _AdaptedFunction(torch.autograd.Function):
    """An adapted layer with a hand-written backward pass, so that its forward pass can come from the cache."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: _Adapted,
        activations: ActivationCache | None,
        inputs_RD: Tensor,
        down_KD: Tensor,
        up_DK: Tensor,
    ) -> Tensor:
        if activations:
            outputs_RD, low_RK = activations.take(layer.module)
            uncached = activations.fresh
            if len(uncached):
                outputs_RD[uncached], low_RK[uncached] = layer.compute(inputs_RD[uncached])
        else:
            outputs_RD, low_RK = layer.compute(inputs_RD)
        ctx.layer = layer
        ctx.save_for_backward(inputs_RD, low_RK, down_KD, up_DK)
        return outputs_RD

    @staticmethod
    def backward(ctx: Any, grad_outputs_RD: Tensor) -> tuple[Tensor | None, ...]:
        inputs_RD, low_RK, down_KD, up_DK = (saved.detach().to(grad_outputs_RD.dtype) for saved in ctx.saved_tensors)
        scale = ctx.layer.scale
        grad_low_RK = product(grad_outputs_RD, up_DK).mul_(scale)
        grad_inputs_RD = None
        if ctx.needs_input_grad[2]:
            grad_inputs_RD = product(grad_outputs_RD, ctx.layer.weight()).addmm_(grad_low_RK, down_KD)
        grad_down_KD = product(grad_low_RK.T, inputs_RD)
        grad_up_DK = product(low_RK.T, grad_outputs_RD).mul_(scale).T
        return None, None, grad_inputs_RD, grad_down_KD, grad_up_DK


class _OutputLayerFunction(torch.autograd.Function):
    """A frozen layer as wide as a vocabulary, on which oneDNN is up to twice as fast as the BLAS."""

    @staticmethod
    def forward(ctx: Any, layer: nn.Linear, inputs: Tensor) -> Tensor:
        ctx.weight = layer.weight
        return _onednn_linear(inputs, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[None, Tensor]:
        return None, product(grad_outputs, ctx.weight)


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight`, outside autograd. oneDNN is up to three times as fast as the BLAS."""
    return _onednn_linear(inputs, weight.T, None) if _suits_onednn(weight) else inputs @ weight


def _suits_onednn(weight: Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return usable and weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
