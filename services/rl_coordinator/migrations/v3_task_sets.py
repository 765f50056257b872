"""Uploaded tasks, and the versions of them that a run uses."""

from alembic import op
from sqlalchemy import JSON, Column, DateTime

from evomesh.infra.storage.columns import Int64, Str

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "coordinator_task_sets",
        Column("name", Str, primary_key=True),
        *(Column(name, Str, nullable=False) for name in ("key", "scorer")),
        Column("sizes", JSON, nullable=False),
        Column("documents", Int64, nullable=False),
        Column("updated_at", DateTime(timezone=True), nullable=False),
    )
    op.add_column("coordinator_runs", Column("task_sets", JSON))
