"""The decisions of a search within a budget, on results that the test makes up."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evo_controller.populations.findings import gene_effects
from evo_controller.populations.members import ranked
from evo_controller.populations.search import Search
from evo_controller.tables import MemberResult

RANGES = {"learning_rate": (2.5e-4, 4e-3), "batch_size": (4, 64)}
DEFAULTS = {"learning_rate": 1e-3, "batch_size": 16}
UPDATE = 500
VALIDATION = 1000


def member(name, genes, fitness, loss=None, parent=None, budget=UPDATE, generation=1):
    steps = max(budget // UPDATE, 1)
    result = MemberResult(
        settings={},
        steps=steps,
        tokens=steps * UPDATE + VALIDATION,
        training_tokens=steps * UPDATE,
        last_step_tokens=UPDATE,
        standard_error=0.05,
        solution_loss=loss,
        mean_reward=0,
    )
    return SimpleNamespace(
        run_id=name,
        generation=generation,
        genes=genes,
        fitness=fitness,
        result=None if fitness is None else result,
        outcome="failed" if fitness is None else "completed",
        request={"resume_run": parent, "budget": budget},
    )


def search(score, method="evolution", algorithm="sft", budget=100_000, size=3, champion=None):
    """`score` gives a member's fitness and loss, from its genes and its generation. Returns all generations."""
    config = SimpleNamespace(
        method=method,
        budget=budget,
        population_size=size,
        seed=0,
        gene_ranges=RANGES,
        training={"algorithm": algorithm},
    )
    population = SimpleNamespace(config=config, generation=1, improved_in=1, best_run="1/0", best_fitness=0)
    generations = [[member("1/0", DEFAULTS, 0)]]
    while children := Search(population, generations, spent(generations), champion).next_generation():
        number = population.generation = len(generations) + 1
        generations.append(
            [
                member(
                    f"{number}/{slot}", new.genes, *score(new.genes, number), new.parent, new.length["budget"], number
                )
                for slot, new in enumerate(children)
            ]
        )
        leader = ranked(generations[-1])[0]
        if leader.fitness > population.best_fitness:
            vars(population).update(improved_in=number, best_run=leader.run_id, best_fitness=leader.fitness)
    return generations


def spent(generations):
    return sum(one.result.tokens if one.result else one.request["budget"] for members in generations for one in members)


def best_at(rate):
    return lambda genes, generation: (0, abs(math.log(genes["learning_rate"] / rate)))


@pytest.mark.parametrize("rate", [2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3])
def test_imitation_moves_to_the_best_rate_and_gives_it_most_of_the_budget(rate):
    generations = search(best_at(rate))
    (last,) = generations[-1]
    assert generations[1][0].genes == DEFAULTS
    assert last.genes["learning_rate"] == rate
    assert last.result.training_tokens > 70_000
    assert [len(members) for members in generations] == ([1, 3, 1] if rate == 1e-3 else [1, 3, 2, 1])


def test_the_champions_settings_take_part():
    champion = {"learning_rate": 3e-3, "batch_size": 40}
    assert search(best_at(3e-3), champion=champion)[-1][0].genes == champion


@pytest.mark.parametrize(("lead", "is_kept"), [(0.05, True), (0.1, False)])
def test_in_rl_the_defaults_stay_unless_they_lose_by_more_than_chance(lead, is_kept):
    generations = search(lambda genes, number: (number / 100 + lead * (genes != DEFAULTS), None), algorithm="grpo")
    assert (generations[-1][0].genes == DEFAULTS) == is_kept


def test_in_rl_a_leader_that_has_stalled_meets_mutants_of_the_best_member():
    generations = search(lambda genes, number: (0.5 if number == 3 else 0.1, None), algorithm="grpo")
    holder, *mutants = generations[4]
    assert holder.request["resume_run"] == "4/0"
    assert [mutant.request["resume_run"] for mutant in mutants] == ["3/0", "3/0"]
    assert math.prod(mutant.genes["learning_rate"] for mutant in mutants) == pytest.approx(1e-6)


def test_halving_keeps_the_better_half_unchanged_and_random_search_has_one_generation():
    _, four, two, one = search(best_at(2e-3), "halving", size=4)
    assert [child.genes for child in two] == [parent.genes for parent in ranked(four)[:2]]
    assert one[0].genes == two[0].genes
    assert spent([four]) == pytest.approx(spent([one]), rel=0.1)
    _, founders = search(best_at(2e-3), "random_search", size=4)
    assert [founder.genes for founder in founders] == [founder.genes for founder in four]


@given(
    st.sampled_from(["evolution", "halving", "random_search"]),
    st.sampled_from(["sft", "grpo"]),
    st.integers(UPDATE + VALIDATION, 10**6),
    st.integers(1, 40),
    st.randoms(use_true_random=False),
)
def test_a_search_ends_within_its_budget_and_uses_it(method, algorithm, budget, size, rng):
    generations = search(lambda genes, number: (rng.random(), None), method, algorithm, budget, size)
    assert spent(generations) <= budget
    if budget > 200 * size * UPDATE:
        assert spent(generations) > 0.97 * budget


def test_a_member_whose_one_update_would_go_over_the_budget_is_left_out():
    founders = search(best_at(1e-3), "random_search", budget=14_000, size=8)[1]
    assert (
        sum(max(UPDATE * one.genes["batch_size"] / 16, one.request["budget"]) + VALIDATION for one in founders)
        <= 12_500
    )
    assert 1 < len(founders) < 8


def test_a_member_that_failed_is_no_parent():
    generations = search(lambda genes, number: (None if genes == DEFAULTS else 0.1, None), algorithm="grpo")
    assert generations[2][0].request["resume_run"] == "2/1"


def test_an_effect_is_found_among_siblings_and_not_between_generations():
    members = [
        member(f"{number}/{slot}", genes, fitness, parent=f"{number - 1}/0", generation=number)
        for number in (2, 3, 4)
        for slot in range(3)
        for genes in [{"learning_rate": 5e-4 * 2**slot, "batch_size": 2**number * (2 if slot == 1 else 1)}]
        for fitness in [number / 10 - slot / 100]
    ]
    rate, batch_size = gene_effects(members, RANGES)
    assert (rate.gene, rate.is_clear, rate.members) == ("learning_rate", True, 9)
    assert rate.correlation == pytest.approx(-1)
    assert (batch_size.is_clear, batch_size.correlation) == (False, pytest.approx(0))
    assert gene_effects(members[:2], RANGES) == []
