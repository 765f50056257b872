"""Attention on a CPU without our kernels, from plain matrix products. In bf16, SDPA takes three to six times as long.

A tensor's name ends in its axes: N nodes, R rows, C columns, L the longest path, H heads, K key heads, D width,
G heads to a key head, Q the rows of all heads that share a key head.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from evomesh.model.engines.blocks import Block

_MAX_GATHERED = 2**21  # keys' numbers at a time, so that they are still in the CPU's cache when they are read


def attend(
    blocks: Sequence[Block],
    query_1HRD: Tensor,
    key_1KND: Tensor,
    value_1KND: Tensor,
    scale: float,
    known_RHD: Tensor | None = None,
) -> Tensor:
    """Returns the axes 1RHD. If the result is known, only the backward pass computes anything."""
    inputs = (query_1HRD[0] * scale, key_1KND[0].contiguous(), value_1KND[0].contiguous())
    apply: Callable[..., Tensor] = _Attention.apply
    output_RHD = apply(blocks, known_RHD, *inputs) if torch.is_grad_enabled() else _forward(blocks, *inputs)
    return output_RHD[None]


def _forward(blocks: Sequence[Block], query_HRD: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
    heads, row_count, _ = query_HRD.shape
    output_RHD = query_HRD.new_empty(row_count, heads, value_KND.shape[-1])
    for block, rows in _with_rows(blocks):
        if block.shares_little:
            _attend_to_own_ancestors(block, query_HRD[:, rows], key_KND, value_KND, output_RHD[rows])
            continue
        places = block.places_of_columns(*key_KND.shape[:2])
        weights_KQC = _weights(block, _grouped(query_HRD[:, rows], key_KND), _gather(key_KND, places))
        output_KQD = weights_KQC.bmm(_gather(value_KND, places))
        output_RHD[rows] = output_KQD.view(heads, block.rows, -1).transpose(0, 1)
    return output_RHD


def _attend_to_own_ancestors(
    block: Block, query_HRD: Tensor, key_KND: Tensor, value_KND: Tensor, output_RHD: Tensor
) -> None:
    key_heads, node_count, width = key_KND.shape
    places_RKL = block.places_of_ancestors(key_heads, node_count)
    places_RHL = block.places_of_ancestors(key_heads, node_count, repeats=len(query_HRD) // key_heads)
    query_RKGD = query_HRD.transpose(0, 1).unflatten(1, (key_heads, -1))
    mask_R11L = block.mask_of_ancestors(query_HRD.dtype)[:, None, None]
    count = max(1, _MAX_GATHERED // (key_heads * mask_R11L.shape[-1] * width))
    for start in range(0, block.rows, count):
        rows = slice(start, start + count)
        scores_RKGL = query_RKGD[rows] @ _gather(key_KND, places_RKL[rows]).mT
        weights_RKGL = scores_RKGL.add_(mask_R11L[rows]).softmax(-1)
        output_RHD[rows] = _weighted_sums(weights_RKGL, value_KND, places_RHL[rows])


class _Attention(torch.autograd.Function):
    """The backward pass computes each block's weights again: kept, they would grow with a sequence's square."""

    @staticmethod
    def forward(ctx: Any, blocks: Sequence[Block], known_RHD: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.blocks = blocks
        ctx.save_for_backward(*inputs)
        return _forward(blocks, *inputs) if known_RHD is None else known_RHD

    @staticmethod
    def backward(ctx: Any, grad_output_RHD: Tensor) -> tuple[Tensor | None, ...]:
        query_HRD, key_KND, value_KND = ctx.saved_tensors
        grad_query_HRD = torch.empty_like(query_HRD)
        # A shared node gets a part from many blocks, which bf16 would round away.
        grad_key_KND = torch.zeros_like(key_KND, dtype=torch.float32)
        grad_value_KND = torch.zeros_like(value_KND, dtype=torch.float32)
        for block, rows in _with_rows(ctx.blocks):
            places = block.places_of_columns(*key_KND.shape[:2])
            key_KCD = _gather(key_KND, places)
            query_KQD = _grouped(query_HRD[:, rows], key_KND)
            grad_output_KQD = _grouped(grad_output_RHD[rows].transpose(0, 1), key_KND)
            weights_KQC = _weights(block, query_KQD, key_KCD)

            grad_weights_KQC = grad_output_KQD.bmm(_gather(value_KND, places).mT)
            grad_scores_KQC = torch._softmax_backward_data(grad_weights_KQC, weights_KQC, -1, weights_KQC.dtype)
            grad_query_HRD[:, rows] = grad_scores_KQC.bmm(key_KCD).view(len(query_HRD), block.rows, -1)
            _add_at(grad_key_KND, places, grad_scores_KQC.mT.bmm(query_KQD))
            _add_at(grad_value_KND, places, weights_KQC.mT.bmm(grad_output_KQD))
        return None, None, grad_query_HRD, grad_key_KND, grad_value_KND


def _with_rows(blocks: Sequence[Block]) -> Iterator[tuple[Block, slice]]:
    start = 0
    for block in blocks:
        yield block, slice(start, start + block.rows)
        start += block.rows


def _weights(block: Block, query_KQD: Tensor, key_KCD: Tensor) -> Tensor:
    scores_KQC = query_KQD.bmm(key_KCD.mT)
    mask_RC = block.mask_of_columns(scores_KQC.dtype)
    scores_KQC.view(-1, *mask_RC.shape).add_(mask_RC)
    return scores_KQC.softmax(-1)


def _grouped(heads_HRD: Tensor, key_KND: Tensor) -> Tensor:
    """With the axes KQD, so that one product serves all heads that share a key head."""
    return heads_HRD.contiguous().view(len(key_KND), -1, heads_HRD.shape[-1])


def _gather(nodes_KND: Tensor, places: Tensor) -> Tensor:
    return nodes_KND.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, -1)


def _weighted_sums(weights_RKGL: Tensor, value_KND: Tensor, places_RHL: Tensor) -> Tensor:
    """With the axes RHD. The values are read where they lie, without a copy."""
    length = places_RHL.shape[-1]
    sums = embedding_bag(
        places_RHL.view(-1, length),
        value_KND.flatten(0, 1),
        mode="sum",
        per_sample_weights=weights_RKGL.view(-1, length),
    )
    return sums.view(*places_RHL.shape[:2], -1)


def _add_at(nodes_KND: Tensor, places: Tensor, parts: Tensor) -> None:
    nodes_KND.flatten(0, 1).index_add_(0, places.flatten(), parts.flatten(0, 1).float())
