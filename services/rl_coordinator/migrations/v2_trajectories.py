"""The catalogue of trajectories, and their publications."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, Float, ForeignKey, Integer, String

revision = "2"
down_revision = "1"


def upgrade() -> None:
    time = DateTime(timezone=True)
    op.create_table(
        "coordinator_publications",
        Column("number", Integer, primary_key=True),
        Column("id", String, nullable=False, unique=True),
        *(Column(name, String) for name in ("dataset_id", "repo_url")),
        *(Column(name, JSON, nullable=False) for name in ("facts", "borrowed")),
        Column("unrecorded", Boolean, index=True),
        Column("created_at", time, nullable=False),
    )
    op.create_table(
        "coordinator_trajectories",
        Column("number", Integer, primary_key=True),
        Column("id", String, nullable=False, unique=True),
        Column("session_id", String, nullable=False, index=True),
        *(Column(name, String, index=True) for name in ("run_id", "shard")),
        *(Column(name, String) for name in ("environment", "task_type")),
        *(Column(name, String, nullable=False) for name in ("split", "prompt", "siblings")),
        Column("reward", Float),
        Column("success", Boolean),
        Column("usable", Boolean, nullable=False),
        Column("position", Integer),
        *(Column(name, Integer, nullable=False) for name in ("size", "event_count")),
        Column("publication", Integer, ForeignKey("coordinator_publications.number")),
        Column("unrecorded", Boolean, index=True),
        *(Column(name, time, nullable=False) for name in ("created_at", "updated_at")),
    )
    op.create_index("ix_coordinator_trajectories_prompt", "coordinator_trajectories", ["prompt", "split"])
    op.create_index("ix_coordinator_trajectories_siblings", "coordinator_trajectories", ["siblings", "reward"])
    op.create_table(
        "coordinator_session_events",
        Column("number", Integer, primary_key=True),
        Column("trajectory", Integer, ForeignKey("coordinator_trajectories.number"), nullable=False, index=True),
        Column("key", String, nullable=False),
        Column("event", JSON, nullable=False),
    )
