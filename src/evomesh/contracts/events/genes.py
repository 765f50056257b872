"""Which settings can evolve, and within which ranges."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from evomesh.core.run_config import RunConfig

Genes = dict[str, float]
Ranges = Mapping[str, tuple[float, float]]

INTEGER_GENES = ("batch_size", "group_size", "horizon")
REWARD_WEIGHT_PREFIX = "reward_weights."
DEFAULT_RANGES: Ranges = MappingProxyType(
    {
        "learning_rate": (2e-5, 2e-3),
        "kl_coef": (0, 0.02),
        "entropy_coef": (0, 0.02),
        "temperature": (0.7, 1.3),
        "group_size": (4, 12),
        "horizon": (5, 10),
    }
)
GENE_NAMES = (*DEFAULT_RANGES, "batch_size")
_ALL_WEIGHTS_RATES = (1e-6, 1e-4)


def ranges_for(given: Mapping[str, list[float]], training: Mapping[str, Any]) -> Ranges:
    """A setting that `training` fixes does not evolve, unless it is given a range."""
    defaults = dict(DEFAULT_RANGES)
    if training.get("tune") == "all":
        defaults["learning_rate"] = _ALL_WEIGHTS_RATES
    fixed = set(training)
    if "horizon_schedule" in training:
        fixed.add("horizon")
    ranges = {name: span for name, span in defaults.items() if name not in fixed}
    return ranges | as_ranges(given)


def as_ranges(given: Mapping[str, list[float]]) -> dict[str, tuple[float, float]]:
    return {name: (low, high) for name, (low, high) in given.items()}


def member_settings(genes: Genes, ranges: Ranges, training: Mapping[str, Any]) -> dict[str, Any]:
    """A member's settings. Its horizon limits training alone: in a test, more turns would inflate its fitness."""
    settings = dict(training)
    for name, value in genes.items():
        if name == "horizon":
            longest = training.get("horizon") or max(int(ranges[name][1]), RunConfig().horizon)
            settings |= {"horizon": longest, "horizon_schedule": [[0, int(value)]]}
        elif name.startswith(REWARD_WEIGHT_PREFIX):
            settings["reward_weights"] = (settings.get("reward_weights") or {}) | {
                name.removeprefix(REWARD_WEIGHT_PREFIX): value
            }
        else:
            settings[name] = int(value) if name in INTEGER_GENES else value
    return settings
