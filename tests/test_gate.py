from random import Random

import pytest

from evomesh.gate.figures import percent
from evomesh.gate.sign_test import LEVEL, fewest_tasks, judge


def outcomes(won, lost, tied=0):
    before = [False] * won + [True] * lost + [True] * tied
    after = [True] * won + [False] * lost + [True] * tied
    return dict(enumerate(before)), dict(enumerate(after))


@pytest.mark.parametrize(
    ("won", "lost", "p_value"),
    [(0, 0, 1), (4, 0, 1 / 16), (5, 0, 1 / 32), (8, 2, 56 / 1024), (9, 1, 11 / 1024), (0, 9, 1)],
)
def test_the_gate_is_an_exact_sign_test(won, lost, p_value):
    gate = judge(*outcomes(won, lost, tied=20))
    assert (gate.p_value, gate.passed, gate.tasks) == (p_value, p_value <= 0.05, won + lost + 20)


def test_the_gate_needs_enough_tasks_and_leaves_faults_out():
    before, after = outcomes(fewest_tasks(LEVEL), 0)
    assert judge(before, after).passed
    assert not judge(before | {0: None}, after).passed
    assert judge(*outcomes(10_000, 0)).passed


def test_a_p_value_is_never_zero():
    gate = judge(*outcomes(4500, 20))
    assert gate.p_value > 0
    assert gate.reason.endswith("(sign test, p < 1e-12).")


@pytest.mark.parametrize(
    ("right", "tasks", "shown"),
    [(2783, 3079, "90.4%"), (4980, 5000, "99.6%"), (4999, 5000, "99.98%"), (1, 5000, "0.02%"), (13, 64, "20%")],
)
def test_a_score_has_the_decimals_that_it_needs(right, tasks, shown):
    assert percent(right / tasks, tasks) == shown


def share_passing(tasks, low, high, gain, trials=3000):
    """Each task has its own chance of being solved, which the trained model raises by `gain`."""
    rng, passed = Random(0), 0
    for _ in range(trials):
        chances = [rng.uniform(low, high) for _ in range(tasks)]
        passed += judge(*({n: rng.random() < p + lift for n, p in enumerate(chances)} for lift in (0, gain))).passed
    return passed / trials


@pytest.mark.parametrize(("tasks", "low", "high"), [(16, 0.5, 0.5), (64, 0, 1), (64, 0.05, 0.3), (200, 0.4, 0.6)])
def test_a_model_that_is_no_better_passes_no_more_often_than_the_level(tasks, low, high):
    assert 0 < share_passing(tasks, low, high, gain=0) <= LEVEL


def test_a_model_that_is_clearly_better_passes():
    assert share_passing(64, 0.2, 0.6, gain=0.3, trials=300) > 0.9
