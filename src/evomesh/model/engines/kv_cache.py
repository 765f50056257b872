"""The sampler's key-value cache, with one position for each node of its prefix tree."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class KeyValues:
    """Each layer's keys and values for the nodes computed so far. The buffers grow by need."""

    def __init__(self, expected_nodes: int) -> None:
        self.nodes = 0
        self._expected = expected_nodes
        self._buffers: dict[tuple[nn.Module, str], Tensor] = {}

    def append(self, layer: nn.Module, kind: str, new_1HRD: Tensor) -> Tensor:
        """Returns the whole buffer, whose end is unused."""
        end = self.nodes + new_1HRD.shape[2]
        buffer = self._buffers.get((layer, kind))
        if buffer is None or buffer.shape[2] < end:
            room = min(2 * end, self._expected) if end <= self._expected else end + end // 8
            grown = new_1HRD.new_empty(1, new_1HRD.shape[1], room, new_1HRD.shape[3])
            if buffer is not None:
                grown[:, :, : self.nodes] = buffer[:, :, : self.nodes]
            buffer = self._buffers[layer, kind] = grown
        buffer[:, :, self.nodes : end] = new_1HRD
        return buffer

    def keep_only(self, nodes: Sequence[int]) -> None:
        """Move these nodes to the front, in this order, and free the positions of all others."""
        nodes_N = torch.tensor(nodes, dtype=torch.long)
        for buffer in self._buffers.values():
            nodes_N = nodes_N.to(buffer.device)
            buffer[:, :, : len(nodes)] = buffer.index_select(2, nodes_N)
        self.nodes = len(nodes)
