"""Which turn gets which credit."""

import math

import pytest
import torch

from evomesh.core.errors import Unavailable
from evomesh.core.run_config import RL
from evomesh.train.advantages import against_peers, against_values, leave_one_out, normalized
from tests.support.models import random_model
from tests.support.toys import Scripted, WatchedTrainer, piece_model, piece_tokenizer


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    random_model(folder, "llama", piece_tokenizer())
    return folder


def credits(toy, *scripts, observation="lo", **settings):
    one_group = {"batch_size": 1, "group_size": len(scripts)}
    trainer = WatchedTrainer(toy, Scripted(*scripts, observation=observation), **one_group | settings)
    return trainer.credits(trainer.step(1)[0])


def test_the_estimates_by_hand():
    assert normalized([1, 0, 0, 0]) == pytest.approx([3**0.5, *[-(3**-0.5)] * 3])
    assert leave_one_out([1, 0, 0, 0]) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    # The TD errors are 0 + 0.9 * 0.4 - 0.2 and 1 - 0.4.
    assert against_values([0, 1], [0.2, 0.4], 0.9, 0.5) == pytest.approx([0.16 + 0.45 * 0.6, 0.6])


def test_grpo_compares_within_a_task_and_reinforce_within_the_batch(toy):
    scripts = [1], [1], [0], [0]
    assert credits(toy, *scripts, batch_size=2, group_size=2) == [[None]] * 4
    assert credits(toy, *scripts, batch_size=2, group_size=2, algorithm="reinforce++") == [[1], [1], [-1], [-1]]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", RL)
def test_both_actions_get_credit_however_long_the_observation_between_them(toy, algorithm):
    short, long = (
        credits(toy, [0, 1], [0, 0], observation="lo" * length, discount=0.9, algorithm=algorithm) for length in (1, 50)
    )
    assert short == long
    assert min(short[0]) > 0 > max(short[1])


def test_a_long_episode_counts_once_in_the_baseline(toy):
    assert credits(toy, [0, 0, 0, 0, 1], [0], algorithm="rloo") == [[1] * 5, [-1]]
    assert credits(toy, [0, 0, 0, 0, 1], [0]) == [[1] * 5, [-1]]


@pytest.mark.parametrize("estimate", [normalized, leave_one_out])
def test_equal_rewards_give_exactly_no_advantage(estimate):
    assert against_peers([[0.35]] * 8, 1.0, estimate) == [[0.0]] * 8


async def outage():
    raise ConnectionError


def test_a_missing_or_nan_reward_that_does_not_recur_is_no_zero(toy):
    trainer = WatchedTrainer(toy, Scripted([1], [None], [0], [math.nan], [1], [1], [1]), batch_size=1, group_size=4)
    episodes, metrics = trainer.step(1)
    assert trainer.credits(episodes) == [[1], [None], [-1], [None]]
    assert metrics["mean_reward"] == 0.5
    assert metrics["std_reward"] == 0.5
    assert metrics["episode_errors"] == 2


def test_a_missing_reward_that_recurs_while_others_finish_is_the_replys_doing(toy):
    trainer = WatchedTrainer(toy, Scripted([0], [None]), batch_size=1, group_size=2)
    episodes, metrics = trainer.step(1)
    assert trainer.credits(episodes) == [[1], [-1]]
    assert metrics["reply_errors"] == 1


@pytest.mark.parametrize("algorithm", RL)
def test_a_small_length_penalty_among_failures_stays_small(toy, algorithm):
    given = credits(toy, [-0.001], [-0.002], [-0.003], [-0.004], algorithm=algorithm)
    assert 0 < max(abs(episode[0]) for episode in given) < 0.01


@pytest.mark.parametrize("algorithm", RL)
def test_per_turn_credit_tells_an_early_reward_from_a_late_one(toy, algorithm):
    early, late = credits(toy, [1, 0, 0], [0, 0, 1], algorithm=algorithm)
    assert late[2] > 0 > early[2]


def test_reward_parts_are_weighted_and_reported(toy):
    scripts = [{"score": 1, "style": 0}], [{"score": 0, "style": 1}]
    assert credits(toy, *scripts, algorithm="rloo") == [[1], [-1]]
    trainer = WatchedTrainer(toy, Scripted(*scripts), algorithm="rloo", group_size=2, reward_weights={"style": 3})
    episodes, metrics = trainer.step(1)
    assert trainer.credits(episodes)[:2] == [[-2], [2]]
    assert metrics["reward_score"] == 0.5
    assert metrics["reward_style"] == 0.5
    assert metrics["mean_reward"] == 2


def test_an_episode_without_a_trained_token_changes_nothing_and_a_step_of_them_is_skipped(toy):
    def after(*scripts):
        trainer = WatchedTrainer(toy, Scripted(*scripts), batch_size=1, group_size=len(scripts))
        before = trainer.weights()
        metrics = trainer.step(1)[1]
        return before, trainer.weights(), metrics

    torch.testing.assert_close(after([1], [0])[1], after([1], [0], [None])[1], atol=1e-6, rtol=0)
    before, skipped, metrics = after([0], [0])
    torch.testing.assert_close(before, skipped, atol=0, rtol=0)
    assert metrics["trained_tokens"] == 0
    assert "loss" not in metrics


@pytest.mark.parametrize(
    ("scripts", "played", "trained"), [([[0], [0], [1], [0]], 4 + 2 + 2, 4), ([[0]], 4 * 4, 0), ([[1], [0]], 4, 4)]
)
def test_groups_without_signal_are_replaced_a_bounded_number_of_times(toy, scripts, played, trained):
    trainer = WatchedTrainer(toy, Scripted(*scripts), batch_size=2, group_size=2, resample_rounds=3)
    assert len(trainer.step(1)[0]) == played
    assert len(trainer.examples) == trained


def test_a_step_needs_only_some_episodes_without_a_fault(toy):
    sizes = {"batch_size": 2, "group_size": 2, "resample_rounds": 1}
    assert WatchedTrainer(toy, Scripted([1], [0], *[[outage]] * 4), **sizes).step(1)[1]["episode_errors"] == 4
    with pytest.raises(
        Unavailable, match="Every episode failed, the first in the environment toy: a reward must be a finite number"
    ):
        WatchedTrainer(toy, Scripted([None]), **sizes).step(1)


def test_the_turn_limit_grows_on_its_schedule(toy):
    trainer = WatchedTrainer(toy, Scripted([0] * 9), batch_size=1, group_size=2, horizon_schedule=[[0, 1], [2, 3]])
    assert [len(trainer.step(number)[0][0].turns) for number in (1, 2, 3)] == [1, 1, 3]
    assert {(len(episode.turns), episode.ending) for episode in trainer.context.evaluate()} == {(3, "horizon")}


@pytest.mark.slow
def test_the_value_head_learns_the_reward_to_come(toy):
    trainer = WatchedTrainer(toy, Scripted([1], [1], [1], [0]), algorithm="ppo", learning_rate=1e-9)
    losses = [trainer.step(number)[1]["value_loss"] for number in range(1, 31)]
    assert losses[0] == pytest.approx(0.75)
    assert losses[-1] == pytest.approx(0.75 * 0.25, abs=0.06)


def test_repeating_a_turn_ends_an_episode_and_never_saves_it_a_cost(tmp_path):
    piece_model(tmp_path)
    trainer = WatchedTrainer(tmp_path, Scripted([-1] * 8), max_repeats=2, horizon=8, max_new_tokens=1, batch_size=2)
    episodes, _ = trainer.step(1)
    stuck = [episode for episode in episodes if episode.ending == "repeating"]
    whole = [episode for episode in episodes if episode.ending == "done"]
    assert stuck
    assert whole
    assert all(episode.messages[-4:-2] == episode.messages[-2:] for episode in stuck)
    assert max(episode.reward for episode in stuck) < min(episode.reward for episode in whole)
