"""Attention by torch's memory-efficient kernel, under a mask. It is what a GPU uses.

A tensor's name ends in its axes: N nodes, R rows, C columns, H heads, K key heads, G heads to a key head, D width.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from evomesh.model.engines.blocks import Block


def attend(
    blocks: Sequence[Block],
    query_1HRD: Tensor,
    key_1KND: Tensor,
    value_1KND: Tensor,
    scale: float,
    sinks_H: Tensor | None,
) -> Tensor:
    """Returns the axes 1RHD. A head's sink is one more score in each row's softmax, for a value of zero."""
    outputs_1RHD = []
    for block, rows_1HRD in zip(blocks, query_1HRD.split([block.rows for block in blocks], 2), strict=True):
        columns = _columns(block, key_1KND, value_1KND)
        if sinks_H is None:
            output_1HRD = _with_expanded_heads(rows_1HRD, *columns, scale)
        else:
            output_1HRD = _with_sink_column(rows_1HRD, *columns, scale, sinks_H)
        outputs_1RHD.append(output_1HRD.transpose(1, 2))
    return torch.cat(outputs_1RHD, dim=1)


def _columns(block: Block, key_1KND: Tensor, value_1KND: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The keys, the values and the mask. They are read in place, unless the rows see few of them."""
    if block.fills_half_its_span:
        span = slice(block.span.start, block.span.stop)
        return key_1KND[:, :, span], value_1KND[:, :, span], block.mask_of_span(key_1KND.dtype)
    key_1KCD = key_1KND.index_select(2, block.columns_C)
    value_1KCD = value_1KND.index_select(2, block.columns_C)
    return key_1KCD, value_1KCD, block.mask_of_columns(key_1KND.dtype)


def _with_sink_column(
    query_1HRD: Tensor, key_1KCD: Tensor, value_1KCD: Tensor, mask_RC: Tensor, scale: float, sinks_H: Tensor
) -> Tensor:
    """The queries carry the sinks in a new feature, which only the key of a new column reads."""
    _, _, rows, width = query_1HRD.shape
    columns = mask_RC.shape[1]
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
    return _with_expanded_heads(query_1HRD, key_1KCD, value_1KCD, mask_RC, scale)[..., :-new_features]


def _with_expanded_heads(
    query_1HRD: Tensor, key_1KCD: Tensor, value_1KCD: Tensor, mask_RC: Tensor, scale: float
) -> Tensor:
    """A GPU's memory-efficient kernel takes no `enable_gqa`. Expanded views share the key heads without a copy."""
    query_KGRD = query_1HRD[0].unflatten(0, (key_1KCD.shape[1], -1))
    key_KGCD = key_1KCD.transpose(0, 1).expand(-1, query_KGRD.shape[1], -1, -1)
    value_KGCD = value_1KCD.transpose(0, 1).expand(-1, query_KGRD.shape[1], -1, -1)
    output_KGRD = scaled_dot_product_attention(query_KGRD, key_KGCD, value_KGCD, mask_RC, scale=scale)
    return output_KGRD.flatten(0, 1)[None]
