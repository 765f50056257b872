from sqlalchemy import JSON, Column, Float, Index, Integer, MetaData, String, Table

from evomesh.storage.database import UtcTime

metadata = MetaData()

# An agent is an environment and a base model; the model is "" where reports name none.
fitness = Table(
    "controller_fitness",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("environment", String, nullable=False),
    Column("base_model", String, nullable=False),
    Column("fitness", Float, nullable=False),
    Column("constellation_id", String),
    Column("reported_at", UtcTime, nullable=False),
    Index("ix_controller_fitness_agent", "environment", "base_model", "reported_at"),
)

launches = Table(
    "controller_launches",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("run_id", String, nullable=False, unique=True),
    Column("environment", String, nullable=False),
    Column("base_model", String, nullable=False),
    Column("request", JSON, nullable=False),
    Column("window", JSON, nullable=False),  # the values that led to it
    Column("correlation_id", String),
    Column("sent_at", UtcTime, nullable=False),
    Column("outcome", String, index=True),  # null while the run is in flight
    Column("ended_at", UtcTime),
    Index("ix_controller_launches_agent", "environment", "base_model"),
)
