"""Fitness reports, and the runs that they led to."""

from alembic import op
from sqlalchemy import JSON, Column, DateTime, Float

from evomesh.infra.storage.columns import Int64, Str

revision = "1"
down_revision = None


def upgrade() -> None:
    time = DateTime(timezone=True)
    agent = ["environment", "base_model"]
    op.create_table(
        "controller_fitness",
        Column("number", Int64, primary_key=True),
        *(Column(name, Str, nullable=False) for name in agent),
        Column("fitness", Float, nullable=False),
        Column("constellation_id", Str),
        Column("reported_at", time, nullable=False),
    )
    op.create_index("ix_controller_fitness_agent", "controller_fitness", [*agent, "reported_at"])
    op.create_table(
        "controller_launches",
        Column("number", Int64, primary_key=True),
        Column("run_id", Str, nullable=False, unique=True),
        *(Column(name, Str, nullable=False) for name in agent),
        *(Column(name, JSON, nullable=False) for name in ("request", "window")),
        Column("correlation_id", Str),
        Column("sent_at", time, nullable=False),
        Column("outcome", Str, index=True),
        Column("ended_at", time),
    )
    op.create_index("ix_controller_launches_agent", "controller_launches", agent)
