"""The inbox, the outbox, rejected messages and consumed subjects."""

from alembic import context, op
from sqlalchemy import Column, DateTime, Integer, LargeBinary, String, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    prefix = context.config.attributes["prefix"]
    time = DateTime(timezone=True)
    op.create_table(
        f"{prefix}_inbox",
        Column("key", String, primary_key=True),
        Column("seen_at", time, nullable=False, index=True),
    )
    op.create_table(
        f"{prefix}_outbox",
        Column("number", Integer, primary_key=True),
        Column("id", String, nullable=False, index=True),
        Column("subject", String, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("created_at", time, nullable=False, index=True),
        Column("sent_to", String, index=True),
    )
    op.create_table(
        f"{prefix}_rejected",
        Column("id", String, primary_key=True),
        Column("subject", Text, nullable=False),
        Column("reason", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("rejected_at", time, nullable=False, index=True),
        Column("replayed_as", String),
    )
    op.create_table(
        f"{prefix}_subjects",
        Column("subject", String, primary_key=True),
        Column("consumed_since", time, nullable=False),
    )
