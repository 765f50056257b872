"""Sampling and scoring turns: over a prefix tree, or plainly for a model that a tree can't compute exactly."""

import logging
from typing import Any

from evomesh.model.engines.base import Engine
from evomesh.model.engines.linear import FastLinears
from evomesh.model.engines.parity import parity_problem
from evomesh.model.engines.plain import PlainEngine
from evomesh.model.engines.tree import TreeEngine
from evomesh.model.memory import Limits

log = logging.getLogger(__name__)

_TREE_LAYER_TYPES = {"full_attention", "sliding_attention"}


def choose_engine(model: Any, limits: Limits) -> Engine:
    linears = FastLinears(model)
    original_attention = model.config._attn_implementation
    obstacle = _obstacle_in_config(model.config.get_text_config()) or parity_problem(model, linears, limits)
    if obstacle is None:
        return TreeEngine(model, linears, limits)
    log.warning("This model takes the plain path, which computes shared prefixes again and is slower: %s.", obstacle)
    model.set_attn_implementation(original_attention)
    linears.unpack()
    return PlainEngine(model, limits)


def _obstacle_in_config(config: Any) -> str | None:
    """What only shows in contexts longer than those of the parity check."""
    kinds = set(getattr(config, "layer_types", None) or [])
    other_kinds = sorted(kinds - _TREE_LAYER_TYPES)
    if other_kinds:
        return f"it has layers of type {', '.join(other_kinds)}"
    if getattr(config, "window_size", None):  # unlike `sliding_window`, it is unknown to transformers' masks
        return "it has local attention of its own"
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]  # there may be one per layer type
    if any(each.get("rope_type") in ("dynamic", "longrope") for each in ropes):
        return "its position encoding depends on the length"
    return None
