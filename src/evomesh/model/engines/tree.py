"""The fast engine: each distinct prefix is computed once, across tasks, samples and turns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import ceil
from typing import Any, TypeVar

import torch
from torch import Tensor

from evomesh.model.engines.activation_cache import ActivationCache
from evomesh.model.engines.attention import tree_states
from evomesh.model.engines.base import Engine, Scores, recomputing
from evomesh.model.engines.kv_cache import KeyValueCache
from evomesh.model.engines.linear import Adapter, FastLinears
from evomesh.model.engines.llama_pass import LlamaPass
from evomesh.model.engines.recurrent import RecurrentLayers
from evomesh.model.engines.trie import ROOT, PrefixTree
from evomesh.model.memory import Limits
from evomesh.model.sampler import draw_tokens
from evomesh.model.sampling import SamplingParams, Turn

_Item = TypeVar("_Item")

_RESERVED_TOKENS = 64  # of the cache for each turn. Most replies are far shorter than their limit.


class TreeEngine(Engine):
    name = "tree"

    def __init__(self, model: Any, linears: FastLinears, limits: Limits) -> None:
        super().__init__(model, limits)
        self._linears = linears
        self._recurrent = RecurrentLayers(model)
        self._long_chunk_factor = 2  # how many times its own length the chunk of an oversized sequence may hold
        self._keeps_activations = False
        self.clear_caches()

    def clear_caches(self) -> None:
        self._activations: ActivationCache | None = None
        self.release_memory()

    def release_memory(self) -> None:
        self._tree = PrefixTree()
        self._cache = KeyValueCache(self.limits.cached_nodes)
        self._state_cache = self._recurrent.new_cache(self.limits)
        self._adapters: list[Adapter] | None = None  # as they were when the cache was begun
        self._llama_pass: LlamaPass | None = None  # with those adapters

    def uncached(self, tokens: Sequence[int]) -> int:
        return self._tree.missing(tokens)

    def batch_size(self, turns: Sequence[Turn]) -> int:
        fits_unshared = sum(len(_prefix(turn)) + _RESERVED_TOKENS for turn in turns) <= self.limits.cached_nodes
        if fits_unshared and not self._state_cache:
            return len(turns)
        batch, _ = self._first_that_fit(turns, _RESERVED_TOKENS)
        return len(batch)

    @torch.inference_mode()
    def sample(
        self,
        turns: Sequence[Turn],
        sampling: SamplingParams,
        check_cancelled: Callable[[], None],
        *,
        keep: bool = False,
    ) -> None:
        for turn in turns:
            turn.weights_version = self.weights_version
        if len(self._tree) > self._cache.nodes:  # the last call was cut off before it had computed all its nodes
            self.release_memory()
        self._keeps_activations = keep and bool(self._linears.layers) and self._model.device.type == "cpu"
        if self._keeps_activations and self._activations is None:
            self._activations = ActivationCache(self._model, self._tree, self.limits.chunk_nodes)
        if self._adapters is None:
            self._adapters = [layer.adapter() for layer in self._linears.layers]
            self._llama_pass = LlamaPass.of(self._model, self._linears, self._adapters)
        with self._linears.with_adapters(self._adapters):
            self._sample(turns, sampling, check_cancelled)

    def _sample(self, turns: Sequence[Turn], sampling: SamplingParams, check_cancelled: Callable[[], None]) -> None:
        unfinished = sorted(turns, key=lambda turn: turn.context)
        reserved = min(sampling.max_new_tokens, _RESERVED_TOKENS)
        while unfinished:
            batch = self._admit(unfinished, reserved)
            tips = [(turn, self._prefill(_prefix(turn), check_cancelled)) for turn in batch]
            self._decode(tips, sampling, check_cancelled, at_least=reserved)
            unfinished = [turn for turn in unfinished if not sampling.finished(turn)]

    def _first_that_fit(self, turns: Sequence[Turn], reserved: int) -> tuple[list[Turn], PrefixTree]:
        """As many of the first turns as fit in the cache, and the tree of their prefixes."""
        needed = PrefixTree()
        batch: list[Turn] = []
        max_turns = self._state_cache.capacity if self._state_cache else len(turns)  # each tip has a state
        for turn in turns[:max_turns]:
            size = len(needed) + needed.missing(_prefix(turn)) + (len(batch) + 1) * reserved
            if batch and size > self.limits.cached_nodes:
                break
            needed.add(_prefix(turn))
            batch.append(turn)
        return batch, needed

    def _admit(self, turns: list[Turn], reserved: int) -> list[Turn]:
        """The next batch. If the cache is too full, it drops what the batch does not need."""
        at_most = len(self._tree) + sum(len(_prefix(turn)) + reserved for turn in turns)
        if at_most <= self.limits.cached_nodes and not self._state_cache:
            return turns
        batch, needed = self._first_that_fit(turns, reserved)
        growth = self._tree.locate(needed).count(None) + len(batch) * reserved
        if len(self._tree) + growth > self.limits.cached_nodes:
            self._tree, sources = self._tree.shared_with(needed)
            self._cache.keep_only(sources)
            if self._state_cache:
                self._state_cache.keep_only(sources)
        return batch

    def _prefill(self, tokens: list[int], check_cancelled: Callable[[], None]) -> int:
        """Returns the node of the last token."""
        node = ROOT
        size = self.limits.prefill_nodes
        for start in range(0, len(tokens), size):
            node = self._tree.add(tokens[start : start + size], node)
            if len(self._tree) - self._cache.nodes >= size:
                check_cancelled()
                self._advance([len(self._tree) - 1])
        return node

    def _decode(
        self,
        tips: list[tuple[Turn, int]],
        sampling: SamplingParams,
        check_cancelled: Callable[[], None],
        *,
        at_least: int,
    ) -> None:
        """Until the turns are finished or the cache is full. Each tip is a turn with the node that it has reached."""
        for drawn in count():
            is_full = len(self._tree) + len(tips) > self.limits.cached_nodes
            if not tips or (is_full and drawn >= at_least):
                return
            check_cancelled()
            tips = [(turn, self._extend(node, (turn.sampled or turn.context)[-1])) for turn, node in tips]
            wanted, rows = _distinct([node for _, node in tips])
            logits_RV = self._linears.head.logits(self._advance(wanted))
            draw_tokens([turn for turn, _ in tips], logits_RV, rows, sampling.temperature)
            tips = [(turn, node) for turn, node in tips if not sampling.finished(turn)]

    def _advance(self, wanted: list[int]) -> Tensor:
        """Compute the nodes that were added since the last pass."""
        if self._state_cache:
            self._recurrent.restore(self._tree, self._cache, self._state_cache, self.limits.prefill_nodes)
        activations = self._activations_to_fill()
        if self._llama_pass and not activations:
            return self._llama_pass.states(self._tree, wanted, self._cache)
        with self._linears.using(activations):
            states_RD = tree_states(self._model, self._tree, wanted, activations, self._cache, self._state_cache)
        if activations:
            activations.nodes = len(self._tree)
        return states_RD

    def _activations_to_fill(self) -> ActivationCache | None:
        """The activation cache, as long as it has kept up with the tree and has room."""
        activations = self._activations
        if activations is None or not self._keeps_activations:
            return None
        has_kept_up = activations.tree is self._tree and activations.nodes == self._cache.nodes
        return activations if has_kept_up and len(self._tree) <= activations.capacity else None

    def _extend(self, parent: int, token: int) -> int:
        node = self._tree.add([token], parent)
        return node if node >= self._cache.nodes else self._tree.add_copy(node, parent)  # the cache holds no logits

    def chunks(self, turns: Sequence[Turn]) -> Iterator[slice]:
        tree = PrefixTree()
        start = 0
        capacity = self.limits.chunk_nodes
        for index, turn in enumerate(turns):
            inputs = turn.inputs
            # A sequence longer than a chunk is recomputed layer by layer anyway, which leaves room for its siblings.
            if len(inputs) > self.limits.chunk_nodes:
                capacity = max(capacity, self._long_chunk_factor * len(inputs))
            if index > start and len(tree) + tree.missing(inputs) > capacity:
                yield slice(start, index)
                tree = PrefixTree()
                start = index
                capacity = self.limits.chunk_nodes
            tree.add(inputs)
        if turns:
            yield slice(start, len(turns))

    def shrink(self) -> bool:
        before = self.limits
        self._long_chunk_factor = 1
        self.limits = replace(before, chunk_nodes=ceil(before.chunk_nodes / 2), logit_rows=ceil(before.logit_rows / 2))
        return before.chunk_nodes > 1

    def score(self, turns: Sequence[Turn], temperature: float, *, entropy: bool = False) -> Scores:
        tree = PrefixTree()
        predicting: list[int] = []  # for each sampled token, the node whose logits it was drawn from
        masks: list[bytes | None] = []
        turn_starts: list[int] = []
        for turn in turns:
            leaf = tree.add(turn.inputs)
            turn_starts.append(len(predicting))
            predicting += tree.paths[leaf][-len(turn.sampled) :].tolist()
            masks += turn.mask_of_each_token
        wanted, rows = _distinct(list(zip(predicting, masks, strict=True)))
        states_RD = self._states(tree, [node for node, _ in wanted])

        rows_T = torch.tensor(rows, device=states_RD.device)
        tokens_T = rows_T.new_tensor([token for turn in turns for token in turn.sampled])
        logprobs_T, entropies_T = self._linears.head.score(
            states_RD, [mask for _, mask in wanted], rows_T, tokens_T, temperature, entropy, self.limits.logit_rows
        )
        return Scores(logprobs_T, entropies_T, states_RD.index_select(0, rows_T[turn_starts]))

    def _states(self, tree: PrefixTree, wanted: list[int]) -> Tensor:
        if not torch.is_grad_enabled():
            return tree_states(self._model, tree, wanted, None)
        if self.limits.recompute or len(tree) > self.limits.chunk_nodes:
            self._activations = None
            with recomputing(self._model):
                return tree_states(self._model, tree, wanted, None)
        activations = self._activations if self._activations and self._activations.nodes else None
        self._activations = None  # they serve only an update's first chunk
        if activations:
            activations.align_with(tree)
        with self._linears.using(activations):
            return tree_states(self._model, tree, wanted, activations)


def _prefix(turn: Turn) -> list[int]:
    """All but the last token so far, which opens the decoding."""
    return turn.tokens[:-1]


def _distinct(items: list[_Item]) -> tuple[list[_Item], list[int]]:
    """The items without repeats, and where each one stands among those."""
    place = {item: row for row, item in enumerate(dict.fromkeys(items))}
    return list(place), [place[item] for item in items]
