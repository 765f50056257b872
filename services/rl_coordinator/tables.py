"""The coordinator's tables. Each class declares a table, and is the type of its rows."""

from datetime import datetime
from typing import Any

from pydantic import JsonValue
from sqlalchemy import JSON, Float, ForeignKey, Index, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, registry

from evomesh.contracts.breakdown import Breakdown
from evomesh.contracts.events.fields import Metrics
from evomesh.contracts.plan import Plan
from evomesh.contracts.rollouts import AgentSpec, AttemptState, RolloutState
from evomesh.contracts.runs import Ancestor, BatchKind, FilesLeft, RunResult, RunSetup, RunState
from evomesh.contracts.traffic import FeedbackSet
from evomesh.core.tasks import Split
from evomesh.infra.storage.columns import Int64, ModelJson, Str, UtcTime
from evomesh.infra.storage.lease import Timers
from evomesh.infra.storage.rows import table_of

JsonObject = dict[str, Any]


class Base(DeclarativeBase):
    registry = registry(type_annotation_map={str: Str, int: Int64, float: Float, datetime: UtcTime})


class SyncedRow(Base):
    """A row that is copied to Supabase."""

    __abstract__ = True

    number: Mapped[int] = mapped_column(primary_key=True)
    created_at: Mapped[datetime]
    # Whether Supabase lacks the latest change. Null if it has refused the row.
    needs_sync: Mapped[bool | None] = mapped_column("unrecorded", key="needs_sync", index=True, default=True)


class Run(SyncedRow):
    __tablename__ = "coordinator_runs"
    __table_args__ = (Index("ix_coordinator_runs_status", "status", "number"),)

    id: Mapped[str] = mapped_column(unique=True)
    run_id: Mapped[str] = mapped_column(unique=True)
    status: Mapped[RunState] = mapped_column(Str)
    request: Mapped[dict[str, JsonValue]] = mapped_column(JSON)  # as sent, to tell a repeat from a conflict
    # The request with its defaults and its plan's settings, as the accepting version stored it. See runs/configs.py.
    config: Mapped[JsonObject] = mapped_column(JSON)
    # The settings that the request set or inherited. Null once the plan has decided the others.
    given: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))
    plan: Mapped[Plan | None] = mapped_column(ModelJson(Plan, none_as_null=True))
    warnings: Mapped[list[str]] = mapped_column(JSON)
    correlation_id: Mapped[str | None]
    last_event_id: Mapped[str | None]
    task_sets: Mapped[dict[str, str] | None] = mapped_column(JSON)  # the files of its uploaded tasks, by name
    agents: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))  # its environments that need a runner
    awaited: Mapped[str | None]  # the agents that have no runner
    awaited_since: Mapped[datetime | None]
    unfit: Mapped[str | None] = mapped_column(Text)  # why no worker can train the run
    unfit_since: Mapped[datetime | None]
    due: Mapped[float | None] = mapped_column(index=True)  # the deadline on `clock`; null once the run has ended
    files_left: Mapped[FilesLeft | None] = mapped_column(Str)

    # What the run takes from other runs.
    start_checkpoint: Mapped[str | None] = mapped_column(index=True)
    demonstrations: Mapped[str | None]
    teacher_run: Mapped[str | None]  # the run that `teacher` named, if it named one
    awaits_feedback: Mapped[bool | None]  # no worker gets the run until it has `feedback`
    feedback: Mapped[FeedbackSet | None] = mapped_column(ModelJson(FeedbackSet, none_as_null=True))
    revision: Mapped[str | None]
    ancestry: Mapped[list[Ancestor] | None] = mapped_column(ModelJson(list[Ancestor]))  # the runs that it resumes

    # The current attempt. It holds the lease while `worker` is set.
    attempt: Mapped[int]
    claim_id: Mapped[str | None]
    worker: Mapped[str | None]
    device: Mapped[str | None]
    phase: Mapped[str | None]
    heard_at: Mapped[datetime | None]
    retry_count: Mapped[int] = mapped_column("setbacks", key="retry_count")  # attempts lost since the last progress
    not_before: Mapped[datetime]

    # What workers have reported.
    setup: Mapped[RunSetup | None] = mapped_column(ModelJson(RunSetup))
    step: Mapped[int]
    checkpoint: Mapped[str | None] = mapped_column(index=True)  # the parent's, until a resumed run takes a step
    earlier_checkpoint: Mapped[str | None] = mapped_column(index=True)  # divergence shows only a step later
    metrics: Mapped[Metrics | None] = mapped_column(JSON)
    baseline: Mapped[Metrics | None] = mapped_column(JSON)
    result: Mapped[RunResult | None] = mapped_column(ModelJson(RunResult))
    breakdown: Mapped[Breakdown | None] = mapped_column(ModelJson(Breakdown, none_as_null=True))  # of the final test
    error_message: Mapped[str | None] = mapped_column(Text)

    needs_gc: Mapped[bool] = mapped_column("untidy", key="needs_gc", index=True)  # it may have files to delete
    updated_at: Mapped[datetime]
    started_at: Mapped[datetime | None]
    completed_at: Mapped[datetime | None]


class ClockRow(Base):
    """One row: for how long the mesh has been up with open runs."""

    __tablename__ = "coordinator_clock"

    id: Mapped[int] = mapped_column(primary_key=True)
    seconds: Mapped[float]


class BatchRow(Base):
    __tablename__ = "coordinator_batches"

    run: Mapped[int] = mapped_column(Int64, ForeignKey("coordinator_runs.number"), primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[BatchKind] = mapped_column(Str, primary_key=True)
    key: Mapped[str]
    episodes: Mapped[int]
    metrics: Mapped[Metrics] = mapped_column(JSON)
    catalogued: Mapped[bool] = mapped_column(index=True)
    stored_at: Mapped[datetime | None]  # null in what an earlier version stored


class TrackedRunRow(Base):
    """A run that the tracker has yet to get in full."""

    __tablename__ = "coordinator_tracked_runs"

    tracker: Mapped[str] = mapped_column(primary_key=True)
    run: Mapped[int] = mapped_column(Int64, ForeignKey("coordinator_runs.number"), primary_key=True)


class TaskSetRow(Base):
    __tablename__ = "coordinator_task_sets"

    name: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[str]
    scorer: Mapped[str]
    sizes: Mapped[dict[Split, int]] = mapped_column(JSON)
    documents: Mapped[int]
    agent: Mapped[AgentSpec | None] = mapped_column(ModelJson(AgentSpec, none_as_null=True))
    updated_at: Mapped[datetime]


class ResourcesRow(Base):
    __tablename__ = "coordinator_resources"

    version: Mapped[str] = mapped_column(primary_key=True)  # a digest of the content
    content: Mapped[JsonObject] = mapped_column(JSON)


class RolloutRow(Base):
    __tablename__ = "coordinator_rollouts"
    __table_args__ = (Index("ix_coordinator_rollouts_run", "run_id", "number"),)

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    run_id: Mapped[str]
    run_attempt: Mapped[int]
    address: Mapped[str]  # of the worker that answers the rollout's chat requests
    agent: Mapped[str]
    task_id: Mapped[str]
    task: Mapped[JsonValue] = mapped_column(JSON, nullable=False)
    terms: Mapped[JsonObject] = mapped_column(JSON)
    resources: Mapped[str]
    status: Mapped[RolloutState] = mapped_column(Str, index=True)
    attempt: Mapped[int]  # the newest
    retry_count: Mapped[int] = mapped_column("setbacks", key="retry_count")
    not_before: Mapped[datetime]
    offered: Mapped[bool]
    uncollected: Mapped[bool] = mapped_column(index=True)  # it has ended, and the worker has not acknowledged that
    created_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]


class RolloutAttemptRow(Base):
    __tablename__ = "coordinator_rollout_attempts"

    rollout: Mapped[int] = mapped_column(Int64, ForeignKey("coordinator_rollouts.number"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[AttemptState] = mapped_column(Str)
    runner: Mapped[str]
    key: Mapped[str]  # the digest of the attempt's API key
    resources: Mapped[str]
    delivered: Mapped[list[int]] = mapped_column(JSON)  # the numbers of the completions that reached the agent
    spans: Mapped[int]
    refusal: Mapped[JsonObject | None] = mapped_column(JSON)  # the error of the last chat request
    result: Mapped[JsonObject | None] = mapped_column(JSON)
    error: Mapped[str | None] = mapped_column(Text)
    started_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]


class SpanRow(Base):
    __tablename__ = "coordinator_spans"

    rollout: Mapped[int] = mapped_column(Int64, ForeignKey("coordinator_rollouts.number"), primary_key=True)
    attempt: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True)
    position: Mapped[int]
    body: Mapped[str] = mapped_column(Text)


class PublicationRow(SyncedRow):
    """A publication that the publisher has reported."""

    __tablename__ = "coordinator_publications"

    id: Mapped[str] = mapped_column(unique=True)
    dataset_id: Mapped[str | None]
    repo_url: Mapped[str | None] = mapped_column(index=True)
    facts: Mapped[JsonObject] = mapped_column(JSON)
    borrowed: Mapped[list[str]] = mapped_column(JSON)  # the ids of its trajectories that only Supabase holds


class TrajectoryRow(SyncedRow):
    """An entry of the catalog. An episode is stored in a shard, and a session in `session_events`."""

    __tablename__ = "coordinator_trajectories"
    __table_args__ = (
        Index("ix_coordinator_trajectories_prompt", "prompt", "split"),
        Index("ix_coordinator_trajectories_siblings", "siblings", "reward"),
        Index("ix_coordinator_trajectories_publication", "publication", "number", "event_count"),
    )

    id: Mapped[str] = mapped_column(unique=True)
    session_id: Mapped[str] = mapped_column(index=True)  # for an episode, its id
    run_id: Mapped[str | None] = mapped_column(index=True)
    environment: Mapped[str | None]
    task_type: Mapped[str | None]
    split: Mapped[Split] = mapped_column(Str)
    reward: Mapped[float | None]
    success: Mapped[bool | None]
    usable: Mapped[bool]  # for training: it has a reply, and met no fault
    prompt: Mapped[str]  # a digest
    siblings: Mapped[str]  # a digest of the run, the step and the prompt
    shard: Mapped[str | None] = mapped_column(index=True)
    position: Mapped[int | None]
    size: Mapped[int]
    event_count: Mapped[int]
    publication: Mapped[int | None] = mapped_column(Int64, ForeignKey("coordinator_publications.number"))  # the latest
    updated_at: Mapped[datetime]


class SessionEventRow(Base):
    __tablename__ = "coordinator_session_events"

    number: Mapped[int] = mapped_column(primary_key=True)
    trajectory: Mapped[int] = mapped_column(Int64, ForeignKey("coordinator_trajectories.number"), index=True)
    key: Mapped[str]
    event: Mapped[JsonObject] = mapped_column(JSON)


class ImportedShardRow(Base):
    """A shard of an import that is accepted, and not yet in the catalog."""

    __tablename__ = "coordinator_imported_shards"

    key: Mapped[str] = mapped_column(primary_key=True)


class CallRow(Base):
    """A call to a champion or a canary. It is in no shard, so that it can be deleted and is never published."""

    __tablename__ = "coordinator_calls"
    __table_args__ = (
        Index("ix_coordinator_calls_age", "environment", "created_at"),
        Index("ix_coordinator_calls_judged", "environment", "judged_at", "number"),
        {"sqlite_autoincrement": True},
    )

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    environment: Mapped[str]
    episode: Mapped[str] = mapped_column(index=True)
    user: Mapped[str | None] = mapped_column(index=True)  # a digest
    run_id: Mapped[str]  # that answered
    canary: Mapped[str | None]  # the challenger whose test the episode is in
    canary_share: Mapped[float | None]  # when the episode began. Null for the canary's first share
    to_challenger: Mapped[bool]  # at random. The champion answers for a challenger that fails
    reply: Mapped[str]  # a digest
    judged_at: Mapped[datetime | None]  # also if the judge has passed it over
    judge_tokens: Mapped[int | None]
    created_at: Mapped[datetime]
    expires_at: Mapped[datetime] = mapped_column(index=True)
    trajectory: Mapped[str | None] = mapped_column(Text)


class CallCountRow(Base):
    """Counting the calls themselves would hold up the database, and with it the replies."""

    __tablename__ = "coordinator_call_counts"

    environment: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(primary_key=True)
    calls: Mapped[int]
    failed_calls: Mapped[int]
    last_call_at: Mapped[datetime]


class FeedbackRow(Base):
    """A row that replaces another gets a new number."""

    __tablename__ = "coordinator_feedback"
    __table_args__ = (
        Index("ix_coordinator_feedback_target", "target", "source", "is_judge", unique=True),
        Index("ix_coordinator_feedback_environment", "environment", "number"),
        {"sqlite_autoincrement": True},
    )

    number: Mapped[int] = mapped_column(primary_key=True)
    target: Mapped[str]  # the id of a call or of an episode
    source: Mapped[str] = mapped_column(index=True)  # "" if none was named
    is_judge: Mapped[bool]
    environment: Mapped[str | None]  # null until its call is stored
    value: Mapped[float | None]
    corrected: Mapped[str | None]  # the digest of the correction
    reported_at: Mapped[datetime]
    received_at: Mapped[datetime]
    correction: Mapped[JsonObject | None] = mapped_column(JSON(none_as_null=True))
    comment: Mapped[str | None] = mapped_column(Text)


class LearntRow(Base):
    """A run has trained on this call, episode or user. The row outlives the records, and holds only an id."""

    __tablename__ = "coordinator_learnt"

    run: Mapped[int] = mapped_column(Int64, ForeignKey("coordinator_runs.number"), primary_key=True)
    subject: Mapped[str] = mapped_column(primary_key=True, index=True)


metadata = Base.metadata
runs = table_of(Run)
clock = table_of(ClockRow)
batches = table_of(BatchRow)
tracked_runs = table_of(TrackedRunRow)
task_sets = table_of(TaskSetRow)
resources = table_of(ResourcesRow)
rollouts = table_of(RolloutRow)
rollout_attempts = table_of(RolloutAttemptRow)
spans = table_of(SpanRow)
publications = table_of(PublicationRow)
trajectories = table_of(TrajectoryRow)
session_events = table_of(SessionEventRow)
imported_shards = table_of(ImportedShardRow)
calls = table_of(CallRow)
call_counts = table_of(CallCountRow)
feedback = table_of(FeedbackRow)
learnt = table_of(LearntRow)

TIMERS = Timers(
    due=(runs.c.not_before, rollouts.c.not_before, feedback.c.received_at),
    waiting_since=(runs.c.heard_at, runs.c.awaited_since, runs.c.unfit_since),
)
