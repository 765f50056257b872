"""The inbox, the outbox, rejected messages and consumed subjects."""

from alembic import context, op
from sqlalchemy import Column, DateTime, LargeBinary, Text

from evomesh.infra.storage.columns import Int64, Str

revision = "1"
down_revision = None


def upgrade() -> None:
    prefix = context.config.attributes["prefix"]
    time = DateTime(timezone=True)
    op.create_table(
        f"{prefix}_inbox",
        Column("key", Str, primary_key=True),
        Column("seen_at", time, nullable=False, index=True),
    )
    op.create_table(
        f"{prefix}_outbox",
        Column("number", Int64, primary_key=True),
        Column("id", Str, nullable=False, index=True),
        Column("subject", Str, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("created_at", time, nullable=False, index=True),
        Column("sent_to", Str, index=True),
    )
    op.create_table(
        f"{prefix}_rejected",
        Column("id", Str, primary_key=True),
        Column("subject", Text, nullable=False),
        Column("reason", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("rejected_at", time, nullable=False, index=True),
        Column("replayed_as", Str),
    )
    op.create_table(
        f"{prefix}_subjects",
        Column("subject", Str, primary_key=True),
        Column("consumed_since", time, nullable=False),
    )
