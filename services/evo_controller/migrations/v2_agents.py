"""Agents, with their fitness, decisions, runs, champions and populations."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, Float, ForeignKey, Text

from evomesh.infra.storage.columns import Int64, Str

revision = "2"
down_revision = "1"


def upgrade() -> None:
    time = DateTime(timezone=True)

    op.rename_table("controller_fitness", "controller_reports")
    op.drop_index("ix_controller_fitness_agent")
    op.drop_table("controller_launches")  # their runs continue, and compete like any user's runs

    def create_agent_table(name: str, *columns: Column[Any]) -> None:
        agent = Column("agent", Int64, ForeignKey("controller_agents.number"), nullable=False, index=True)
        op.create_table(f"controller_{name}", Column("number", Int64, primary_key=True), agent, *columns)

    op.create_table(
        "controller_agents",
        Column("number", Int64, primary_key=True),
        *(Column(name, Str, nullable=False) for name in ("environment", "base_model")),
        Column("training", JSON, nullable=False),
        *(Column(name, Float) for name in ("target", "every")),
        *(Column(name, time) for name in ("next_check_at", "judged_from", "rested_from", "move_not_before")),
        Column("champion", Int64),
        Column("launched_at", time, nullable=False),
        Column("fruitless", Int64, nullable=False),
        *(Column(name, Str) for name in ("move", "move_reason")),
        Column("move_problem", Text),
        Column("repository", JSON),
    )
    op.create_index("ix_controller_agents_name", "controller_agents", ["environment", "base_model"], unique=True)
    create_agent_table(
        "fitness",
        Column("fitness", Float),
        Column("source", Str, nullable=False),
        Column("key", Str, unique=True),
        Column("reported_at", time, nullable=False),
    )
    op.create_index("ix_controller_fitness_time", "controller_fitness", ["agent", "reported_at"])
    op.create_table(
        "controller_constellations",
        Column("agent", Int64, ForeignKey("controller_agents.number"), primary_key=True),
        Column("id", Str, primary_key=True),
        Column("run_id", Str, index=True),
    )
    create_agent_table(
        "decisions",
        *(Column(name, Str, nullable=False) for name in ("action", "reason")),
        Column("explanation", Text, nullable=False),
        Column("numbers", JSON, nullable=False),
        Column("run_id", Str),
        Column("decided_at", time, nullable=False),
    )
    create_agent_table(
        "launches",
        Column("run_id", Str, nullable=False, unique=True),
        Column("kind", Str, nullable=False),
        Column("request", JSON, nullable=False),
        Column("correlation_id", Str),
        Column("sent_at", time, nullable=False),
        Column("outcome", Str, index=True),
        Column("error", Text),
        Column("unwanted", Boolean, nullable=False),
        Column("population", Int64, index=True),
        *(Column(name, Int64) for name in ("generation", "slot")),
        Column("genes", JSON),
        Column("fitness", Float),
        Column("spare", Boolean, index=True),
    )
    create_agent_table(
        "contests",
        Column("run_id", Str, nullable=False, unique=True),
        Column("recipe", JSON, nullable=False),
        Column("status", Str, nullable=False, index=True),
        Column("incumbent", Int64),
        *(Column(name, Str) for name in ("correlation_id", "defence")),
        Column("gate", JSON),
        Column("decided_at", time),
    )
    create_agent_table(
        "populations",
        Column("population_id", Str, nullable=False, unique=True),
        *(Column(name, JSON, nullable=False) for name in ("request", "config")),
        Column("status", Str, nullable=False, index=True),
        Column("reason", Text),
        *(Column(name, Str) for name in ("correlation_id", "from_run", "best_run", "final_run")),
        *(Column(name, Int64, nullable=False) for name in ("generation", "improved_in")),
        Column("best_fitness", Float),
        Column("result", JSON),
        *(Column(name, time, nullable=False) for name in ("created_at", "updated_at")),
    )
    op.create_table(
        "controller_rumours", Column("number", Int64, primary_key=True), Column("run_id", Str, nullable=False)
    )
    op.execute(
        "INSERT INTO controller_agents (environment, base_model, training, launched_at, fruitless) "
        "SELECT environment, base_model, '{}', MAX(reported_at), 0 FROM controller_reports GROUP BY 1, 2"
    )
    op.execute(
        "INSERT INTO controller_fitness (agent, fitness, source, reported_at) "
        "SELECT agent.number, fitness, 'report', reported_at FROM controller_reports report "
        "JOIN controller_agents agent USING (environment, base_model) ORDER BY report.number"
    )
    op.drop_table("controller_reports")
