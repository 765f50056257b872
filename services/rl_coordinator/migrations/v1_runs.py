"""Runs, and their batches of episodes."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, ForeignKey, Text

from evomesh.infra.storage.columns import Int64, Str

revision = "1"
down_revision = None


def upgrade() -> None:
    time = DateTime(timezone=True)
    op.create_table(
        "coordinator_runs",
        Column("number", Int64, primary_key=True),
        *(Column(name, Str, nullable=False, unique=True) for name in ("id", "run_id")),
        Column("status", Str, nullable=False),
        *(Column(name, JSON, nullable=False) for name in ("request", "config", "warnings")),
        *(Column(name, Int64, nullable=False) for name in ("attempt", "setbacks", "step")),
        *(Column(name, time, nullable=False) for name in ("not_before", "created_at", "updated_at")),
        *(Column(name, time) for name in ("heard_at", "started_at", "completed_at")),
        *(Column(name, Str) for name in ("correlation_id", "last_event_id", "checkpoint", "earlier_checkpoint")),
        *(Column(name, Str) for name in ("claim_id", "worker", "device", "phase", "demonstrations", "revision")),
        Column("start_checkpoint", Str, index=True),
        *(Column(name, JSON) for name in ("setup", "metrics", "baseline", "result")),
        Column("error_message", Text),
        Column("untidy", Boolean, nullable=False, index=True),
        Column("unrecorded", Boolean, index=True),
    )
    op.create_index("ix_coordinator_runs_status", "coordinator_runs", ["status", "number"])
    op.create_table(
        "coordinator_batches",
        Column("run", Int64, ForeignKey("coordinator_runs.number"), primary_key=True),
        Column("step", Int64, primary_key=True),
        Column("kind", Str, primary_key=True),
        Column("key", Str, nullable=False),
        Column("episodes", Int64, nullable=False),
        Column("metrics", JSON, nullable=False),
        Column("catalogued", Boolean, nullable=False, index=True),
    )
