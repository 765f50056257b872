"""Attention over a prefix tree, plugged into stock transformers models.

A tensor's name ends in its axes: N nodes, R rows, C columns, U turns, T sampled tokens, V vocabulary, H heads, D width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from evomesh.model import hardware
from evomesh.model.engines.activation_cache import ActivationCache
from evomesh.model.engines.blocks import Block
from evomesh.model.engines.kv_cache import KeyValues
from evomesh.model.engines.trie import PrefixTree

TREE_ATTENTION = "evomesh_tree"


def tree_states(
    model: Any, tree: PrefixTree, wanted: Sequence[int], memo: ActivationCache | None, cache: KeyValues | None = None
) -> Tensor:
    """Pass once over the nodes that the cache lacks, and return the last hidden state at the wanted ones."""
    start = cache.nodes if cache else 0
    device = model.device
    size = _block_rows(device)
    blocks = [Block(tree.paths[first : first + size], device) for first in range(start, len(tree), size)]
    with hardware.mixed_precision():
        output = model.base_model(
            input_ids=torch.tensor([tree.tokens[start:]], device=device),
            position_ids=torch.tensor([[len(path) - 1 for path in tree.paths[start:]]], device=device),
            use_cache=False,
            tree_blocks=blocks,
            tree_cache=cache,
            tree_memo=memo,
        )
    if cache:
        cache.nodes = len(tree)
    states_RD: Tensor = output.last_hidden_state[0].index_select(0, torch.tensor(wanted, device=device) - start)
    return states_RD


def _block_rows(device: torch.device) -> int:
    """Small blocks compute fewer pairs that are masked anyway. A GPU gains more from few, large calls."""
    return 64 if device.type == "cpu" else 1024


def _attend(
    layer: nn.Module,
    query_1HRD: Tensor,
    key_1HND: Tensor,
    value_1HND: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_blocks: list[Block],
    tree_cache: KeyValues | None,
    tree_memo: ActivationCache | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option in ("sliding_window", "softcap", "s_aux", "position_bias"):
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention uses {option}")
    if tree_cache:
        key_1HND = tree_cache.append(layer, "keys", key_1HND)
        value_1HND = tree_cache.append(layer, "values", value_1HND)
    memo = tree_memo if tree_memo and layer in tree_memo.covered else None
    sizes = [block.rows for block in tree_blocks]
    kept = [result_R.split(sizes) for result_R in memo.take(layer)] if memo and not tree_cache else []
    outputs = []
    totals = []
    for index, (block, query) in enumerate(zip(tree_blocks, query_1HRD.split(sizes, 2), strict=True)):
        if memo and tree_cache:
            output, total = block.attend_for_reuse(query, key_1HND, value_1HND, scaling)
            totals.append(total[0].T)
        elif memo and not len(memo.fresh):  # a row's attention can't be computed apart from its block's
            known = [part[index].transpose(0, 1)[None] for part in kept]
            output = block.reuse(query, key_1HND, value_1HND, scaling, *known)
        else:
            output = block.attend(query, key_1HND, value_1HND, scaling)
        outputs.append(output.transpose(1, 2))
    output_1RHD = torch.cat(outputs, dim=1)
    if memo and tree_cache:
        memo.keep(layer, output_1RHD[0], torch.cat(totals))
    return output_1RHD, None


AttentionInterface.register(TREE_ATTENTION, _attend)
