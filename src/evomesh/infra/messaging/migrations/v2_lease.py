"""The lease that says which copy of a service is active."""

from alembic import context, op
from sqlalchemy import Column, DateTime

from evomesh.infra.storage.columns import Int64, Str

revision = "2"
down_revision = "1"


def upgrade() -> None:
    lease = op.create_table(
        f"{context.config.attributes['prefix']}_lease",
        Column("id", Int64, primary_key=True),
        Column("holder", Str),
        Column("renewals", Int64, nullable=False),
        Column("renewed_at", DateTime(timezone=True)),
    )
    op.bulk_insert(lease, [{"id": 1, "renewals": 0}])
