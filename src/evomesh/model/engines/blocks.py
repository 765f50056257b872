"""Attention for a block of a prefix tree's nodes, each of which sees itself and its ancestors.

One mask over the whole tree would grow with its square, so a pass is cut into blocks of rows.
A tensor's name ends in its axes: N nodes, R rows, C columns, H heads, K key heads, G heads to a key head, D width,
L the longest path, P pairs of a head's row and one of its ancestors.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad, scaled_dot_product_attention

from evomesh.model import hardware
from evomesh.model.engines.trie import Path

# What scaled_dot_product_attention calls on a CPU. These also give and take what the backward pass needs.
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

_SPARSE_PAIR_COST = 3  # against a pair under a mask, as measured on a CPU


class Block:
    """Some consecutive nodes as rows, given by their paths. The columns are the nodes that any of the rows sees.

    Under a sliding window, a path is given without the ancestors that lie outside it.
    """

    def __init__(self, paths: Sequence[Path], device: torch.device) -> None:
        self.rows = len(paths)
        self._device = device
        self._lengths_R = np.array([len(path) for path in paths])
        self._paths = paths
        self._seen_N = np.zeros(paths[-1][-1] + 1, dtype=np.bool_)
        self._seen_N[self._ancestors()] = True
        self._column_count = np.count_nonzero(self._seen_N)
        self._patterns: dict[tuple[int, ...], _Pattern] = {}

    def attend(self, query_1HRD: Tensor, key_1KND: Tensor, value_1KND: Tensor, scale: float | None) -> Tensor:
        if self._is_sparse(query_1HRD, key_1KND):
            output_1HRD, _ = self._pattern(query_1HRD, key_1KND).attend(query_1HRD, key_1KND, value_1KND, scale)
            return output_1HRD
        return _attend_under_mask(query_1HRD, *self._dense_inputs(query_1HRD, key_1KND, value_1KND), scale)

    def attend_with_sinks(
        self, query_1HRD: Tensor, key_1KND: Tensor, value_1KND: Tensor, scale: float | None, sinks_H: Tensor
    ) -> Tensor:
        """A head's sink is one more score in each row's softmax, for a value of zero."""
        if query_1HRD.is_cpu and not torch.is_grad_enabled():  # the kernel's log-sum-exp has no gradient
            output_1HRD, logsumexp_1HR = self.attend_for_reuse(query_1HRD, key_1KND, value_1KND, scale)
            share_1HR = torch.sigmoid(logsumexp_1HR.float() - sinks_H[:, None])
            return (output_1HRD * share_1HR[..., None]).to(output_1HRD.dtype)
        return _with_sink_column(query_1HRD, *self._dense_inputs(query_1HRD, key_1KND, value_1KND), scale, sinks_H)

    def attend_for_reuse(
        self, query_1HRD: Tensor, key_1KND: Tensor, value_1KND: Tensor, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """On a CPU: the output, and each row's log-sum-exp, which `reuse` needs."""
        if self._is_sparse(query_1HRD, key_1KND):
            pattern = self._pattern(query_1HRD, key_1KND)
            output_1HRD, scores_HRL = pattern.attend(query_1HRD, key_1KND, value_1KND, scale)
            return output_1HRD, scores_HRL.logsumexp(-1)[None]
        key_1KCD, value_1KCD, mask_RC = self._dense_inputs(query_1HRD, key_1KND, value_1KND)
        output_1HRD, logsumexp_1HR = _FLASH(query_1HRD, key_1KCD, value_1KCD, attn_mask=mask_RC, scale=scale)
        return output_1HRD, logsumexp_1HR

    def reuse(
        self,
        query_1HRD: Tensor,
        key_1KND: Tensor,
        value_1KND: Tensor,
        scale: float | None,
        output_1HRD: Tensor,
        logsumexp_1HR: Tensor,
    ) -> Tensor:
        """Make the result of `attend_for_reuse` differentiable, without computing it again."""
        key_1KCD, value_1KCD, mask_RC = self._dense_inputs(query_1HRD, key_1KND, value_1KND)
        apply: Callable[..., Tensor] = _CachedAttention.apply
        return apply(mask_RC, scale, query_1HRD, key_1KCD, value_1KCD, output_1HRD, logsumexp_1HR)

    def _ancestors(self) -> Path:
        """All rows' paths, joined. Not cached, because over all blocks they grow with the square of a sequence."""
        return np.concatenate(self._paths)

    def _is_sparse(self, query: Tensor, key: Tensor) -> bool:
        """Whether sparse attention pays, as when different prompts decode together. It needs fp32 on a CPU."""
        usable = query.is_cpu and hardware.precision() == torch.float32 and not torch.is_grad_enabled()
        is_cheaper = _SPARSE_PAIR_COST * self._lengths_R.sum() < self.rows * self._column_count
        return bool(usable and is_cheaper and key.is_contiguous())

    def _pattern(self, query_1HRD: Tensor, key_1KND: Tensor) -> "_Pattern":
        heads = query_1HRD.shape[1]
        _, key_heads, nodes, _ = key_1KND.shape
        shape = (heads, key_heads, nodes)
        if shape not in self._patterns:
            self._patterns[shape] = _Pattern(self._ancestors(), self._lengths_R, *shape)
        return self._patterns[shape]

    @cached_property
    def _columns_C(self) -> Tensor | None:
        """The nodes that any row sees. None stands for all nodes so far, if selecting would cost more than it saves."""
        if self._column_count > 0.9 * len(self._seen_N):
            return None
        return torch.from_numpy(np.flatnonzero(self._seen_N)).to(self._device)

    def _select_columns(self, nodes_1KND: Tensor) -> Tensor:
        if self._columns_C is None:
            return nodes_1KND[:, :, : len(self._seen_N)]
        return nodes_1KND.index_select(2, self._columns_C)

    @cached_property
    def _mask_RC(self) -> Tensor:
        columns_P = torch.from_numpy(self._ancestors()).to(self._device)
        width = len(self._seen_N)
        if self._columns_C is not None:
            columns_P = torch.from_numpy(self._seen_N).to(self._device).cumsum(0)[columns_P] - 1
            width = len(self._columns_C)
        lengths_R = torch.from_numpy(self._lengths_R).to(self._device)
        rows_P = torch.repeat_interleave(lengths_R, output_size=len(columns_P))
        # A GPU's kernel wants rows that start at a multiple of 16, and would otherwise copy the mask in each layer.
        padded_width = math.ceil(width / 16) * 16
        mask_RC = torch.full((self.rows, padded_width), -torch.inf, dtype=hardware.precision(), device=self._device)
        mask_RC[rows_P, columns_P] = 0
        return mask_RC[:, :width].contiguous() if mask_RC.is_cpu else mask_RC[:, :width]

    def _dense_inputs(self, query_1HRD: Tensor, key_1KND: Tensor, value_1KND: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The columns' keys and values, and the mask."""
        mask_RC = self._mask_RC
        if not torch.is_autocast_enabled(query_1HRD.device.type):
            mask_RC = mask_RC.to(query_1HRD.dtype)  # the parity check runs a bf16 model in fp32, without autocast
        return self._select_columns(key_1KND), self._select_columns(value_1KND), mask_RC


def _attend_under_mask(
    query_1HRD: Tensor, key_1KCD: Tensor, value_1KCD: Tensor, mask_RC: Tensor, scale: float | None
) -> Tensor:
    if query_1HRD.is_cpu:
        return scaled_dot_product_attention(query_1HRD, key_1KCD, value_1KCD, mask_RC, scale=scale, enable_gqa=True)
    return _with_expanded_heads(query_1HRD, key_1KCD, value_1KCD, mask_RC, scale)


def _with_sink_column(
    query_1HRD: Tensor, key_1KCD: Tensor, value_1KCD: Tensor, mask_RC: Tensor, scale: float | None, sinks_H: Tensor
) -> Tensor:
    """The queries carry the sinks in a new feature, which only the key of a new column reads."""
    _, _, rows, width = query_1HRD.shape
    columns = mask_RC.shape[1]
    scale = scale or width**-0.5
    # A GPU's kernel wants widths that are multiples of 8, and rows of the mask that start at multiples of 16.
    new_features = 8
    new_columns = 16 - columns % 16
    sinks_1HR1 = (sinks_H / scale).to(query_1HRD.dtype)[None, :, None, None].expand(-1, -1, rows, -1)
    query_1HRD = torch.cat([query_1HRD, pad(sinks_1HR1, (0, new_features - 1))], dim=-1)
    key_1KCD = pad(key_1KCD, (0, new_features, 0, new_columns))
    key_1KCD[:, :, columns, width] = 1
    value_1KCD = pad(value_1KCD, (0, new_features, 0, new_columns))
    mask_RC = pad(mask_RC, (0, new_columns), value=-torch.inf)
    mask_RC[:, columns] = 0
    return _attend_under_mask(query_1HRD, key_1KCD, value_1KCD, mask_RC, scale)[..., :-new_features]


def _with_expanded_heads(
    query_1HRD: Tensor, key_1KCD: Tensor, value_1KCD: Tensor, mask_RC: Tensor, scale: float | None
) -> Tensor:
    """A GPU's memory-efficient kernel takes no `enable_gqa`. Expanded views share the key heads without a copy."""
    query_KGRD = query_1HRD[0].unflatten(0, (key_1KCD.shape[1], -1))
    key_KGCD = key_1KCD.transpose(0, 1).expand(-1, query_KGRD.shape[1], -1, -1)
    value_KGCD = value_1KCD.transpose(0, 1).expand(-1, query_KGRD.shape[1], -1, -1)
    output_KGRD = scaled_dot_product_attention(query_KGRD, key_KGCD, value_KGCD, mask_RC, scale=scale)
    return output_KGRD.flatten(0, 1)[None]


class _Pattern:
    """Sparse attention, which reads only each row's own ancestors, in place in the key-value cache."""

    def __init__(self, ancestors: Path, lengths_R: np.ndarray, heads: int, key_heads: int, nodes: int) -> None:
        lengths = torch.from_numpy(lengths_R)
        key_head_H = torch.arange(heads) // (heads // key_heads)
        self._nodes_P = (nodes * key_head_H[:, None] + torch.from_numpy(ancestors)).flatten()
        self._starts = pad(lengths.repeat(heads).cumsum(0), (1, 0))
        with warnings.catch_warnings(action="ignore"):  # torch calls the CSR layout a beta
            self._pairs = torch.sparse_csr_tensor(
                self._starts,
                self._nodes_P,
                torch.zeros(len(self._nodes_P)),
                size=(heads * len(lengths), key_heads * nodes),
                check_invariants=False,
            )
        filled_RL = torch.arange(lengths_R.max()) < lengths[:, None]
        self._padded_shape = (heads, *filled_RL.shape)
        self._padded_index_P = filled_RL.expand(self._padded_shape).flatten().nonzero().flatten()

    def attend(
        self, query_1HRD: Tensor, key_1KND: Tensor, value_1KND: Tensor, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the scores before the softmax."""
        scale = scale or query_1HRD.shape[-1] ** -0.5
        queries = query_1HRD.flatten(0, 2)
        keys = key_1KND.flatten(0, 2)
        scores_P = torch.sparse.sampled_addmm(self._pairs, queries, keys.T, beta=0, alpha=scale).values()
        scores_HRL = torch.full(self._padded_shape, -torch.inf)
        scores_HRL.view(-1).index_copy_(0, self._padded_index_P, scores_P)
        weights_P = scores_HRL.softmax(-1).view(-1).index_select(0, self._padded_index_P)
        outputs = embedding_bag(
            self._nodes_P,
            value_1KND.flatten(0, 2),
            self._starts,
            mode="sum",
            per_sample_weights=weights_P,
            include_last_offset=True,
        )
        return outputs.view(*query_1HRD.shape[:3], -1), scores_HRL


class _CachedAttention(torch.autograd.Function):
    """Attention on a CPU, given its output and each row's log-sum-exp. Only the backward pass computes anything."""

    @staticmethod
    def forward(
        ctx: Any,
        mask_RC: Tensor,
        scale: float | None,
        query_1HRD: Tensor,
        key_1KCD: Tensor,
        value_1KCD: Tensor,
        output_1HRD: Tensor,
        logsumexp_1HR: Tensor,
    ) -> Tensor:
        ctx.mask_RC = mask_RC
        ctx.scale = scale
        ctx.save_for_backward(query_1HRD, key_1KCD, value_1KCD, output_1HRD, logsumexp_1HR)
        return output_1HRD

    @staticmethod
    def backward(ctx: Any, grad_output_1HRD: Tensor) -> tuple[Tensor | None, ...]:
        grad_query, grad_key, grad_value = _FLASH_BACKWARD(
            grad_output_1HRD, *ctx.saved_tensors, dropout_p=0.0, is_causal=False, attn_mask=ctx.mask_RC, scale=ctx.scale
        )
        return None, None, grad_query, grad_key, grad_value, None, None
