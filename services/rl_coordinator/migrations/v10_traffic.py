"""Recorded calls, their feedback, and the runs that learn from them."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, Float, ForeignKey, Text

from evomesh.infra.storage.columns import Int64, Str

revision = "10"
down_revision = "9"


def upgrade() -> None:
    time = DateTime(timezone=True)
    op.add_column("coordinator_runs", Column("awaits_feedback", Boolean))
    op.add_column("coordinator_runs", Column("feedback", JSON))
    op.create_table(
        "coordinator_calls",
        Column("number", Int64, primary_key=True),
        Column("id", Str, nullable=False, unique=True),
        Column("environment", Str, nullable=False),
        Column("episode", Str, nullable=False, index=True),
        Column("user", Str, index=True),
        Column("run_id", Str, nullable=False),
        Column("canary", Str),
        Column("to_challenger", Boolean, nullable=False),
        Column("reply", Str, nullable=False),
        Column("judged_at", time),
        Column("judge_tokens", Int64),
        Column("created_at", time, nullable=False),
        Column("expires_at", time, nullable=False, index=True),
        Column("trajectory", Text),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_coordinator_calls_age", "coordinator_calls", ["environment", "created_at"])
    op.create_index("ix_coordinator_calls_judged", "coordinator_calls", ["environment", "judged_at", "number"])
    op.create_table(
        "coordinator_call_counts",
        Column("environment", Str, primary_key=True),
        Column("run_id", Str, primary_key=True),
        Column("calls", Int64, nullable=False),
        Column("failed_calls", Int64, nullable=False),
        Column("last_call_at", time, nullable=False),
    )
    op.create_table(
        "coordinator_feedback",
        Column("number", Int64, primary_key=True),
        Column("target", Str, nullable=False),
        Column("source", Str, nullable=False, index=True),
        Column("is_judge", Boolean, nullable=False),
        Column("environment", Str),
        Column("value", Float),
        Column("corrected", Str),
        Column("reported_at", time, nullable=False),
        Column("received_at", time, nullable=False),
        Column("correction", JSON),
        Column("comment", Text),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "ix_coordinator_feedback_target", "coordinator_feedback", ["target", "source", "is_judge"], unique=True
    )
    op.create_index("ix_coordinator_feedback_environment", "coordinator_feedback", ["environment", "number"])
    op.create_table(
        "coordinator_learnt",
        Column("run", Int64, ForeignKey("coordinator_runs.number"), primary_key=True),
        Column("subject", Str, primary_key=True, index=True),
    )
