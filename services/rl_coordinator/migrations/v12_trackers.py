"""The runs that a tracker has yet to get in full, and when each batch was stored."""

from alembic import op
from sqlalchemy import Column, ForeignKey

from evomesh.infra.storage.columns import Int64, Str, UtcTime

revision = "12"
down_revision = "11"


def upgrade() -> None:
    op.add_column("coordinator_batches", Column("stored_at", UtcTime))
    op.create_table(
        "coordinator_tracked_runs",
        Column("tracker", Str, primary_key=True),
        Column("run", Int64, ForeignKey("coordinator_runs.number"), primary_key=True),
    )
