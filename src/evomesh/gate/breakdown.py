"""Error analysis of a test on uploaded tasks: the trivial guess, accuracy by label, and confusions."""

from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import Any

from evomesh.contracts.breakdown import Breakdown, Confusion, LabelReport, LabelScore, ReplyCount
from evomesh.core.text import shorten, storable
from evomesh.data.task_files.cells import as_answer
from evomesh.data.task_files.task_set import TaskRow, TaskSet
from evomesh.rollout.record import EpisodeRecord
from evomesh.scorers import MATCH_CASE, SCORERS, as_reply
from evomesh.scorers.labels import MAX_LABEL_LENGTH, Labels, accepts
from evomesh.scorers.marks import marked_result

_MAX_CONFUSIONS = 20
_MAX_REPLIES = 10


def break_down(tasks: TaskSet, episodes: Sequence[EpisodeRecord]) -> Breakdown | None:
    """None for a mix of environments, and where the answers are patterns or the scorer is not built in."""
    scored = [episode for episode in episodes if not episode.is_lost]
    scorer = SCORERS.get(tasks.scorer)
    if scorer is None or scorer.is_graded or not scorer.answer_is_reply:
        return None
    if len({episode.environment for episode in scored}) != 1:
        return None
    test_tasks = [scorer_input(episode.task.data) for episode in scored]
    if any(task["answer"] is None for task in test_tasks):
        return None

    guess = _commonest_training_answer(tasks)
    solved_by_guess = sum(accepts(tasks.scorer, guess, task) for task in test_tasks)
    match_case = any(row.more.get(MATCH_CASE) is True for row in tasks.rows)
    labels = Labels.find([_answer_of(row) for row in tasks.rows], tasks.scorer, match_case)
    return Breakdown(
        scorer=tasks.scorer,
        tasks=len(scored),
        correct=sum(episode.success for episode in scored),
        trivial_guess=excerpt(_final_result(guess, tasks.scorer)),
        trivial_success_rate=solved_by_guess / len(scored),
        labels=_label_report(labels, scored) if labels else None,
    )


def scorer_input(task: dict[str, Any]) -> dict[str, Any]:
    """A task as its scorer gets it. An agent's own task is nested under `task`."""
    if "answer" in task:
        return task
    agent_task = task.get("task")
    if isinstance(agent_task, dict):
        return agent_task | {"answer": as_answer(agent_task.get("answer"))}
    return task | {"answer": None}


def _answer_of(row: TaskRow) -> Any:
    return scorer_input(row.more)["answer"] if row.answer is None else row.answer


def _commonest_training_answer(tasks: TaskSet) -> str:
    training_rows = tasks.splits().draw("train", len(tasks.rows), Random(0))
    answers = [as_reply(_answer_of(tasks.rows[index])) for index in sorted(training_rows)]
    results = [_final_result(answer, tasks.scorer) for answer in answers]
    commonest = Counter(results).most_common(1)[0][0]
    return answers[results.index(commonest)]


def _final_result(answer: str, scorer: str) -> str:
    """No two worked solutions are alike, but these scorers compare only the final result."""
    if scorer in ("number", "math", "choice"):
        return marked_result(answer) or answer
    return answer


def _label_report(labels: Labels, scored: Sequence[EpisodeRecord]) -> LabelReport | None:
    scores = {name: LabelScore(label=name, tasks=0, correct=0) for name in labels.names}
    confusions: Counter[tuple[str, str]] = Counter()
    no_label: Counter[str] = Counter()
    unfinished = 0
    for episode in scored:
        task = scorer_input(episode.task.data)
        expected = labels.named(as_reply(task["answer"]))
        if expected is None:  # the tasks are not from this file
            return None
        scores[expected].tasks += 1
        if episode.success:
            scores[expected].correct += 1
            continue
        reply = episode.final_output or ""
        cut_off = episode.ending == "unfinished"
        predicted = None if cut_off or episode.error else labels.predicted(reply, task)
        if predicted is None:
            no_label[excerpt(reply)] += 1
            if cut_off:
                unfinished += 1
        else:
            confusions[expected, predicted] += 1
    return LabelReport(
        scores=sorted(scores.values(), key=_worst_first),
        confused=confusions.total(),
        confusions=[
            Confusion(expected=expected, predicted=predicted, count=count)
            for (expected, predicted), count in confusions.most_common(_MAX_CONFUSIONS)
        ],
        no_label=no_label.total(),
        unfinished=unfinished,
        no_label_replies=[ReplyCount(reply=reply, count=count) for reply, count in no_label.most_common(_MAX_REPLIES)],
    )


def _worst_first(score: LabelScore) -> tuple[bool, float, int, str]:
    is_untested = score.tasks == 0
    accuracy = score.correct / max(score.tasks, 1)
    return is_untested, accuracy, -score.tasks, score.label


def excerpt(text: str) -> str:
    return str(storable(shorten(text.strip(), MAX_LABEL_LENGTH), nul=False))
