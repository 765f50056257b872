"""Deadlines, runs that fit no worker, runs whose files are gone, and indexes for long lists."""

from alembic import op
from sqlalchemy import Column, DateTime, Float, Text

from evomesh.infra.storage.columns import Int64, Str

revision = "6"
down_revision = "5"


def upgrade() -> None:
    clock = op.create_table(
        "coordinator_clock", Column("id", Int64, primary_key=True), Column("seconds", Float, nullable=False)
    )
    op.bulk_insert(clock, [{"id": 1, "seconds": 0}])
    for name, kind in (("due", Float), ("unfit", Text), ("unfit_since", DateTime(timezone=True)), ("files_left", Str)):
        op.add_column("coordinator_runs", Column(name, kind))
    op.create_index("ix_coordinator_runs_due", "coordinator_runs", ["due"])
    op.create_index("ix_coordinator_publications_repo_url", "coordinator_publications", ["repo_url"])
    op.create_index(
        "ix_coordinator_trajectories_publication", "coordinator_trajectories", ["publication", "number", "event_count"]
    )
