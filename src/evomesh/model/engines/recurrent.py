"""The layers that mix tokens without attention, and how the sampler provides their states."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from evomesh.model import hardware
from evomesh.model.engines.attention import TreePass
from evomesh.model.engines.convolution import short_conv_forward
from evomesh.model.engines.delta_net import delta_net_forward, recur, state_bytes
from evomesh.model.engines.kv_cache import KeyValueCache
from evomesh.model.engines.state_cache import StateCache
from evomesh.model.engines.trie import PrefixTree
from evomesh.model.memory import Limits

_Forward = Callable[[Any, Tensor, TreePass], Tensor]

# By the name of the layer's class, so that no model's code is imported in vain.
_FORWARDS: dict[str, _Forward] = {
    "Lfm2ShortConv": short_conv_forward,
    "Lfm2MoeShortConv": short_conv_forward,
    "Qwen3_5GatedDeltaNet": delta_net_forward,
    "Qwen3_5MoeGatedDeltaNet": delta_net_forward,
}
_MIN_STATES = 4


def known_layers(model: nn.Module) -> dict[nn.Module, _Forward]:
    """The convolutions and recurrent layers that can run over a tree, each with its forward pass for that."""
    return {layer: _FORWARDS[type(layer).__name__] for layer in model.modules() if type(layer).__name__ in _FORWARDS}


class RecurrentLayers:
    """Takes over a model's known layers, in passes over a tree only."""

    def __init__(self, model: Any) -> None:
        layers = known_layers(model)
        for layer, forward in layers.items():
            vars(layer)["forward"] = partial(_forward, layer, forward)
        self._stateful: list[Any] = [layer for layer, forward in layers.items() if forward is delta_net_forward]

    def new_cache(self, limits: Limits) -> StateCache | None:
        """A layer's states may take as much memory as its cached inputs."""
        if not self._stateful:
            return None
        layer = self._stateful[0]
        dtype = hardware.precision()
        input_bytes = limits.cached_nodes * layer.hidden_size * dtype.itemsize
        return StateCache(max(_MIN_STATES, input_bytes // state_bytes(layer, dtype)))

    def restore(self, tree: PrefixTree, kv_cache: KeyValueCache, states: StateCache, pass_nodes: int) -> None:
        """Provide the states that the tree's new nodes go on from, as when one branches off inside a cached chain.

        A missing state is computed from the nearest one above it and the layers' cached inputs, in no other layers.
        """
        parents = {tree.parent(node) for node in range(kv_cache.nodes, len(tree))}
        for node in states.missing(sorted(parent for parent in parents if parent < kv_cache.nodes)):
            path = tree.paths[node]
            for start in range(states.kept_length(path), len(path), pass_nodes):
                self._replay(tree, path[start : start + pass_nodes].tolist(), kv_cache, states)
            states.mark_branch_point(node)

    def _replay(self, tree: PrefixTree, chain: list[int], kv_cache: KeyValueCache, states: StateCache) -> None:
        tree_pass = TreePass(tree, chain, self._stateful[0].A_log.device, state_cache=states)
        with hardware.mixed_precision():
            for layer in self._stateful:
                recur(layer, kv_cache.read(layer, "inputs", tree_pass.nodes_R)[0], tree_pass)


def _forward(
    layer: nn.Module, tree_forward: _Forward, hidden_states: Tensor, tree_pass: TreePass | None = None, **options: Any
) -> Any:
    if tree_pass is None:
        return type(layer).forward(layer, hidden_states, **options)
    return tree_forward(layer, hidden_states, tree_pass)
