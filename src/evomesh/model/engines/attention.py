"""Attention over a prefix tree, plugged into stock transformers models.

A tensor's name ends in its axes: N nodes, R rows, C columns, U turns, T sampled tokens, V vocabulary, H heads, D width.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from evomesh.model import hardware
from evomesh.model.engines import cpu_attention, sdpa_attention
from evomesh.model.engines.activation_cache import ActivationCache
from evomesh.model.engines.blocks import Block
from evomesh.model.engines.kv_cache import KeyValueCache, Kind
from evomesh.model.engines.state_cache import Slots, StateCache
from evomesh.model.engines.trie import ROOT, Path, PrefixTree
from evomesh.model.engines.waves import Walk
from evomesh.model.kernels import attention as attention_kernels
from evomesh.model.kernels.attention import Visibility
from evomesh.model.kernels.library import kernels_for

TREE_ATTENTION = "evomesh_tree"


class TreePass:
    """What the layers need to know of one forward pass. Its rows are some of the tree's nodes."""

    def __init__(
        self,
        tree: PrefixTree,
        nodes: Sequence[int],
        device: torch.device,
        *,
        kv_cache: KeyValueCache | None = None,
        state_cache: StateCache | None = None,
        activations: ActivationCache | None = None,
    ) -> None:
        self.kv_cache = kv_cache
        self.state_cache = state_cache
        self.activations = activations
        self._tree = tree
        self._nodes = nodes
        self._paths = [tree.paths[node] for node in nodes]
        self.positions = [len(path) - 1 for path in self._paths]
        self._device = device
        self._blocks: dict[int | None, list[Block]] = {}
        self._visibility: dict[int | None, Visibility] = {}
        self._ancestors: dict[int, Tensor] = {}
        self._appended: dict[Tensor, Tensor] = {}

    @cached_property
    def nodes_R(self) -> Tensor:
        return torch.tensor(self._nodes, device=self._device)

    @cached_property
    def walk(self) -> Walk:
        return Walk(self._nodes, [self._tree.parent(node) for node in self._nodes], self._device)

    @cached_property
    def slots(self) -> Slots:
        assert self.state_cache
        return self.state_cache.assign(self.walk, self._device)

    def nearest_ancestors(self, width: int) -> Tensor:
        """The last nodes of each row's path, with the axes WR. `ROOT` fills up a path that is too short."""
        if width not in self._ancestors:
            ends = [([ROOT] * width + path[-width:].tolist())[-width:] for path in self._paths]
            self._ancestors[width] = torch.tensor(ends, device=self._device).T.contiguous()
        return self._ancestors[width]

    def blocks(self, window: int | None) -> list[Block]:
        if window not in self._blocks:
            paths = self._paths_within(window)
            rows = _block_rows(self._device)
            firsts = range(0, len(paths), rows)
            self._blocks[window] = [Block(paths[first : first + rows], self._device) for first in firsts]
        return self._blocks[window]

    def visibility(self, window: int | None) -> Visibility:
        if window not in self._visibility:
            self._visibility[window] = Visibility(self._paths_within(window), _block_rows(self._device))
        return self._visibility[window]

    def _paths_within(self, window: int | None) -> list[Path]:
        return [path[-window:] for path in self._paths] if window else self._paths

    def with_earlier_nodes(self, layer: nn.Module, kind: Kind, new_1HRD: Tensor, *, centre: bool = False) -> Tensor:
        """The keys, values or inputs of all nodes. What several layers share is cached once."""
        if new_1HRD in self._appended:
            return self._appended[new_1HRD]
        states_1HRD = _autocast(self._centred(layer, new_1HRD) if centre else new_1HRD)
        if self.kv_cache is None:
            return states_1HRD
        self._appended[new_1HRD] = self.kv_cache.append(layer, kind, states_1HRD)
        return self._appended[new_1HRD]

    def _centred(self, layer: nn.Module, key_1HRD: Tensor) -> Tensor:
        """Less the first key, which a softmax ignores. What all keys share can make scores too large for bf16."""
        first_1H1D = self.kv_cache.first_key(layer, key_1HRD) if self.kv_cache else key_1HRD[:, :, :1]
        return key_1HRD - first_1H1D.detach()


def tree_states(
    model: Any,
    tree: PrefixTree,
    wanted: Sequence[int],
    activations: ActivationCache | None,
    kv_cache: KeyValueCache | None = None,
    state_cache: StateCache | None = None,
) -> Tensor:
    """One forward pass over the nodes that `kv_cache` lacks. Returns the last hidden state at the wanted nodes."""
    device = model.device
    start = kv_cache.nodes if kv_cache else 0
    nodes = range(start, len(tree))
    tree_pass = TreePass(tree, nodes, device, kv_cache=kv_cache, state_cache=state_cache, activations=activations)
    with hardware.mixed_precision():
        output = model.base_model(
            input_ids=torch.tensor([tree.tokens[start:]], device=device),
            position_ids=torch.tensor([tree_pass.positions], device=device),
            use_cache=False,
            tree_pass=tree_pass,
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
    tree_pass: TreePass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """One layer's attention. transformers passes `tree_pass` on from `tree_states`, and calls the sinks `s_aux`."""
    for option in ("softcap", "position_bias"):
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention uses {option}")
    window = _window(attention_mask, sliding_window)
    query_1HRD = _autocast(query_1HRD)
    uses_sdpa = s_aux is not None or _uses_sdpa(query_1HRD.device)
    kernels = None if uses_sdpa or key_1HND.shape != value_1HND.shape else kernels_for(query_1HRD)
    has_rounded_scores = not (uses_sdpa or kernels) and hardware.precision() != torch.float32
    key_1HND = tree_pass.with_earlier_nodes(layer, "keys", key_1HND, centre=has_rounded_scores)
    value_1HND = tree_pass.with_earlier_nodes(layer, "values", value_1HND)
    inputs = (query_1HRD, key_1HND, value_1HND, scaling or query_1HRD.shape[-1] ** -0.5)
    if uses_sdpa:
        return sdpa_attention.attend(tree_pass.blocks(window), *inputs, s_aux), None
    if kernels:
        attend = partial(attention_kernels.attend, kernels, tree_pass.visibility(window), *inputs)
    else:
        attend = partial(cpu_attention.attend, tree_pass.blocks(window), *inputs)

    activations = tree_pass.activations
    if activations is None or layer not in activations.covered:
        return attend(), None
    if tree_pass.kv_cache:  # sampling, which fills the activation cache
        output_1RHD = attend()
        activations.keep(layer, output_1RHD[0])
        return output_1RHD, None
    (known_RHD,) = activations.take(layer)
    # A row's attention can't be computed apart from its block's, so every row must be in the cache.
    return attend(None if len(activations.fresh) else known_RHD), None


def _uses_sdpa(device: torch.device) -> bool:
    return device.type != "cpu"


def _describe_mask(
    *, config: Any, device: torch.device, local_size: int | None = None, use_vmap: bool = False, **_: object
) -> Tensor | None:
    """Takes the place of a mask, because some models tell their layers of a window in no other way.

    A window is described by a mask of that width, which has no rows.
    """
    if use_vmap:  # transformers sets it for a mask function that the model has brought along
        raise NotImplementedError("its attention has a mask of its own")
    if local_size is None:
        return None
    if getattr(config, "attention_chunk_size", None) == local_size:
        raise NotImplementedError("its attention is chunked")
    return torch.empty(1, 1, 0, local_size, device=device)


def _window(mask: Tensor | None, sliding_window: int | None) -> int | None:
    """How many nodes a row sees, itself included. None stands for all of its ancestors."""
    if mask is not None and mask.numel():
        raise NotImplementedError("its attention has a mask of its own")
    window = None if mask is None else mask.shape[-1]
    if sliding_window and sliding_window != window:
        raise NotImplementedError("its sliding window differs from its mask")
    return window


def _autocast(states: Tensor) -> Tensor:
    """A norm with weights in fp32 gives fp32, and autocast covers neither the cache nor every kernel."""
    device_type = states.device.type
    return states.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else states


AttentionInterface.register(TREE_ATTENTION, _attend)
AttentionMaskInterface.register(TREE_ATTENTION, _describe_mask)
