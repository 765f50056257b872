"""Sampling and scoring turns: over a prefix tree, or plainly for a model that a tree can't compute exactly."""

import logging
from random import Random
from typing import Any

import torch

from evomesh.training import hardware
from evomesh.training.engines.attention import TREE_ATTENTION
from evomesh.training.engines.base import Engine
from evomesh.training.engines.linear import Linears
from evomesh.training.engines.plain import PlainEngine
from evomesh.training.engines.tree import TreeEngine
from evomesh.training.memory import Limits
from evomesh.training.sampling import Diverged, Sampling, Turn

log = logging.getLogger(__name__)


def choose_engine(model: Any, limits: Limits) -> Engine:
    linears = Linears(model)
    original = model.config._attn_implementation
    obstacle = _obstacle_in_config(model.config) or _obstacle_in_trial(model, linears, limits)
    if obstacle is None:
        return TreeEngine(model, linears, limits)
    log.warning("This model takes the plain path, which computes shared prefixes again and is slower: %s.", obstacle)
    model.set_attn_implementation(original)
    for layer in reversed(linears.layers):  # of layers that share weights, only the first packed the real ones
        layer.unpack()
    return PlainEngine(model, limits)


def _obstacle_in_config(config: Any) -> str | None:
    """What only shows in contexts longer than the trial's."""
    kinds = set(getattr(config, "layer_types", None) or [])
    if kinds - {"full_attention"}:
        return f"it has layers of type {', '.join(sorted(kinds - {'full_attention'}))}"
    if not kinds and (getattr(config, "sliding_window", None) or getattr(config, "window_size", None)):
        return "it has a sliding window"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length"
    return None


@torch.no_grad()
def _obstacle_in_trial(model: Any, linears: Linears, limits: Limits) -> str | None:
    """Score two sequences that fork both ways, then sample and score again. Leaves the model set up for the tree."""
    turns = [Turn([3, 4, 5], Random(), [6, 7, 8]), Turn([3, 4, 9, 8], Random(), [7, 5])]
    plain_T = PlainEngine(model, limits).score(turns, 1.0).logprobs_T
    for layer in linears.layers:
        layer.pack()
        hardware.return_freed_memory()  # or both copies of all weights would be resident
    tree, sampled = TreeEngine(model, linears, limits), [Turn(turn.context, Random(0)) for turn in turns]
    try:
        model.set_attn_implementation(TREE_ATTENTION)
        tree.sample(sampled, Sampling(1.0, 2, frozenset()), lambda: None, keep=True)
        tree_T, sampled_T = tree.score(turns + sampled, 1.0).logprobs_T.split([len(plain_T), 4])
        with torch.enable_grad():
            reused_T = tree.score(sampled, 1.0).logprobs_T
    except (Diverged, NotImplementedError, TypeError, ValueError, RuntimeError, LookupError, AttributeError) as error:
        return f"a trial of the tree failed with {type(error).__name__}: {error.args[0] if error.args else ''}"
    reported_T = tree_T.new_tensor([logprob for turn in sampled for logprob in turn.logprobs])
    gap = torch.cat([tree_T - plain_T, reported_T - sampled_T, reused_T - sampled_T]).abs().max()
    exact = gap <= (1e-3 if hardware.precision() == torch.float32 else 0.25)
    return None if exact else "a tree gave other results in a trial"
