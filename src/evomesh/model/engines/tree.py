"""The fast engine: each distinct prefix is computed once, across tasks, samples and turns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from evomesh.model import hardware
from evomesh.model.engines.activation_cache import ActivationCache
from evomesh.model.engines.attention import tree_states
from evomesh.model.engines.base import Scores, entropies, recomputing
from evomesh.model.engines.kv_cache import KeyValues
from evomesh.model.engines.linear import Linears
from evomesh.model.engines.trie import ROOT, PrefixTree
from evomesh.model.memory import Limits
from evomesh.model.sampling import Sampling, Turn

_RESERVED_TOKENS = 64  # of the cache for each turn. Most replies are far shorter than their limit.


class TreeEngine:
    def __init__(self, model: Any, linears: Linears, limits: Limits) -> None:
        self._model, self._linears, self.limits = model, linears, limits
        self._kin = 2
        self.forget()

    def forget(self) -> None:
        self._memo: ActivationCache | None = None
        self.rest()

    def rest(self) -> None:
        self._tree, self._cache = PrefixTree(), KeyValues(self.limits.cached_nodes)

    @torch.inference_mode()
    def sample(
        self, turns: Sequence[Turn], sampling: Sampling, pulse: Callable[[], None], *, keep: bool = False
    ) -> None:
        self._keeping = keep and bool(self._linears.layers) and self._model.device.type == "cpu"
        if self._keeping and self._memo is None:
            self._memo = ActivationCache(self._model, self._tree, self.limits.chunk_nodes)
        unfinished = sorted(turns, key=lambda turn: turn.context)
        reserved = min(sampling.max_new_tokens, _RESERVED_TOKENS)
        while unfinished:
            batch = self._admit(unfinished, reserved)
            tips = [(turn, self._prefill(_prefix(turn), pulse)) for turn in batch]
            self._decode(tips, sampling, pulse, at_least=reserved)
            unfinished = [turn for turn in unfinished if not sampling.finished(turn)]

    def _admit(self, turns: list[Turn], reserved: int) -> list[Turn]:
        """As many of the first turns as fit in the cache. If it is too full, it drops what they don't need."""
        needed = PrefixTree()
        batch: list[Turn] = []
        for turn in turns:
            size = len(needed) + needed.missing(_prefix(turn)) + (len(batch) + 1) * reserved
            if batch and size > self.limits.cached_nodes:
                break
            needed.add(_prefix(turn))
            batch.append(turn)
        growth = self._tree.locate(needed).count(None) + len(batch) * reserved
        if len(self._tree) + growth > self.limits.cached_nodes:
            self._tree, sources = self._tree.shared_with(needed)
            self._cache.keep_only(sources)
        return batch

    def _prefill(self, tokens: list[int], pulse: Callable[[], None]) -> int:
        node, size = ROOT, self.limits.prefill_nodes
        for start in range(0, len(tokens), size):
            node = self._tree.add(tokens[start : start + size], node)
            if len(self._tree) - self._cache.nodes >= size:
                pulse()
                self._advance([len(self._tree) - 1])
        return node

    def _decode(
        self, tips: list[tuple[Turn, int]], sampling: Sampling, pulse: Callable[[], None], *, at_least: int
    ) -> None:
        """Until the turns are finished or the cache is full."""
        for drawn in count():
            is_full = len(self._tree) + len(tips) > self.limits.cached_nodes
            if not tips or (is_full and drawn >= at_least):
                return
            pulse()
            tips = [(turn, self._extend(node, (turn.sampled or turn.context)[-1])) for turn, node in tips]
            wanted, rows = _distinct([node for _, node in tips])
            logits_RV = self._logits(self._advance(wanted))
            sampling.draw([turn for turn, _ in tips], logits_RV, rows)
            tips = [(turn, node) for turn, node in tips if not sampling.finished(turn)]

    def _advance(self, wanted: list[int]) -> Tensor:
        """Compute the nodes that were added since the last pass."""
        memo, tree = self._memo, self._tree
        follows = memo and memo.tree is tree and memo.nodes == self._cache.nodes and len(tree) <= memo.room
        memo = memo if follows and self._keeping else None
        with self._linears.using(memo):
            states_RD = tree_states(self._model, tree, wanted, memo, self._cache)
        if memo:
            memo.nodes = len(tree)
        return states_RD

    def _extend(self, parent: int, token: int) -> int:
        node = self._tree.add([token], parent)
        return node if node >= self._cache.nodes else self._tree.renew(node)  # the cache holds no logits

    def chunks(self, turns: Sequence[Turn]) -> Iterator[slice]:
        tree, start, room = PrefixTree(), 0, self.limits.chunk_nodes
        for index, turn in enumerate(turns):
            missing = tree.missing(turn.inputs)
            # A sequence longer than a chunk is recomputed layer by layer anyway, which leaves room for its kin.
            room = max(room, self._kin * len(turn.inputs)) if len(turn.inputs) > self.limits.chunk_nodes else room
            if index > start and len(tree) + missing > room:
                yield slice(start, index)
                tree, start, room = PrefixTree(), index, self.limits.chunk_nodes
            tree.add(turn.inputs)
        if turns:
            yield slice(start, len(turns))

    def shrink(self) -> bool:
        before, self._kin = self.limits, 1
        self.limits = replace(before, chunk_nodes=-(-before.chunk_nodes // 2), logit_rows=-(-before.logit_rows // 2))
        return before.chunk_nodes > 1

    def score(self, turns: Sequence[Turn], temperature: float, *, entropy: bool = False) -> Scores:
        tree, acting, firsts = PrefixTree(), list[int](), list[int]()
        for turn in turns:
            leaf = tree.add(turn.inputs)
            firsts.append(len(acting))
            acting += tree.paths[leaf][-len(turn.sampled) :].tolist()
        wanted, rows = _distinct(acting)
        states_RD = self._states(tree, wanted)

        rows_T = torch.tensor(rows, device=states_RD.device)
        tokens_T = rows_T.new_tensor([token for turn in turns for token in turn.sampled])
        scores_2T, size = torch.zeros(2, len(rows), device=states_RD.device), self.limits.logit_rows
        for first in range(0, len(wanted), size):
            places = ((first <= rows_T) & (rows_T < first + size)).nonzero().flatten()
            part = states_RD[first : first + size], rows_T[places] - first, tokens_T[places], temperature, entropy
            # Logits are large, so all but the last slice's are made again in the backward pass.
            last = first + size >= len(wanted)
            found_2T = self._score_rows(*part) if last else checkpoint(self._score_rows, *part, use_reentrant=False)
            scores_2T = scores_2T.index_copy(1, places, found_2T)
        return Scores(scores_2T[0], scores_2T[1], states_RD.index_select(0, rows_T[firsts]))

    def _states(self, tree: PrefixTree, wanted: list[int]) -> Tensor:
        if not torch.is_grad_enabled():
            return tree_states(self._model, tree, wanted, None)
        memo, self._memo = self._memo, None  # it serves an update's first chunk
        if self.limits.recompute or len(tree) > self.limits.chunk_nodes:
            del memo
            with recomputing(self._model):
                return tree_states(self._model, tree, wanted, None)
        if memo := memo if memo and memo.nodes else None:
            memo.serve(tree)
        with self._linears.using(memo):
            return tree_states(self._model, tree, wanted, memo)

    def _score_rows(
        self, states_RD: Tensor, rows_T: Tensor, tokens_T: Tensor, temperature: float, entropy: bool
    ) -> Tensor:
        logits_RV = self._logits(states_RD)
        logprobs_RV = (logits_RV if temperature == 1 else logits_RV / temperature).log_softmax(-1)
        # index_select adds up its gradients in a fixed order; indexing with two tensors does not.
        logprobs_T = logprobs_RV.flatten().index_select(0, rows_T * logprobs_RV.shape[1] + tokens_T)
        entropies_T = entropies(logprobs_RV).index_select(0, rows_T) if entropy else torch.zeros_like(logprobs_T)
        return torch.stack([logprobs_T, entropies_T])

    def _logits(self, states_RD: Tensor) -> Tensor:
        with hardware.mixed_precision():
            logits_RV: Tensor = self._model.get_output_embeddings()(states_RD)
        return logits_RV.float()


def _prefix(turn: Turn) -> list[int]:
    """All but the last token so far, which opens the decoding."""
    return (turn.context + turn.sampled)[:-1]


def _distinct(nodes: list[int]) -> tuple[list[int], list[int]]:
    """The nodes without repeats, and where each one stands among those."""
    place = {node: row for row, node in enumerate(dict.fromkeys(nodes))}
    return list(place), [place[node] for node in nodes]
