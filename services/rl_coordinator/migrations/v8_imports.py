"""The shards of an import, so that an import is accepted whole or not at all."""

from alembic import op
from sqlalchemy import Column

from evomesh.infra.storage.columns import Str

revision = "8"
down_revision = "7"


def upgrade() -> None:
    op.create_table("coordinator_imported_shards", Column("key", Str, primary_key=True))
