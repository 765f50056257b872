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

    def __len__(self) -> int:
        return len(self.tokens)

    def missing(self, tokens: Sequence[int]) -> int:
        """How many nodes adding these tokens would make."""
        _, matched = self._follow(tokens, ROOT)
        return len(tokens) - matched

    def add(self, tokens: Sequence[int], under: int = ROOT) -> int:
        """Add the tokens as a chain below a node, and return the node of the last."""
        node, matched = self._follow(tokens, under)
        new_tokens = tokens[matched:]
        new_nodes = np.arange(len(self), len(self) + len(new_tokens), dtype=np.int32)
        path = new_nodes if node == ROOT else np.concatenate([self.paths[node], new_nodes])
        for depth, token in enumerate(new_tokens, start=len(path) - len(new_tokens)):
            self._children[node, token] = len(self)
            node = len(self)
            self.tokens.append(token)
            self.paths.append(path[: depth + 1])
        return node

    def renew(self, node: int) -> int:
        """Put a new, childless copy in a node's place, so that it is computed again."""
        parent = self.parent(node)
        del self._children[parent, self.tokens[node]]
        return self.add([self.tokens[node]], parent)

    def locate(self, other: "PrefixTree") -> list[int | None]:
        """For each node of the other tree, the node of this tree with the same prefix, or None."""
        found: list[int | None] = []
        for token, path in zip(other.tokens, other.paths, strict=True):
            parent = found[path[-2]] if len(path) > 1 else ROOT
            found.append(None if parent is None else self._children.get((parent, token)))
        return found

    def shared_with(self, other: "PrefixTree") -> tuple["PrefixTree", list[int]]:
        """A tree of the prefixes that both have, and the number that each of its nodes has here."""
        sources = [node for node in self.locate(other) if node is not None]
        shared = PrefixTree()
        renumbered = {ROOT: ROOT} | {node: number for number, node in enumerate(sources)}
        start = 0
        for end in range(1, len(sources) + 1):  # chain by chain, because the nodes of a chain share one array
            chain_ends = end == len(sources) or self.parent(sources[end]) != sources[end - 1]
            if chain_ends:
                chain = sources[start:end]
                shared.add([self.tokens[node] for node in chain], renumbered[self.parent(chain[0])])
                start = end
        return shared, sources

    def parent(self, node: int) -> int:
        path = self.paths[node]
        return int(path[-2]) if len(path) > 1 else ROOT

    def _follow(self, tokens: Sequence[int], node: int) -> tuple[int, int]:
        """Walk down from a node as far as the tokens match. Returns the node reached, and how many matched."""
        for matched, token in enumerate(tokens):
            child = self._children.get((node, token))
            if child is None:
                return node, matched
            node = child
        return node, len(tokens)
