"""What a population does next: its members, their run settings, and when it stops. These functions store nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from evo_controller.populations import breeding
from evo_controller.run_configs import RunFields
from evo_controller.tables import Launch, Population
from evomesh.contracts.controller import PopulationConfig
from evomesh.contracts.events.genes import REWARD_WEIGHT_PREFIX, Genes, member_settings
from evomesh.core.errors import Invalid


@dataclass(frozen=True)
class NewMember:
    genes: Genes
    parent: str | None  # the run whose weights and optimiser it continues from


def first_generation(population: Population) -> list[NewMember]:
    config = population.config
    all_genes = breeding.initial_genes(config.gene_ranges, config.population_size, _rng(population))
    return [NewMember(genes, parent=None) for genes in all_genes]


def breed(population: Population, members: Sequence[Launch]) -> list[NewMember]:
    """A member that continues from its own weights keeps its genes. The others get their parent's genes, mutated."""
    config = population.config
    rng = _rng(population)
    parent_slots = breeding.choose_parents([member.fitness for member in members], config.exploit, rng)
    children = []
    for slot, parent_slot in enumerate(parent_slots):
        parent = members[parent_slot]
        genes = parent.genes or {}
        if parent_slot != slot:
            genes = breeding.mutate(genes, config.gene_ranges, config.explore, rng)
        children.append(NewMember(genes, parent.run_id))
    return children


def run_fields(population: Population, member: NewMember) -> RunFields:
    config = population.config
    fields: RunFields = {"algorithm": "grpo"}  # also on a task file, since the genes and the budget are those of RL
    fields |= member_settings(member.genes, config.gene_ranges, config.training)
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


def check_metric(config: PopulationConfig) -> None:
    if config.metric == "mean_reward" and any(name.startswith(REWARD_WEIGHT_PREFIX) for name in config.genes):
        raise Invalid("reward weights can't evolve while the mean reward is the fitness. Set training.metric")
    if config.metric == "loss" and not config.training.get("warm_start"):
        raise Invalid("members train with RL, and free text has no reward. Upload the tasks with a scorer")


def reason_to_stop(population: Population, *, any_scored: bool) -> str | None:
    config = population.config
    generation = population.generation
    if not any_scored:
        return f"Every member of generation {generation} failed."
    # A mean reward has no upper bound, so the default target does not apply to it.
    has_target = config.metric != "mean_reward" or "target" in population.request
    if has_target and population.best_fitness is not None and population.best_fitness >= config.target:
        return f"A member reached the target of {config.target:g}."
    if generation >= config.generations:
        return f"It has had its {generation} generations."
    if exceeds_budget(config, generation + 1):
        return "Its budget of steps is spent."
    if generation - population.improved_in >= config.patience:
        return f"{config.patience} generations had no new best."
    return None


def total_steps(config: PopulationConfig, generations: int) -> int:
    steps_per_member = config.interval * generations + config.training.get("warm_start", 0)
    return int(config.population_size * steps_per_member)


def exceeds_budget(config: PopulationConfig, generations: int) -> bool:
    return config.budget_steps is not None and total_steps(config, generations) > config.budget_steps


def _rng(population: Population) -> Random:
    return Random(f"{population.config.seed}/{population.generation}")
