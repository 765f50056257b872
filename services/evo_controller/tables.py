from typing import Any

from sqlalchemy import JSON, Boolean, Column, Float, ForeignKey, Index, MetaData, Row, Table, Text

from evomesh.infra.storage.columns import Int64, Str, UtcTime
from evomesh.infra.storage.lease import Timers

Record = Row[*tuple[Any, ...]]

metadata = MetaData()


def _agent() -> Column[int]:
    return Column("agent", Int64, ForeignKey("controller_agents.number"), nullable=False, index=True)


agents = Table(
    "controller_agents",
    metadata,
    Column("number", Int64, primary_key=True),
    Column("environment", Str, nullable=False),
    Column("base_model", Str, nullable=False),  # "" for whichever suits the worker
    Column("training", JSON, nullable=False),  # its own settings for runs
    Column("target", Float),
    Column("every", Float),  # seconds between checks, while it is watched
    Column("next_check_at", UtcTime),
    Column("champion", Int64),  # a contest
    Column("judged_from", UtcTime),  # earlier reports are about the agent as it was
    Column("launched_at", UtcTime, nullable=False),  # or enrolled
    Column("rested_from", UtcTime),
    Column("fruitless", Int64, nullable=False),  # runs in a row that failed or gained nothing
    Column("reconsider_at", UtcTime, index=True),  # null while only news can lead to a run
    Column("repository", JSON),  # it lags behind `champion` while there are moves
    Index("ix_controller_agents_name", "environment", "base_model", unique=True),
)

# Changes of champion that the agent's repository has yet to follow, in their order.
moves = Table(
    "controller_moves",
    metadata,
    Column("number", Int64, primary_key=True),
    _agent(),
    Column("job", Str, nullable=False),  # the publisher's
    Column("contest", Int64),  # null for the base model
    Column("reason", Str, nullable=False),
    Column("not_before", UtcTime, nullable=False),
    Column("problem", Text),
)

fitness = Table(
    "controller_fitness",
    metadata,
    Column("number", Int64, primary_key=True),
    _agent(),
    Column("fitness", Float),  # a packet may have none, which is no 0
    Column("source", Str, nullable=False),
    Column("key", Str, unique=True),  # a packet's digest
    Column("reported_at", UtcTime, nullable=False),
    Index("ix_controller_fitness_time", "agent", "reported_at"),
)

constellations = Table(
    "controller_constellations",
    metadata,
    Column("agent", Int64, ForeignKey(agents.c.number), primary_key=True),
    Column("id", Str, primary_key=True),
    Column("run_id", Str, index=True),  # the run that trains or has trained on it; null while it is new
    Column("seen_at", UtcTime),  # first
)

decisions = Table(
    "controller_decisions",
    metadata,
    Column("number", Int64, primary_key=True),
    _agent(),
    Column("action", Str, nullable=False),
    Column("reason", Str, nullable=False),
    Column("explanation", Text, nullable=False),
    Column("numbers", JSON, nullable=False),
    Column("run_id", Str),
    Column("decided_at", UtcTime, nullable=False),
)

# Every run that the controller has asked for.
launches = Table(
    "controller_launches",
    metadata,
    Column("number", Int64, primary_key=True),
    _agent(),
    Column("run_id", Str, nullable=False, unique=True),
    Column("kind", Str, nullable=False),
    Column("request", JSON, nullable=False),
    Column("correlation_id", Str),
    Column("sent_at", UtcTime, nullable=False),
    Column("outcome", Str, index=True),  # null while the run is in flight
    Column("error", Text),
    Column("unwanted", Boolean, nullable=False),  # it is to be cancelled
    # Of a population's member.
    Column("population", Int64, index=True),
    Column("generation", Int64),
    Column("slot", Int64),
    Column("genes", JSON),
    Column("fitness", Float),
    Column("spare", Boolean, index=True),  # its checkpoint is to be released
)

# A completed run against the champion. Those that were won are the agent's champions.
contests = Table(
    "controller_contests",
    metadata,
    Column("number", Int64, primary_key=True),
    _agent(),
    Column("run_id", Str, nullable=False, unique=True),
    Column("recipe", JSON, nullable=False),
    Column("correlation_id", Str),
    Column("status", Str, nullable=False, index=True),  # pending, won, lost, void or rolled_back
    Column("incumbent", Int64),  # the contest of the champion that it was set against; null for the base model
    Column("defence", Str),  # the run that tests the incumbent, unless this run's own first test did
    Column("gate", JSON(none_as_null=True)),
    Column("decided_at", UtcTime),
)

populations = Table(
    "controller_populations",
    metadata,
    Column("number", Int64, primary_key=True),
    _agent(),
    Column("population_id", Str, nullable=False, unique=True),
    Column("request", JSON, nullable=False),  # as sent
    Column("config", JSON, nullable=False),
    Column("correlation_id", Str),
    Column("status", Str, nullable=False, index=True),
    Column("reason", Text),
    Column("from_run", Str),
    Column("generation", Int64, nullable=False),
    Column("best_run", Str),
    Column("best_fitness", Float),
    Column("improved_in", Int64, nullable=False),
    Column("final_run", Str),
    Column("result", JSON),
    Column("created_at", UtcTime, nullable=False),
    Column("updated_at", UtcTime, nullable=False),
)

# Other people's runs that are said to be completed, until the coordinator has been asked.
unverified_completions = Table(
    "controller_rumours",
    metadata,
    Column("number", Int64, primary_key=True),
    Column("run_id", Str, nullable=False),
)

_OF_AGENTS = "next_check_at", "judged_from", "launched_at", "rested_from", "reconsider_at"
TIMERS = Timers(
    due=(*(agents.c[name] for name in _OF_AGENTS), moves.c.not_before, launches.c.sent_at, fitness.c.reported_at)
)
