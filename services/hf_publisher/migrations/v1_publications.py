"""Jobs, which are also the record of publications."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, Integer, String, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "publisher_jobs",
        Column("number", Integer, primary_key=True),
        Column("id", String, nullable=False, unique=True),
        Column("run_id", String, index=True),
        *(Column(name, Boolean, nullable=False) for name in ("requested", "own_run")),
        Column("request", JSON, nullable=False),
        *(Column(name, String) for name in ("correlation_id", "parent_id", "destination")),
        Column("status", String, nullable=False, index=True),
        Column("reason", Text),
        Column("failures", Integer, nullable=False),
        Column("result", JSON),
        *(Column(name, DateTime(timezone=True), nullable=False) for name in ("not_before", "created_at")),
    )
