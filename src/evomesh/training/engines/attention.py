"""Attention over a prefix tree, plugged into stock transformers models.

A tensor's name ends in its axes: N nodes, R rows, C columns, U turns, T sampled tokens, V vocabulary, H heads, D width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from evomesh.training import hardware
from evomesh.training.engines.trie import PrefixTree

TREE_ATTENTION = "evomesh_tree"
_BLOCK_ROWS = 128

_Block = tuple[Tensor | None, Tensor]  # the nodes that its rows attend to (None: the first C), and the mask


class KeyValues:
    """Each layer's keys and values for the nodes computed so far."""

    def __init__(self, expected_nodes: int) -> None:
        self.nodes = 0
        self._expected = expected_nodes
        self._buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def append(self, layer: nn.Module, kind: str, new_1HRD: Tensor) -> Tensor:
        end = self.nodes + new_1HRD.shape[2]
        buffer = self._buffers.get((layer, kind))
        if buffer is None or buffer.shape[2] < end:
            room = max(min(2 * end, self._expected), end + end // 8)
            grown = new_1HRD.new_empty(1, new_1HRD.shape[1], room, new_1HRD.shape[3])
            if buffer is not None:
                grown[:, :, : self.nodes] = buffer[:, :, : self.nodes]
            buffer = self._buffers[layer, kind] = grown
        buffer[:, :, self.nodes : end] = new_1HRD
        return buffer


def tree_states(model: Any, tree: PrefixTree, wanted: Sequence[int], cache: KeyValues | None = None) -> Tensor:
    """Pass once over the nodes that the cache lacks, and return the last hidden state at the wanted ones."""
    start, device = cache.nodes if cache else 0, model.device
    blocks: list[_Block] = []
    for columns_C, visible_RC in tree.blocks(start, _BLOCK_ROWS):
        mask_RC = torch.where(torch.from_numpy(visible_RC).to(device), 0, -torch.inf).to(hardware.precision())
        blocks.append((None if columns_C is None else torch.from_numpy(columns_C).to(device), mask_RC))
    with hardware.mixed_precision():
        output = model.base_model(
            input_ids=torch.tensor([tree.tokens[start:]], device=device),
            position_ids=torch.tensor([[len(path) - 1 for path in tree.paths[start:]]], device=device),
            use_cache=False,
            tree_blocks=blocks,
            tree_cache=cache,
        )
    if cache:
        cache.nodes = len(tree)
    states_RD: Tensor = output.last_hidden_state[0].index_select(0, torch.tensor(wanted, device=device) - start)
    return states_RD


def _attend(
    layer: nn.Module,
    query_1HRD: Tensor,
    key_1HND: Tensor,
    value_1HND: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_blocks: list[_Block],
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
    outputs = []
    queries = query_1HRD.split([len(mask_RC) for _, mask_RC in tree_blocks], dim=2)
    for query, (columns_C, mask_RC) in zip(queries, tree_blocks, strict=True):
        key, value = (
            every[:, :, : mask_RC.shape[1]] if columns_C is None else every.index_select(2, columns_C)
            for every in (key_1HND, value_1HND)
        )
        output = scaled_dot_product_attention(query, key, value, mask_RC, scale=scaling, enable_gqa=True)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous(), None


AttentionInterface.register(TREE_ATTENTION, _attend)
