"""Budgets of tokens, and stages."""

import json
from contextlib import closing
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.envs.catalog import Catalog
from evomesh.model.sampling import Turn
from evomesh.model.token_meter import distinct_tokens
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import make_algorithm
from evomesh.train.context import RunContext
from evomesh.train.loop import train
from tests.support.models import load_policy
from tests.train.test_loop import FolderRecorder
from tests.train.test_planning import labels, planned_config

ROWS = [{"prompt": f"Bring the key {number}.", "answer": "find key"} for number in range(200)]
TASKS = read_tasks("\n".join(map(json.dumps, ROWS)).encode(), TaskFileOptions()).task_set()[0]
SFT = {"algorithm": "sft", "lr_schedule": "linear", "max_new_tokens": 4}


def run(model, folder, environment="fetch", checkpoint=None, steps_before=0, steps_done=0, **settings):
    settings = {"learning_rate": 2e-3, "eval_tasks": 4, "validate_every": 0} | settings
    config = RunConfig(**settings)
    recorder = FolderRecorder(folder, checkpoint)
    with closing(EnvironmentMixture(Catalog(Settings()).load_all(environment, config, {"file": TASKS}), config)) as mix:
        context = RunContext(load_policy(model, **settings), mix, config, steps_before=steps_before)
        train(make_algorithm(context), recorder, steps_done=steps_done)
    return [report for report in recorder.reports if report.kind == "step"]


def spent(steps):
    return sum(step.metrics["computed_tokens"] for step in steps)


def weights(folder, steps):
    return load_file(folder / f"step-{steps[-1].step}" / "adapter_model.safetensors")


def test_a_shared_prefix_counts_once():
    turns = [Turn(context, Random(0), [8, 9]) for context in ([1, 2, 3], [1, 2, 4], [1, 2, 3], [1, 2, 3, 8, 9, 5], [7])]
    assert distinct_tokens(turns) == len(
        {tuple(turn.inputs[: end + 1]) for turn in turns for end in range(len(turn.inputs))}
    )
    assert distinct_tokens(turns) == 11


def test_rl_spends_its_budget_with_its_validations_and_resumes_to_the_same_end(novice, tmp_path):
    settings = {"steps": 1000, "budget": 9000, "validate_every": 2}
    steps = run(novice, tmp_path / "whole", **settings)
    assert len(steps) > 3
    assert spent(steps) == pytest.approx(9000, abs=max(step.metrics["computed_tokens"] for step in steps))
    assert "validation_success_rate" in steps[-1].metrics
    rest = run(novice, tmp_path / "rest", checkpoint=tmp_path / "whole/step-2", steps_done=2, **settings)
    assert [step.metrics["computed_tokens"] for step in rest] == [step.metrics["computed_tokens"] for step in steps[2:]]


def test_imitation_stops_within_a_step_and_its_rate_has_fallen_by_then(novice, tmp_path):
    steps = run(novice, tmp_path, "file", **SFT, epochs=20, steps=8, budget=9000)
    one_update = spent(steps) / sum(step.metrics["updates"] for step in steps)
    assert 1 < len(steps) < 8
    assert spent(steps) == pytest.approx(9000, abs=1.2 * one_update)
    assert steps[-1].metrics["updates"] < steps[0].metrics["updates"]
    assert steps[-1].metrics["epoch"] < len(steps) * 20 / 8
    assert steps[-1].metrics["learning_rate"] < 5e-4


@pytest.mark.parametrize(
    ("environment", "first", "stages"),
    [
        (
            "fetch",
            {"steps": 1, "warm_start": 1},
            [
                {"steps": 50, "budget": 3000, "kl_coef": 0.1, "group_size": 4, "reward_weights": {"valid_action": 0.5}},
                {"steps": 2, "learning_rate": 5e-4, "temperature": 1.2, "horizon_schedule": [[0, 2]]},
            ],
        ),
        (
            "file",
            SFT | {"steps": 1, "epochs": 0.1},
            [
                {"steps": 5, "epochs": 1, "budget": 1500, "batch_size": 2, "lr_schedule": "constant"},
                {"steps": 2, "epochs": 0.3, "learning_rate": 5e-4},
            ],
        ),
    ],
    ids=["rl", "sft"],
)
def test_stages_equal_a_chain_of_resumed_runs_also_after_a_crash(novice, tmp_path, environment, first, stages):
    steps = run(novice, tmp_path / "0", environment, **first)
    steps_before = 0
    for number, stage in enumerate(stages):
        steps_before += len(steps)
        checkpoint = tmp_path / f"{number}/step-{len(steps)}"
        settings = {name: value for name, value in first.items() if name != "warm_start"} | stage
        steps = run(novice, tmp_path / f"{number + 1}", environment, checkpoint, steps_before, **settings)
    chained = weights(tmp_path / "2", steps)

    whole = run(novice, tmp_path / "whole", environment, **first, stages=stages)
    assert len(whole) == steps_before + 2
    torch.testing.assert_close(weights(tmp_path / "whole", whole), chained, atol=0, rtol=0)
    for done in (len(whole) - 3, len(whole) - 2):
        checkpoint = tmp_path / f"whole/step-{done}"
        rest = run(novice, tmp_path / f"rest{done}", environment, checkpoint, steps_done=done, **first, stages=stages)
        torch.testing.assert_close(weights(tmp_path / f"rest{done}", rest), chained, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": [{"learning_rate": 1e-3}]}, "stages.0.steps: must be 1 or more"),
        ({"stages": [{"steps": 1}, {"steps": 1, "learning_rate": 5}]}, "stages.1: learning_rate: input should be less"),
        ({"stages": [{"steps": 1, "tune": "all"}]}, "stages.0.tune"),
        ({"stages": [{"steps": 1, "temperature": 2}], "algorithm": "sft"}, "temperature: only for"),
        ({"stages": [{"steps": 1}], "budget": 5}, "stages: not with budget"),
    ],
)
def test_a_bad_stage_is_refused(settings, message):
    with pytest.raises(Invalid, match=message):
        validate(RunConfig, settings)


def test_the_plan_follows_the_budget():
    small = planned_config(labels(3000), budget=10_000)
    assert 0.1 < small.epochs < 0.5
    assert small.validate_every == 0
    large = planned_config(labels(3000), budget=10**9)
    assert large.epochs == 10
    assert large.validate_every > 0
    before_rl = planned_config(labels(3000), budget=10_000, temperature=0.9)
    assert before_rl.epochs < small.epochs / 2
    assert before_rl.planned_steps is None
    assert planned_config("fetch", budget=10**6).steps > 1000
    assert planned_config("fetch", budget=10**6, steps=3).steps == 3
