"""The tests that a model which has learnt from feedback must pass: on held-out feedback, and as a canary."""

from itertools import permutations
from random import Random
from statistics import fmean

import pytest

from benchmarks.canary import summarize
from evomesh.contracts.events.payloads import FeedbackTest
from evomesh.contracts.traffic import Tally
from evomesh.gate.feedback import as_metrics, forgetting_test, ranking_test, with_feedback
from evomesh.gate.paired import paired_test
from evomesh.gate.sequential import Evidence, expected_rating, weigh


def auc(ratings, scores):
    pairs = permutations(zip(ratings, scores, strict=True), 2)
    return fmean(0.5 if high == low else high > low for (better, high), (worse, low) in pairs if better > worse)


def test_the_ranking_is_the_share_of_rightly_ordered_pairs():
    rng = Random(0)
    ratings = [rng.choice([0, 0.5, 1]) for _ in range(40)]
    before = [rng.randrange(5) for _ in ratings]
    after = [rating + rng.random() for rating in ratings]
    test = ranking_test(list(map(str, range(40))), ratings, before, after)
    assert (test.before, test.after) == pytest.approx((auc(ratings, before), auc(ratings, after)))
    assert test.p_value < 0.001


@pytest.mark.slow
@pytest.mark.parametrize(("share_up", "copies"), [(0.5, 1), (0.15, 1), (0.5, 4)])
def test_random_thumbs_seldom_pass(share_up, copies):
    """Also if most thumbs are down, and if an episode's calls all say the same."""
    rng = Random(0)
    passed = 0
    for _ in range(200):
        episodes = [(str(n), float(rng.random() < share_up), rng.random(), rng.random()) for n in range(50)]
        passed += ranking_test(*zip(*episodes * copies, strict=True)).p_value <= 0.05
    assert passed <= 16  # 5% of 200, and two standard errors


def test_a_model_that_is_only_surer_or_has_one_kind_of_rating_does_not_pass():
    scores = [-0.1 * number for number in range(20)]
    episodes = list(map(str, range(20)))
    assert ranking_test(episodes, [1, 0] * 10, scores, [3 * score for score in scores]).p_value == 1
    assert ranking_test(episodes, [1] * 20, scores, scores[::-1]).p_value == 1


@pytest.mark.parametrize(
    ("has_won", "lost", "passes"), [(True, 0, True), (True, 2, True), (True, 3, False), (False, 0, False)]
)
def test_it_must_win_on_the_feedback_and_not_lose_on_the_fixed_tasks(has_won, lost, passes):
    ratings = [1, 0] * 10
    test = ranking_test(list(map(str, range(20))), ratings, [0] * 20, ratings if has_won else [0] * 20)
    before = [1] * 20
    after = [0] * lost + [1] * (20 - lost)
    gate = with_feedback(paired_test(before, after), forgetting_test(before, after, "success_rate"), as_metrics(test))
    assert gate.passed == passes
    assert gate.feedback == test


@pytest.mark.parametrize(("rise", "has_forgotten"), [(-0.3, False), (0.001, False), (0.04, False), (0.06, True)])
def test_a_held_out_loss_may_rise_a_little(rise, has_forgotten):
    before = [number / 10 for number in range(10, 40)]
    assert (forgetting_test(before, [loss + rise for loss in before], "loss") <= 0.2) == has_forgotten


def test_a_modest_win_on_little_feedback_reaches_the_canary_however_many_have_tried():
    test = FeedbackTest(before=0.82, after=0.89, episodes=80, p_value=0.08)
    fixed = paired_test([1, 0], [1, 0], level=0.001)
    gate = with_feedback(fixed, 1, as_metrics(test))
    assert (gate.passed, gate.level) == (True, 0.2)
    assert not with_feedback(fixed, 1, as_metrics(test.model_copy(update={"p_value": 0.21}))).passed


@pytest.mark.slow
def test_a_canary_seldom_promotes_an_equal_model_and_withdraws_a_worse_one():
    assert summarize(0.5, 0, trials=200, read_every=20, drift=-0.3)["promoted"] <= 0.05
    worse = summarize(0.8, -0.1, trials=100, read_every=20)
    assert worse["promoted"] == 0
    assert worse["withdrawn"] >= 0.95
    assert summarize(0.5, 0.2, trials=50, read_every=20)["promoted"] == 1
    assert summarize(0.85, 0.05, trials=100, read_every=50)["promoted"] >= 0.85


def test_complaints_alone_decide_a_canary():
    expected = expected_rating(0)
    champion = Tally(False, None, 0, 800)
    assert weigh([Tally(True, None, 0, 50), champion], 0.2, expected).better == 1
    assert weigh([Tally(True, None, 0, 200), champion], 0.2, expected).better == 0
    assert weigh([Tally(True, None, 0, 400), champion], 0.2, expected).worse == 1


def test_each_episode_is_weighed_by_the_share_that_it_began_with():
    """Equal models, whose complaints follow the share."""
    tallies = [Tally(True, 0.2, 0, 200), Tally(False, 0.2, 0, 800), Tally(True, 0.5, 0, 500), Tally(False, 0.5, 0, 500)]
    assert weigh(tallies, 0.2, expected_rating(0)) == Evidence(better=0, worse=0)
