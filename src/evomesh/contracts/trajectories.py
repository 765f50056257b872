"""The requests and replies of the routes under /agentgym/trajectories."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from evomesh.core.names import RunId


class StoredTrajectory(BaseModel):
    """Beside `number`, it has the columns of the table `agentgym_trajectories` in Supabase."""

    number: int
    id: str
    session_id: str
    event_count: int  # an episode's messages, or a session's events
    task_type: str | None
    environment: str | None
    created_at: datetime
    updated_at: datetime
    trajectory_data: dict[str, Any]  # an episode's `Trajectory`, or a session's events by their keys
    agent_id: str | None  # the run
    published_to_hf: bool
    hf_dataset_id: str | None
    hf_repo_url: str | None


class TrajectoryList(BaseModel):
    trajectories: list[StoredTrajectory]
    count: int


class TrajectoryStats(BaseModel):
    total_trajectories: int
    total_events: int
    unpublished_count: int
    published_count: int


class CoordinatorStats(TrajectoryStats):
    nats_connected: bool
    supabase_connected: bool


class ImportCounts(BaseModel):
    rows: int
    added: int
    known: int  # rows that were stored already
    good: int  # by `success`, or else by a reward above 0
    bad: int


class WrongAnswersQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run_id: RunId
    label: str | None = Field(default=None, description="Only tasks with this expected answer.")
    predicted: str | None = Field(default=None, description="Only replies that give this label.")
    no_label: bool = Field(default=False, description="Only replies that are no label.")
    offset: int = Field(default=0, ge=0)
    limit: int | None = Field(default=None, ge=1, description="By default all.")


class WrongAnswer(BaseModel):
    id: str  # the episode's
    task_id: str
    prompt: str  # the last user message that the episode began with
    last_prompt: str | None = None  # a later user message, if the final reply came after one
    expected: str | None  # None if the task has no answer, as in an environment
    reply: str
    predicted: str | None  # the label that the reply gives
    unfinished: bool


class WrongAnswerList(BaseModel):
    run_id: str
    tasks: int  # in the final test
    wrong: int
    matching: int  # the wrong answers that pass the query's filters
    has_labels: bool  # whether the answers are a closed set of labels
    answers: list[WrongAnswer]
