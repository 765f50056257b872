"""Norms and gated activations in fewer passes over memory, from torch's own operators, so that nothing is compiled.

transformers repeats Llama's code in most models. Only a module with that very code is replaced.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        if _computes_like(module, LlamaRMSNorm):
            vars(module)["forward"] = partial(_norm, module)


def fuse_gated_mlp(mlp: Any, gate_and_up: Callable[[Tensor], Tensor]) -> None:
    """`gate_and_up` gives the outputs of both layers side by side."""
    if _computes_like(mlp, LlamaMLP) and type(mlp.act_fn) in (nn.SiLU, SiLUActivation):
        apply: Callable[..., Tensor] = _SwiGlu.apply
        vars(mlp)["forward"] = lambda inputs: mlp.down_proj(apply(gate_and_up(inputs)))


def _computes_like(module: nn.Module, known: type[nn.Module]) -> bool:
    own = type(module).forward.__code__
    other = known.forward.__code__
    return (own.co_code, own.co_names, own.co_consts) == (other.co_code, other.co_names, other.co_consts)


def _norm(module: Any, inputs: Tensor) -> Tensor:
    if not inputs.is_cpu:  # a GPU has a kernel for it
        return torch.rms_norm(inputs, module.weight.shape, module.weight.to(inputs.dtype), module.variance_epsilon)
    apply: Callable[..., Tensor] = _Normalize.apply
    outputs: Tensor = module.weight * apply(inputs, module.variance_epsilon)
    return outputs


class _Normalize(torch.autograd.Function):
    """Divide each row by its root mean square. Only the result is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, epsilon: float) -> Tensor:
        wide = inputs.float()
        factors = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
        factors.div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        outputs: Tensor = (wide * factors).to(inputs.dtype)
        ctx.save_for_backward(outputs, factors)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor, None]:
        outputs, factors = ctx.saved_tensors
        along = (grad_outputs * outputs).sum(-1, keepdim=True)
        across = torch.addcmul(grad_outputs, outputs, along, value=-1 / outputs.shape[-1])
        return across.mul_(factors.to(across.dtype)), None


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
