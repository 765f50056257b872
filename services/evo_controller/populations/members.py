"""A member of a population: the run that is requested for it, and what is kept of that run's result."""

from dataclasses import dataclass, field

from evo_controller.run_configs import RunFields
from evo_controller.tables import Launch, MemberResult, Population
from evomesh.contracts.controller import PopulationConfig
from evomesh.contracts.events.genes import REWARD_WEIGHT_PREFIX, Genes, member_settings
from evomesh.contracts.runs import RunRecord
from evomesh.core.errors import Invalid
from evomesh.core.run_config import DERIVED, RL, STAGE_SETTINGS, USAGE
from evomesh.core.run_metrics import METRICS

NEVER = 100_000  # as a patience


@dataclass(frozen=True)
class NewMember:
    genes: Genes
    parent: str | None  # the run whose weights and optimiser it continues from
    length: RunFields = field(default_factory=dict)  # its steps or its budget, and its rate's schedule


def run_fields(population: Population, member: NewMember) -> RunFields:
    config = population.config
    fields = member.length | member_settings(member.genes, config.gene_ranges, config.training)
    if config.method == "pbt":  # also on a task file, since its genes are those of RL
        fields.setdefault("algorithm", "grpo")
    if member.parent:
        fields |= {"resume_run": member.parent, "warm_start": None}
    else:
        fields["from_run"] = population.from_run
    return fields | {
        "seed": config.seed,  # with one seed, all members meet the same tasks
        "geometry_config": config.geometry_config,
        "population_id": population.population_id,
        "trigger_reason": "evolution",
    }


def member_fields(population: Population, member: NewMember) -> RunFields:
    fields = run_fields(population, member) | {
        "eval_split": "validation",
        "eval_tasks": population.config.validation_tasks,
        "early_stopping": 0,  # the population decides when to stop
    }
    fields.setdefault("validate_every", 0)  # a generation ends in a validation anyway
    if fields.get("algorithm") in RL:
        fields["patience"] = NEVER
    return fields


def result_of(run: RunRecord) -> MemberResult | None:
    scores = run.result.fitness_metrics if run.result else None
    if not (run.result and scores and "computed_tokens" in scores):
        return None
    config = run.config
    score = METRICS[run.metric].after
    interval = scores.get(f"{score}_high", 0) - scores.get(f"{score}_low", 0)
    names = {name for name in (*DERIVED, *STAGE_SETTINGS, "horizon") if config.algorithm in USAGE[name].read_by}
    return MemberResult(
        settings=config.model_dump(include=names, exclude_none=True) | {"base_model": run.base_model},
        steps=run.result.epoch or 0,
        tokens=round(scores["computed_tokens"]),
        training_tokens=round(scores["training_tokens"]),
        last_step_tokens=round(run.metrics.get("computed_tokens", 0)),
        standard_error=interval / 4,
        solution_loss=scores.get("solution_loss"),
        mean_reward=scores["avg_reward"],
    )


def charge(member: Launch) -> int:
    """What a member takes from the budget. One that did not complete is charged all that it was given."""
    tokens: int = member.result.tokens if member.result else member.request["budget"]
    return tokens


def rank(member: Launch) -> tuple[float, float]:
    """Higher is better. On a few tasks, a graded measure tells members apart better than successes do."""
    assert member.fitness is not None
    result = member.result
    if result and result.solution_loss is not None:
        return -result.solution_loss, member.fitness
    weighs_rewards = any(name.startswith(REWARD_WEIGHT_PREFIX) for name in member.genes or {})
    return member.fitness, result.mean_reward if result and not weighs_rewards else 0.0


def ranked(members: list[Launch]) -> list[Launch]:
    """Those that have a fitness, the best first. In a tie the earlier slot wins."""
    return sorted((member for member in members if member.fitness is not None), key=rank, reverse=True)


def check_metric(config: PopulationConfig) -> None:
    if config.metric == "mean_reward" and any(name.startswith(REWARD_WEIGHT_PREFIX) for name in config.genes):
        raise Invalid("reward weights can't evolve while the mean reward is the fitness. Set training.metric")
    if config.method == "pbt" and config.metric == "loss" and not config.training.get("warm_start"):
        raise Invalid("members train with RL, and free text has no reward. Upload the tasks with a scorer")
