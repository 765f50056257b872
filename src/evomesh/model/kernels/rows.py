"""Norms, rotations and activations, from rows.c. All tensors of a call have the kernels' type.

A tensor's name ends in its axes: R rows, H heads, D width, J twice the width.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evomesh.model.kernels.library import Kernels, with_contiguous_rows


def normalize(kernels: Kernels, inputs: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
    """RMS norm over the last axis, with weights that are not trained."""
    assert weight_D.shape == inputs.shape[-1:]
    apply: Callable[..., Tensor] = _Normalize.apply if torch.is_grad_enabled() else _normalized
    return apply(kernels, inputs, weight_D.contiguous(), float(epsilon))


def rotate(kernels: Kernels, states_1HRD: Tensor, cos_1RD: Tensor, sin_1RD: Tensor) -> Tensor:
    assert cos_1RD.shape == sin_1RD.shape == (len(states_1HRD), *states_1HRD.shape[2:])
    apply: Callable[..., Tensor] = _Rotate.apply if torch.is_grad_enabled() else _rotated
    return apply(kernels, states_1HRD, _as_rows(cos_1RD), _as_rows(sin_1RD))


def swiglu(kernels: Kernels, joint: Tensor) -> Tensor:
    """`silu(gate) * up`, where the last axis holds the gate and then up."""
    apply: Callable[..., Tensor] = _SwiGlu.apply if torch.is_grad_enabled() else _gated
    return apply(kernels, joint)


def _as_rows(tensor: Tensor) -> Tensor:
    return with_contiguous_rows(tensor.flatten(0, -2))


def _normalized(kernels: Kernels, inputs: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
    outputs = inputs.new_empty(inputs.shape)
    kernels.call("normalize", outputs.flatten(0, -2), _as_rows(inputs), weight_D, epsilon)
    return outputs


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, inputs: Tensor, weight_D: Tensor, epsilon: float) -> Tensor:
        ctx.kernels = kernels
        ctx.epsilon = epsilon
        ctx.save_for_backward(inputs, weight_D)
        return _normalized(kernels, inputs, weight_D, epsilon)

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight_D = ctx.saved_tensors
        grad_inputs = inputs.new_empty(inputs.shape)
        rows = (grad_inputs.flatten(0, -2), _as_rows(grad_outputs), _as_rows(inputs))
        ctx.kernels.call("normalize_backward", *rows, weight_D, ctx.epsilon)
        return None, grad_inputs, None, None


def _rotated(kernels: Kernels, states_1HRD: Tensor, cos_RD: Tensor, sin_RD: Tensor, backward: bool = False) -> Tensor:
    states_RHD = with_contiguous_rows(states_1HRD[0].transpose(0, 1))
    outputs_RHD = states_RHD.new_empty(states_RHD.shape)
    kernels.call("rotate", outputs_RHD, states_RHD, cos_RD, sin_RD, backward)
    return outputs_RHD.transpose(0, 1)[None]


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, states_1HRD: Tensor, cos_RD: Tensor, sin_RD: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(cos_RD, sin_RD)
        return _rotated(kernels, states_1HRD, cos_RD, sin_RD)

    @staticmethod
    def backward(ctx: Any, grad_outputs_1HRD: Tensor) -> tuple[Tensor | None, ...]:
        cos_RD, sin_RD = ctx.saved_tensors
        return None, _rotated(ctx.kernels, grad_outputs_1HRD, cos_RD, sin_RD, backward=True), None, None


def _gated(kernels: Kernels, joint: Tensor) -> Tensor:
    outputs = joint.new_empty(*joint.shape[:-1], joint.shape[-1] // 2)
    kernels.call("swiglu", outputs.flatten(0, -2), _as_rows(joint))
    return outputs


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, joint: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(joint)
        return _gated(kernels, joint)

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[None, Tensor]:
        (joint,) = ctx.saved_tensors
        grad_joint = joint.new_empty(joint.shape)
        ctx.kernels.call("swiglu_backward", grad_joint.flatten(0, -2), _as_rows(grad_outputs), _as_rows(joint))
        return None, grad_joint
