"""The controller's pure decisions: when to train, with what, and at which level to promote."""

from random import Random

import pytest

from evo_controller.champions.contests import gate_level_of_try
from evo_controller.monitoring.triggers import AgentState, cooldown_seconds, decide, is_plateau
from evo_controller.pmoves import packets
from evo_controller.run_configs import for_check, for_retraining, from_champion
from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.gate.paired import paired_test

FLAT = [0.5] * 5
RISING = [0.1, 0.2, 0.3, 0.4, 0.5]
FALLING = [0.9] * 5 + [0.8, 0.7, 0.6, 0.5, 0.4]


@pytest.mark.parametrize(
    ("fitness", "flat"),
    [
        ([0.5] * 5, True),
        ([0.0] * 5, True),
        ([0.1, 0.9, 0.5, 0.52, 0.49, 0.5, 0.51], True),
        ([-10, -10, -10, -10.1, -10.19], True),
        ([0.5] * 4, False),
        ([0.5, 0.5, 0.5, 0.5, 0.52], False),
        ([0.6, 0.58, 0.56, 0.54, 0.52], False),
        ([0.5, 0.9, 0.1, 0.9, 0.5], False),
        ([0.5] * 5 + [0.7], False),
    ],
)
def test_the_plateau_rule(fitness, flat):
    assert is_plateau(fitness, 5) == flat


NEW = {"new_constellations": ["c"]}
LATE = {"since_launch": 30_000}


@pytest.mark.parametrize(
    ("fitness", "state", "settings", "reason"),
    [
        (FLAT, NEW | LATE, {}, "fitness_plateau"),
        (FALLING, NEW | LATE, {}, "new_constellation"),
        (FALLING, LATE, {}, "scheduled"),
        (FALLING, {"since_launch": 29_999}, {}, "fitness_degradation"),
        (FALLING[::-1], {}, {"AGENTGYM_TRIGGER_ON_PLATEAU": False}, "no_trigger"),
        (FALLING[1:], {}, {}, "no_trigger"),
        ([-1] * 5 + [-1.0, -1.2, -1.3, -1.4, -1.5], {}, {}, "fitness_degradation"),
        ([-1] * 5 + [-1.0, -0.99, -0.98, -0.97, -0.9], {}, {}, "no_trigger"),
        (RISING, {}, {}, "no_trigger"),
        ([], LATE, {}, "no_trigger"),
        (RISING, LATE, {"AGENTGYM_PERIODIC_TRAINING_INTERVAL": 0}, "no_trigger"),
        (RISING, NEW, {"AGENTGYM_TRIGGER_ON_NEW_CONSTELLATION": False}, "no_trigger"),
        ([0.97] * 5, LATE, {}, "at_target"),
        ([1.0, 1.0], LATE, {}, "no_trigger"),
        ([0.97] * 5, NEW, {}, "new_constellation"),
        (FLAT, {}, {"AGENTGYM_ENABLE": False}, "disabled"),
        (FLAT, {"in_flight": "run"}, {}, "in_flight"),
        (FLAT, {"since_end": 599}, {}, "cooling_down"),
        (FLAT, {"since_end": 600}, {}, "fitness_plateau"),
        (FLAT, {"since_end": 2399, "fruitless": 2}, {}, "backing_off"),
        (FLAT, {"since_end": 2400, "fruitless": 2}, {}, "fitness_plateau"),
        (FLAT, {"runs_today": 6}, {}, "daily_budget"),
    ],
    ids=range(22),
)
def test_the_first_rule_that_matches_wins_unless_something_holds_it_back(fitness, state, settings, reason):
    decision = decide(AgentState(fitness, 0.95, **state), Settings(**settings))
    trains = reason in ("fitness_plateau", "new_constellation", "scheduled", "fitness_degradation")
    assert decision.reason == reason
    assert decision.action == ("train" if trains else "wait")
    assert decision.numbers["window"] == fitness[-5:]


def test_the_backoff_doubles_up_to_a_week_also_without_a_cooldown():
    assert [cooldown_seconds(0, runs) for runs in (0, 1, 2, 10**6)] == [0, 120, 240, 7 * 86_400]


def test_what_each_trigger_changes():
    plain = Settings()
    pmoves = Settings(
        AGENTGYM_DEFAULT_ALGORITHM="PPO",
        AGENTGYM_DEFAULT_EPOCHS=25,
        AGENTGYM_DEFAULT_LR=1e-4,
        AGENTGYM_DEFAULT_HORIZON=12,
        AGENTGYM_EFFICIENCY_WEIGHT=0.1,
    )
    assert for_retraining("scheduled", {}, plain) == {"horizon": 15, "horizon_schedule": [[0, 5], [10, 10], [20, 15]]}
    assert for_retraining("fitness_plateau", {"steps": 3}, pmoves) == {
        "algorithm": "grpo",
        "steps": 3,
        "learning_rate": 1e-4,
        "horizon": 12,
        "horizon_schedule": [[0, 5], [10, 10], [20, 12]],
        "geometry_config": {"efficiency_weight": 0.1},
    }
    training = from_champion(RunConfig(tune="all"), {"lora_rank": 4, "warm_start": 9})
    new = RunConfig(**for_retraining("new_constellation", training, plain))
    assert new.steps == 15
    assert new.learning_rate == 2e-5
    assert new.horizon_at(99) == 10
    assert new.warm_start == 0
    assert RunConfig(**for_check({"steps": 3, "eval_tasks": 9}, pmoves)).eval_split == "validation"


def test_the_horizon_schedule_is_read_from_its_two_lists(monkeypatch):
    monkeypatch.setenv("AGENTGYM_HORIZON_SCHEDULE", "3, 6")
    assert Settings().horizon_schedule == [[0, 3], [10, 6]]
    for wrong in ("6,3", "1,2,3,4"):
        with pytest.raises(Invalid, match="AGENTGYM_HORIZON_SCHEDULE must grow"):
            assert Settings(AGENTGYM_HORIZON_SCHEDULE=wrong).horizon_schedule


def test_twenty_tries_of_an_equal_model_hold_the_level():
    rng = Random(0)
    trials = 300

    def model():
        return [rng.random() < 0.5 for _ in range(64)]

    p_values = []
    for _ in range(trials):
        champion = model()
        p_values.append([paired_test(champion, model()).p_value for _ in range(20)])
    naive = sum(min(tries) <= 0.05 for tries in p_values) / trials
    held = sum(any(p <= gate_level_of_try(n) for n, p in enumerate(tries, 1)) for tries in p_values) / trials
    assert held <= 0.05
    assert naive > 0.25
    assert sum(map(gate_level_of_try, range(1, 10_000))) < 0.05


@pytest.mark.parametrize(
    ("payload", "fitness", "ids"),
    [
        ({"meta": {"fitness": 0}, "geometry": {"constellation": {"id": "a"}}}, 0, ["a"]),
        ('{"meta": {"fitness": "0.5"}}', 0.5, []),
        ({"meta": {}, "super_nodes": [{"constellations": [{"id": 7}, {}, None]}, 3]}, None, ["7"]),
        ({"meta": {"fitness": "NaN"}, "geometry": []}, None, []),
        ({"meta": {"fitness": True}}, None, []),
        (None, None, []),
    ],
)
def test_a_packet_gives_its_fitness_and_constellations(payload, fitness, ids):
    assert packets.fitness_in(payload) == fitness
    assert packets.constellations_in(payload) == ids
