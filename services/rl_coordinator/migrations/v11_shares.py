"""The chance that a call's episode had of going to the canary."""

from alembic import op
from sqlalchemy import Column, Float

revision = "11"
down_revision = "10"


def upgrade() -> None:
    op.add_column("coordinator_calls", Column("canary_share", Float))
