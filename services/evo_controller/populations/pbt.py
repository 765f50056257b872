"""Population-based training: a population of one size, for a number of steps. These functions store nothing."""

from collections.abc import Sequence

from evo_controller.populations import breeding
from evo_controller.populations.members import NewMember
from evo_controller.tables import Launch, Population
from evomesh.contracts.controller import PopulationConfig


def first_generation(population: Population) -> list[NewMember]:
    config = population.config
    rng = breeding.seeded(config.seed, population.generation)
    all_genes = breeding.initial_genes(config.gene_ranges, config.population_size, rng)
    return [NewMember(genes, None, {"steps": config.interval}) for genes in all_genes]


def next_generation(population: Population, members: Sequence[Launch]) -> list[NewMember]:
    """A member that continues from its own weights keeps its genes. The others get their parent's genes, mutated."""
    config = population.config
    rng = breeding.seeded(config.seed, population.generation)
    parent_slots = breeding.choose_parents([member.fitness for member in members], config.exploit, rng)
    children = []
    for slot, parent_slot in enumerate(parent_slots):
        parent = members[parent_slot]
        genes = parent.genes or {}
        if parent_slot != slot:
            genes = breeding.mutate(genes, config.gene_ranges, config.explore, rng)
        children.append(NewMember(genes, parent.run_id, {"steps": config.interval}))
    return children


def reason_to_stop(population: Population) -> str | None:
    config = population.config
    generation = population.generation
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
