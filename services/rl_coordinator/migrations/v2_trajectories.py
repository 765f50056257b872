"""The catalogue of trajectories, and their publications."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, Float, ForeignKey

from evomesh.infra.storage.columns import Int64, Str

revision = "2"
down_revision = "1"


def upgrade() -> None:
    time = DateTime(timezone=True)
    op.create_table(
        "coordinator_publications",
        Column("number", Int64, primary_key=True),
        Column("id", Str, nullable=False, unique=True),
        *(Column(name, Str) for name in ("dataset_id", "repo_url")),
        *(Column(name, JSON, nullable=False) for name in ("facts", "borrowed")),
        Column("unrecorded", Boolean, index=True),
        Column("created_at", time, nullable=False),
    )
    op.create_table(
        "coordinator_trajectories",
        Column("number", Int64, primary_key=True),
        Column("id", Str, nullable=False, unique=True),
        Column("session_id", Str, nullable=False, index=True),
        *(Column(name, Str, index=True) for name in ("run_id", "shard")),
        *(Column(name, Str) for name in ("environment", "task_type")),
        *(Column(name, Str, nullable=False) for name in ("split", "prompt", "siblings")),
        Column("reward", Float),
        Column("success", Boolean),
        Column("usable", Boolean, nullable=False),
        Column("position", Int64),
        *(Column(name, Int64, nullable=False) for name in ("size", "event_count")),
        Column("publication", Int64, ForeignKey("coordinator_publications.number")),
        Column("unrecorded", Boolean, index=True),
        *(Column(name, time, nullable=False) for name in ("created_at", "updated_at")),
    )
    op.create_index("ix_coordinator_trajectories_prompt", "coordinator_trajectories", ["prompt", "split"])
    op.create_index("ix_coordinator_trajectories_siblings", "coordinator_trajectories", ["siblings", "reward"])
    op.create_table(
        "coordinator_session_events",
        Column("number", Int64, primary_key=True),
        Column("trajectory", Int64, ForeignKey("coordinator_trajectories.number"), nullable=False, index=True),
        Column("key", Str, nullable=False),
        Column("event", JSON, nullable=False),
    )
