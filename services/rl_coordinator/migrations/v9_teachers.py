"""The run that is another run's teacher."""

from alembic import op
from sqlalchemy import Column

from evomesh.infra.storage.columns import Str

revision = "9"
down_revision = "8"


def upgrade() -> None:
    op.add_column("coordinator_runs", Column("teacher_run", Str))
