"""The sampler's recurrent states. They are large, so only those at tips and branch points of its tree are kept.

A tensor's name ends in its axes: S slots, O origins, K kept pieces.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from evomesh.model.engines.trie import ROOT, Path
from evomesh.model.engines.waves import Walk

State = tuple[Tensor, ...]  # a layer's state after some nodes, along the first axis of each tensor

_ROOT_SLOT = 0  # holds zeros


@dataclass(frozen=True)
class Slots:
    """Where a walk reads its origins' states, and for each wave which pieces' states it writes where."""

    origins_O: Tensor
    writes: list[tuple[Tensor, Tensor] | None]


class StateCache:
    """A node has the same slot in all layers. If none is free, the state that was used least recently is dropped."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[int, int] = {}  # by node, in the order of use
        self._free: list[int] = []
        self._tips: set[int] = set()  # the nodes that had no children when their states were kept
        self._buffers: dict[nn.Module, State] = {}

    def missing(self, origins: Sequence[int]) -> list[int]:
        """Those that have no state, ancestors first. The others become the last to be dropped."""
        for node in origins:
            if node in self._slots:
                self._slots[node] = self._slots.pop(node)
        return sorted(node for node in origins if node != ROOT and node not in self._slots)

    def kept_length(self, path: Path) -> int:
        """The length of the longest start of the path whose state is kept."""
        return next((length for length in range(len(path), 0, -1) if path[length - 1] in self._slots), 0)

    def mark_branch_point(self, node: int) -> None:
        self._tips.discard(node)

    def assign(self, walk: Walk, device: torch.device) -> Slots:
        """A layer reads all origins before it writes, so a walk may write into the slots of its origins."""
        origins = [_ROOT_SLOT if node == ROOT else self._slots[node] for node in walk.origins]
        for node in walk.origins:
            if node in self._tips and len(walk.children[node]) == 1:  # the tip moves on
                self._drop(node)
            self.mark_branch_point(node)

        ends = [node for wave in walk.waves for node in wave.last_nodes]
        branch_points = [node for node in ends if len(walk.children[node]) > 1]
        tips = [node for node in ends if not walk.children[node]]
        for node in (branch_points + tips)[-self.capacity :]:
            self._slots[node] = self._take_slot()
        self._tips.update(node for node in tips if node in self._slots)

        writes = [self._writes(wave.last_nodes, device) for wave in walk.waves]
        return Slots(torch.tensor(origins, device=device), writes)

    def read(self, layer: nn.Module, slots_O: Tensor, zeros: State) -> State:
        """`zeros` is the layer's state at the root."""
        if layer not in self._buffers:
            self._buffers[layer] = tuple(part.new_empty(1 + self.capacity, *part.shape[1:]) for part in zeros)
            for buffer_S in self._buffers[layer]:
                buffer_S[_ROOT_SLOT] = 0
        return tuple(buffer_S.index_select(0, slots_O) for buffer_S in self._buffers[layer])

    def write(self, layer: nn.Module, pieces_K: Tensor, slots_K: Tensor, state: State) -> None:
        for buffer_S, part in zip(self._buffers[layer], state, strict=True):
            buffer_S.index_copy_(0, slots_K, part if len(part) == len(pieces_K) else part.index_select(0, pieces_K))

    def keep_only(self, nodes: Sequence[int]) -> None:
        """These nodes are numbered anew, in this order, and all others are gone."""
        numbers = {node: number for number, node in enumerate(nodes)}
        for node in [node for node in self._slots if node not in numbers]:
            self._drop(node)
        self._slots = {numbers[node]: slot for node, slot in self._slots.items()}
        self._tips = {numbers[node] for node in self._tips}

    def _writes(self, last_nodes: list[int], device: torch.device) -> tuple[Tensor, Tensor] | None:
        pieces = [piece for piece, node in enumerate(last_nodes) if node in self._slots]
        if not pieces:
            return None
        slots = [self._slots[last_nodes[piece]] for piece in pieces]
        return torch.tensor(pieces, device=device), torch.tensor(slots, device=device)

    def _take_slot(self) -> int:
        if len(self._slots) == self.capacity:
            self._drop(next(iter(self._slots)))
        return self._free.pop() if self._free else 1 + len(self._slots)

    def _drop(self, node: int) -> None:
        self._free.append(self._slots.pop(node))
        self._tips.discard(node)
