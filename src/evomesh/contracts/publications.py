"""Requests about publications: those that the publisher serves, and those that it sends to the coordinator."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from pydantic import BaseModel, Field

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.events.topics import COORDINATOR, PUBLISHER
from evomesh.contracts.method import Method
from evomesh.contracts.omitted import OmittedIfNone
from evomesh.contracts.runs import RunRef
from evomesh.core.names import ArtifactKey
from evomesh.core.tasks import Split
from evomesh.core.validation import StrictModel

# The start of the reason for a failure that no retry can fix, so the run's files need not be kept for a retry.
NOTHING_TO_PUBLISH = "The model did not pass the gate, and its dataset was not asked for."

HubState = Literal["connected", "disconnected", "disabled"]


class TrajectoryQuery(BaseModel):
    """Trajectories by their ids, else by session or run. With none of these, all that are still unpublished."""

    ids: list[UUID] | None = None
    session_id: str | None = None
    run_id: str | None = None
    dataset_id: str | None = None  # a query for unpublished trajectories also keeps those that this dataset has


class SelectTrajectories(BaseModel):
    job: UUID  # idempotent: the same job gets the same selection
    query: TrajectoryQuery


class Part(BaseModel):
    """One shard of episodes in the artifact store."""

    split: Split
    key: ArtifactKey
    episodes: int


class Selection(BaseModel):
    """Copies of the trajectories that were asked for. They are kept until the job is finished."""

    parts: list[Part]
    missing: int


class PublicationFinished(BaseModel):
    job: UUID
    own_run: str | None  # a run of this mesh, whose batches were published in place of a selection
    facts: dict[str, Any] | None  # the job's result, if it published anything


class PublishDataset(BaseModel):
    job: UUID
    name: str
    private: bool | None
    query: TrajectoryQuery


class PublishedDataset(BaseModel):
    """The result of a `PublishDataset` job."""

    dataset_id: str
    repo_url: str
    secrets_removed: int = 0
    trajectory_count: int
    private: bool
    warnings: list[str] = []


class PublishChampion(BaseModel):
    """Puts a champion into its agent's repository. The agent's next request is sent only once this job has ended."""

    job: UUID
    environment: str
    base_model: str | None
    champion: str | None  # a run id; None after a rollback to the base model
    gate: Gate | None


class ChampionRepository(BaseModel):
    """The result of a `PublishChampion` job. Only a repository on the Hub has an id and a revision."""

    model_url: str
    hf_id: OmittedIfNone[str] = None
    revision: OmittedIfNone[str] = None
    destination: str


class CompletedRunsQuery(BaseModel):
    """Asks for the runs that were completed in this period and are to be published, the earliest first."""

    after: datetime
    until: datetime


class Page(BaseModel):
    limit: int = Field(default=50, ge=1, le=100)
    before: int = Field(default=2**63 - 1, ge=0, lt=2**63)


class JobRef(BaseModel):
    job: UUID


class JobState(BaseModel):
    status: Literal["pending", "published", "failed"]
    reason: str | None = None  # why the job failed, or why it waits
    # The payload of `model.published` for a run; otherwise a `PublishedDataset` or a `ChampionRepository`.
    event: dict[str, Any] | None = None


class PublicationInfo(BaseModel):
    number: int
    run_id: str | None
    own_run: bool
    reason: str | None
    created_at: datetime
    status: Literal["pending", "published", "failed", "refused"]
    subject: str
    gate: Gate | None
    holds_weights: bool
    model_url: OmittedIfNone[str] = None
    repo_url: OmittedIfNone[str] = None


# A run's successful publication if it has one, and otherwise the state of its other jobs.
GET_PUBLICATION = Method[RunRef, JobState](PUBLISHER, "publication")
# A run's pending job if it has one, and otherwise its newest job, even if an earlier job succeeded.
GET_LATEST_PUBLICATION = Method[RunRef, JobState](PUBLISHER, "latest_publication")
# Replies with what is wrong with the run's published repositories, if anything.
VERIFY_PUBLICATION = Method[RunRef, str | None](PUBLISHER, "verify")
LIST_PUBLICATIONS = Method[Page, list[PublicationInfo]](PUBLISHER, "publications")
GET_JOB = Method[JobRef, JobState](PUBLISHER, "job")
PUBLISH_DATASET = Method[PublishDataset, None](PUBLISHER, "dataset")
PUBLISH_CHAMPION = Method[PublishChampion, JobState](PUBLISHER, "champion")
GET_DESTINATION = Method[StrictModel, str](PUBLISHER, "destination")
GET_HUB_STATE = Method[StrictModel, HubState](PUBLISHER, "hub")

SELECT_TRAJECTORIES = Method[SelectTrajectories, Selection](COORDINATOR, "select")
FINISH_PUBLICATION = Method[PublicationFinished, None](COORDINATOR, "finish_publication")
# Replies with the id and the completion time of each run.
LIST_COMPLETED_RUNS = Method[CompletedRunsQuery, list[tuple[str, datetime]]](COORDINATOR, "completed_runs")
