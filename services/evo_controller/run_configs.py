"""The settings of the runs that the controller requests.

They stay dictionaries, since a setting that is left out is derived by the run's planner.
"""

from typing import Any

from evo_controller.tables import ChallengerConfig
from evomesh.contracts.traffic import Improvement
from evomesh.core.run_config import LEARNING_RATES, PROMPTING, RunConfig
from evomesh.core.run_metrics import Metric
from evomesh.core.settings import Settings
from evomesh.core.validation import without_none

RunFields = dict[str, Any]  # some of the fields of `train.requested`

_FIXED_BY_CHAMPION = ("tune", "lora_rank", "lora_experts", "load_in_4bit", "warm_start")
_KEPT_FROM_CHAMPION = (
    "metric",
    "eval_tasks",
    "horizon",
    "max_repeats",
    "env_timeout",
    "runner_wait",
    "reward_weights",
    "geometry_config",
    "memory_budget_gb",
    "tune",
    "merge",
    "gguf",
)
_USED_IN_A_CHECK = (
    "horizon",
    "max_repeats",
    "eval_tasks",
    "env_timeout",
    "runner_wait",
    "device",
    "metric",
    "reward_weights",
    "judge",
    "rubric",
    "judge_budget",
    *PROMPTING,
    "load_in_4bit",
    "memory_budget_gb",
)
_REWARD_WEIGHTS = {"task_success_weight", "retrieval_quality_weight", "cgp_fitness_weight", "efficiency_weight"}
_CONSTELLATION_STEPS = 15
_CONSTELLATION_MAX_TURNS = 10


def operator_defaults(settings: Settings) -> RunFields:
    """Those of `AGENTGYM_DEFAULT_*` and `AGENTGYM_*_WEIGHT` that are set."""
    defaults = {
        "algorithm": settings.default_algorithm,
        "horizon": settings.default_horizon,
        "steps": settings.default_steps,
        "batch_size": settings.default_batch_size,
        "learning_rate": settings.default_learning_rate,
        "kl_coef": settings.default_kl_coef,
        "geometry_config": settings.model_dump(include=_REWARD_WEIGHTS, exclude_none=True) or None,
    }
    return without_none(defaults)


def from_champion(champion: RunConfig | None, training: RunFields) -> RunFields:
    """The agent's settings for a run that starts from the champion's weights."""
    if champion is None:
        return dict(training)
    fields = {name: value for name, value in training.items() if name not in _FIXED_BY_CHAMPION}
    fields["tune"] = champion.tune
    if champion.metric == "loss":
        fields.setdefault("metric", "loss")
    return fields


def for_retraining(trigger: str | None, training: RunFields, settings: Settings) -> RunFields:
    """The agent's own settings win over the trigger's, which win over the operator's defaults."""
    if training.get("metric") == "loss":  # free text has no reward that RL could learn from
        return {"algorithm": "sft"} | training

    fields = operator_defaults(settings)
    if trigger == "fitness_plateau":
        fields["algorithm"] = "grpo"
    if trigger == "new_constellation":
        fields["steps"] = _CONSTELLATION_STEPS
    fields |= training

    schedule = fields.get("horizon_schedule") or settings.horizon_schedule
    fields["horizon"] = fields.get("horizon") or schedule[-1][1]
    max_turns = fields["horizon"]
    if trigger == "new_constellation":
        learning_rate = fields.get("learning_rate") or LEARNING_RATES[fields.get("tune", "lora")]
        fields["learning_rate"] = min(2 * learning_rate, 1)
        max_turns = min(max_turns, _CONSTELLATION_MAX_TURNS)  # in training only: the test keeps its horizon
    fields["horizon_schedule"] = [[steps_done, min(turns, max_turns)] for steps_done, turns in schedule]
    return fields


def for_feedback(champion: ChallengerConfig, improvement: Improvement) -> RunFields:
    """The run is tested as the champion was."""
    copied = (*_KEPT_FROM_CHAMPION, *(("judge", "rubric", "judge_budget") if champion.judge else ()))
    fields = {name: getattr(champion, name) for name in copied}
    return fields | improvement.training | {"algorithm": "feedback", "metric": metric_for_feedback(champion.metric)}


def metric_for_feedback(champions_metric: Metric | None) -> Metric | None:
    """Preference accuracy counts only gains since the start, so a model that forgets nothing could fail it."""
    return "loss" if champions_metric == "preference_accuracy" else champions_metric


def for_check(training: RunFields, settings: Settings) -> RunFields:
    """A check measures fitness on the validation tasks, because only the gate may use the test tasks."""
    retraining = for_retraining(None, training, settings)
    fields = {name: value for name, value in retraining.items() if name in _USED_IN_A_CHECK}
    if fields.get("metric") == "win_rate":  # a check has no rival, so the judge rates each episode
        del fields["metric"]
    return fields | {"algorithm": "baseline", "eval_split": "validation"}
