from typing import Any

from sqlalchemy import JSON, Boolean, Column, Float, ForeignKey, Index, MetaData, Row, Table, Text

from evomesh.infra.storage.columns import Int64, Str, UtcTime
from evomesh.infra.storage.lease import Timers

Run = Row[*tuple[Any, ...]]

metadata = MetaData()

runs = Table(
    "coordinator_runs",
    metadata,
    Column("number", Int64, primary_key=True),
    Column("id", Str, nullable=False, unique=True),
    Column("run_id", Str, nullable=False, unique=True),
    Column("status", Str, nullable=False),
    Column("request", JSON, nullable=False),  # as sent, to tell a repeat from a conflict
    Column("config", JSON, nullable=False),  # with the defaults filled in, and the plan's settings once it has one
    Column("given", JSON(none_as_null=True)),  # the settings that it set or inherited; null once they are all settled
    Column("plan", JSON(none_as_null=True)),
    Column("warnings", JSON, nullable=False),
    Column("correlation_id", Str),
    Column("last_event_id", Str),
    Column("task_sets", JSON),  # the files of the uploaded tasks that it names
    Column("agents", JSON(none_as_null=True)),  # those of its environments that need a runner
    Column("awaited", Str),  # those that have none
    Column("awaited_since", UtcTime),
    Column("unfit", Text),  # why it fits none of the workers
    Column("unfit_since", UtcTime),
    Column("due", Float, index=True),  # its deadline on `clock`, until it ends
    Column("files_left", Str),  # after a clean-up: `model` or `none`
    # What it takes from other runs.
    Column("start_checkpoint", Str, index=True),
    Column("demonstrations", Str),
    Column("revision", Str),
    Column("ancestry", JSON),  # the runs that it goes on from. Until its first step, `checkpoint` is its parent's
    # The current attempt. It holds the run while `worker` is set.
    Column("attempt", Int64, nullable=False),
    Column("claim_id", Str),
    Column("worker", Str),
    Column("device", Str),
    Column("phase", Str),
    Column("heard_at", UtcTime),
    Column("setbacks", Int64, nullable=False),  # attempts lost since the last progress
    Column("not_before", UtcTime, nullable=False),
    # What has been recorded.
    Column("setup", JSON),
    Column("step", Int64, nullable=False),
    Column("checkpoint", Str, index=True),
    Column("earlier_checkpoint", Str, index=True),  # weights that have diverged show it only a step later
    Column("metrics", JSON),
    Column("baseline", JSON),
    Column("result", JSON),
    Column("breakdown", JSON(none_as_null=True)),  # of its final test
    Column("error_message", Text),
    Column("untidy", Boolean, nullable=False, index=True),  # it may have files that nothing needs
    Column("unrecorded", Boolean, index=True),  # Supabase lacks its latest change; null if it refused that
    Column("created_at", UtcTime, nullable=False),
    Column("updated_at", UtcTime, nullable=False),
    Column("started_at", UtcTime),
    Column("completed_at", UtcTime),
    Index("ix_coordinator_runs_status", "status", "number"),
)

# One row: for how long the mesh has been up with runs to do.
clock = Table(
    "coordinator_clock", metadata, Column("id", Int64, primary_key=True), Column("seconds", Float, nullable=False)
)

batches = Table(
    "coordinator_batches",
    metadata,
    Column("run", Int64, ForeignKey(runs.c.number), primary_key=True),
    Column("step", Int64, primary_key=True),
    Column("kind", Str, primary_key=True),
    Column("key", Str, nullable=False),
    Column("episodes", Int64, nullable=False),
    Column("metrics", JSON, nullable=False),
    Column("catalogued", Boolean, nullable=False, index=True),
)

task_sets = Table(
    "coordinator_task_sets",
    metadata,
    Column("name", Str, primary_key=True),
    Column("key", Str, nullable=False),
    Column("scorer", Str, nullable=False),
    Column("sizes", JSON, nullable=False),
    Column("documents", Int64, nullable=False),
    Column("agent", JSON(none_as_null=True)),  # what the runner of their agent has declared
    Column("updated_at", UtcTime, nullable=False),
)

resources = Table(
    "coordinator_resources",
    metadata,
    Column("version", Str, primary_key=True),  # a digest of the content
    Column("content", JSON, nullable=False),
)

rollouts = Table(
    "coordinator_rollouts",
    metadata,
    Column("number", Int64, primary_key=True),
    Column("id", Str, nullable=False, unique=True),
    Column("run_id", Str, nullable=False),
    Column("run_attempt", Int64, nullable=False),
    Column("address", Str, nullable=False),  # of the worker that answers its calls
    Column("agent", Str, nullable=False),
    Column("task_id", Str, nullable=False),
    Column("task", JSON, nullable=False),
    Column("terms", JSON, nullable=False),
    Column("resources", Str, nullable=False),
    Column("status", Str, nullable=False, index=True),
    Column("attempt", Int64, nullable=False),  # the newest
    Column("setbacks", Int64, nullable=False),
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
    Column("rollout", Int64, ForeignKey(rollouts.c.number), primary_key=True),
    Column("number", Int64, primary_key=True),
    Column("status", Str, nullable=False),
    Column("runner", Str, nullable=False),
    Column("key", Str, nullable=False),  # only its digest
    Column("resources", Str, nullable=False),
    Column("delivered", JSON, nullable=False),  # the numbers of the answers that have reached the agent
    Column("spans", Int64, nullable=False),
    Column("refusal", JSON),  # of its last call
    Column("result", JSON),
    Column("error", Text),
    Column("started_at", UtcTime, nullable=False),
    Column("ended_at", UtcTime),
)

spans = Table(
    "coordinator_spans",
    metadata,
    Column("rollout", Int64, ForeignKey(rollouts.c.number), primary_key=True),
    Column("attempt", Int64, primary_key=True),
    Column("id", Str, primary_key=True),
    Column("position", Int64, nullable=False),
    Column("body", Text, nullable=False),
)

# What the publisher has reported.
publications = Table(
    "coordinator_publications",
    metadata,
    Column("number", Int64, primary_key=True),
    Column("id", Str, nullable=False, unique=True),
    Column("dataset_id", Str),
    Column("repo_url", Str, index=True),
    Column("facts", JSON, nullable=False),
    Column("borrowed", JSON, nullable=False),  # the ids of its trajectories that only Supabase holds
    Column("unrecorded", Boolean, index=True),
    Column("created_at", UtcTime, nullable=False),
)

# The catalogue. An episode lies in a shard, and a session in `session_events`.
trajectories = Table(
    "coordinator_trajectories",
    metadata,
    Column("number", Int64, primary_key=True),
    Column("id", Str, nullable=False, unique=True),
    Column("session_id", Str, nullable=False, index=True),  # an episode's is its id
    Column("run_id", Str, index=True),
    Column("environment", Str),
    Column("task_type", Str),
    Column("split", Str, nullable=False),
    Column("reward", Float),
    Column("success", Boolean),
    Column("usable", Boolean, nullable=False),  # for training: it has a reply, and met no fault
    Column("prompt", Str, nullable=False),  # a digest
    Column("siblings", Str, nullable=False),  # a digest of the run, the step and the prompt
    Column("shard", Str, index=True),
    Column("position", Int64),
    Column("size", Int64, nullable=False),
    Column("event_count", Int64, nullable=False),
    Column("publication", Int64, ForeignKey(publications.c.number)),  # the latest
    Column("unrecorded", Boolean, index=True),
    Column("created_at", UtcTime, nullable=False),
    Column("updated_at", UtcTime, nullable=False),
    Index("ix_coordinator_trajectories_prompt", "prompt", "split"),
    Index("ix_coordinator_trajectories_siblings", "siblings", "reward"),
    Index("ix_coordinator_trajectories_publication", "publication", "number", "event_count"),
)

session_events = Table(
    "coordinator_session_events",
    metadata,
    Column("number", Int64, primary_key=True),
    Column("trajectory", Int64, ForeignKey(trajectories.c.number), nullable=False, index=True),
    Column("key", Str, nullable=False),
    Column("event", JSON, nullable=False),
)

# Shards of imports that are accepted, and not yet in the catalogue.
imported_shards = Table("coordinator_imported_shards", metadata, Column("key", Str, primary_key=True))

TIMERS = Timers(
    due=(runs.c.not_before, rollouts.c.not_before),
    waiting_since=(runs.c.heard_at, runs.c.awaited_since, runs.c.unfit_since),
)
