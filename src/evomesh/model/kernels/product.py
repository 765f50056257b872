"""Matrix products in bf16, from product.c.

A tensor's name ends in its axes: R rows, C columns, I and K the depths that are summed over.
"""

import torch
from torch import Tensor

from evomesh.model.kernels.library import kernels_for, with_contiguous_rows

LowRank = tuple[Tensor, Tensor]  # two factors, whose product is added to a result


def suits(right_IC: Tensor) -> bool:
    kernels = kernels_for(right_IC) if right_IC.dtype == torch.bfloat16 else None
    return kernels is not None and kernels.multiplies and not right_IC.requires_grad


def multiply(
    left_RI: Tensor,
    right_IC: Tensor,
    bias_C: Tensor | None = None,
    plus: LowRank | None = None,
    *,
    in_fp32: bool = False,
) -> Tensor:
    """`left @ right + bias + plus`, rounded once. Ask `suits` first."""
    kernels = kernels_for(right_IC)
    assert kernels
    shape = (left_RI.shape[0], right_IC.shape[1])
    output_RC = torch.empty(shape, dtype=torch.float32 if in_fp32 else torch.bfloat16, device="cpu")
    assert bias_C is None or (bias_C.dtype, bias_C.shape, bias_C.stride()) == (torch.bfloat16, shape[1:], (1,))
    low_rank = _factors(*plus, shape) if plus else (None, None)
    kernels.call("multiply", output_RC, *_factors(left_RI, right_IC, shape), bias_C, *low_rank, in_fp32)
    return output_RC


def _factors(left_RI: Tensor, right_IC: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """In layouts that the kernel reads."""
    rows, depth = left_RI.shape
    assert left_RI.dtype == right_IC.dtype == torch.bfloat16
    assert (rows, *right_IC.shape) == (shape[0], depth, shape[1])
    if depth % 2:
        left_RI = torch.nn.functional.pad(left_RI, (0, 1))
    return with_contiguous_rows(left_RI), right_IC if 1 in right_IC.stride() else right_IC.contiguous()
