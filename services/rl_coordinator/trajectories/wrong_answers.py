"""Finding the wrong answers in a run's final test."""

from difflib import get_close_matches

from evomesh.contracts.trajectories import WrongAnswer, WrongAnswerList, WrongAnswersQuery
from evomesh.core.errors import Conflict, Invalid, NotFound
from evomesh.core.text import shorten
from evomesh.gate.wrong_answers import labels_of, wrong_answers
from evomesh.scorers import plain
from evomesh.scorers.labels import Labels
from rl_coordinator.runs import lifecycle, scores
from rl_coordinator.tables import trajectories
from rl_coordinator.trajectories.catalog import Entry, TrajectoryCatalog, entries_of_batch


def find_wrong_answers(catalog: TrajectoryCatalog, query: WrongAnswersQuery) -> WrongAnswerList:
    run = catalog.database.wait(lambda sql: lifecycle.get(sql, query.run_id))
    if run.status != "completed":
        raise Conflict(f"Run {run.run_id} is {run.status}. Only a completed run has a final test.")
    metrics = scores.final_metrics(run)
    if "task_success_rate" not in metrics:
        raise Conflict(f"The replies of run {run.run_id} are neither right nor wrong. See its episodes instead.")
    failed = entries_of_batch(run, kind="final").where(trajectories.c.success.is_(False))
    labels = labels_of(run.breakdown)
    if labels is None and (query.predicted is not None or query.no_label):
        raise Invalid(f"Run {run.run_id} has no closed set of labels, so its replies can't be chosen by label.")

    catalog.catch_up()
    entries = catalog.rows(Entry, failed)
    episodes = (episode for _, episode in catalog.load(entries))
    matching = _filter(wrong_answers(episodes, run.breakdown), query, labels)
    return WrongAnswerList(
        run_id=run.run_id,
        tasks=int(metrics["eval_tasks"]),
        wrong=len(entries),
        matching=len(matching),
        has_labels=labels is not None,
        answers=matching[query.offset :][: query.limit],
    )


def _filter(answers: list[WrongAnswer], query: WrongAnswersQuery, labels: Labels | None) -> list[WrongAnswer]:
    if query.label is not None and labels:
        expected = _require_label(query.label, labels)
        answers = [answer for answer in answers if answer.expected == expected]
    elif query.label is not None:
        answers = [answer for answer in answers if plain(answer.expected or "") == plain(query.label)]
    if query.predicted is not None and labels:
        predicted = _require_label(query.predicted, labels)
        answers = [answer for answer in answers if answer.predicted == predicted]
    if query.no_label:
        answers = [answer for answer in answers if answer.predicted is None]
    return answers


def _require_label(text: str, labels: Labels) -> str:
    """A mistyped label must not look like a label without wrong answers."""
    label = labels.named(text)
    if label is None:
        nearest = get_close_matches(text, labels.names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise NotFound(f"There is no label {shorten(text, 100)!r}.{hint}")
    return label
