"""Norms, rotations and activations in fewer passes over memory, by our kernels or else by torch's operators.

transformers repeats Llama's code in most models. Only what has that very code is replaced.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from evomesh.model.kernels import rows
from evomesh.model.kernels.library import kernels_for


def fuse_norms_and_rotations(model: nn.Module) -> list[nn.Module]:
    """Returns the modules whose forward pass it has replaced."""
    replaced = []
    for module in model.modules():
        forward = inspect.unwrap(type(module).forward)
        if _has_code_of(forward, llama.LlamaRMSNorm.forward):
            vars(module)["forward"] = partial(_norm, module)
            replaced.append(module)
        elif _rotates_like_llama(forward):
            vars(module)["forward"] = partial(_with_fused_rotation(forward), module)
            replaced.append(module)
    return replaced


def fuse_gated_mlp(mlp: Any, gate_and_up: Callable[[Tensor], Tensor]) -> bool:
    """`gate_and_up` gives the outputs of both layers side by side. Returns if it could."""
    if _has_code_of(type(mlp).forward, llama.LlamaMLP.forward) and type(mlp.act_fn) in (nn.SiLU, SiLUActivation):
        vars(mlp)["forward"] = partial(_gated_mlp, gate_and_up, mlp.down_proj)
        return True
    return False


def _has_code_of(function: Any, known: Any) -> bool:
    """`function` may be one that a kernel can replace, which is a module."""

    def instructions(candidate: Any) -> tuple[object, ...]:
        plain = inspect.unwrap(candidate.forward if isinstance(candidate, nn.Module) else candidate)
        plain = inspect.getclosurevars(plain).nonlocals.get("func", plain)
        code = plain.__code__
        return code.co_code, code.co_names, [constant for constant in code.co_consts if constant != plain.__doc__]

    return function is not None and instructions(function) == instructions(known)


def _norm(module: Any, inputs: Tensor) -> Tensor:
    weight: Tensor = module.weight
    if not inputs.is_cpu:  # a GPU has a kernel for it
        return torch.rms_norm(inputs, weight.shape, weight.to(inputs.dtype), module.variance_epsilon)
    kernels = kernels_for(inputs, weight)
    if kernels and not weight.requires_grad:
        return rows.normalize(kernels, inputs, weight, module.variance_epsilon)
    if not torch.is_grad_enabled():
        return weight * (inputs * _inverse_rms(inputs, module.variance_epsilon))
    apply: Callable[..., Tensor] = _Normalize.apply
    return weight * apply(inputs, module.variance_epsilon)


def _inverse_rms(inputs: Tensor, epsilon: float) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.addcmul(_constant(epsilon), lengths, lengths, value=1 / inputs.shape[-1]).rsqrt_().to(inputs.dtype)


@lru_cache
def _constant(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)


class _Normalize(torch.autograd.Function):
    """Divide each row by its root mean square. Only the result is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, epsilon: float) -> Tensor:
        factors = _inverse_rms(inputs, epsilon)
        outputs = inputs * factors
        ctx.save_for_backward(outputs, factors)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor, None]:
        outputs, factors = ctx.saved_tensors
        along = (grad_outputs * outputs).sum(-1, keepdim=True)
        return torch.addcmul(grad_outputs, outputs, along, value=-1 / outputs.shape[-1]).mul_(factors), None


def _rotates_like_llama(forward: Any) -> bool:
    names = ("apply_rotary_pos_emb", "rotate_half")
    if names[0] not in forward.__code__.co_names:
        return False
    return all(_has_code_of(forward.__globals__.get(name), getattr(llama, name)) for name in names)


def _with_fused_rotation(forward: Any) -> Callable[..., Any]:
    """A copy of the function with globals of its own, so that other models in the process stay as they are."""
    names = forward.__globals__ | {"apply_rotary_pos_emb": _rotate}
    copy = FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    kernels = kernels_for(query, key, cos, sin)
    if kernels and unsqueeze_dim == 1 and len(query) == 1:
        return rows.rotate(kernels, query, cos, sin), rows.rotate(kernels, key, cos, sin)
    angles = (cos.unsqueeze(unsqueeze_dim), *sin.unsqueeze(unsqueeze_dim).chunk(2, -1))
    apply: Callable[..., Tensor] = _Rotation.apply if torch.is_grad_enabled() else _rotated
    return apply(query, *angles), apply(key, *angles)


def _rotated(states: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, direction: int = 1) -> Tensor:
    first, second = states.chunk(2, -1)
    outputs = states * cos
    first_outputs, second_outputs = outputs.chunk(2, -1)
    first_outputs.addcmul_(second, first_sin, value=-direction)
    second_outputs.addcmul_(first, second_sin, value=direction)
    return outputs


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, *angles: Tensor) -> Tensor:
        ctx.save_for_backward(*angles)
        return _rotated(states, angles[0], angles[1], angles[2])

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, first_sin, second_sin = ctx.saved_tensors
        return _rotated(grad_outputs, cos, second_sin, first_sin, direction=-1), None, None, None


def _gated_mlp(gate_and_up: Callable[[Tensor], Tensor], down: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    joint = gate_and_up(inputs)
    kernels = kernels_for(joint)
    if kernels:
        return down(rows.swiglu(kernels, joint))
    if torch.is_grad_enabled():
        apply: Callable[..., Tensor] = _SwiGlu.apply
        return down(apply(joint))
    gate, up = joint.chunk(2, -1)
    return down(silu(gate).mul_(up))


class _SwiGlu(torch.autograd.Function):
    """`silu(gate) * up`. Both gradients are written into one tensor, which the joint layer reads."""

    @staticmethod
    def forward(ctx: Any, joint: Tensor) -> Tensor:
        gate, up = joint.chunk(2, -1)
        activated = silu(gate)
        ctx.save_for_backward(joint, activated)
        return activated * up

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> Tensor:
        joint, activated = ctx.saved_tensors
        gate, up = joint.chunk(2, -1)
        grad_joint = torch.empty_like(joint)
        grad_gate, grad_up = grad_joint.chunk(2, -1)
        torch.mul(grad_outputs, activated, out=grad_up)
        torch.ops.aten.silu_backward.grad_input(grad_outputs * up, gate, grad_input=grad_gate)
        return grad_joint
