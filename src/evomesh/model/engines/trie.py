"""A trie of tokens, which holds a prefix only once, however many sequences share it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ROOT = -1
Path = NDArray[np.int32]


class PrefixTree:
    """Nodes are numbered as they are added, so a parent comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.paths: list[Path] = []  # for each node, its ancestors and itself
        self._children: dict[tuple[int, int], int] = {}
        self._originals: dict[int, int] = {}  # by copy. Its children are listed under its original.

    def __len__(self) -> int:
        return len(self.tokens)

    def missing(self, tokens: Sequence[int]) -> int:
        """How many nodes adding these tokens would make."""
        _, matched = self._follow(tokens, ROOT)
        return len(tokens) - matched

    def add(self, tokens: Sequence[int], under: int = ROOT) -> int:
        """Add the tokens as a chain below a node, and return the node of the last."""
        node, matched = self._follow(tokens, under)
        return self._append(tokens[matched:], node)

    def add_copy(self, node: int, under: int) -> int:
        """Put a new copy in a node's place, so that it is computed again. What is below the node is still found."""
        self._originals[len(self)] = self._originals.get(node, node)
        return self._append([self.tokens[node]], under)

    def locate(self, other: "PrefixTree") -> list[int | None]:
        """For each node of the other tree, the node of this tree with the same prefix, or None."""
        found: list[int | None] = []
        for token, path in zip(other.tokens, other.paths, strict=True):
            parent = found[path[-2]] if len(path) > 1 else ROOT
            found.append(None if parent is None else self._children.get(self._edge(parent, token)))
        return found

    def shared_with(self, other: "PrefixTree") -> tuple["PrefixTree", list[int]]:
        """A tree of the prefixes that both have, and the number that each of its nodes has here."""
        found = {node: source for node, source in enumerate(self.locate(other)) if source is not None}
        nodes = list(found)  # of the other tree
        shared = PrefixTree()
        renumbered = {ROOT: ROOT} | {node: number for number, node in enumerate(nodes)}
        start = 0
        for end in range(1, len(nodes) + 1):  # chain by chain, because the nodes of a chain share one array
            chain_ends = end == len(nodes) or other.parent(nodes[end]) != nodes[end - 1]
            if chain_ends:
                chain = nodes[start:end]
                shared.add([other.tokens[node] for node in chain], renumbered[other.parent(chain[0])])
                start = end
        return shared, list(found.values())

    def parent(self, node: int) -> int:
        path = self.paths[node]
        return int(path[-2]) if len(path) > 1 else ROOT

    def _edge(self, parent: int, token: int) -> tuple[int, int]:
        return self._originals.get(parent, parent), token

    def _append(self, tokens: Sequence[int], node: int) -> int:
        new_nodes = np.arange(len(self), len(self) + len(tokens), dtype=np.int32)
        path = new_nodes if node == ROOT else np.concatenate([self.paths[node], new_nodes])
        for depth, token in enumerate(tokens, start=len(path) - len(tokens)):
            self._children[self._edge(node, token)] = len(self)
            node = len(self)
            self.tokens.append(token)
            self.paths.append(path[: depth + 1])
        return node

    def _follow(self, tokens: Sequence[int], node: int) -> tuple[int, int]:
        """Walk down from a node as far as the tokens match. Returns the node reached, and how many matched."""
        for matched, token in enumerate(tokens):
            child = self._children.get(self._edge(node, token))
            if child is None:
                return node, matched
            node = child
        return node, len(tokens)
