"""Attention over a prefix tree, from dense_attention.c and sparse_attention.c.

A tensor's name ends in its axes: N nodes, R rows, C columns, B blocks, H heads, K key heads, D width.
"""

import math
from collections.abc import Callable, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evomesh.model.kernels.library import Kernels, with_contiguous_rows

_MAX_BLOCK_ROWS = 64  # each has a bit
_SPARSE_PAIR_COST = 4  # of a row and one of its own ancestors, against a pair under a mask
_LANES = 16  # rows that a mask costs at the least


class Visibility:
    """Which nodes each row sees, in the forms that the kernels read."""

    def __init__(self, paths: Sequence[NDArray[np.int32]], block_rows: int) -> None:
        """A row's path lists the nodes that it sees, and ends in its own. The rows are in the order of their nodes."""
        assert block_rows <= _MAX_BLOCK_ROWS
        self._paths = paths
        self._block_rows = block_rows
        self._blocks = [paths[first : first + block_rows] for first in range(0, len(paths), block_rows)]
        self.rows = len(paths)
        self.nodes = int(paths[-1][-1]) + 1

    @cached_property
    def shares_little(self) -> bool:
        masked_pairs = 0
        for block in self._blocks:
            seen_N = np.zeros(block[-1][-1] + 1, dtype=np.bool_)
            seen_N[np.concatenate(block)] = True
            masked_pairs += int(np.count_nonzero(seen_N)) * math.ceil(len(block) / _LANES) * _LANES
        return _SPARSE_PAIR_COST * sum(map(len, self._paths)) < masked_pairs

    @cached_property
    def by_row(self) -> tuple[Tensor, Tensor, int]:
        """Where each row's path starts, all paths, and the length of the longest."""
        return _starts(self._paths), torch.from_numpy(np.concatenate(self._paths)), max(map(len, self._paths))

    @cached_property
    def by_block(self) -> tuple[Tensor, Tensor, Tensor, int]:
        """Where each block's columns start, their nodes, a bit for each row that sees them, and a block's rows."""
        nodes = []
        seen_by = []
        for block in self._blocks:
            seen_by_N = np.zeros(block[-1][-1] + 1, dtype=np.uint64)
            for row, path in enumerate(block):
                seen_by_N[path] |= np.uint64(1 << row)
            nodes.append(np.flatnonzero(seen_by_N))
            seen_by.append(seen_by_N[nodes[-1]])
        nodes_C = torch.from_numpy(np.concatenate(nodes))
        return _starts(nodes), nodes_C, torch.from_numpy(np.concatenate(seen_by)), self._block_rows


def _starts(parts: Sequence[Sized]) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *map(len, parts)]))


def attend(
    kernels: Kernels,
    visibility: Visibility,
    query_1HRD: Tensor,
    key_1KND: Tensor,
    value_1KND: Tensor,
    scale: float,
    known_RHD: Tensor | None = None,
) -> Tensor:
    """Returns the axes 1RHD. If the result is known, only the backward pass computes anything."""
    _, heads, rows, width = query_1HRD.shape
    _, key_heads, nodes, key_width = key_1KND.shape
    assert value_1KND.shape == key_1KND.shape
    assert value_1KND.dtype == key_1KND.dtype == query_1HRD.dtype
    assert (rows, width, heads % key_heads) == (visibility.rows, key_width, 0)
    assert nodes >= visibility.nodes
    # Unlike indexing, `squeeze` has a backward pass that copies nothing.
    inputs = [with_contiguous_rows(states.squeeze(0)) for states in (query_1HRD, key_1KND, value_1KND)]
    if not torch.is_grad_enabled():
        return forward(kernels, visibility, float(scale), *inputs)[None]
    apply: Callable[..., Tensor] = _Attention.apply
    return apply(kernels, visibility, float(scale), known_RHD, *inputs)[None]


def forward(kernels: Kernels, visibility: Visibility, scale: float, *inputs: Tensor) -> Tensor:
    """From queries, keys and values without their first axis, and unchecked. Returns the axes RHD."""
    heads, rows, width = inputs[0].shape
    output_RHD = inputs[0].new_empty(rows, heads, width)
    if visibility.shares_little:
        kernels.call_allocating("attend_sparsely", output_RHD, *inputs, *visibility.by_row, scale)
    else:
        kernels.call_allocating("attend_densely", output_RHD, *inputs, *visibility.by_block, scale)
    return output_RHD


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, visibility: Visibility, scale: float, known_RHD: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        ctx.kernels = kernels
        ctx.arguments = (*visibility.by_block, scale)
        ctx.save_for_backward(*inputs)
        return forward(kernels, visibility, scale, *inputs) if known_RHD is None else known_RHD

    @staticmethod
    def backward(ctx: Any, grad_output_RHD: Tensor) -> tuple[Tensor | None, ...]:
        query_HRD, key_KND, value_KND = ctx.saved_tensors
        key_heads, nodes, width = key_KND.shape
        grad_query_RHD = query_HRD.new_empty(grad_output_RHD.shape)
        # Node by node, as the layer before gave them.
        grads_KND = torch.zeros(2, nodes, key_heads, width, dtype=torch.float32).transpose(1, 2).unbind()
        grad_output_HRD = with_contiguous_rows(grad_output_RHD).transpose(0, 1)
        inputs = (grad_output_HRD, query_HRD, key_KND, value_KND)
        ctx.kernels.call_allocating("attend_backward", grad_query_RHD, *grads_KND, *inputs, *ctx.arguments)
        return None, None, None, None, grad_query_RHD.transpose(0, 1), *grads_KND
