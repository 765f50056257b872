"""Our records as rows of PMOVES's tables, and those rows read back."""

from contextlib import suppress
from typing import Any

from evomesh.chat.messages import decoded
from evomesh.core.text import storable
from evomesh.data.trajectories.trajectory import Trajectory
from rl_coordinator.pmoves.sessions import as_trajectory
from rl_coordinator.runs import views
from rl_coordinator.tables import Run

_RUN_COLUMNS = (
    *("run_id", "config", "status", "current_epoch", "total_epochs", "checkpoint_path"),
    *("final_reward", "mean_reward", "std_reward", "error_message", "exit_code"),
    *("started_at", "completed_at", "created_at", "updated_at"),
)


def run_row(run: Run) -> dict[str, Any]:
    """Without its `id`: a row that is there under its run id keeps its own."""
    row = views.summary(run).model_dump()
    return {column: row[column] for column in _RUN_COLUMNS}


def trajectory_row(entry: Any, trajectory: Trajectory) -> dict[str, Any]:
    copied = "id", "session_id", "event_count", "task_type", "environment", "created_at", "updated_at"
    return {column: getattr(entry, column) for column in copied} | {
        "trajectory_data": trajectory.model_dump(mode="json") if entry.shard else trajectory.metadata["events"],
        "agent_id": entry.run_id,
        **published(entry.dataset_id, entry.repo_url),
    }


def published(dataset_id: str | None, repo_url: str | None) -> dict[str, Any]:
    return {"published_to_hf": dataset_id is not None, "hf_dataset_id": dataset_id, "hf_repo_url": repo_url}


def publication_row(publication: Any) -> dict[str, Any]:
    copied = (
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
    own = {"id": publication.id, "created_at": publication.created_at}
    return {column: publication.facts.get(column) for column in copied} | own


def read_trajectory(row: dict[str, Any]) -> Trajectory:
    data = read_data(row["trajectory_data"])
    with suppress(ValueError):
        if "prompt_length" in data:  # another mesh's episode
            return Trajectory.model_validate(data)
    return as_trajectory(dict.fromkeys(("environment", "task_type", "created_at")) | row, data)


def read_data(stored: Any) -> dict[str, Any]:
    """Old rows hold their object as a string, or as an array of such strings."""
    value, merged = decoded(stored), dict[str, Any]()
    for index, piece in enumerate(map(decoded, value if isinstance(value, list) else [value])):
        merged |= piece if isinstance(piece, dict) else {f"piece_{index}": piece}
    return dict(storable(merged))
