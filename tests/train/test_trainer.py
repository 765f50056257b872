"""Tiny real runs."""

import asyncio
import math
from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch

from evomesh.core.run_config import RL
from evomesh.envs.fetch import Fetch
from evomesh.model import hardware
from evomesh.model.sampling import Diverged
from tests.support.models import random_model
from tests.support.toys import Scripted, WatchedTrainer, piece_tokenizer

FAST = {"learning_rate": 2e-3, "eval_tasks": 16}


def success(trainer):
    return fmean(episode.success for episode in trainer.context.evaluate())


@pytest.mark.parametrize(
    "settings",
    [*({"algorithm": name} for name in RL), {"tune": "all", "learning_rate": 5e-4}, {"passes": 2, "kl_coef": 0.01}],
    ids=str,
)
def test_held_out_success_rises(novice, settings):
    trainer = WatchedTrainer(novice, Fetch(), **FAST | settings)
    before = success(trainer)
    for number in range(1, 7):
        trainer.step(number)
    assert before < 0.2 < 0.8 < success(trainer)


@pytest.mark.parametrize(
    "settings", [{}, {"algorithm": "ppo", "passes": 2}, {"tune": "all", "kl_coef": 0.1, "learning_rate": 1e-4}], ids=str
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_six_steps_equal_three_a_restart_and_three(novice, tmp_path, settings, precision):
    hardware.set_precision(precision)

    def run(trainer, numbers):
        steps = [trainer.step(number) for number in numbers]
        return [([episode.task.id for episode in episodes], metrics["learning_rate"]) for episodes, metrics in steps]

    unbroken, first, second = (WatchedTrainer(novice, Fetch(), **settings) for _ in range(3))
    expected = run(unbroken, range(1, 7))
    before = run(first, range(1, 4))
    first.save(tmp_path)
    second.restore(tmp_path)
    assert before + run(second, range(4, 7)) == expected
    torch.testing.assert_close(second.weights(), unbroken.weights(), atol=0, rtol=0)


def test_a_run_from_a_saved_adapter_trains_it_and_keeps_it_as_the_kl_reference(novice, tmp_path):
    start = tmp_path / "start"
    start.mkdir()
    parent = WatchedTrainer(novice, Fetch(), learning_rate=5e-3)
    parent.step(1)
    parent.save(start)

    child, resumed = (WatchedTrainer(novice, Fetch(), start, kl_coef=0.1, seed=1) for _ in range(2))
    torch.testing.assert_close(child.weights(), parent.weights(), atol=0, rtol=0)
    assert child.step(1)[1]["kl"] == 0
    assert all(not torch.equal(weight, parent.weights()[name]) for name, weight in child.weights().items())
    child.save(tmp_path)
    resumed.restore(tmp_path)
    assert resumed.step(2)[1]["kl"] == child.step(2)[1]["kl"] > 0


def test_later_passes_are_clipped(novice):
    shares = [WatchedTrainer(novice, Fetch(), passes=n, learning_rate=0.02).step(3)[1]["clipped_share"] for n in (1, 4)]
    assert shares[0] == 0 < shares[1]


def test_the_kl_penalty_holds_the_policy_back(novice):
    def drift(kl_coef):
        trainer = WatchedTrainer(novice, Fetch(), kl_coef=kl_coef, **FAST)
        return [trainer.step(number)[1]["kl"] for number in range(1, 7)][-1]

    assert drift(10) < drift(1e-6) / 2


def test_the_entropy_bonus_spreads_the_policy_even_where_all_episodes_fail(tmp_path):
    random_model(tmp_path, "llama", piece_tokenizer(), initializer_range=0.4)
    trainer = WatchedTrainer(tmp_path, Scripted([0]), entropy_coef=0.1, tune="all", learning_rate=0.02, group_size=32)
    entropies = [trainer.step(number)[1]["entropy"] for number in range(1, 13)]
    assert entropies[-1] > 1.5 * entropies[0]


def test_a_run_without_signal_says_why_with_counts(novice):
    trainer = WatchedTrainer(novice, Fetch(), max_new_tokens=1)
    for number in (1, 2):
        trainer.step(number)
    assert trainer.zero_variance.explain() == (
        "In the last 2 steps there was no variance in rewards to learn from. Of 64 episodes, 0 succeeded, 64 ended in "
        "an unparsed action, 64 had a reply cut off, 0 ran out of turns or context, and 0 were dropped after an error. "
        "Raise max_new_tokens."
    )


@pytest.mark.parametrize("when", ["sampling", "updating"])
def test_a_loss_or_output_that_is_not_finite_stops_before_it_reaches_the_weights(novice, when):
    trainer = WatchedTrainer(novice, Fetch())
    before = trainer.weights()
    trainer.policy.model.base_model.ln_f.register_forward_hook(
        lambda _, __, states: states * math.nan if torch.is_grad_enabled() == (when == "updating") else states
    )
    with pytest.raises(Diverged, match=r"not finite\. The last good checkpoint is kept"):
        trainer.step(1)
    torch.testing.assert_close(trainer.weights(), before, atol=0, rtol=0)


def test_a_slow_environment_does_not_hold_up_the_other_episodes(tmp_path):
    random_model(tmp_path, "llama", piece_tokenizer())
    others_done = asyncio.Event()

    async def slow():
        await others_done.wait()
        return 0

    async def last():
        others_done.set()
        return 1

    trainer = WatchedTrainer(tmp_path, Scripted([slow, 0], [0, 0, 0, last]), batch_size=1, group_size=2)
    assert [episode.reward for episode in trainer.step(1)[0]] == [0, 1]


def test_the_weights_do_not_depend_on_the_timing_of_a_slow_environment(tmp_path):
    random_model(tmp_path, "llama", piece_tokenizer())

    def weights(*delays):
        scripts = [
            [partial(asyncio.sleep, delay, 0), 0, reward] for delay, reward in zip(delays, (1, 0, 0), strict=True)
        ]
        trainer = WatchedTrainer(tmp_path, Scripted(*scripts), batch_size=2, group_size=3)
        for number in (1, 2):
            trainer.step(number)
        return trainer.weights()

    torch.testing.assert_close(weights(0, 0, 0), weights(0.2, 0, 0.1), atol=0, rtol=0)


def test_mixed_precision_and_activation_checkpointing_learn_too(novice, monkeypatch):
    """What a GPU runs. Without one, the same code takes the CPU's bf16."""
    monkeypatch.setattr(hardware, "precision", lambda: torch.bfloat16)
    trainer = WatchedTrainer(novice, Fetch(), **FAST)
    trainer.policy.engine.limits = replace(trainer.policy.engine.limits, recompute=True)
    gaps = [trainer.step(number)[1].get("sampler_gap", 0) for number in range(1, 7)]
    assert trainer.policy.model.dtype == torch.bfloat16
    assert success(trainer) > 0.8
    assert 0 <= max(gaps) < 0.5


def test_measuring_changes_nothing_and_its_kl_is_the_penaltys(novice):
    def run(measuring, **settings):
        trainer = WatchedTrainer(novice, Fetch(), **FAST | settings)
        found = []
        for number in range(1, 5):
            episodes, metrics = trainer.step(number)
            if measuring:
                metrics |= trainer.measure(episodes) | trainer.validate(number)
            found.append(metrics)
        return trainer, found

    measured, curve = run(True)
    plain, _ = run(False)
    _, penalised = run(False, kl_coef=1e-12)
    assert all(map(torch.equal, measured.weights().values(), plain.weights().values()))
    assert [step["kl"] for step in curve] == pytest.approx([step["kl"] for step in penalised], rel=0.01, abs=1e-6)
    assert curve[0]["kl"] < 1e-6 < 1e-3 < curve[-1]["kl"]
    held_out = fmean(episode.success for episode in measured.context.evaluate("validation"))
    assert curve[0]["validation_success_rate"] < curve[-1]["validation_success_rate"] == held_out
