"""Finding the wrong answers in a run's final test."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import select

from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.names import RunId
from evomesh.core.text import shorten
from evomesh.gate.wrong_answers import labels_of, wrong_answers
from evomesh.scorers import plain
from evomesh.scorers.labels import Labels
from rl_coordinator.runs import lifecycle, scores
from rl_coordinator.tables import batches, trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, TrajectoryCatalog


class WrongQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run_id: RunId
    label: str | None = Field(default=None, description="Only tasks with this expected answer.")
    predicted: str | None = Field(default=None, description="Only replies that give this label.")
    no_label: bool = Field(default=False, description="Only replies that are no label.")
    offset: int = Field(default=0, ge=0)
    limit: int | None = Field(default=None, ge=1, description="By default all.")


def find_wrong(catalogue: TrajectoryCatalog, query: WrongQuery) -> dict[str, Any]:
    run = catalogue.database.wait(lambda sql: lifecycle.get(sql, query.run_id))
    if run.status != "completed":
        raise Conflict(f"Run {run.run_id} is {run.status}. Only a completed run has a final test.")
    if "task_success_rate" not in scores.final_metrics(run):
        raise Conflict(f"The replies of run {run.run_id} are neither right nor wrong. See its episodes instead.")
    if run.files_left:
        raise NotFound("The run's episodes were deleted, to make room.")
    breakdown = run.breakdown
    labels = labels_of(breakdown)
    if labels is None and (query.predicted is not None or query.no_label):
        raise Invalid(f"Run {run.run_id} has no closed set of labels, so its replies can't be chosen by label.")

    catalogue.catch_up()
    shard = select(batches.c.key).filter_by(run=run.number, kind="final").scalar_subquery()
    failed = ENTRIES.where(trajectories.c.shard == shard, trajectories.c.success.is_(False))
    entries = catalogue.entries(failed.order_by(trajectories.c.position))
    found = wrong_answers((episode for _, episode in catalogue.load(entries)), breakdown)

    if query.label is not None and labels:
        expected = _known(query.label, labels)
        found = [answer for answer in found if answer.expected == expected]
    elif query.label is not None:
        found = [answer for answer in found if plain(answer.expected or "") == plain(query.label)]
    if query.predicted is not None and labels:
        predicted = _known(query.predicted, labels)
        found = [answer for answer in found if answer.predicted == predicted]
    if query.no_label:
        found = [answer for answer in found if answer.predicted is None]
    return {
        "run_id": run.run_id,
        "tasks": int(scores.final_metrics(run)["eval_tasks"]),
        "wrong": len(entries),
        "matching": len(found),
        "has_labels": labels is not None,
        "answers": found[query.offset :][: query.limit],
    }


def _known(text: str, labels: Labels) -> str:
    """A mistyped label must not look like one without mistakes."""
    label = labels.named(text)
    if label is None:
        hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(text, labels.names, n=1))
        raise NotFound(f"There is no label {shorten(text, 100)!r}.{hint}")
    return label
