"""Selection and mutation, and that a child really trains by its own genes."""

import math
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evo_controller.populations.breeding import choose_parents, initial_genes, mutate
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.contracts.events.genes import INTEGER_GENES, member_settings, ranges_for
from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.core.validation import validate
from evomesh.envs.fetch import Fetch
from tests.support.toys import WatchedTrainer

RANGES = ranges_for({"learning_rate": [1e-6, 1e-2], "reward_weights.style": [-1, 1], "temperature": [1, 1]}, {})


@pytest.mark.parametrize("explore", ["perturb", "resample"])
def test_ten_thousand_mutations_stay_in_range_and_type_and_reach_all_of_it(explore):
    rng = Random(0)
    generations = initial_genes(RANGES, 1, rng)
    for _ in range(10_000):
        generations.append(mutate(generations[-1], RANGES, explore, rng))
    for name, (low, high) in RANGES.items():
        values = [genes[name] for genes in generations]
        assert low <= min(values) <= low + (high - low) / 50
        assert high - (high - low) / 10 <= max(values) <= high
        assert name not in INTEGER_GENES or {type(value) for value in values} == {int}
    assert 0.4 < sum(genes["learning_rate"] < 1e-4 for genes in generations) / len(generations) < 0.6
    assert all(RunConfig(**member_settings(genes, RANGES, {})).horizon == 10 for genes in generations[:500])


def test_initial_genes_cover_every_part_of_a_range_and_are_seeded():
    def rates(seed):
        return [genes["learning_rate"] for genes in initial_genes(RANGES, 4, Random(seed))]

    assert sorted(math.floor(math.log10(rate)) for rate in rates(0)) == [-6, -5, -4, -3]
    assert rates(0) == rates(0)
    assert rates(0) != rates(1)


FITNESS = st.lists(st.sampled_from([None, math.nan, math.inf, 0.0, 0.5, 1.0]), min_size=1, max_size=9)


@given(FITNESS, st.sampled_from(["truncate", "tournament"]), st.integers(0, 99))
def test_only_a_strictly_fitter_member_takes_a_place_and_nan_never_does(fitness, exploit, seed):
    fit = [value is not None and math.isfinite(value) for value in fitness]
    chosen = choose_parents(fitness, exploit, Random(seed))
    assert chosen == choose_parents(fitness, exploit, Random(seed))
    assert len(chosen) == (len(fitness) if any(fit) else 0)
    for slot, parent in enumerate(chosen):
        assert fit[parent]
        assert parent == slot or not fit[slot] or fitness[parent] > fitness[slot]


def test_truncation_gives_the_weakest_third_to_the_strongest():
    chosen = choose_parents([0.1, 0.9, 0.4, 0.2, 0.8, 0.5], "truncate", Random(0))
    assert {chosen[0], chosen[3]} <= {1, 4}
    assert chosen[1:3] == [1, 2]
    assert chosen[4:] == [4, 5]
    assert choose_parents([0.3], "truncate", Random(0)) == choose_parents([0.3], "tournament", Random(0)) == [0]


@pytest.fixture(scope="module")
def parent(novice, tmp_path_factory):
    trainer = WatchedTrainer(novice, Fetch(), learning_rate=1e-3)
    folder = tmp_path_factory.mktemp("parent")
    for number in (1, 2, 3):
        trainer.step(number)
    trainer.save(folder)
    return folder


def child(novice, parent, **genes):
    """How far its first step moves each weight, and that step's episodes and metrics."""
    trainer = WatchedTrainer(novice, Fetch(), **member_settings({"learning_rate": 1e-3} | genes, RANGES, {}))
    trainer.restore(parent)
    before = trainer.weights()
    rollouts, metrics = trainer.step(4)
    moved = torch.cat([(after - before[name]).flatten() for name, after in trainer.weights().items()])
    return moved, rollouts, metrics


def test_a_child_that_doubles_its_parents_rate_steps_twice_as_far(novice, parent):
    same = child(novice, parent)[0]
    doubled = child(novice, parent, learning_rate=2e-3)[0]
    torch.testing.assert_close(doubled, 2 * same, atol=1e-7, rtol=1e-3)
    assert same.abs().max() > 5e-4


@pytest.mark.parametrize(
    ("gene", "value", "shows"),
    [
        ("kl_coef", 0.5, lambda rollouts, metrics: metrics["kl"] > 0),  # against the start, not against the parent
        ("entropy_coef", 0.5, lambda rollouts, metrics: metrics["trained_tokens"] == metrics["sampled_tokens"]),
        ("temperature", 5.0, lambda rollouts, metrics: metrics["entropy"] > 2),
        ("group_size", 3, lambda rollouts, metrics: len(rollouts) == 12),
        ("horizon", 2, lambda rollouts, metrics: max(len(rollout.turns) for rollout in rollouts) == 2),
        ("reward_weights.valid_action", 5.0, lambda rollouts, metrics: metrics["mean_reward"] > 2),
    ],
    ids=range(6),
)
def test_every_other_gene_takes_effect_after_a_restore(novice, parent, gene, value, shows):
    moved, rollouts, metrics = child(novice, parent, **{gene: value})
    assert shows(rollouts, metrics)
    assert not torch.equal(moved, child(novice, parent)[0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"genes": {"lr": [0, 1]}}, "genes.lr: the genes are learning_rate"),
        ({"genes": {"learning_rate": [0, 1]}}, "genes: learning_rate: input should be greater than 0"),
        ({"genes": {"temperature": [2, 1]}}, "the lowest and the highest value"),
        ({"genes": {"horizon": [1.5, 3]}}, "whole value"),
        ({"genes": {"group_size": [1, 4]}}, "needs 2 or more"),
        ({"genes": {"horizon": [1, 9]}, "training": {"horizon": 4}}, "genes: horizon_schedule"),
        ({"training": {"stps": 1}}, "training.stps: unknown key"),
        ({"training": {"from_run": "a"}}, "training.from_run: the controller decides this"),
        ({"training": {"algorithm": "sft"}, "interval": 2}, "must be one of grpo"),
        ({"training": {"algorithm": "apo"}}, "must be one of grpo"),
        ({"training": {"budget": 5}}, "training.budget: the controller decides this"),
        ({"training": {"algorithm": "sft"}, "genes": {"temperature": [0.5, 1]}}, "temperature: only for"),
        ({"budget": 1000, "generations": 2}, "generations: only for the method pbt"),
        ({"method": "halving", "exploit": "truncate"}, "exploit: only for the method pbt"),
        ({"method": "pbt", "budget": 1000}, "Give budget_steps"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(fields, message):
    with pytest.raises(Invalid, match=message):
        validate(EvolutionRequested, {"environment": "fetch"} | fields)
