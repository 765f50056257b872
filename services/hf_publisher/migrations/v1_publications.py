"""Jobs, which are also the record of publications."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, DateTime, Text

from evomesh.infra.storage.columns import Int64, Str

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "publisher_jobs",
        Column("number", Int64, primary_key=True),
        Column("id", Str, nullable=False, unique=True),
        Column("run_id", Str, index=True),
        *(Column(name, Boolean, nullable=False) for name in ("requested", "own_run")),
        Column("request", JSON, nullable=False),
        *(Column(name, Str) for name in ("correlation_id", "parent_id", "destination")),
        Column("status", Str, nullable=False, index=True),
        Column("reason", Text),
        Column("failures", Int64, nullable=False),
        Column("result", JSON),
        *(Column(name, DateTime(timezone=True), nullable=False) for name in ("not_before", "created_at")),
    )
