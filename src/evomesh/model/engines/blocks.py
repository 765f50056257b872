"""Which nodes of a prefix tree attend to which: each sees itself and its ancestors.

One mask over the whole tree would grow with its square, so a pass is cut into blocks of rows.
A tensor's name ends in its axes: N nodes, R rows, C columns, K key heads, L the longest path,
P pairs of a row and an ancestor.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from evomesh.model.engines.trie import Path

_GATHERED_PAIR_COST = 5  # against a pair under a mask, as measured on a CPU


class Block:
    """Some consecutive nodes as rows, given by their paths. The columns are the nodes that any of the rows sees.

    Under a sliding window, a path is given without the ancestors that lie outside it.
    """

    def __init__(self, paths: Sequence[Path], device: torch.device) -> None:
        self.rows = len(paths)
        self._device = device
        self._lengths_R = np.array([len(path) for path in paths])
        self._paths = paths
        self._seen_N = np.zeros(paths[-1][-1] + 1, dtype=np.bool_)
        self._seen_N[self._ancestors()] = True
        self._column_count = np.count_nonzero(self._seen_N)
        self._places: dict[tuple[str, int, int, int], Tensor] = {}
        self._masks: dict[tuple[str, torch.dtype], Tensor] = {}

    @cached_property
    def shares_little(self) -> bool:
        """Whether it pays to gather each row's own ancestors, as when different replies decode together."""
        return bool(_GATHERED_PAIR_COST * self._lengths_R.max() < self._column_count)

    @cached_property
    def columns_C(self) -> Tensor:
        """The nodes that any row sees, with padding."""
        columns_C = np.zeros(_padded(int(self._column_count)), dtype=np.int64)
        columns_C[: self._column_count] = np.flatnonzero(self._seen_N)
        return torch.from_numpy(columns_C).to(self._device)

    def mask_of_columns(self, dtype: torch.dtype) -> Tensor:
        """To be added to the scores of `columns_C`."""
        if ("columns", dtype) not in self._masks:
            column_of_N = torch.from_numpy(self._seen_N).to(self._device).cumsum(0) - 1
            columns_P = column_of_N[torch.from_numpy(self._ancestors()).to(self._device)]
            self._masks["columns", dtype] = self._mask(columns_P, len(self.columns_C), dtype)
        return self._masks["columns", dtype]

    @cached_property
    def span(self) -> range:
        """From the first node that any row sees, to the last."""
        return range(min(path[0] for path in self._paths), len(self._seen_N))

    def mask_of_span(self, dtype: torch.dtype) -> Tensor:
        """To be added to the scores of the nodes in `span`."""
        if ("span", dtype) not in self._masks:
            columns_P = torch.from_numpy(self._ancestors()).to(self._device) - self.span.start
            # A GPU's kernel wants rows that start at a multiple of 16, and would otherwise copy the mask in each layer.
            padded_width = math.ceil(len(self.span) / 16) * 16
            self._masks["span", dtype] = self._mask(columns_P, padded_width, dtype)[:, : len(self.span)]
        return self._masks["span", dtype]

    @property
    def fills_half_its_span(self) -> bool:
        return bool(2 * self._column_count >= len(self.span))

    @cached_property
    def _ancestors_R1L(self) -> Tensor:
        """Each row's own path, with padding."""
        ancestors_RL = np.zeros((self.rows, _padded(self._lengths_R.max())), dtype=np.int64)
        ancestors_RL[np.arange(ancestors_RL.shape[1]) < self._lengths_R[:, None]] = self._ancestors()
        return torch.from_numpy(ancestors_RL)[:, None]

    def mask_of_ancestors(self, dtype: torch.dtype) -> Tensor:
        """To be added to the scores of each row's own path."""
        if ("ancestors", dtype) not in self._masks:
            is_padding_RL = torch.arange(self._ancestors_R1L.shape[-1]) >= torch.from_numpy(self._lengths_R)[:, None]
            self._masks["ancestors", dtype] = torch.where(is_padding_RL, -torch.inf, 0).to(dtype)
        return self._masks["ancestors", dtype]

    def places_of_columns(self, key_heads: int, nodes: int) -> Tensor:
        """With the axes KC: where each key head has `columns_C`, if the heads' nodes lie one after another."""
        return self._placed("columns", self.columns_C, key_heads, nodes)

    def places_of_ancestors(self, key_heads: int, nodes: int, repeats: int = 1) -> Tensor:
        """With the axes RKL: the same for each row's own path. `repeats` lists each key head that many times."""
        return self._placed("ancestors", self._ancestors_R1L, key_heads, nodes, repeats)

    def _placed(self, kind: str, indices: Tensor, key_heads: int, nodes: int, repeats: int = 1) -> Tensor:
        key = (kind, key_heads, nodes, repeats)
        if key not in self._places:
            self._places[key] = indices + nodes * torch.arange(key_heads).repeat_interleave(repeats)[:, None]
        return self._places[key]

    def _ancestors(self) -> Path:
        """All rows' paths, joined. Not cached, because over all blocks they grow with the square of a sequence."""
        return np.concatenate(self._paths)

    def _mask(self, columns_P: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        lengths_R = torch.from_numpy(self._lengths_R).to(self._device)
        rows_P = torch.repeat_interleave(lengths_R, output_size=len(columns_P))
        mask_RC = torch.full((self.rows, width), -torch.inf, dtype=dtype, device=self._device)
        mask_RC[rows_P, columns_P] = 0
        return mask_RC


def _padded(length: int) -> int:
    """Rounded up to one of a few sizes, because oneDNN builds a kernel for each. All are multiples of 16."""
    step = max(32, 2 ** (int(length).bit_length() - 3))
    return math.ceil(length / step) * step
