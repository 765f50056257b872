"""The gate's significance tests, their error rates and their wording."""

import pytest

from benchmarks.gate import false_passes, false_promotions, power
from evomesh.core.errors import Invalid
from evomesh.core.number_format import percent
from evomesh.gate.paired import LEVEL, min_test_tasks, paired_test
from evomesh.infra.verdicts import Result, compare

METRICS = ("success_rate", "mean_reward", "loss")


def outcomes(won, lost, tied=0):
    before = [False] * won + [True] * lost + [True] * tied
    after = [True] * won + [False] * lost + [True] * tied
    return before, after


@pytest.mark.parametrize(
    ("won", "lost", "p_value"),
    [(0, 0, 1), (4, 0, 1 / 16), (5, 0, 1 / 32), (8, 2, 56 / 1024), (9, 1, 11 / 1024), (0, 9, 1)],
)
def test_the_gate_is_an_exact_sign_test(won, lost, p_value):
    gate = paired_test(*outcomes(won, lost, tied=20))
    assert gate.p_value == pytest.approx(p_value)
    assert gate.passed == (p_value <= 0.05)
    assert gate.tasks == won + lost + 20


def test_the_gate_needs_enough_tasks():
    before, after = outcomes(min_test_tasks(LEVEL), 0)
    assert paired_test(before, after).passed
    assert not paired_test(before[1:], after[1:]).passed
    assert paired_test(*outcomes(10_000, 0)).passed


def test_a_p_value_is_never_zero():
    gate = paired_test(*outcomes(4500, 20))
    assert gate.p_value > 0
    assert gate.reason.endswith("(sign test, p < 1e-12).")


@pytest.mark.parametrize(
    ("right", "tasks", "shown"),
    [(2783, 3079, "90.4%"), (4980, 5000, "99.6%"), (4999, 5000, "99.98%"), (1, 5000, "0.02%"), (13, 64, "20%")],
)
def test_a_score_has_the_decimals_that_it_needs(right, tasks, shown):
    assert percent(right / tasks, tasks) == shown


def test_a_mean_is_judged_by_the_size_of_its_changes_and_a_lower_loss_is_better():
    before = [0.3, 0.2, 0.4, 0.3, 0.3, 0.3]
    after = [0.9, 0.9, 0.9, 0.8, 1.0, 0.9]
    gate = paired_test(before, after, metric="mean_reward")
    assert gate.passed
    assert gate.p_value == 1 / 64
    assert gate.metric == "mean_reward"
    assert gate.effect == pytest.approx(0.6, abs=1e-4)
    assert (gate.effect_low, gate.effect_high) == pytest.approx((0.5061, 0.6939), abs=1e-4)
    assert not paired_test(before, after, metric="loss").passed
    assert paired_test(after, before, metric="loss").passed
    # One large loss outweighs ten small gains.
    assert not paired_test([5] * 11, [5.1] * 10 + [0], metric="mean_reward").passed


def test_the_verdict_names_the_rival_and_the_tasks_that_it_did_not_meet():
    champion = {str(task): Result(1, failed=False) for task in range(10)}
    challenger = {str(task): Result(1, failed=False) for task in range(4, 20)}
    gate = compare(champion, challenger, LEVEL, "success_rate", "the champion")
    assert gate.tasks == 6
    assert gate.reason.endswith("left out: 10.")
    assert "starting model" not in gate.reason
    with pytest.raises(Invalid, match="different tasks"):
        compare(champion, {"other": Result(1, failed=False)}, LEVEL, "success_rate")


@pytest.mark.parametrize("metric", METRICS)
def test_a_task_without_a_score_stays_in_and_never_favours_the_later_model(metric):
    good = 0.0 if metric == "loss" else 1.0
    scored = {str(task): Result(abs(good - task % 2), failed=False) for task in range(40)}
    unscored = {task: result if result.score == good else Result(None, failed=True) for task, result in scored.items()}
    for before, after in ((scored, unscored), (unscored, scored)):
        gate = compare(before, after, LEVEL, metric)
        assert gate.tasks == 40
        assert gate.baseline == 0.5
        assert gate.trained == 0.5
        assert not gate.passed


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
def test_a_model_that_is_no_better_seldom_passes_with_errors_changed_files_and_repeated_attempts(metric):
    assert 0 < false_promotions(metric, tasks=48, tries=3, trials=400) <= LEVEL


def test_an_equal_model_passes_no_more_often_than_the_significance_level():
    assert 0 < false_passes("success_rate", tasks=64, trials=1500) <= LEVEL


@pytest.mark.parametrize("metric", METRICS)
def test_a_model_that_is_clearly_better_passes(metric):
    assert power(metric, tasks=64, gain=0.5, trials=40) > 0.9
