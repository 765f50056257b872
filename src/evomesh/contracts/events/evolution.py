"""The payloads of populations and champions. Within v1, fields may be added, never changed."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from evomesh.contracts.events.fields import Payload, Report
from evomesh.contracts.events.genes import (
    GENE_NAMES,
    INTEGER_GENES,
    REWARD_WEIGHT_PREFIX,
    as_ranges,
    member_settings,
    ranges_for,
)
from evomesh.contracts.events.payloads import Gate
from evomesh.core.clock import Time
from evomesh.core.errors import Invalid
from evomesh.core.names import EnvironmentName, ModelName, PopulationId
from evomesh.core.run_config import ON_TASKS, RL, RunConfig
from evomesh.core.run_metrics import Metric
from evomesh.core.validation import validate

SearchMethod = Literal["evolution", "halving", "random_search", "pbt"]
Exploit = Literal["truncate", "tournament"]
Explore = Literal["perturb", "resample"]
PopulationState = Literal["pending", "running", "completed", "failed", "cancelled"]

# What the controller decides for every run that it asks for.
DECIDED = ("from_run", "resume_run", "trajectories_from", "tasks_from", "eval_split", "gate_level", "seed", "mix")
_OF_PBT = ("interval", "generations", "budget_steps", "patience", "exploit", "explore")

_Range = Annotated[list[float], Field(min_length=2, max_length=2)]


def check_training(training: dict[str, Any], decided: tuple[str, ...] = DECIDED, *, only_rl: bool = True) -> None:
    for name in decided:
        if name in training:
            raise ValueError(f"training.{name}: the controller decides this")
    try:
        config = validate(RunConfig, training, "training")
    except Invalid as error:
        raise ValueError(str(error)) from error
    if only_rl and config.metric == "preference_accuracy":
        raise ValueError("training.metric: preference_accuracy is for dpo and kto, and the controller trains with RL")
    algorithms = RL if only_rl else ON_TASKS
    if config.algorithm not in algorithms:
        raise ValueError(f"training.algorithm: must be one of {', '.join(algorithms)}")


class EvolutionRequested(Payload):
    """Asks to search for an agent's settings while it trains, from its champion. Only `environment` is required."""

    subject = "agentgym.evolution.requested.v1"

    population_id: PopulationId | None = Field(
        default=None, description="The population's id. If you choose it, the request is idempotent."
    )
    environment: EnvironmentName
    base_model: ModelName | None = Field(
        default=None, description="The model to train. By default the worker chooses a model that suits it."
    )
    method: SearchMethod | None = Field(
        default=None, description="How to search. By default `evolution`, or `pbt` if one of its own fields is given."
    )
    budget: int | None = Field(
        default=None,
        ge=1,
        le=10**15,
        description="The tokens that all members may compute, validation included. By default a million.",
    )
    population_size: int | None = Field(
        default=None,
        ge=1,
        le=128,
        description="The members to begin with. By default AGENTGYM_PBT_POPULATION_SIZE, or 3 to 8 by the method.",
    )
    interval: int | None = Field(
        default=None,
        ge=1,
        le=10_000,
        description="For `pbt`: steps in a generation. By default AGENTGYM_PBT_EVAL_INTERVAL, or 10.",
    )
    generations: int = Field(default=4, ge=1, le=200, description="For `pbt`: the most generations.")
    budget_steps: int | None = Field(
        default=None, ge=1, le=10**9, description="For `pbt`: the most steps, of all members together."
    )
    patience: int = Field(
        default=3, ge=1, le=200, description="For `pbt`: stop after so many generations without a new best."
    )
    target: float = Field(
        default=1.0, ge=0, description="Stop once a member's fitness is this or more. For a mean reward, only if given."
    )
    exploit: Exploit | None = Field(
        default=None,
        description="For `pbt`: how parents are chosen. By default AGENTGYM_PBT_EXPLOIT_STRATEGY, or truncate.",
    )
    explore: Explore | None = Field(
        default=None, description="For `pbt`: how genes mutate. By default AGENTGYM_PBT_EXPLORE_STRATEGY, or perturb."
    )
    genes: Annotated[dict[Annotated[str, StringConstraints(max_length=120)], _Range], Field(max_length=60)] = Field(
        default={}, description='Ranges in place of the default ones, such as {"learning_rate": [1e-6, 1e-2]}.'
    )
    validation_tasks: int = Field(
        default=64,
        ge=1,
        le=10_000,
        description="Tasks on which fitness is measured. Under a budget, the default is 32 to 256 by its size.",
    )
    seed: int | None = Field(
        default=None,
        ge=0,
        le=2**53 - 1,
        description="Of genes, selection and training. By default a new one each time.",
    )
    training: dict[str, Any] = Field(
        default={}, description="Settings of `train.requested` for all members. One that is given does not evolve."
    )

    @property
    def implied_method(self) -> SearchMethod:
        return self.method or ("pbt" if self._fields_of_pbt else "evolution")

    @property
    def _fields_of_pbt(self) -> list[str]:
        return [name for name in _OF_PBT if name in self.model_fields_set and getattr(self, name) is not None]

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self._fields_of_pbt and (self.budget or self.implied_method != "pbt"):
            raise ValueError(f"{self._fields_of_pbt[0]}: only for the method pbt, which takes no budget in tokens")
        if self.budget and self.method == "pbt":
            raise ValueError("budget: not for the method pbt. Give budget_steps")
        return self

    @model_validator(mode="after")
    def _check_genes(self) -> Self:
        is_pbt = self.implied_method == "pbt"
        check_training(self.training, (*DECIDED, "steps", "epochs", "budget", "stages", "patience"), only_rl=is_pbt)
        for name, (low, high) in self.genes.items():
            if name not in GENE_NAMES and not name.startswith(REWARD_WEIGHT_PREFIX):
                known = ", ".join(GENE_NAMES)
                raise ValueError(f"genes.{name}: the genes are {known} and {REWARD_WEIGHT_PREFIX}PART")
            if low > high or (name in INTEGER_GENES and (low % 1 or high % 1)):
                kind = "whole value" if name in INTEGER_GENES else "value"
                raise ValueError(f"genes.{name}: must be the lowest and the highest {kind}")
        ranges = ranges_for(self.genes, self.training) if is_pbt else as_ranges(self.genes)
        for end in (0, 1):
            genes = {name: span[end] for name, span in ranges.items()}
            try:
                validate(RunConfig, member_settings(genes, ranges, self.training))
            except Invalid as error:
                raise ValueError(f"genes: {error}") from error
        return self


class Member(Report):
    """One member in one generation."""

    slot: int
    run_id: str
    parent: str | None = Field(description="The run whose weights and optimiser it went on from.")
    genes: dict[str, float]
    status: str
    fitness: float | None = Field(
        description="By the population's metric, on the validation tasks. Null if it has none."
    )
    solution_loss: float | None = Field(default=None, description="On the same tasks. It ranks members that imitate.")
    tokens: int | None = Field(default=None, description="That it computed, if it has completed.")


class EvolutionGeneration(Report):
    """A generation is over: every member has trained and has been validated."""

    subject = "agentgym.evolution.generation.v1"

    population_id: PopulationId
    environment: str
    generation: int = Field(ge=1)
    best_fitness: float | None
    members: list[Member]
    timestamp: Time | None = None


class EvolutionCompleted(Report):
    """The population has ended, for whichever reason. Its winner, if any, is tested and judged."""

    subject = "agentgym.evolution.completed.v1"

    population_id: PopulationId
    environment: str
    status: PopulationState
    reason: str
    generations: int
    training_run_id: str | None = Field(default=None, description="The run that tested and publishes the winner.")
    best_fitness: float | None = Field(default=None, description="The winner's on validation, which flatters it.")
    metric: Metric | None = Field(default=None, description="What the fitness and the scores are.")
    score: float | None = Field(default=None, description="The winner's on the test tasks.")
    baseline_score: float | None = None
    task_success_rate: float | None = Field(default=None, description="Null where rewards define no success.")
    baseline_success_rate: float | None = None
    promoted: bool = False
    tokens: int | None = Field(
        default=None, description="That the completed members computed, in training and validation."
    )
    timestamp: Time | None = None


class ChampionChanged(Report):
    """An agent's repository now holds another model, after a promotion or a rollback."""

    subject = "agentgym.champion.changed.v1"

    environment: str
    base_model: str | None
    reason: Literal["promoted", "rolled_back", "republished"]
    training_run_id: str | None = Field(description="The champion. Null after a rollback to the base model.")
    gate: Gate | None = Field(description="Its verdict against the champion before it.")
    model_url: str
    hf_id: str | None = None
    revision: str | None = None
    timestamp: Time | None = None
