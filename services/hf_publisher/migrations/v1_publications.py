"""Jobs and publications."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, Integer, String, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "publisher_jobs",
        Column("number", Integer, primary_key=True),
        Column("run_id", String, nullable=False, index=True),
        Column("requested", Boolean, nullable=False),
        *(Column(name, String) for name in ("correlation_id", "parent_id")),
        Column("failures", Integer, nullable=False),
        Column("not_before", DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "publisher_publications",
        Column("run_id", String, primary_key=True),
        Column("status", String, nullable=False),
        Column("reason", Text),
        Column("event", JSON),
        Column("decided_at", DateTime(timezone=True), nullable=False),
    )
