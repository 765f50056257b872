"""The first generation of a search within a budget: one member, whose plan shows what the defaults are."""

import math

from evo_controller.populations import breeding
from evo_controller.populations.members import NewMember
from evo_controller.tables import Launch, Population
from evomesh.contracts.controller import PopulationConfig
from evomesh.contracts.events.genes import Genes, Ranges, ranges_for
from evomesh.core.run_config import MAX_EPISODES_PER_STEP, OFFLINE, USAGE

_FACTOR = 4  # a derived setting is searched from a quarter of it to four times as much
_MAX_BATCH_SIZE = 1024
# Of all members together. More would only overfit a small file.
_EPOCHS_BY_DEFAULT = 6
_MAX_EPOCHS = 10
_LEAST_WORK = {"budget": 1}  # a run always takes one update


def first(population: Population) -> NewMember:
    if population.config.training.get("warm_start"):
        return with_warm_start(population, spent=0)
    return NewMember(_given_genes(population.config), None, _LEAST_WORK)


def with_warm_start(population: Population, spent: int) -> NewMember:
    """All later members continue from this one, so the warm start is paid for once."""
    config = population.config
    assert config.budget
    return NewMember(_given_genes(config), None, {"budget": max(config.budget - spent, 1), "steps": 1})


def has_skipped_warm_start(pilot: Launch) -> bool:
    assert pilot.result
    return bool(pilot.result.settings.get("warm_start")) and "steps" not in pilot.request


def settle(population: Population, pilot: Launch) -> PopulationConfig:
    """The population's config, with the method of training, the ranges and the budget that follow from the plan."""
    config = population.config
    assert pilot.result
    assert config.budget
    settings = pilot.result.settings
    training = config.training | {"algorithm": settings["algorithm"], "horizon": settings["horizon"]}
    genes = {name: list(span) for name, span in _default_ranges(config, settings).items()} | config.genes

    budget = config.budget
    # A teacher may fail most of one batch, which then says little about an epoch.
    if settings["algorithm"] in OFFLINE and "epochs" in settings and "teacher" not in training:
        epochs = _MAX_EPOCHS if "budget" in population.request else _EPOCHS_BY_DEFAULT
        budget = min(budget, pilot.result.tokens + round(epochs * pilot.result.training_tokens / settings["epochs"]))
    return config.model_copy(update={"training": training, "genes": genes, "budget": budget})


def genes_in(settings: dict[str, float], ranges: Ranges, others: Genes) -> Genes:
    """A run's settings as genes, each moved into its range. `others` has the reward weights and the horizon."""
    values = others | {name: settings[name] for name in ranges if name in settings and name != "horizon"}
    values.setdefault("horizon", settings["horizon"])
    return {name: min(max(values[name], low), high) for name, (low, high) in ranges.items()}


def _given_genes(config: PopulationConfig) -> Genes:
    """The middle of each range that the request gave."""
    return {name: breeding.value_at(name, span, 0.5) for name, span in config.gene_ranges.items()}


def _default_ranges(config: PopulationConfig, settings: dict[str, float]) -> Ranges:
    algorithm = str(settings["algorithm"])
    ranges = dict(ranges_for({}, config.training))
    largest_group = max(
        [settings.get("group_size", 1), *ranges.get("group_size", ()), *config.genes.get("group_size", ())]
    )
    smallest = 2 if settings.get("group_size") == 1 else 1  # RL needs two episodes to compare
    largest = min(settings["batch_size"] * _FACTOR, _MAX_BATCH_SIZE, MAX_EPISODES_PER_STEP // largest_group)
    ranges["batch_size"] = (min(max(math.ceil(settings["batch_size"] / _FACTOR), smallest), largest), largest)
    if algorithm in OFFLINE:
        rate = settings["learning_rate"]
        ranges = {"batch_size": ranges["batch_size"], "learning_rate": (rate / _FACTOR, min(rate * _FACTOR, 1))}
    elif "horizon" in ranges:
        ranges["horizon"] = (math.ceil(settings["horizon"] / 2), settings["horizon"])
    return {
        name: span for name, span in ranges.items() if name not in config.training and algorithm in USAGE[name].read_by
    }
