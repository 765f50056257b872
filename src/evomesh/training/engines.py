"""Two ways to sample and score turns: over a prefix tree, or plainly for models that a tree can't compute exactly."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from random import Random
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from evomesh.training.attention import TREE_ATTENTION, KeyValues, tree_logits
from evomesh.training.sampling import Sampling, Turn
from evomesh.training.tree import ROOT, PrefixTree

log = logging.getLogger(__name__)

_CACHED_NODES = 4096  # the sampler starts a new tree at this size
_PREFILL_NODES = 512  # bounds the activations of one pass


class Engine(Protocol):
    def forget(self) -> None:
        """Drop what was computed with the current weights."""

    def sample(self, turns: Sequence[Turn], sampling: Sampling, pulse: Callable[[], None]) -> None:
        """Fill in each turn's tokens. `pulse` is called between passes, and may raise to give up."""

    def chunks(self, turns: Sequence[Turn]) -> Iterator[range]:
        """Cut the turns into runs whose activations fit in memory together."""

    def logprobs(self, turns: Sequence[Turn], temperature: float) -> Tensor:
        """The log-probabilities of one chunk's sampled tokens, turn after turn."""


class TreeEngine:
    def __init__(self, model: Any, chunk_nodes: int) -> None:
        self._model = model
        self._chunk_nodes = chunk_nodes
        self.forget()

    def forget(self) -> None:
        self._tree, self._cache = PrefixTree(), KeyValues()

    @torch.no_grad()
    def sample(self, turns: Sequence[Turn], sampling: Sampling, pulse: Callable[[], None]) -> None:
        tips: list[tuple[Turn, int]] = []
        for turn in sorted(turns, key=lambda turn: turn.context):
            prefix = turn.context[:-1]  # the last token opens the decoding
            missing = self._tree.missing(prefix)
            if missing and len(self._tree) + missing > _CACHED_NODES:
                self._decode(tips, sampling, pulse)
                self.forget()
                tips = []
            tips.append((turn, self._prefill(prefix, pulse)))
        self._decode(tips, sampling, pulse)

    def _prefill(self, tokens: list[int], pulse: Callable[[], None]) -> int:
        node = ROOT
        for start in range(0, len(tokens), _PREFILL_NODES):
            node = self._tree.add(tokens[start : start + _PREFILL_NODES], node)
            if len(self._tree) - self._cache.nodes >= _PREFILL_NODES:
                pulse()
                tree_logits(self._model, self._tree, [len(self._tree) - 1], self._cache)
        return node

    def _decode(self, tips: list[tuple[Turn, int]], sampling: Sampling, pulse: Callable[[], None]) -> None:
        while tips:
            pulse()
            tips = [(turn, self._extend(node, (turn.sampled or turn.context)[-1])) for turn, node in tips]
            wanted, rows = _distinct([node for _, node in tips])
            logits_RV = tree_logits(self._model, self._tree, wanted, self._cache)
            sampling.draw([turn for turn, _ in tips], logits_RV[rows])
            tips = [(turn, node) for turn, node in tips if not sampling.finished(turn)]

    def _extend(self, parent: int, token: int) -> int:
        node = self._tree.add([token], parent)
        return node if node >= self._cache.nodes else self._tree.renew(node)  # the cache holds no logits

    def chunks(self, turns: Sequence[Turn]) -> Iterator[range]:
        tree, start = PrefixTree(), 0
        for index, turn in enumerate(turns):
            if index > start and len(tree) + tree.missing(_inputs(turn)) > self._chunk_nodes:
                yield range(start, index)
                tree, start = PrefixTree(), index
            tree.add(_inputs(turn))
        if turns:
            yield range(start, len(turns))

    def logprobs(self, turns: Sequence[Turn], temperature: float) -> Tensor:
        tree = PrefixTree()
        acting: list[int] = []
        for turn in turns:
            leaf = tree.add(_inputs(turn))
            acting += tree.paths[leaf][-len(turn.sampled) :].tolist()
        wanted, rows = _distinct(acting)
        logprobs_RV = (tree_logits(self._model, tree, wanted) / temperature).log_softmax(-1)
        # index_select adds its gradients in a fixed order; indexing with two lists does not.
        cells = [row * logprobs_RV.shape[1] + token for row, token in zip(rows, _sampled(turns), strict=True)]
        return logprobs_RV.flatten().index_select(0, torch.tensor(cells, device=logprobs_RV.device))


class PlainEngine:
    """The model's own `generate` and forward pass, with no padding, which recurrent layers would not ignore."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def forget(self) -> None:
        """Nothing outlives a call."""

    @torch.no_grad()
    def sample(self, turns: Sequence[Turn], sampling: Sampling, pulse: Callable[[], None]) -> None:
        for _, alike in groupby(sorted(turns, key=lambda turn: turn.context), key=lambda turn: turn.context):
            batch = list(alike)
            ids_RN = torch.tensor([turn.context for turn in batch], device=self._model.device)
            self._model.generate(
                input_ids=ids_RN,
                attention_mask=torch.ones_like(ids_RN),
                do_sample=False,
                max_new_tokens=sampling.max_new_tokens,
                eos_token_id=sorted(sampling.stop_ids),
                pad_token_id=min(sampling.stop_ids),
                logits_processor=LogitsProcessorList([_Draw(batch, sampling, pulse)]),
            )

    def chunks(self, turns: Sequence[Turn]) -> Iterator[range]:
        return (range(index, index + 1) for index in range(len(turns)))

    def logprobs(self, turns: Sequence[Turn], temperature: float) -> Tensor:
        parts = []
        for turn in turns:
            ids_1N = torch.tensor([_inputs(turn)], device=self._model.device)
            logits_TV = self._model(input_ids=ids_1N, use_cache=False).logits[0, -len(turn.sampled) :].float()
            sampled_T1 = ids_1N.new_tensor(turn.sampled)[:, None]
            parts.append((logits_TV / temperature).log_softmax(-1).gather(1, sampled_T1).flatten())
        return torch.cat(parts)


class _Draw(LogitsProcessor):
    """Draws each token our way, and leaves greedy `generate` no other choice."""

    def __init__(self, turns: list[Turn], sampling: Sampling, pulse: Callable[[], None]) -> None:
        self._turns, self._sampling, self._pulse = turns, sampling, pulse

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._pulse()
        live = [row for row, turn in enumerate(self._turns) if not self._sampling.finished(turn)]
        if live:
            self._sampling.draw([self._turns[row] for row in live], scores[live].float())
        forced_RV = torch.full_like(scores, -torch.inf)
        forced_RV[range(len(self._turns)), [turn.sampled[-1] for turn in self._turns]] = 0
        return forced_RV


def choose_engine(model: Any, chunk_nodes: int) -> Engine:
    """The tree, if it computes what the model's own forward pass does; else the plain way."""
    original = model.config._attn_implementation
    obstacle = _obstacle_in_config(model.config) or _obstacle_in_trial(model)
    if obstacle is None:
        return TreeEngine(model, chunk_nodes)
    log.warning("Shared prefixes are computed again for this model, which is slower: %s.", obstacle)
    model.set_attn_implementation(original)
    return PlainEngine(model)


def _obstacle_in_config(config: Any) -> str | None:
    """What only shows in contexts longer than the trial's."""
    kinds = set(getattr(config, "layer_types", None) or [])
    if kinds - {"full_attention"}:
        return f"it has layers of type {', '.join(sorted(kinds - {'full_attention'}))}"
    if not kinds and getattr(config, "sliding_window", None):
        return "it has a sliding window"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length"
    return None


@torch.no_grad()
def _obstacle_in_trial(model: Any) -> str | None:
    """Score two sequences that fork, both ways. Leaves the model set to tree attention."""
    turns = [Turn([3, 4, 5], Random(), [6, 7, 8]), Turn([3, 4, 9, 10], Random(), [11, 12])]
    plain_T = PlainEngine(model).logprobs(turns, 1.0)
    try:
        model.set_attn_implementation(TREE_ATTENTION)
        tree_T = TreeEngine(model, 0).logprobs(turns, 1.0)
    except (NotImplementedError, TypeError, ValueError, RuntimeError, IndexError) as error:
        return str(error)
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.25
    return None if torch.allclose(tree_T, plain_T, rtol=0, atol=tolerance) else "its layers mix tokens in other ways"


def _inputs(turn: Turn) -> list[int]:
    return turn.context + turn.sampled[:-1]


def _sampled(turns: Sequence[Turn]) -> list[int]:
    return [token for turn in turns for token in turn.sampled]


def _distinct(nodes: list[int]) -> tuple[list[int], list[int]]:
    """The nodes without repeats, and where each one stands among those."""
    place = {node: row for row, node in enumerate(dict.fromkeys(nodes))}
    return list(place), [place[node] for node in nodes]
