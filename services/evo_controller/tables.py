"""The controller's tables. Each class is the type of a table's rows, and queries use the `Table`s at the end."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, WrapValidator
from sqlalchemy import JSON, Float, ForeignKey, Index, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from evomesh.contracts.controller import Action, FitnessSource, PopulationConfig
from evomesh.contracts.events.evolution import PopulationState
from evomesh.contracts.events.genes import Genes
from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.publications import ChampionRepository
from evomesh.contracts.runs import RunState
from evomesh.contracts.traffic import CanaryInfo, Improvement, ImprovementStatus
from evomesh.core.run_config import RunConfig
from evomesh.infra.storage.columns import Int64, ModelJson, Str, UtcTime
from evomesh.infra.storage.lease import Timers
from evomesh.infra.storage.rows import table_of

# A `defence` tests the champion on a challenger's tasks, and a `final` tests a population's winner.
LaunchKind = Literal["retrain", "check", "defence", "member", "final"]
ContestStatus = Literal["pending", "canary", "won", "lost", "void", "withdrawn", "rolled_back"]
OPEN_CONTESTS: tuple[ContestStatus, ...] = ("pending", "canary")
MoveReason = Literal["promoted", "rolled_back", "republished"]


class ChallengerConfig(RunConfig):
    """A challenger's run config, with the other facts about its run that a contest needs."""

    base_model: str | None = None
    geometry_config: dict[str, Any] | None = None
    descends_from: list[str] = []  # noqa: RUF012

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "ChallengerConfig":
        """Not validated, since the run is over. Settings that an earlier version lacked get their defaults."""
        return cls.model_construct(**stored)


class MemberResult(BaseModel):
    """Of the completed run of a population's member."""

    settings: dict[str, Any]  # its model, and those that a plan derives or a stage can change
    steps: int
    tokens: int
    training_tokens: int  # the others are its validation's
    last_step_tokens: int
    standard_error: float  # of its score
    solution_loss: float | None
    mean_reward: float


_StoredConfig = Annotated[ChallengerConfig, WrapValidator(lambda stored, _: ChallengerConfig.load(stored))]


class Base(DeclarativeBase):
    type_annotation_map = {int: Int64, float: Float, str: Str, datetime: UtcTime, dict[str, Any]: JSON}  # noqa: RUF012


class AgentOwned(Base):
    """A row that belongs to an agent."""

    __abstract__ = True

    number: Mapped[int] = mapped_column(primary_key=True)
    agent: Mapped[int] = mapped_column(ForeignKey("controller_agents.number"), index=True)


class Agent(Base):
    """An environment and a base model."""

    __tablename__ = "controller_agents"
    __table_args__ = (Index("ix_controller_agents_name", "environment", "base_model", unique=True),)

    number: Mapped[int] = mapped_column(primary_key=True)
    environment: Mapped[str]
    base_model: Mapped[str]  # "" for whichever suits the worker
    training: Mapped[dict[str, Any]]  # the run settings that the user gave for this agent
    target: Mapped[float | None]
    every: Mapped[float | None]  # seconds between checks, while the agent is watched
    next_check_at: Mapped[datetime | None]
    champion: Mapped[int | None]  # the contest that the champion won
    judged_from: Mapped[datetime | None]  # earlier fitness reports are about an earlier model
    launched_at: Mapped[datetime]  # of the latest run, or else when the agent was enrolled
    cooldown_from: Mapped[datetime | None] = mapped_column("rested_from", key="cooldown_from")
    fruitless: Mapped[int]  # runs in a row that failed or gained nothing
    reconsider_at: Mapped[datetime | None] = mapped_column(index=True)  # null if only a report can trigger a run
    # It lags behind `champion` while the agent has moves.
    repository: Mapped[ChampionRepository | None] = mapped_column(ModelJson(ChampionRepository, none_as_null=True))

    # Null unless its calls are recorded.
    improvement: Mapped[Improvement | None] = mapped_column(ModelJson(Improvement, none_as_null=True))
    improvement_status: Mapped[ImprovementStatus | None] = mapped_column(
        ModelJson(ImprovementStatus, none_as_null=True)
    )
    feedback_mark: Mapped[int | None]  # the number of the newest feedback when its last completed run on feedback began
    fitness_mark: Mapped[int | None]  # and when its live score was last stored as a fitness


class Move(AgentOwned):
    """A change of champion that the agent's repository has yet to follow."""

    __tablename__ = "controller_moves"

    job: Mapped[str]  # the publisher's
    contest: Mapped[int | None]  # null for the base model
    reason: Mapped[MoveReason] = mapped_column(Str)
    not_before: Mapped[datetime]
    problem: Mapped[str | None] = mapped_column(Text)


class Fitness(AgentOwned):
    __tablename__ = "controller_fitness"
    __table_args__ = (Index("ix_controller_fitness_time", "agent", "reported_at"),)

    fitness: Mapped[float | None]  # a packet may have none, which is not the same as 0
    source: Mapped[FitnessSource] = mapped_column(Str)
    key: Mapped[str | None] = mapped_column(unique=True)  # a packet's digest
    reported_at: Mapped[datetime]


class Constellation(Base):
    """A cluster of content that an agent has met."""

    __tablename__ = "controller_constellations"

    agent: Mapped[int] = mapped_column(ForeignKey("controller_agents.number"), primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str | None] = mapped_column(index=True)  # the run that trains on it; null while it is new
    seen_at: Mapped[datetime | None]  # for the first time


class StoredDecision(AgentOwned):
    __tablename__ = "controller_decisions"

    action: Mapped[Action] = mapped_column(Str)
    reason: Mapped[str]
    explanation: Mapped[str] = mapped_column(Text)
    numbers: Mapped[dict[str, Any]]
    run_id: Mapped[str | None]
    decided_at: Mapped[datetime]


class Launch(AgentOwned):
    """A run that the controller has requested."""

    __tablename__ = "controller_launches"

    run_id: Mapped[str] = mapped_column(unique=True)
    kind: Mapped[LaunchKind] = mapped_column(Str)
    request: Mapped[dict[str, Any]]  # the payload of `train.requested`
    correlation_id: Mapped[str | None]
    sent_at: Mapped[datetime]
    outcome: Mapped[RunState | None] = mapped_column(Str, index=True)  # null while the run is in flight
    error: Mapped[str | None] = mapped_column(Text)
    to_cancel: Mapped[bool] = mapped_column("unwanted", key="to_cancel")
    # The rest is for a population's runs.
    population: Mapped[int | None] = mapped_column(index=True)
    generation: Mapped[int | None]
    slot: Mapped[int | None]
    genes: Mapped[Genes | None] = mapped_column(JSON)
    fitness: Mapped[float | None]
    result: Mapped[MemberResult | None] = mapped_column(ModelJson(MemberResult, none_as_null=True))
    # Null while its checkpoint is needed, then true, and false once the coordinator has released the checkpoint.
    to_release: Mapped[bool | None] = mapped_column("spare", key="to_release", index=True)

    feedback_mark: Mapped[int | None]  # the agent's, once this run on feedback has completed


class Contest(AgentOwned):
    """A completed run that challenges the champion. The contests that were won are the agent's champions."""

    __tablename__ = "controller_contests"

    run_id: Mapped[str] = mapped_column(unique=True)
    config: Mapped[ChallengerConfig] = mapped_column("recipe", ModelJson(_StoredConfig), key="config")
    correlation_id: Mapped[str | None]
    status: Mapped[ContestStatus] = mapped_column(Str, index=True)
    incumbent: Mapped[int | None]  # the contest of the champion that it challenges; null for the base model
    # The run that tests the incumbent, unless the challenger's own baseline test did that.
    incumbent_test: Mapped[str | None] = mapped_column("defence", key="incumbent_test")
    gate: Mapped[Gate | None] = mapped_column(ModelJson(Gate, none_as_null=True))
    canary: Mapped[CanaryInfo | None] = mapped_column(ModelJson(CanaryInfo, none_as_null=True))
    canary_since: Mapped[datetime | None]  # null once it has ended
    decided_at: Mapped[datetime | None]


class Population(AgentOwned):
    __tablename__ = "controller_populations"

    population_id: Mapped[str] = mapped_column(unique=True)
    request: Mapped[dict[str, Any]]  # only the fields that were sent
    config: Mapped[PopulationConfig] = mapped_column(ModelJson(PopulationConfig))
    correlation_id: Mapped[str | None]
    status: Mapped[PopulationState] = mapped_column(Str, index=True)
    reason: Mapped[str | None] = mapped_column(Text)
    from_run: Mapped[str | None]
    generation: Mapped[int]
    best_run: Mapped[str | None]
    best_fitness: Mapped[float | None]
    improved_in: Mapped[int]  # the last generation that raised `best_fitness`
    final_run: Mapped[str | None]
    result: Mapped[dict[str, Any] | None]  # the winner's test scores, and later the payload of `evolution.completed`
    created_at: Mapped[datetime]
    updated_at: Mapped[datetime]


class UnverifiedCompletion(Base):
    """Someone else's run that an event says is completed, until the coordinator has been asked."""

    __tablename__ = "controller_rumours"

    number: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[str]


metadata = Base.metadata
agents = table_of(Agent)
moves = table_of(Move)
fitness = table_of(Fitness)
constellations = table_of(Constellation)
decisions = table_of(StoredDecision)
launches = table_of(Launch)
contests = table_of(Contest)
populations = table_of(Population)
unverified_completions = table_of(UnverifiedCompletion)

TIMERS = Timers(
    due=(
        agents.c.next_check_at,
        agents.c.judged_from,
        agents.c.launched_at,
        agents.c.cooldown_from,
        agents.c.reconsider_at,
        moves.c.not_before,
        launches.c.sent_at,
        fitness.c.reported_at,
        contests.c.canary_since,
    )
)
