"""What the sampler computed, kept for the update.

The update's forward pass would put the same tokens through the same weights as the sampler has just done. So the
sampler keeps the results of linear layers and of attention, and the update computes only what lies between them.
"""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from evomesh.model.engines.base import blocks_of
from evomesh.model.engines.trie import PrefixTree


class ActivationCache:
    def __init__(self, model: nn.Module, tree: PrefixTree, capacity: int) -> None:
        self.tree = tree
        self.capacity = capacity
        self.nodes = 0  # results are kept for so many of the tree's first nodes
        # The last block is always computed anew, so that `sampler_gap` compares two computations.
        self.covered = {module for block in blocks_of(model)[:-1] for module in block.modules()}
        self._buffers: dict[Hashable, list[Tensor]] = {}

    def keep(self, module: nn.Module, *results_R: Tensor) -> None:
        """Store a module's results for the nodes that follow those which are kept."""
        if module not in self._buffers:
            self._buffers[module] = [result.new_empty(self.capacity, *result.shape[1:]) for result in results_R]
        for buffer, result in zip(self._buffers[module], results_R, strict=True):
            buffer[self.nodes : self.nodes + len(result)] = result

    def align_with(self, tree: PrefixTree) -> None:
        """From now on, rows are this tree's nodes. `fresh` lists those for which nothing is kept."""
        sources_R = torch.tensor([self.nodes if node is None else node for node in self.tree.locate(tree)])
        self.fresh = (sources_R >= self.nodes).nonzero().flatten()
        self._sources_R = sources_R.index_fill(0, self.fresh, 0)

    def take(self, module: nn.Module) -> list[Tensor]:
        """A module's results, once: their memory makes room for the update's activations."""
        return [buffer.index_select(0, self._sources_R) for buffer in self._buffers.pop(module)]
