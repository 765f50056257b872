"""Agents that improve from their traffic, and canaries."""

from alembic import op
from sqlalchemy import JSON, Column, DateTime

from evomesh.infra.storage.columns import Int64

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("controller_agents", Column("improvement", JSON))
    op.add_column("controller_agents", Column("improvement_status", JSON))
    op.add_column("controller_agents", Column("feedback_mark", Int64))
    op.add_column("controller_agents", Column("fitness_mark", Int64))
    op.add_column("controller_launches", Column("feedback_mark", Int64))
    op.add_column("controller_contests", Column("canary", JSON))
    op.add_column("controller_contests", Column("canary_since", DateTime(timezone=True)))
