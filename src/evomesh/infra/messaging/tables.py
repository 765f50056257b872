"""The tables that every service has, under its own prefix."""

from sqlalchemy import Column, LargeBinary, MetaData, Table, Text

from evomesh.infra.storage.columns import Int64, Str, UtcTime


class MailboxTables:
    def __init__(self, prefix: str) -> None:
        self.metadata = MetaData()
        self.inbox = Table(
            f"{prefix}_inbox",
            self.metadata,
            Column("key", Str, primary_key=True),
            Column("seen_at", UtcTime, nullable=False, index=True),
        )
        self.outbox = Table(
            f"{prefix}_outbox",
            self.metadata,
            Column("number", Int64, primary_key=True),
            Column("id", Str, nullable=False, index=True),
            Column("subject", Str, nullable=False),
            Column("body", LargeBinary, nullable=False),
            Column("created_at", UtcTime, nullable=False, index=True),
            Column("sent_to", Str, index=True),  # a stream's identity; null until it has acknowledged
        )
        self.rejected = Table(
            f"{prefix}_rejected",
            self.metadata,
            Column("id", Str, primary_key=True),
            Column("subject", Text, nullable=False),
            Column("reason", Text, nullable=False),
            Column("body", LargeBinary, nullable=False),
            Column("rejected_at", UtcTime, nullable=False, index=True),
            Column("replayed_as", Str),
        )
        self.subjects = Table(
            f"{prefix}_subjects",
            self.metadata,
            Column("subject", Str, primary_key=True),
            Column("consumed_since", UtcTime, nullable=False),
        )
        self.lease = Table(  # one row
            f"{prefix}_lease",
            self.metadata,
            Column("id", Int64, primary_key=True),
            Column("holder", Str),
            Column("renewals", Int64, nullable=False),
            Column("renewed_at", UtcTime),
        )
