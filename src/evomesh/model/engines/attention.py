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
from evomesh.model.engines.kv_cache import KeyValueCache
from evomesh.model.engines.trie import PrefixTree

TREE_ATTENTION = "evomesh_tree"


def tree_states(
    model: Any,
    tree: PrefixTree,
    wanted: Sequence[int],
    activations: ActivationCache | None,
    kv_cache: KeyValueCache | None = None,
) -> Tensor:
    """One forward pass over the nodes that `kv_cache` lacks. Returns the last hidden state at the wanted nodes."""
    start = kv_cache.nodes if kv_cache else 0
    device = model.device
    block_rows = _block_rows(device)
    blocks = [Block(tree.paths[first : first + block_rows], device) for first in range(start, len(tree), block_rows)]
    with hardware.mixed_precision():
        output = model.base_model(
            input_ids=torch.tensor([tree.tokens[start:]], device=device),
            position_ids=torch.tensor([[len(path) - 1 for path in tree.paths[start:]]], device=device),
            use_cache=False,
            tree_blocks=blocks,
            tree_kv_cache=kv_cache,
            tree_activations=activations,
        )
    if kv_cache:
        kv_cache.nodes = len(tree)
    rows_R = torch.tensor(wanted, device=device) - start
    states_RD: Tensor = output.last_hidden_state[0].index_select(0, rows_R)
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
    tree_kv_cache: KeyValueCache | None,
    tree_activations: ActivationCache | None,
    scaling: float | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """One layer's attention. transformers passes the `tree_` arguments on from `tree_states`."""
    for option in ("sliding_window", "softcap", "s_aux", "position_bias"):
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention uses {option}")
    if tree_kv_cache:
        key_1HND = tree_kv_cache.append(layer, "keys", key_1HND)
        value_1HND = tree_kv_cache.append(layer, "values", value_1HND)
    block_sizes = [block.rows for block in tree_blocks]
    blocks = list(zip(tree_blocks, query_1HRD.split(block_sizes, 2), strict=True))
    activations = tree_activations if tree_activations and layer in tree_activations.covered else None

    if activations and tree_kv_cache:  # sampling, which fills the activation cache
        results = [block.attend_for_reuse(query, key_1HND, value_1HND, scaling) for block, query in blocks]
        output_1RHD = _join([output_1HRD for output_1HRD, _ in results])
        logsumexp_RH = torch.cat([logsumexp_1HR[0].T for _, logsumexp_1HR in results])
        activations.keep(layer, output_1RHD[0], logsumexp_RH)
        return output_1RHD, None

    if activations:  # an update, which empties it
        cached_RHD, logsumexp_RH = activations.take(layer)
        # A row's attention can't be computed apart from its block's, so every row must be in the cache.
        if len(activations.fresh) == 0:
            cached = zip(_split(cached_RHD, block_sizes), _split(logsumexp_RH, block_sizes), strict=True)
            outputs = [
                block.reuse(query, key_1HND, value_1HND, scaling, output_1HRD, logsumexp_1HR)
                for (block, query), (output_1HRD, logsumexp_1HR) in zip(blocks, cached, strict=True)
            ]
            return _join(outputs), None

    return _join([block.attend(query, key_1HND, value_1HND, scaling) for block, query in blocks]), None


def _join(outputs_1HRD: list[Tensor]) -> Tensor:
    """The blocks' outputs as one tensor with the axes 1RHD, which transformers expects."""
    return torch.cat([output_1HRD.transpose(1, 2) for output_1HRD in outputs_1HRD], dim=1)


def _split(cached_RH: Tensor, block_sizes: list[int]) -> list[Tensor]:
    """One view for each block, with the leading axes 1HR."""
    return [part_RH.transpose(0, 1)[None] for part_RH in cached_RH.split(block_sizes)]


AttentionInterface.register(TREE_ATTENTION, _attend)
