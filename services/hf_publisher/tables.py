from sqlalchemy import JSON, Boolean, Column, Integer, MetaData, String, Table, Text

from evomesh.storage.database import UtcTime

metadata = MetaData()

# One for each event, not for each run: a false `train.completed` must not stand in for the true one.
jobs = Table(
    "publisher_jobs",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("run_id", String, nullable=False, index=True),
    Column("requested", Boolean, nullable=False),  # by `publish.requested`, whose sender expects an answer
    Column("correlation_id", String),
    Column("parent_id", String),
    Column("failures", Integer, nullable=False),
    Column("not_before", UtcTime, nullable=False),
)

publications = Table(
    "publisher_publications",
    metadata,
    Column("run_id", String, primary_key=True),
    Column("status", String, nullable=False),  # published or failed
    Column("reason", Text),
    Column("event", JSON),  # the payload of model.published
    Column("decided_at", UtcTime, nullable=False),
)
