"""What the coordinator and the publisher say to each other about publications."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from pydantic import BaseModel, Field

from evomesh.contracts.events.payloads import Gate
from evomesh.core.names import ArtifactKey
from evomesh.core.tasks import Split

# How the reason begins for a failure that no further try would mend, so that the run's files need not wait for one.
NOTHING_TO_PUBLISH = "The model did not pass the gate, and its dataset was not asked for."


class TrajectoryQuery(BaseModel):
    """Trajectories by their ids, else by session or run. With none of these, all that are still unpublished."""

    ids: list[UUID] | None = None
    session_id: str | None = None
    run_id: str | None = None
    dataset_id: str | None = None  # with the unpublished ones, those that this dataset has stay in it


class SelectTrajectories(BaseModel):
    job: UUID  # asking again under one id gets the same selection
    query: TrajectoryQuery


class Part(BaseModel):
    split: Split
    key: ArtifactKey
    episodes: int


class Selection(BaseModel):
    """Copies of the trajectories that were asked for. They last until the job is settled."""

    parts: list[Part]
    missing: int


class PublicationFinished(BaseModel):
    """A job is over."""

    job: UUID
    own_run: str | None  # a run of this mesh, whose batches were published in place of a selection
    facts: dict[str, Any] | None  # what was published, if anything


class PublishDataset(BaseModel):
    job: UUID
    name: str
    private: bool | None
    query: TrajectoryQuery


class PublishChampion(BaseModel):
    """Move an agent's repository. The next is ordered only once this one is over."""

    job: UUID
    environment: str
    base_model: str | None
    champion: str | None  # a run
    gate: Gate | None


class CompletedRunsQuery(BaseModel):
    """Asks for the runs that were completed in this time and are to be published, the earliest first."""

    after: datetime
    until: datetime


class Page(BaseModel):
    limit: int = Field(default=50, ge=1, le=100)
    before: int = Field(default=2**63 - 1, ge=0, lt=2**63)


class JobRef(BaseModel):
    job: UUID


class JobState(BaseModel):
    status: Literal["pending", "published", "failed"]
    reason: str | None = None  # why it failed, or why it waits
    event: dict[str, Any] | None = None
