"""Rollouts of outside agents, and what a run waits for."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, ForeignKey, Text

from evomesh.infra.storage.columns import Int64, Str

revision = "5"
down_revision = "4"


def upgrade() -> None:
    time = DateTime(timezone=True)
    op.add_column("coordinator_task_sets", Column("agent", JSON))
    for column in (Column("agents", JSON), Column("awaited", Str), Column("awaited_since", time)):
        op.add_column("coordinator_runs", column)
    op.create_table(
        "coordinator_resources", Column("version", Str, primary_key=True), Column("content", JSON, nullable=False)
    )
    op.create_table(
        "coordinator_rollouts",
        Column("number", Int64, primary_key=True),
        Column("id", Str, nullable=False, unique=True),
        *(Column(name, Str, nullable=False) for name in ("run_id", "address", "agent", "task_id", "resources")),
        *(Column(name, JSON, nullable=False) for name in ("task", "terms")),
        *(Column(name, Int64, nullable=False) for name in ("run_attempt", "attempt", "setbacks")),
        Column("status", Str, nullable=False, index=True),
        *(Column(name, time, nullable=False) for name in ("not_before", "created_at")),
        Column("offered", Boolean, nullable=False),
        Column("uncollected", Boolean, nullable=False, index=True),
        Column("ended_at", time),
    )
    op.create_index("ix_coordinator_rollouts_run", "coordinator_rollouts", ["run_id", "number"])
    op.create_table(
        "coordinator_rollout_attempts",
        Column("rollout", Int64, ForeignKey("coordinator_rollouts.number"), primary_key=True),
        Column("number", Int64, primary_key=True),
        *(Column(name, Str, nullable=False) for name in ("status", "runner", "key", "resources")),
        Column("delivered", JSON, nullable=False),
        Column("spans", Int64, nullable=False),
        Column("refusal", JSON),
        Column("result", JSON),
        Column("error", Text),
        Column("started_at", time, nullable=False),
        Column("ended_at", time),
    )
    op.create_table(
        "coordinator_spans",
        Column("rollout", Int64, ForeignKey("coordinator_rollouts.number"), primary_key=True),
        Column("attempt", Int64, primary_key=True),
        Column("id", Str, primary_key=True),
        Column("position", Int64, nullable=False),
        Column("body", Text, nullable=False),
    )
