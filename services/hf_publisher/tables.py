"""The publisher's tables. Each class is the type of a table's rows, and queries use the `Table`s at the end."""

from datetime import datetime
from typing import Any, Literal, TypedDict

from sqlalchemy import JSON, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from evomesh.infra.storage.columns import Int64, Str, UtcTime
from evomesh.infra.storage.rows import table_of

# A job that had nothing to do is `repeated` if its run is published already, and otherwise `refused`.
JobStatus = Literal["pending", "published", "failed", "repeated", "refused"]


class JobResult(TypedDict, total=False):
    """What a job wrote: a `PublishedDataset`, a `ChampionRepository`, or for a run the payload of `model.published`."""

    # The weights
    model_url: str
    hf_id: str
    revision: str
    # The dataset
    dataset_id: str
    repo_url: str
    trajectory_count: int
    secrets_removed: int
    warnings: list[str]
    # Only for a run
    training_run_id: str
    run_id: str
    model_id: str | None
    mean_reward: float | None
    gate: dict[str, Any]
    source: str
    timestamp: str
    picture_url: str | None  # for the benchmark event, and only until that is sent
    # Only for a named dataset
    private: bool
    # Only for a champion
    destination: str


class Base(DeclarativeBase):
    type_annotation_map = {int: Int64, str: Str, datetime: UtcTime}  # noqa: RUF012


class Job(Base):
    """There is a job for each event, not for each run, so that a forged `train.completed` can't block the real one."""

    __tablename__ = "publisher_jobs"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    run_id: Mapped[str | None] = mapped_column(index=True)  # null for a champion or a named dataset
    requested: Mapped[bool]  # someone asked for it, and expects an answer
    request: Mapped[dict[str, Any]] = mapped_column(JSON)  # an event's payload, or a request over NATS
    correlation_id: Mapped[str | None]
    parent_id: Mapped[str | None]
    status: Mapped[JobStatus] = mapped_column(Str, index=True)
    reason: Mapped[str | None] = mapped_column(Text)
    failures: Mapped[int]
    not_before: Mapped[datetime]
    own_run: Mapped[bool]  # this mesh trained the run
    destination: Mapped[str | None]
    result: Mapped[JobResult | None] = mapped_column(JSON(none_as_null=True))
    created_at: Mapped[datetime]


class Identity(Base):
    """Its one row holds the id by which this mesh recognises its own repositories."""

    __tablename__ = "publisher_identity"

    mesh: Mapped[str] = mapped_column(primary_key=True)


metadata = Base.metadata
jobs = table_of(Job)
identity = table_of(Identity)
