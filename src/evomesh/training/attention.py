"""Attention over a prefix tree, plugged into stock transformers models.

A tensor's name ends in its axes: N nodes, R rows, C columns, T sampled tokens, V vocabulary, H heads, D head size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from evomesh.training.tree import PrefixTree

TREE_ATTENTION = "evomesh_tree"
_BLOCK_ROWS = 128


class KeyValues:
    """Each layer's keys and values for the nodes computed so far."""

    def __init__(self) -> None:
        self.nodes = 0
        self._buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def append(self, layer: nn.Module, kind: str, new_1HRD: Tensor) -> Tensor:
        end = self.nodes + new_1HRD.shape[2]
        buffer = self._buffers.get((layer, kind))
        if buffer is None or buffer.shape[2] < end:
            grown = new_1HRD.new_empty(1, new_1HRD.shape[1], 2 * end, new_1HRD.shape[3])
            if buffer is not None:
                grown[:, :, : self.nodes] = buffer[:, :, : self.nodes]
            buffer = self._buffers[layer, kind] = grown
        buffer[:, :, self.nodes : end] = new_1HRD
        return buffer


def tree_logits(model: nn.Module, tree: PrefixTree, wanted: Sequence[int], cache: KeyValues | None = None) -> Tensor:
    """Pass once over the nodes that the cache lacks, and return the logits at the wanted ones."""
    start = cache.nodes if cache else 0
    device = next(model.parameters()).device
    blocks = [
        (block.size, torch.from_numpy(block.columns_C).to(device), torch.from_numpy(block.visible_RC).to(device))
        for block in tree.blocks(start, _BLOCK_ROWS)
    ]
    output = model(
        input_ids=torch.tensor([tree.tokens[start:]], device=device),
        position_ids=torch.tensor([[len(path) - 1 for path in tree.paths[start:]]], device=device),
        logits_to_keep=torch.tensor(wanted, device=device) - start,
        use_cache=False,
        tree_blocks=blocks,
        tree_cache=cache,
    )
    if cache:
        cache.nodes = len(tree)
    logits_RV: Tensor = output.logits[0].float()
    return logits_RV


def _attend(
    layer: nn.Module,
    query_1HRD: Tensor,
    key_1HND: Tensor,
    value_1HND: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_blocks: list[tuple[int, Tensor, Tensor]],
    tree_cache: KeyValues | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option in ("sliding_window", "softcap", "s_aux", "position_bias"):
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention uses {option}")
    if tree_cache:
        key_1HND = tree_cache.append(layer, "keys", key_1HND)
        value_1HND = tree_cache.append(layer, "values", value_1HND)
    queries = query_1HRD.split([size for size, _, _ in tree_blocks], dim=2)
    outputs = [
        scaled_dot_product_attention(
            query,
            key_1HND.index_select(2, columns_C),
            value_1HND.index_select(2, columns_C),
            attn_mask=visible_RC,
            scale=scaling,
            enable_gqa=True,
        ).transpose(1, 2)
        for query, (_, columns_C, visible_RC) in zip(queries, tree_blocks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(TREE_ATTENTION, _attend)
