"""Sampling and scoring turns: over a prefix tree, or plainly for a model that a tree can't compute exactly."""

import logging
import math
from dataclasses import replace
from typing import Any

from evomesh.model.engines.base import Engine
from evomesh.model.engines.linear import FastLinears
from evomesh.model.engines.parity import batch_is_exact, parity_problem
from evomesh.model.engines.plain import PlainEngine
from evomesh.model.engines.recurrent import known_layers
from evomesh.model.engines.tree import TreeEngine
from evomesh.model.memory import Limits

log = logging.getLogger(__name__)

_ATTENTION_TYPES = ("full_attention", "sliding_attention")


def choose_engine(model: Any, limits: Limits) -> Engine:
    linears = FastLinears(model)
    original_attention = model.config._attn_implementation
    obstacle = _obstacle_in_config(model) or parity_problem(model, linears, limits)
    if obstacle is None:
        return TreeEngine(model, linears, limits)
    log.warning("This model takes the plain path, which computes shared prefixes again and is slower: %s.", obstacle)
    model.set_attn_implementation(original_attention)
    linears.unpack()
    return _plain_engine(model, limits)


def _plain_engine(model: Any, limits: Limits) -> PlainEngine:
    """Some recurrent layers don't skip padding, and some mix up the rows of any batch."""
    if batch_is_exact(model, limits, lengths=(1, 3, 12)):
        return PlainEngine(model, limits, max_padded_length=_length_threshold(model.config.get_text_config()))
    if batch_is_exact(model, limits, lengths=(3, 3)):
        log.warning("Padding changes this model's results, so only contexts of equal length are sampled together.")
        return PlainEngine(model, limits)
    log.warning("Batching changes this model's results, so it samples one reply at a time.")
    return PlainEngine(model, replace(limits, cached_nodes=1))


def _obstacle_in_config(model: Any) -> str | None:
    """What may only show in contexts longer than those of the parity check."""
    config = model.config.get_text_config()
    other_types = [kind for kind in getattr(config, "layer_types", None) or [] if kind not in _ATTENTION_TYPES]
    if len(other_types) > len(known_layers(model)):
        return f"it has layers of type {', '.join(sorted(set(other_types)))}"
    if getattr(config, "window_size", None):  # unlike `sliding_window`, it is unknown to transformers' masks
        return "it has local attention of its own"
    if _length_threshold(config) < math.inf:
        return "its position encoding depends on the length"
    return None


def _length_threshold(config: Any) -> float:
    """The length beyond which a token's position encoding depends on how long its whole batch is."""
    thresholds = [math.inf]
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4, which counts padding as positions
        thresholds.append(config.floor_scale - 1)
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    for rope in [parameters, *by_layer_type]:
        if rope.get("rope_type") == "dynamic":
            thresholds.append(config.max_position_embeddings)
        if rope.get("rope_type") == "longrope":
            thresholds.append(rope["original_max_position_embeddings"])
    return min(thresholds)
