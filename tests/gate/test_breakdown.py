"""The error analysis of a test: the trivial guess, accuracy by label, and confusions."""

import json

import pytest

from evomesh.core.tasks import Task
from evomesh.data.task_files.task_set import TaskRow, TaskSet
from evomesh.gate.breakdown import break_down
from evomesh.rollout.record import EpisodeRecord
from evomesh.scorers import MATCH_CASE
from evomesh.scorers.labels import MAX_LABELS, accepts

PETS = ["cat"] * 5 + ["dog"] * 4 + ["fish"] * 3


def play_test(training, tested, scorer="exact"):
    """A task set and the episodes of its test. `training` holds answers, and `tested` pairs of answer and reply."""
    rows = [TaskRow(prompt=f"train {n}", answer=answer, split="train") for n, answer in enumerate(training)]
    rows.append(TaskRow(prompt="validation", answer=training[0], split="validation"))
    episodes = []
    for n, (answer, reply) in enumerate(tested):
        row = TaskRow(prompt=f"test {n}", answer=answer, split="test")
        rows.append(row)
        task = row.task()
        success = scorer in ("exact", "number") and accepts(scorer, reply, task.data)
        episodes.append(EpisodeRecord("file", task, answer=reply, success=success))
    return TaskSet(scorer=scorer, rows=rows), episodes


def confusions_in(report):
    return [(confusion.expected, confusion.predicted, confusion.count) for confusion in report.confusions]


def test_labels_are_counted_and_add_up_to_the_score():
    tested = [("cat", "Cat."), ("dog", "cat"), ("Dog", "CAT"), ("dog", "dog"), ("dog", "a wolf"), ("cat", "dog")]
    tasks, episodes = play_test(PETS, tested)
    episodes[-1].fail("error", "an outage, which counts nowhere", "outage")
    breakdown = break_down(tasks, episodes)
    assert breakdown.tasks == 5
    assert breakdown.correct == 2
    assert breakdown.trivial_guess == "cat"
    assert breakdown.trivial_success_rate == 1 / 5
    assert breakdown.labels.model_dump() == {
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
    breakdown = break_down(*play_test(["1", "2", "2"] * 4, [("1", "It is 2."), ("2", "3")], "number"))
    assert confusions_in(breakdown.labels) == [("1", "2", 1)]
    assert breakdown.labels.no_label == 1
    assert breakdown.trivial_success_rate == 0.5


def test_an_unfinished_reply_is_no_label_even_if_it_spells_one():
    tasks, episodes = play_test(PETS, [("cat", "dog")])
    episodes[0].ending = "unfinished"
    report = break_down(tasks, episodes).labels
    assert report.confused == 0
    assert report.no_label == 1
    assert report.unfinished == 1


def test_a_choice_may_be_given_in_any_form_that_the_scorer_reads():
    tasks, episodes = play_test(["A", "B", "B"] * 4, [("A", "(B)"), ("A", "blue"), ("B", "green")], "choice")
    for episode in episodes:
        episode.task.data["prompt"] = "Which?\nA. red\nB. blue"
    report = break_down(tasks, episodes).labels
    assert confusions_in(report) == [("A", "B", 2)]
    assert report.no_label == 1


def test_labels_that_differ_by_case_stay_apart_if_the_scorer_tells_them_apart():
    tasks, episodes = play_test(["MB", "Mb"] * 4, [("MB", "Mb"), ("MB", "mb")])
    for row in tasks.rows:
        row.more[MATCH_CASE] = True
    for episode in episodes:
        episode.task.data[MATCH_CASE] = True
        episode.success = False
    report = break_down(tasks, episodes).labels
    assert confusions_in(report) == [("MB", "Mb", 1)]
    assert report.no_label == 1


def test_open_answers_have_a_trivial_guess_and_no_labels():
    breakdown = break_down(*play_test(["7", *map(str, range(30))], [("7.0", "1"), ("8", "8")], "number"))
    assert breakdown.trivial_guess == "7"
    assert breakdown.trivial_success_rate == 0.5
    assert breakdown.labels is None


def test_the_guess_for_worked_solutions_is_their_commonest_result():
    solutions = [f"First {n}.\n#### {result}" for n, result in enumerate([3, 5, 5, 8])]
    breakdown = break_down(*play_test(solutions, [("So.\n#### 5", "1"), ("So.\n#### 3", "1")], "number"))
    assert breakdown.trivial_guess == "5"
    assert breakdown.trivial_success_rate == 0.5


@pytest.mark.parametrize("scorer", ["regex", "none", "a_plug_in"])
def test_there_is_no_breakdown_without_a_built_in_scorer_of_answers(scorer):
    assert break_down(*play_test(PETS, [("cat", "cat")], scorer)) is None


def test_an_agents_own_tasks_are_broken_down():
    agent_tasks = [{"n": n, "answer": answer} for n, answer in enumerate(PETS * 3)]
    rows = [TaskRow(prompt=json.dumps(task), answer=None, more={"task": task}) for task in agent_tasks]
    episode = EpisodeRecord("agent", Task("id", rows[0].more), answer="fish")
    breakdown = break_down(TaskSet(scorer="exact", rows=rows, verbatim=True), [episode])
    assert confusions_in(breakdown.labels) == [("cat", "fish", 1)]


def test_a_breakdown_stays_small():
    names = [f"{n:0100}" for n in range(MAX_LABELS)]
    tested = []
    for n in range(5000):
        reply = names[n % 499] if n % 2 else f"{n} " * 500  # a label, or a long text that is none
        tested.append((names[n % 500], reply))
    breakdown = break_down(*play_test(names * 2, tested))
    assert breakdown.correct + breakdown.labels.confused + breakdown.labels.no_label == 5000
    assert len(breakdown.model_dump_json()) < 100_000
