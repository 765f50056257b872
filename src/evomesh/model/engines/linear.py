"""Leaner passes through adapted linear layers, which is where nearly all of a step's time goes.

The results stay those of peft and torch, up to rounding.
A tensor's name ends in its axes: R rows, I inputs, O outputs, K the adapters' rank.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from evomesh.model import hardware
from evomesh.model.engines.activation_cache import ActivationCache
from evomesh.model.engines.frozen import FrozenWeights, packed, product
from evomesh.model.engines.fused import fuse_gated_mlp, fuse_norms_and_rotations
from evomesh.model.engines.head import OutputHead

Adapter = tuple[Tensor, Tensor]  # the products down to the rank, and up from it

_GATED_MLP = ("gate_proj", "up_proj")
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), _GATED_MLP)  # siblings that one product can compute


class FastLinears:
    """Takes over a model's adapted linear layers and its output layer, from `pack` on."""

    def __init__(self, model: Any) -> None:
        self.head = OutputHead(model)
        self.layers: list[_Adapted] = []
        self.activations: ActivationCache | None = None
        self._model = model
        self._replaced: list[nn.Module] = []  # the modules whose forward pass is the engine's

    def pack(self) -> None:
        self._replaced = fuse_norms_and_rotations(self._model)
        for parent in self._model.modules():
            for siblings in _groups_in(parent):
                layer = _Adapted(list(siblings.values()), self)
                self.layers.append(layer)
                self._replaced += siblings.values()
                if tuple(siblings) == _GATED_MLP and fuse_gated_mlp(parent, layer.joint_forward):
                    self._replaced.append(parent)
                hardware.return_freed_memory()  # or both copies of all weights would be resident
        if self.layers and self._model.device.type == "cpu":
            _release_mapped_file(self._model)
        self.head.pack()

    def unpack(self) -> None:
        """For the model's own `generate`: give it back its forward passes and its weights."""
        for module in set(self._replaced):
            del vars(module)["forward"]
        for layer in reversed(self.layers):  # of layers that share weights, only the first packed the real ones
            layer.expose_weights()

    @contextmanager
    def using(self, activations: ActivationCache | None) -> Iterator[None]:
        """A pass without gradients fills the activation cache, and a pass with gradients reads from it."""
        self.activations = activations
        try:
            yield
        finally:
            self.activations = None

    @contextmanager
    def with_adapters(self, adapters: Sequence[Adapter]) -> Iterator[None]:
        """For passes in which the layers' adapters don't change, so that they are not joined and cast each time."""
        for layer, adapter in zip(self.layers, adapters, strict=True):
            layer.fixed_adapter = adapter
        try:
            yield
        finally:
            for layer in self.layers:
                layer.fixed_adapter = None


def _release_mapped_file(model: nn.Module) -> None:
    """The weights' file stays in memory, beside their packed copies, as long as any tensor points into it."""
    for weight in model.parameters():
        if not weight.untyped_storage().resizable():  # torch does not own it
            weight.data = weight.data.clone()


def _groups_in(parent: nn.Module) -> list[dict[str, Any]]:
    """A module's adapted children by name. Those that take the same input are in one group."""
    children = {
        name: child
        for name, child in parent.named_children()
        if isinstance(child, LoraLinear) and type(child.base_layer) is nn.Linear
    }
    groups = []
    for names in _SAME_INPUT:
        bases = [children[name].base_layer for name in names if name in children]
        if len(bases) == len(names) and len({(base.in_features, base.bias is None) for base in bases}) == 1:
            groups.append({name: children.pop(name) for name in names})
    return groups + [{name: child} for name, child in children.items()]


class _Adapted:
    """Frozen layers with one input, and their adapters, computed as one layer."""

    def __init__(self, modules: Sequence[Any], owner: FastLinears) -> None:
        self.modules = tuple(modules)
        self.module = modules[0]  # stands for all in the activation cache
        self.fixed_adapter: Adapter | None = None
        self._owner = owner
        self._bases = [module.base_layer for module in modules]
        self._widths = [base.out_features for base in self._bases]
        self._scales = [module.scaling["default"] for module in modules]
        self._downs_KI = [module.lora_A["default"].weight for module in modules]
        self._ups_OK = [module.lora_B["default"].weight for module in modules]
        self._uncollected: dict[int, tuple[Tensor, Tensor]] = {}  # by sibling: the inputs, and its outputs for them

        self.bias_O = None if self._bases[0].bias is None else torch.cat([base.bias.data for base in self._bases])
        weight_OI = torch.cat([base.weight.data for base in self._bases])
        packed_weights = packed(weight_OI, self.bias_O)
        self.frozen = packed_weights or FrozenWeights(weight_OI, self.bias_O)
        if packed_weights:
            # One copy is enough. A model that reads the weights itself gets NaN, and fails the parity check.
            for base in self._bases:
                base.weight.data = base.weight.new_full((), torch.nan).expand_as(base.weight)
        else:
            self.expose_weights()
        for index, module in enumerate(modules):
            vars(module)["forward"] = partial(self._forward, index)

    @property
    def _ranks(self) -> list[int]:
        """Served adapters of several ranks take turns in the same parameters."""
        return [len(down_KI) for down_KI in self._downs_KI]

    def expose_weights(self) -> None:
        weight_OI = self.frozen.unpacked()
        self.frozen = FrozenWeights(weight_OI, self.bias_O)
        for base, part_OI in zip(self._bases, weight_OI.split(self._widths), strict=True):
            base.weight.data = part_OI

    def _forward(self, index: int, inputs: Tensor) -> Tensor:
        """The first sibling to be called computes for all."""
        if len(self._widths) == 1:
            return self.joint_forward(inputs)
        if index not in self._uncollected or self._uncollected[index][0] is not inputs:
            parts = self.joint_forward(inputs).split(self._widths, -1)
            self._uncollected = {sibling: (inputs, part) for sibling, part in enumerate(parts)}
        _, outputs = self._uncollected.pop(index)
        return outputs

    def joint_forward(self, inputs: Tensor) -> Tensor:
        """The outputs of all siblings, side by side."""
        inputs_RI = inputs.reshape(-1, inputs.shape[-1]).to(self.frozen.dtype)
        activations = self._owner.activations
        if activations and self.module not in activations.covered:
            activations = None
        if torch.is_grad_enabled():
            apply: Callable[..., Tensor] = _AdaptedFunction.apply
            outputs_RO = apply(self, activations, inputs_RI, *self._downs_KI, *self._ups_OK)
        else:
            outputs_RO, low_RK = self.compute(inputs_RI, *(self.fixed_adapter or self.adapter()))
            if activations:
                activations.keep(self.module, outputs_RO, low_RK)
        return outputs_RO.view(*inputs.shape[:-1], -1)

    def adapter(self) -> Adapter:
        """The siblings' adapters as one, scaled and in the frozen weights' type. Call it without gradients."""
        down_KI = torch.cat(self._downs_KI).to(self.frozen.dtype)
        up_KO = down_KI.new_zeros(len(down_KI), sum(self._widths))
        for block_KO, up_OK, scale in zip(self._diagonal(up_KO), self._ups_OK, self._scales, strict=True):
            block_KO.copy_(up_OK.T * scale)
        return down_KI, up_KO

    def split_gradients(self, grad_down_KI: Tensor, grad_up_KO: Tensor) -> list[Tensor]:
        """From the gradients of `adapter`'s results to those of the trained weights."""
        blocks_KO = self._diagonal(grad_up_KO.float())
        grad_ups_OK = [block_KO.T * scale for block_KO, scale in zip(blocks_KO, self._scales, strict=True)]
        return [*grad_down_KI.float().split(self._ranks), *grad_ups_OK]

    def _diagonal(self, joint_KO: Tensor) -> list[Tensor]:
        """Each sibling's own block."""
        return [rows.split(self._widths, 1)[index] for index, rows in enumerate(joint_KO.split(self._ranks))]

    def compute(self, inputs_RI: Tensor, down_KI: Tensor, up_KO: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the adapter's low-rank activations."""
        low_RK = product(inputs_RI, down_KI.T)
        return self.frozen.forward(inputs_RI, plus=(low_RK, up_KO)), low_RK


class _AdaptedFunction(torch.autograd.Function):
    """An adapted layer with a hand-written backward pass, so that its forward pass can come from the cache."""

    @staticmethod
    def forward(
        ctx: Any, layer: _Adapted, activations: ActivationCache | None, inputs_RI: Tensor, *_: Tensor
    ) -> Tensor:
        adapter = layer.adapter()
        if activations:
            outputs_RO, low_RK = activations.take(layer.module)
            uncached = activations.fresh
            if len(uncached):
                outputs_RO[uncached], low_RK[uncached] = layer.compute(inputs_RI[uncached], *adapter)
        else:
            outputs_RO, low_RK = layer.compute(inputs_RI, *adapter)
        ctx.layer = layer
        ctx.save_for_backward(inputs_RI, low_RK, *adapter)
        return outputs_RO

    @staticmethod
    def backward(ctx: Any, grad_outputs_RO: Tensor) -> tuple[Tensor | None, ...]:
        inputs_RI, low_RK, down_KI, up_KO = (saved.detach() for saved in ctx.saved_tensors)
        grad_low_RK = product(grad_outputs_RO, up_KO.T)
        grad_inputs_RI = None
        if ctx.needs_input_grad[2]:
            grad_inputs_RI = ctx.layer.frozen.backward(grad_outputs_RO, plus=(grad_low_RK, down_KI))
        grad_down_KI = product(grad_low_RK.T, inputs_RI)
        grad_up_KO = product(low_RK.T, grad_outputs_RO)
        return None, None, grad_inputs_RI, *ctx.layer.split_gradients(grad_down_KI, grad_up_KO)
