"""What a population's members computed, and with which settings."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("controller_launches", Column("result", JSON))
