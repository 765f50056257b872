"""The order in which a recurrent layer walks over the nodes of a pass.

The nodes fall into chains without branches. A wave takes a piece of every chain whose parent is done, as one batch.
A tensor's name ends in its axes: R rows, P pieces, L the longest piece.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_MIN_FILLED = 0.5  # the share of a wave that is not padding


@dataclass(frozen=True)
class Wave:
    sources_P: Tensor  # the piece of the wave before that each piece continues; in the first wave, its origin
    rows_PL: Tensor  # padded with any row
    lengths_P: Tensor
    last_nodes: list[int]


class Walk:
    """The waves for some nodes, which are the rows. Parents come before their children."""

    def __init__(self, nodes: Sequence[int], parents: Sequence[int], device: torch.device) -> None:
        self.children: dict[int, list[int]] = defaultdict(list)
        for node, parent in zip(nodes, parents, strict=True):
            self.children[parent].append(node)
        self._rows = {node: row for row, node in enumerate(nodes)}
        self.origins = [parent for parent in self.children if parent not in self._rows]  # the parents that aren't rows
        self.waves: list[Wave] = []

        places: dict[int, int] = {}  # where each node stands if all waves are flattened and joined
        offset = 0
        chains = [(source, chain) for source, node in enumerate(self.origins) for chain in self._chains_below(node)]
        while chains:
            length = _wave_length([len(chain) for _, chain in chains])
            pieces = [chain[:length] for _, chain in chains]
            self.waves.append(self._wave([source for source, _ in chains], pieces, length, device))
            for piece in pieces:
                places.update({node: offset + step for step, node in enumerate(piece)})
                offset += length
            chains = [
                (source, rest)
                for source, (_, chain) in enumerate(chains)
                for rest in ([chain[length:]] if len(chain) > length else self._chains_below(chain[-1]))
            ]
        self.places_R = torch.tensor([places[node] for node in nodes], device=device)

    def _chains_below(self, node: int) -> list[list[int]]:
        """For each child, the nodes down to the next branch point or leaf."""
        chains = [[child] for child in self.children[node]]
        for chain in chains:
            while len(self.children[chain[-1]]) == 1:
                chain.append(self.children[chain[-1]][0])
        return chains

    def _wave(self, sources: list[int], pieces: list[list[int]], length: int, device: torch.device) -> Wave:
        rows = [[self._rows[node] for node in piece] + [0] * (length - len(piece)) for piece in pieces]
        return Wave(
            sources_P=torch.tensor(sources, device=device),
            rows_PL=torch.tensor(rows, device=device),
            lengths_P=torch.tensor([len(piece) for piece in pieces], device=device),
            last_nodes=[piece[-1] for piece in pieces],
        )


def _wave_length(lengths: list[int]) -> int:
    """As long as the padding allows. Longer chains go on in the next wave."""
    return max(
        length
        for length in set(lengths)
        if sum(min(each, length) for each in lengths) >= _MIN_FILLED * length * len(lengths)
    )
