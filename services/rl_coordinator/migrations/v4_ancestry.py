"""Runs that resume another run's checkpoint."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("coordinator_runs", Column("ancestry", JSON))
    for column in ("checkpoint", "earlier_checkpoint"):
        op.create_index(f"ix_coordinator_runs_{column}", "coordinator_runs", [column])
