from typing import Any

from sqlalchemy import JSON, Boolean, Column, Float, ForeignKey, Index, Integer, MetaData, Row, String, Table, Text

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
    Column("task_sets", JSON),  # the files of the uploaded tasks that it names
    Column("agents", JSON(none_as_null=True)),  # those of its environments that need a runner
    Column("awaited", String),  # those that have none
    Column("awaited_since", UtcTime),
    # What it takes from other runs.
    Column("start_checkpoint", String, index=True),
    Column("demonstrations", String),
    Column("revision", String),
    Column("ancestry", JSON),  # the runs that it goes on from. Until its first step, `checkpoint` is its parent's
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
    Column("checkpoint", String, index=True),
    Column("earlier_checkpoint", String, index=True),  # weights that have diverged show it only a step later
    Column("metrics", JSON),
    Column("baseline", JSON),
    Column("result", JSON),
    Column("error_message", Text),
    Column("untidy", Boolean, nullable=False, index=True),  # it may have files that nothing needs
    Column("unrecorded", Boolean, index=True),  # Supabase lacks its latest change; null if it refused that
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
    Column("catalogued", Boolean, nullable=False, index=True),
)

task_sets = Table(
    "coordinator_task_sets",
    metadata,
    Column("name", String, primary_key=True),
    Column("key", String, nullable=False),
    Column("scorer", String, nullable=False),
    Column("sizes", JSON, nullable=False),
    Column("documents", Integer, nullable=False),
    Column("agent", JSON(none_as_null=True)),  # what the runner of their agent has declared
    Column("updated_at", UtcTime, nullable=False),
)

resources = Table(
    "coordinator_resources",
    metadata,
    Column("version", String, primary_key=True),  # a digest of the content
    Column("content", JSON, nullable=False),
)

rollouts = Table(
    "coordinator_rollouts",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("run_id", String, nullable=False),
    Column("run_attempt", Integer, nullable=False),
    Column("address", String, nullable=False),  # of the worker that answers its calls
    Column("agent", String, nullable=False),
    Column("task_id", String, nullable=False),
    Column("task", JSON, nullable=False),
    Column("terms", JSON, nullable=False),
    Column("resources", String, nullable=False),
    Column("status", String, nullable=False, index=True),
    Column("attempt", Integer, nullable=False),  # the newest
    Column("setbacks", Integer, nullable=False),
    Column("not_before", UtcTime, nullable=False),
    Column("offered", Boolean, nullable=False),
    Column("uncollected", Boolean, nullable=False, index=True),  # it has ended, and the worker has yet to hear so
    Column("created_at", UtcTime, nullable=False),
    Column("ended_at", UtcTime),
    Index("ix_coordinator_rollouts_run", "run_id", "number"),
)

rollout_attempts = Table(
    "coordinator_rollout_attempts",
    metadata,
    Column("rollout", Integer, ForeignKey(rollouts.c.number), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("status", String, nullable=False),
    Column("runner", String, nullable=False),
    Column("key", String, nullable=False),  # only its digest
    Column("resources", String, nullable=False),
    Column("delivered", JSON, nullable=False),  # the numbers of the answers that have reached the agent
    Column("spans", Integer, nullable=False),
    Column("refusal", JSON),  # of its last call
    Column("result", JSON),
    Column("error", Text),
    Column("started_at", UtcTime, nullable=False),
    Column("ended_at", UtcTime),
)

spans = Table(
    "coordinator_spans",
    metadata,
    Column("rollout", Integer, ForeignKey(rollouts.c.number), primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("id", String, primary_key=True),
    Column("position", Integer, nullable=False),
    Column("body", Text, nullable=False),
)

# What the publisher has reported.
publications = Table(
    "coordinator_publications",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("dataset_id", String),
    Column("repo_url", String),
    Column("facts", JSON, nullable=False),
    Column("borrowed", JSON, nullable=False),  # the ids of its trajectories that only Supabase holds
    Column("unrecorded", Boolean, index=True),
    Column("created_at", UtcTime, nullable=False),
)

# The catalogue. An episode lies in a shard, and a session in `session_events`.
trajectories = Table(
    "coordinator_trajectories",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("session_id", String, nullable=False, index=True),  # an episode's is its id
    Column("run_id", String, index=True),
    Column("environment", String),
    Column("task_type", String),
    Column("split", String, nullable=False),
    Column("reward", Float),
    Column("success", Boolean),
    Column("usable", Boolean, nullable=False),  # for training: it has a reply, and met no fault
    Column("prompt", String, nullable=False),  # a digest
    Column("siblings", String, nullable=False),  # a digest of the run, the step and the prompt
    Column("shard", String, index=True),
    Column("position", Integer),
    Column("size", Integer, nullable=False),
    Column("event_count", Integer, nullable=False),
    Column("publication", Integer, ForeignKey(publications.c.number)),  # the latest
    Column("unrecorded", Boolean, index=True),
    Column("created_at", UtcTime, nullable=False),
    Column("updated_at", UtcTime, nullable=False),
    Index("ix_coordinator_trajectories_prompt", "prompt", "split"),
    Index("ix_coordinator_trajectories_siblings", "siblings", "reward"),
)

session_events = Table(
    "coordinator_session_events",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("trajectory", Integer, ForeignKey(trajectories.c.number), nullable=False, index=True),
    Column("key", String, nullable=False),
    Column("event", JSON, nullable=False),
)
