"""What a population has found: its winner's schedule of settings, and which genes mattered."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import StatisticsError, correlation, fmean
from typing import Any

from evo_controller.populations.breeding import position_of
from evo_controller.populations.members import NEVER, rank
from evo_controller.run_configs import RunFields
from evo_controller.tables import Launch, MemberResult, Population
from evomesh.contracts.controller import GeneEffect
from evomesh.contracts.events.genes import Ranges
from evomesh.core.run_config import RL, STAGE_SETTINGS
from evomesh.core.validation import without_none

_OF_MEMBERS_ONLY = ("eval_tasks", "early_stopping", "metric")


def schedule(population: Population, members: Sequence[Launch]) -> RunFields | None:
    """The request for one run that trains as the best member and its ancestors did."""
    by_run = {member.run_id: member for member in members}
    results: list[MemberResult] = []
    run_id = population.best_run
    while run_id:
        result = by_run[run_id].result
        if result is None:  # an earlier version did not keep it
            return None
        results.insert(0, result)
        run_id = by_run[run_id].request.get("resume_run")
    if not results:
        return None

    config = population.config
    first = {name: value for name, value in results[0].settings.items() if name not in _OF_MEMBERS_ONLY}
    if len(results) > 1:
        first = _without_budget(first, results[0].steps)
    fields = {
        "environment": config.environment,
        "from_run": population.from_run,
        "seed": config.seed,
        "geometry_config": config.geometry_config,
        **config.training,
        **first,
        "validate_every": 0,
        "sampling_lag": None,
        "patience": NEVER if first["algorithm"] in RL else None,
        "stages": [_stage(result, first) for result in results[1:]] or None,
    }
    return without_none(fields)


def _without_budget(first: RunFields, steps_taken: int) -> RunFields:
    """A run with stages has no budget of its own, so its first stage gets the length that it had."""
    fixed = first | {"budget": None, "steps": steps_taken - first.get("warm_start", 0)}
    if "epochs" in first and not first.get("warm_start"):
        fixed["epochs"] = first["epochs"] * steps_taken / first["steps"]
    return fixed


def _stage(result: MemberResult, first: RunFields) -> dict[str, Any]:
    """With only what differs from the first stage. A budget is kept where it shapes the steps."""
    stage = {name: value for name, value in result.settings.items() if name in STAGE_SETTINGS}
    if "epochs" not in stage and stage["lr_schedule"] == "constant":
        stage = without_none(stage | {"steps": result.steps, "budget": None})
    return {name: value for name, value in stage.items() if name in ("steps", "epochs") or value != first.get(name)}


def gene_effects(members: Sequence[Launch], ranges: Ranges) -> list[GeneEffect]:
    """Only members with the same parent, in the same generation, differ in nothing but their genes."""
    siblings = defaultdict(list)
    for member in members:
        if member.fitness is not None:
            siblings[member.generation, member.request.get("resume_run")].append(member)
    groups = [group for group in siblings.values() if len(group) > 1]
    count = sum(map(len, groups))
    degrees_of_freedom = count - len(groups) - 1
    if degrees_of_freedom < 1:
        return []

    places = [place for group in groups for place in _centred(_places(group))]
    effects = []
    for name, span in ranges.items():
        by_group = [[position_of(name, span, (member.genes or {})[name]) for member in group] for group in groups]
        try:
            value = correlation([position for positions in by_group for position in _centred(positions)], places)
        except StatisticsError:  # the gene or the ranks did not vary
            continue
        is_clear = abs(value) >= 2 / math.sqrt(degrees_of_freedom + 2)  # about the 5% level
        effects.append(GeneEffect(gene=name, correlation=value, members=count, is_clear=is_clear))
    return sorted(effects, key=lambda effect: -abs(effect.correlation))


def _places(group: Sequence[Launch]) -> list[float]:
    """For each member, the share of its group that it beats. A tie counts half."""
    ranks = [rank(member) for member in group]
    return [fmean((own > other) + (own == other) / 2 for other in ranks) for own in ranks]


def _centred(values: Sequence[float]) -> list[float]:
    mean = fmean(values)
    return [round(value - mean, 9) for value in values]
