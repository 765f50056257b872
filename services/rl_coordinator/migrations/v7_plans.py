"""A run's plan, the settings that were given to it, and the breakdown of its test."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "7"
down_revision = "6"


def upgrade() -> None:
    for name in ("given", "plan", "breakdown"):
        op.add_column("coordinator_runs", Column(name, JSON(none_as_null=True)))
