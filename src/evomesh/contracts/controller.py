"""Requests to the controller about agents, champions and populations, and its replies."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PlainSerializer, model_validator

from evomesh.contracts.events.evolution import (
    EvolutionCompleted,
    EvolutionRequested,
    Exploit,
    Explore,
    Member,
    PopulationState,
    SearchMethod,
    check_training,
)
from evomesh.contracts.events.genes import Ranges, as_ranges, ranges_for
from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.events.topics import CONTROLLER
from evomesh.contracts.method import Method
from evomesh.contracts.publications import ChampionRepository
from evomesh.contracts.runs import RunIds
from evomesh.contracts.traffic import CanaryInfo, Improvement, ImprovementStatus
from evomesh.core.names import EnvironmentName, ModelName, PopulationId, RunId
from evomesh.core.run_metrics import Metric
from evomesh.core.validation import StrictModel

Action = Literal["train", "wait", "canary", "promote", "keep", "withdraw", "roll_back"]
FitnessSource = Literal["report", "check", "packet", "feedback"]


class AgentRef(StrictModel):
    environment: EnvironmentName
    base_model: ModelName | None = Field(default=None, description="By default, what suits the worker.")


class WatchRequest(AgentRef):
    every: float = Field(default=3600, ge=0.1, le=10**8, description="Seconds between two tests of the champion.")
    target: float | None = Field(default=None, description="Don't retrain while the fitness is flat at this or more.")
    training: dict[str, Any] = Field(default={}, description="Settings of `train.requested` for the agent's runs.")

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        check_training(self.training)
        return self


class ImproveRequest(AgentRef, Improvement):
    """Turns on recording and learning from feedback. Settings that are left out stay as they are."""

    from_run: RunId | None = Field(default=None, description="A completed run that is to challenge for champion.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        """The settings are checked together with those that are stored."""
        return self


class RollbackRequest(AgentRef):
    to_base: bool = Field(default=False, description="Allow the rollback even if no champion is left.")


class AgentsQuery(StrictModel):
    environment: EnvironmentName | None = None
    base_model: ModelName | None = None
    improving: bool = False  # of agents: only those whose calls are recorded
    waits: bool = True  # of decisions: also those to wait
    limit: int = Field(default=50, ge=1, le=500)
    before: int | None = Field(default=None, ge=0, lt=2**63)  # the number of the previous page's last row


class PopulationRef(StrictModel):
    population_id: PopulationId


class LineagePage(PopulationRef):
    skip: int = Field(ge=0, lt=2**31)


class AgentEntry(BaseModel):
    """An entry of a list, with the agent that it belongs to."""

    number: int = Field(description="Pass it as `before` to get the next page.")
    environment: str
    base_model: str | None


class AgentInfo(AgentEntry):
    target: float | None
    every: float | None = Field(description="Seconds between checks. Null unless the agent is watched.")
    next_check_at: datetime | None
    training: dict[str, Any]
    fitness: float | None = Field(description="The latest, since the champion last changed.")
    in_flight: str | None = Field(description="The run or population that the agent is busy with.")
    in_flight_is_population: bool = False
    fruitless_runs: int = Field(description="Runs in a row that failed or gained nothing.")
    next_gate_level: float
    champion: str | None = Field(description="The champion's run id.")
    repository: ChampionRepository | None
    repository_is_current: bool
    repository_problem: str | None
    improvement: Improvement | None = Field(default=None, description="Null unless its calls are recorded.")
    improvement_status: ImprovementStatus | None = None
    canary: CanaryInfo | None = None


class AgentList(BaseModel):
    agents: list[AgentInfo]
    count: int


class ChampionInfo(AgentEntry):
    run_id: str
    status: Literal["champion", "replaced", "rolled_back"]
    gate: Gate
    promoted_at: datetime | None
    repository: ChampionRepository | None = Field(description="Null unless the repository holds this champion.")
    repository_problem: str | None


class ChampionList(BaseModel):
    champions: list[ChampionInfo]
    count: int


class DecisionInfo(AgentEntry):
    action: Action
    reason: str
    explanation: str
    numbers: dict[str, Any] = Field(description="The figures behind the decision.")
    run_id: str | None
    decided_at: datetime


class DecisionList(BaseModel):
    decisions: list[DecisionInfo]
    count: int


class FitnessInfo(AgentEntry):
    fitness: float | None
    source: FitnessSource
    reported_at: datetime


class FitnessList(BaseModel):
    fitness: list[FitnessInfo]
    count: int


class PopulationConfig(BaseModel):
    """The fields of `evolution.requested`, with every default filled in."""

    population_id: str | None
    environment: str
    base_model: str | None
    method: SearchMethod = "pbt"  # state version 1 has no other
    budget: int | None = None
    population_size: int
    interval: int
    generations: int
    budget_steps: int | None
    patience: int
    target: float
    exploit: Exploit
    explore: Explore
    genes: dict[str, list[int | float]]
    validation_tasks: int
    seed: int
    training: dict[str, Any]
    geometry_config: dict[str, float] | None

    @property
    def metric(self) -> Metric | None:
        """None until the first member has ended, unless the request named a metric."""
        return self.training.get("metric")

    @property
    def gene_ranges(self) -> Ranges:
        """Under a budget, the default ranges are added to `genes` once the first member has shown the defaults."""
        return ranges_for(self.genes, self.training) if self.method == "pbt" else as_ranges(self.genes)


# With only the keys that were sent.
PopulationResult = Annotated[EvolutionCompleted, PlainSerializer(lambda event: event.as_sent())]


class PopulationInfo(AgentEntry):
    population_id: str
    status: PopulationState
    reason: str | None
    generation: int
    best_run: str | None
    best_fitness: float | None
    from_run: str | None
    final_run: str | None
    created_at: datetime
    updated_at: datetime
    metric: Metric
    result: PopulationResult | None = Field(description="The payload of `evolution.completed`, once that was sent.")


class GeneEffect(BaseModel):
    gene: str
    correlation: float = Field(description="Of the gene with a member's rank among its siblings.")
    members: int
    is_clear: bool = Field(description="Whether chance alone would give such a correlation less than once in 20.")


class PopulationDetail(PopulationInfo):
    config: PopulationConfig
    members: list[Member] = Field(description="The members of the latest generation.")
    tokens: int | None = Field(description="That the completed members computed.")
    gene_effects: list[GeneEffect]
    schedule: dict[str, Any] | None = Field(description="A request for one run that trains as the best member did.")


class PopulationList(BaseModel):
    populations: list[PopulationInfo]
    count: int


class LineageMember(Member):
    generation: int


class Lineage(BaseModel):
    population_id: str
    members: list[LineageMember]
    count: int


LIST_AGENTS = Method[AgentsQuery, AgentList](CONTROLLER, "agents")
LIST_CHAMPIONS = Method[AgentsQuery, ChampionList](CONTROLLER, "champions")
LIST_DECISIONS = Method[AgentsQuery, DecisionList](CONTROLLER, "decisions")
LIST_FITNESS = Method[AgentsQuery, FitnessList](CONTROLLER, "fitness")
LIST_POPULATIONS = Method[AgentsQuery, PopulationList](CONTROLLER, "populations")

WATCH_AGENT = Method[WatchRequest, AgentInfo](CONTROLLER, "watch")
UNWATCH_AGENT = Method[AgentRef, AgentInfo](CONTROLLER, "unwatch")
REMOVE_AGENT = Method[AgentRef, AgentInfo](CONTROLLER, "remove")
ROLL_BACK = Method[RollbackRequest, AgentInfo](CONTROLLER, "rollback")

IMPROVE_AGENT = Method[ImproveRequest, AgentInfo](CONTROLLER, "improve")
STOP_IMPROVING = Method[AgentRef, AgentInfo](CONTROLLER, "stop_improving")
APPROVE_CANARY = Method[AgentRef, AgentInfo](CONTROLLER, "approve")
WITHDRAW_CANARY = Method[AgentRef, AgentInfo](CONTROLLER, "withdraw")

START_POPULATION = Method[EvolutionRequested, PopulationDetail](CONTROLLER, "evolve")
GET_POPULATION = Method[PopulationRef, PopulationDetail](CONTROLLER, "population")
GET_LINEAGE = Method[LineagePage, list[LineageMember]](CONTROLLER, "lineage")
CANCEL_POPULATION = Method[PopulationRef, PopulationInfo](CONTROLLER, "cancel")

# Replies with those of the runs whose files the controller may still use.
GET_NEEDED_RUNS = Method[RunIds, list[str]](CONTROLLER, "needed")
