from typing import Any

from sqlalchemy import JSON, Boolean, Column, MetaData, Row, Table, Text

from evomesh.infra.storage.columns import Int64, Str, UtcTime

Job = Row[*tuple[Any, ...]]

metadata = MetaData()

# One for each event, not for each run: a false `train.completed` must not stand in for the true one.
jobs = Table(
    "publisher_jobs",
    metadata,
    Column("number", Int64, primary_key=True),
    Column("id", Str, nullable=False, unique=True),
    Column("run_id", Str, index=True),  # none for a dataset that was asked for by name
    Column("requested", Boolean, nullable=False),  # so its sender expects an answer
    Column("request", JSON, nullable=False),
    Column("correlation_id", Str),
    Column("parent_id", Str),
    # pending, published or failed; or, if it had nothing to do, repeated or refused
    Column("status", Str, nullable=False, index=True),
    Column("reason", Text),
    Column("failures", Int64, nullable=False),
    Column("not_before", UtcTime, nullable=False),
    Column("own_run", Boolean, nullable=False),  # this mesh trained it
    Column("destination", Str),
    Column("result", JSON(none_as_null=True)),  # what it wrote: for a run, the payload of model.published
    Column("created_at", UtcTime, nullable=False),
)

identity = Table("publisher_identity", metadata, Column("mesh", Str, primary_key=True))  # one row
