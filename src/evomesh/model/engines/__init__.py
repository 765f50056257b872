"""Sampling and scoring turns: over a prefix tree, or plainly for a model that a tree can't compute exactly."""

import logging
from typing import Any

from evomesh.model.engines.base import Engine
from evomesh.model.engines.linear import Linears
from evomesh.model.engines.parity import obstacle_in_trial
from evomesh.model.engines.plain import PlainEngine
from evomesh.model.engines.tree import TreeEngine
from evomesh.model.memory import Limits

log = logging.getLogger(__name__)


def choose_engine(model: Any, limits: Limits) -> Engine:
    linears = Linears(model)
    original = model.config._attn_implementation
    obstacle = _obstacle_in_config(model.config) or obstacle_in_trial(model, linears, limits)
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
