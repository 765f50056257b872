"""Converting runs, trajectories and publications to the rows of PMOVES's tables, and reading its trajectories."""

from contextlib import suppress

from evomesh.chat.messages import parse_if_json
from evomesh.contracts.trajectories import StoredTrajectory
from evomesh.core.text import storable
from evomesh.data.trajectories.trajectory import Trajectory
from rl_coordinator.pmoves import sessions
from rl_coordinator.replies import reply_from
from rl_coordinator.runs import views
from rl_coordinator.tables import JsonObject, PublicationRow, Run
from rl_coordinator.trajectories.catalog import Entry

# Without `id`: a row that Supabase has under the same run id keeps its own.
_RUN_COLUMNS = {
    "run_id",
    "config",
    "status",
    "current_epoch",
    "total_epochs",
    "checkpoint_path",
    "final_reward",
    "mean_reward",
    "std_reward",
    "error_message",
    "exit_code",
    "started_at",
    "completed_at",
    "created_at",
    "updated_at",
}
_PUBLICATION_COLUMNS = (
    "dataset_id",
    "repo_url",
    "trajectory_count",
    "model_id",
    "model_url",
    "hf_id",
    "revision",
    "gate",
    "run_id",
)


def run_row(run: Run) -> JsonObject:
    return views.summary(run).model_dump(include=_RUN_COLUMNS)


def stored_trajectory(entry: Entry, trajectory: Trajectory) -> StoredTrajectory:
    return reply_from(
        entry,
        StoredTrajectory,
        trajectory_data=trajectory.model_dump(mode="json") if entry.shard else trajectory.metadata["events"],
        agent_id=entry.run_id,
        **dataset_columns(entry.dataset_id, entry.repo_url),
    )


def trajectory_row(entry: Entry, trajectory: Trajectory) -> JsonObject:
    return {column: value for column, value in stored_trajectory(entry, trajectory) if column != "number"}


def dataset_columns(dataset_id: str | None, repo_url: str | None) -> JsonObject:
    """The columns of a trajectory that say where it is published."""
    return {"published_to_hf": dataset_id is not None, "hf_dataset_id": dataset_id, "hf_repo_url": repo_url}


def publication_row(publication: PublicationRow) -> JsonObject:
    row = {column: publication.facts.get(column) for column in _PUBLICATION_COLUMNS}
    return row | {"id": publication.id, "created_at": publication.created_at}


def read_trajectory(row: JsonObject) -> Trajectory:
    data = read_trajectory_data(row["trajectory_data"])
    if "prompt_length" in data:  # another mesh's episode
        with suppress(ValueError):
            return Trajectory.model_validate(data)
    return sessions.as_trajectory(
        row["id"],
        row["session_id"],
        data,
        task_type=row.get("task_type"),
        environment=row.get("environment"),
        created_at=row.get("created_at"),
    )


def read_trajectory_data(stored: object) -> JsonObject:
    """Old rows hold their object as a string, or as an array of such strings."""
    value = parse_if_json(stored)
    pieces = value if isinstance(value, list) else [value]
    merged: JsonObject = {}
    for index, piece in enumerate(map(parse_if_json, pieces)):
        if isinstance(piece, dict):
            merged.update(piece)
        else:
            merged[f"piece_{index}"] = piece
    return dict(storable(merged))
