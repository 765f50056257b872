"""The settings of the runs that the controller asks for."""

from collections.abc import Mapping
from typing import Any

from evomesh.core.run_config import LEARNING_RATES, PROMPTING
from evomesh.core.settings import Settings

_DEFAULTS = ("algorithm", "horizon", "steps", "batch_size", "learning_rate", "kl_coef")
_WEIGHTS = ("task_success_weight", "retrieval_quality_weight", "cgp_fitness_weight", "efficiency_weight")
_OF_A_TEST = ("horizon", "eval_tasks", "env_timeout", "runner_wait", "device", "metric", "reward_weights", *PROMPTING)
_SETTLED_BY_A_CHAMPION = ("tune", "lora_rank", "warm_start")


def operators(settings: Settings) -> dict[str, Any]:
    """Those `AGENTGYM_DEFAULT_*` and weights that are set."""
    found = {name: value for name in _DEFAULTS if (value := getattr(settings, f"default_{name}")) is not None}
    weights = {name: value for name in _WEIGHTS if (value := getattr(settings, name)) is not None}
    return found | ({"geometry_config": weights} if weights else {})


def after(champion: Mapping[str, Any] | None, training: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that still apply, given the champion's recipe."""
    if champion is None:
        return dict(training)
    kept = {name: value for name, value in training.items() if name not in _SETTLED_BY_A_CHAMPION}
    metric = {"metric": "loss"} if champion.get("metric") == "loss" else {}
    return metric | kept | {"tune": champion["tune"]}


def retraining(trigger: str, training: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """The operator's defaults, under what the trigger changes, under the agent's own."""
    recipe = operators(settings)
    if trigger == "fitness_plateau":
        recipe["algorithm"] = "grpo"
    if trigger == "new_constellation":
        recipe["steps"] = 15
    if training.get("metric") == "loss":  # free text has no reward that RL could learn from
        return {"algorithm": "sft"} | dict(training)
    recipe |= training
    stages = recipe.get("horizon_schedule") or settings.horizon_schedule
    recipe["horizon"] = longest = recipe.get("horizon") or stages[-1][1]
    if trigger == "new_constellation":
        rate = recipe.get("learning_rate") or LEARNING_RATES[recipe.get("tune", "lora")]
        recipe["learning_rate"], longest = min(2 * rate, 1), min(longest, 10)  # the test keeps its horizon
    return recipe | {"horizon_schedule": [[done, min(turns, longest)] for done, turns in stages]}


def checking(training: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Fitness comes from the validation tasks. The test tasks are the gate's alone."""
    recipe = retraining("", training, settings)
    kept = {name: recipe[name] for name in (*_OF_A_TEST, "memory_budget_gb") if name in recipe}
    return kept | {"algorithm": "baseline", "eval_split": "validation"}
