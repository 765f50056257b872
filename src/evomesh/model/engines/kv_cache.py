"""The sampler's key-value cache, with one position for each node of its prefix tree."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

Kind = Literal["keys", "values", "inputs"]  # a layer without attention caches its inputs


class KeyValueCache:
    """Each layer's keys and values for the nodes computed so far. The buffers grow as needed."""

    def __init__(self, expected_nodes: int) -> None:
        self.nodes = 0
        self._expected_nodes = expected_nodes
        self._buffers: dict[tuple[nn.Module, str], Tensor] = {}
        self._first_keys: dict[nn.Module, Tensor] = {}

    def first_key(self, layer: nn.Module, new_1HRD: Tensor) -> Tensor:
        """The key of the first node that the layer ever had, even if that node has been dropped since."""
        if layer not in self._first_keys:
            self._first_keys[layer] = new_1HRD[:, :, :1].clone()
        return self._first_keys[layer]

    def append(self, layer: nn.Module, kind: Kind, new_1HRD: Tensor) -> Tensor:
        """Store a layer's new keys or values. Returns the whole buffer, whose end is unused."""
        buffer_1HND = self.with_room_for(layer, kind, new_1HRD)
        buffer_1HND[:, :, self.nodes : self.nodes + new_1HRD.shape[2]] = new_1HRD
        return buffer_1HND

    def with_room_for(self, layer: nn.Module, kind: Kind, new_1HRD: Tensor) -> Tensor:
        _, heads, rows, width = new_1HRD.shape
        end = self.nodes + rows
        buffer_1HND = self._buffers.get((layer, kind))
        if buffer_1HND is None or buffer_1HND.shape[2] < end:
            grown_1HND = new_1HRD.new_empty(1, heads, self._capacity_for(end), width)
            if buffer_1HND is not None:
                grown_1HND[:, :, : self.nodes] = buffer_1HND[:, :, : self.nodes]
            buffer_1HND = grown_1HND
            self._buffers[layer, kind] = buffer_1HND
        return buffer_1HND

    def read(self, layer: nn.Module, kind: Kind, nodes_R: Tensor) -> Tensor:
        return self._buffers[layer, kind].index_select(2, nodes_R)

    def keep_only(self, nodes: Sequence[int]) -> None:
        """Move these nodes to the front, in this order, and free the positions of all others."""
        nodes_N = torch.tensor(nodes, dtype=torch.long)
        for buffer_1HND in self._buffers.values():
            nodes_N = nodes_N.to(buffer_1HND.device)
            buffer_1HND[:, :, : len(nodes)] = buffer_1HND.index_select(2, nodes_N)
        self.nodes = len(nodes)

    def _capacity_for(self, nodes: int) -> int:
        """Double up to the expected size. Beyond that, grow by an eighth."""
        if nodes <= self._expected_nodes:
            return min(2 * nodes, self._expected_nodes)
        return nodes + nodes // 8
