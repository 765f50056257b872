from typing import Any

from sqlalchemy import JSON, Boolean, Column, ForeignKey, Index, Integer, MetaData, Row, String, Table, Text

from evomesh.storage.database import UtcTime

Run = Row[*tuple[Any, ...]]

metadata = MetaData()

runs = Table(
    "coordinator_runs",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("run_id", String, nullable=False, unique=True),
    Column("status", String, nullable=False),
    Column("request", JSON, nullable=False),  # as sent, to tell a repeat from a conflict
    Column("config", JSON, nullable=False),  # with the defaults filled in
    Column("warnings", JSON, nullable=False),
    Column("correlation_id", String),
    Column("last_event_id", String),
    # What it takes from other runs.
    Column("start_checkpoint", String, index=True),
    Column("demonstrations", String),
    Column("revision", String),
    # The current attempt. It holds the run while `worker` is set.
    Column("attempt", Integer, nullable=False),
    Column("claim_id", String),
    Column("worker", String),
    Column("device", String),
    Column("phase", String),
    Column("heard_at", UtcTime),
    Column("setbacks", Integer, nullable=False),  # attempts lost since the last progress
    Column("not_before", UtcTime, nullable=False),
    # What has been recorded.
    Column("setup", JSON),
    Column("step", Integer, nullable=False),
    Column("checkpoint", String),
    Column("earlier_checkpoint", String),  # the latest may hold weights that have diverged, which shows a step later
    Column("metrics", JSON),
    Column("baseline", JSON),
    Column("result", JSON),
    Column("error_message", Text),
    Column("untidy", Boolean, nullable=False, index=True),  # it may have files that nothing needs
    Column("created_at", UtcTime, nullable=False),
    Column("updated_at", UtcTime, nullable=False),
    Column("started_at", UtcTime),
    Column("completed_at", UtcTime),
    Index("ix_coordinator_runs_status", "status", "number"),
)

batches = Table(
    "coordinator_batches",
    metadata,
    Column("run", Integer, ForeignKey(runs.c.number), primary_key=True),
    Column("step", Integer, primary_key=True),
    Column("kind", String, primary_key=True),
    Column("key", String, nullable=False),
    Column("episodes", Integer, nullable=False),
    Column("metrics", JSON, nullable=False),
)
