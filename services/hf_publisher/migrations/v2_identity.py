"""An id for this mesh, by which it recognises its own repositories."""

from uuid import uuid4

from alembic import op
from sqlalchemy import Column

from evomesh.infra.storage.columns import Str

revision = "2"
down_revision = "1"


def upgrade() -> None:
    identity = op.create_table("publisher_identity", Column("mesh", Str, primary_key=True))
    op.bulk_insert(identity, [{"mesh": str(uuid4())}])
