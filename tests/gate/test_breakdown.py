import json

import pytest

from evomesh.core.tasks import Task
from evomesh.data.task_files.task_set import TaskRow, TaskSet
from evomesh.gate.breakdown import break_down
from evomesh.rollout.transcript import Transcript
from evomesh.scorers import MATCH_CASE
from evomesh.scorers.labels import MOST_LABELS, accepts


def played(training, tested, scorer="exact"):
    """`training` holds answers, and `tested` pairs of an answer and a reply."""
    rows = [TaskRow(prompt=f"train {n}", answer=answer, split="train") for n, answer in enumerate(training)]
    rows.append(TaskRow(prompt="validation", answer=training[0], split="validation"))
    transcripts = []
    for n, (answer, reply) in enumerate(tested):
        rows.append(TaskRow(prompt=f"test {n}", answer=answer, split="test"))
        task = rows[-1].task()
        success = scorer in ("exact", "number") and accepts(scorer, reply, task.data)
        transcripts.append(Transcript("file", task, answer=reply, success=success))
    return TaskSet(scorer=scorer, rows=rows), transcripts


PETS = ["cat"] * 5 + ["dog"] * 4 + ["fish"] * 3


def test_labels_are_counted_and_add_up_to_the_score():
    tested = [("cat", "Cat."), ("dog", "cat"), ("Dog", "CAT"), ("dog", "dog"), ("dog", "a wolf"), ("cat", "dog")]
    tasks, transcripts = played(PETS, tested)
    transcripts[-1].fail("error", "an outage, which counts nowhere", "outage")
    found = break_down(tasks, transcripts)
    assert (found.tasks, found.correct, found.trivial_guess, found.trivial_success_rate) == (5, 2, "cat", 1 / 5)
    assert found.labels.model_dump() == {
        "scores": [
            {"label": "dog", "tasks": 4, "correct": 1},
            {"label": "cat", "tasks": 1, "correct": 1},
            {"label": "fish", "tasks": 0, "correct": 0},
        ],
        "confused": 2,
        "confusions": [{"expected": "dog", "predicted": "cat", "count": 2}],
        "no_label": 1,
        "unfinished": 0,
        "no_label_replies": [{"reply": "a wolf", "count": 1}],
    }


def test_the_scorer_says_which_label_a_reply_gives():
    found = break_down(*played(["1", "2", "2"] * 4, [("1", "It is 2."), ("2", "3")], "number"))
    assert [(one.expected, one.predicted) for one in found.labels.confusions] == [("1", "2")]
    assert (found.labels.no_label, found.trivial_success_rate) == (1, 0.5)


def test_an_unfinished_reply_is_no_label_even_if_it_spells_one():
    tasks, transcripts = played(PETS, [("cat", "dog")])
    transcripts[0].ending = "unfinished"
    report = break_down(tasks, transcripts).labels
    assert (report.confused, report.no_label, report.unfinished) == (0, 1, 1)


def test_a_choice_may_be_given_in_any_form_that_the_scorer_reads():
    tasks, transcripts = played(["A", "B", "B"] * 4, [("A", "(B)"), ("A", "blue"), ("B", "green")], "choice")
    for transcript in transcripts:
        transcript.task.data["prompt"] = "Which?\nA. red\nB. blue"
    report = break_down(tasks, transcripts).labels
    assert [one.model_dump() for one in report.confusions] == [{"expected": "A", "predicted": "B", "count": 2}]
    assert report.no_label == 1


def test_labels_that_differ_by_case_stay_apart_if_the_scorer_tells_them_apart():
    tasks, transcripts = played(["MB", "Mb"] * 4, [("MB", "Mb"), ("MB", "mb")])
    for row in tasks.rows:
        row.more[MATCH_CASE] = True
    for transcript in transcripts:
        transcript.task.data[MATCH_CASE] = True
        transcript.success = False
    report = break_down(tasks, transcripts).labels
    assert [one.model_dump() for one in report.confusions] == [{"expected": "MB", "predicted": "Mb", "count": 1}]
    assert report.no_label == 1


def test_open_answers_have_a_trivial_guess_and_no_labels():
    found = break_down(*played(["7", *map(str, range(30))], [("7.0", "1"), ("8", "8")], "number"))
    assert (found.trivial_guess, found.trivial_success_rate, found.labels) == ("7", 0.5, None)


def test_the_guess_for_worked_solutions_is_their_commonest_result():
    solutions = [f"First {n}.\n#### {result}" for n, result in enumerate([3, 5, 5, 8])]
    found = break_down(*played(solutions, [("So.\n#### 5", "1"), ("So.\n#### 3", "1")], "number"))
    assert (found.trivial_guess, found.trivial_success_rate) == ("5", 0.5)


@pytest.mark.parametrize("scorer", ["regex", "none", "a_plug_in"])
def test_nothing_is_said_without_a_built_in_scorer_of_answers(scorer):
    assert break_down(*played(PETS, [("cat", "cat")], scorer)) is None


def test_an_agents_own_tasks_are_broken_down():
    own = [{"n": n, "answer": answer} for n, answer in enumerate(PETS * 3)]
    rows = [TaskRow(prompt=json.dumps(task), answer=None, more={"task": task}) for task in own]
    transcript = Transcript("agent", Task("id", rows[0].more), answer="fish")
    found = break_down(TaskSet(scorer="exact", rows=rows, verbatim=True), [transcript])
    assert [(one.expected, one.predicted) for one in found.labels.confusions] == [("cat", "fish")]


def test_a_breakdown_stays_small():
    names = [f"{n:0100}" for n in range(MOST_LABELS)]
    tested = [(names[n % 500], names[n % 499] if n % 2 else f"{n} " * 500) for n in range(5000)]
    found = break_down(*played(names * 2, tested))
    assert found.correct + found.labels.confused + found.labels.no_label == 5000
    assert len(found.model_dump_json()) < 100_000
