"""A trie of tokens, in which a prefix that many sequences share stands once. Token ids in, node numbers out."""

from collections.abc import Iterator, Sequence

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
        return len(tokens) - self._follow(tokens, ROOT)[1]

    def add(self, tokens: Sequence[int], under: int = ROOT) -> int:
        """Add the tokens as a chain below a node, and return the node of the last."""
        node, known = self._follow(tokens, under)
        fresh = tokens[known:]
        numbers = np.arange(len(self), len(self) + len(fresh), dtype=np.int32)
        path = numbers if node == ROOT else np.concatenate([self.paths[node], numbers])
        for depth, token in enumerate(fresh, start=len(path) - len(fresh)):
            self._children[node, token] = len(self)
            node = len(self)
            self.tokens.append(token)
            self.paths.append(path[: depth + 1])
        return node

    def renew(self, node: int) -> int:
        """Put a new, childless copy in a node's place, so that it is computed again."""
        path = self.paths[node]
        parent = int(path[-2]) if len(path) > 1 else ROOT
        del self._children[parent, self.tokens[node]]
        return self.add([self.tokens[node]], parent)

    def locate(self, other: "PrefixTree") -> list[int | None]:
        """For each node of the other tree, the one here with the same prefix."""
        found: list[int | None] = []
        for token, path in zip(other.tokens, other.paths, strict=True):
            parent = found[path[-2]] if len(path) > 1 else ROOT
            found.append(None if parent is None else self._children.get((parent, token)))
        return found

    def blocks(self, start: int, size: int) -> Iterator[tuple[Path | None, NDArray[np.bool_]]]:
        """Cut the nodes from `start` on into blocks: one mask over the whole tree would grow with its square.

        Each block comes as the nodes that any of its rows attends to, and which sees which. Where that is
        nearly all nodes, picking them out would cost more than it saves, so it is None for all.
        """
        for first in range(start, len(self), size):
            paths = self.paths[first : first + size]
            visible_RN = np.zeros((len(paths), first + len(paths)), dtype=np.bool_)
            for row, path in enumerate(paths):
                visible_RN[row, path] = True
            columns_C = np.flatnonzero(visible_RN.any(axis=0)).astype(np.int32)
            if len(columns_C) > 0.9 * visible_RN.shape[1]:
                yield None, visible_RN
            else:
                yield columns_C, np.ascontiguousarray(visible_RN[:, columns_C])

    def _follow(self, tokens: Sequence[int], node: int) -> tuple[int, int]:
        for known, token in enumerate(tokens):
            child = self._children.get((node, token))
            if child is None:
                return node, known
            node = child
        return node, len(tokens)
