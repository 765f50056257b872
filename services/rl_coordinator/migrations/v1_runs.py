"""Runs, and their batches of episodes."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, ForeignKey, Integer, String, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    time = DateTime(timezone=True)
    op.create_table(
        "coordinator_runs",
        Column("number", Integer, primary_key=True),
        *(Column(name, String, nullable=False, unique=True) for name in ("id", "run_id")),
        Column("status", String, nullable=False),
        *(Column(name, JSON, nullable=False) for name in ("request", "config", "warnings")),
        *(Column(name, Integer, nullable=False) for name in ("attempt", "setbacks", "step")),
        *(Column(name, time, nullable=False) for name in ("not_before", "created_at", "updated_at")),
        *(Column(name, time) for name in ("heard_at", "started_at", "completed_at")),
        *(Column(name, String) for name in ("correlation_id", "last_event_id", "checkpoint", "earlier_checkpoint")),
        *(Column(name, String) for name in ("claim_id", "worker", "device", "phase", "demonstrations", "revision")),
        Column("start_checkpoint", String, index=True),
        *(Column(name, JSON) for name in ("setup", "metrics", "baseline", "result")),
        Column("error_message", Text),
        Column("untidy", Boolean, nullable=False, index=True),
        Column("unrecorded", Boolean, index=True),
    )
    op.create_index("ix_coordinator_runs_status", "coordinator_runs", ["status", "number"])
    op.create_table(
        "coordinator_batches",
        Column("run", Integer, ForeignKey("coordinator_runs.number"), primary_key=True),
        Column("step", Integer, primary_key=True),
        Column("kind", String, primary_key=True),
        Column("key", String, nullable=False),
        Column("episodes", Integer, nullable=False),
        Column("metrics", JSON, nullable=False),
        Column("catalogued", Boolean, nullable=False, index=True),
    )
