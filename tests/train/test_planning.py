"""The settings that are derived from the tasks and the model."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evomesh.core.errors import Invalid
from evomesh.core.run_config import DERIVED, RunConfig
from evomesh.core.settings import Settings
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.envs.catalog import Catalog
from evomesh.model.profile import ModelProfile
from evomesh.scorers import SCORERS
from evomesh.train.planning.preview import preview_plan
from tests.support.commands import evomesh
from tests.support.toys import piece_model

# A word is a token.
MODEL = ModelProfile(
    name="words",
    parameters=10**8,
    hidden_size=576,
    context_limit=8192,
    reasons=False,
    encode=lambda messages, tools: [hash(word) for message in messages for word in message["content"].split()],
    count_tokens=lambda text: len(text.split()),
    hardware="a test",
    flops=1e11,
    in_bf16=False,
)


def labels(count, words=8):
    return [{"prompt": f"ticket {n} " + "word " * words, "answer": f"kind_{'abc'[n % 3]}"} for n in range(count)]


def solutions(count):
    return [
        {"prompt": f"Double {n}.", "answer": f"Twice {n} is {n} and {n} together, which is {2 * n}.\n#### {2 * n}"}
        for n in range(count)
    ]


def sums(count, instruction=""):
    return [{"prompt": f"Double {n}. {instruction}", "answer": str(2 * n)} for n in range(count)]


def plan_for(tasks, model=MODEL, scorer=None, plugins=None, **given):
    """The plan, and the config that the run would have. `tasks` are a file's rows, or an environment's name."""
    if isinstance(tasks, str):
        environment = tasks
        uploaded = {}
    else:
        environment = "mine"
        content = "\n".join(map(json.dumps, tasks)).encode()
        task_set = read_tasks(content, TaskFileOptions(scorer=scorer)).task_set()[0]
        uploaded = {environment: task_set}
    catalog = Catalog(Settings(EVOMESH_PLUGINS=plugins))
    plan = preview_plan(catalog, environment, RunConfig(**given), list(given), uploaded, model)
    return plan, RunConfig(**given | plan.settings)


def planned_config(*arguments, **given):
    _, config = plan_for(*arguments, **given)
    return config


def planned_reply_limit(*arguments):
    plan, _ = plan_for(*arguments)
    return plan.max_new_tokens


def line_about(plan, topic):
    return next(f"{line.choice}. {line.reason}" for line in plan.lines if line.topic == topic)


@pytest.mark.slow
def test_a_large_file_of_labels_is_imitated_in_whole_epochs_and_tested_whole():
    plan, config = plan_for(labels(10_000, words=30))
    assert config.algorithm == "sft"
    assert config.epochs == 2
    assert config.batch_size == 16
    assert config.lr_schedule == "linear"
    assert config.steps == 10
    assert 1900 < config.eval_tasks < 2100
    assert plan.max_new_tokens == 10
    assert 2 <= config.steps // config.validate_every <= config.steps
    assert "The whole test split" in line_about(plan, "Test")


def test_a_huge_test_split_is_capped_and_the_plan_says_so():
    plan, config = plan_for(labels(27_000, words=1))
    assert config.eval_tasks == 5000
    assert "The most by default, of 5," in line_about(plan, "Test")


def test_forty_rows_get_small_batches_and_many_epochs():
    plan, config = plan_for(labels(40))
    assert config.algorithm == "sft"
    assert config.epochs == 10
    assert config.steps == 10
    assert config.batch_size == 4
    assert "So few can hardly show a gain" in line_about(plan, "Test")


def test_worked_solutions_are_imitated_and_then_reinforced_at_another_rate():
    plan, config = plan_for(solutions(300))
    assert config.warm_start == 6
    assert config.epochs == 6
    assert config.imitation_rate == 1e-3
    assert config.imitation_batch_size == 8

    assert config.algorithm == "grpo"
    assert config.steps == 24
    assert config.learning_rate == 4e-4
    assert config.batch_size == 4
    assert plan.max_new_tokens == 512


@pytest.mark.parametrize("instruction", ["Show each step.", r"Put the result in \boxed{}.", "Think step by step."])
def test_bare_answers_are_not_imitated_where_the_prompt_asks_for_working(instruction):
    plan, config = plan_for(sums(100, instruction))
    assert config.algorithm == "grpo"
    assert config.warm_start == 0
    assert plan.max_new_tokens == 512
    assert planned_config(sums(100)).algorithm == "sft"


def test_labels_are_imitated_even_if_the_prompt_asks_for_working():
    rows = [{"prompt": f"Is {n} even? Think step by step.", "answer": ["yes", "no"][n % 2]} for n in range(100)]
    assert planned_config(rows).algorithm == "sft"


def test_a_reasoning_model_gets_longer_replies_and_is_not_taught_to_skip_its_reasoning():
    reasoning_model = replace(MODEL, reasons=True)
    plan, config = plan_for(labels(100), reasoning_model)
    assert config.algorithm == "grpo"
    assert config.warm_start == 0
    assert plan.max_new_tokens == 10 + 2048
    assert planned_reply_limit("fetch", reasoning_model) == 8 + 2048


def test_numbered_classes_get_shorter_replies_than_computed_numbers():
    numbered = [row | {"answer": str(n % 3)} for n, row in enumerate(labels(100))]
    assert planned_reply_limit(numbered) == 64
    assert planned_reply_limit(sums(100)) == 512


def test_a_reply_gets_what_long_prompts_leave_of_the_context():
    rows = sums(50, "word " * 1700)
    assert 200 < planned_reply_limit(rows, replace(MODEL, context_limit=2048)) < 2048 - 1702


def test_worked_solutions_to_multiple_choice_are_imitated():
    rows = [
        {
            "prompt": f"Is {n} even? Think step by step.\nA. yes\nB. no",
            "answer": f"Halve {n}. The answer is {'AB'[n % 2]}.",
        }
        for n in range(50)
    ]
    assert planned_config(rows).warm_start > 0


@pytest.mark.parametrize("other", ["fetch", "mine"])
def test_a_file_in_a_mix_keeps_its_reply_limit(other):
    plan, config = plan_for(sums(100), mix={other: 1})
    assert config.algorithm == "grpo"
    assert config.eval_tasks == 64
    assert plan.max_new_tokens == 512


def test_the_reply_limit_fits_the_context():
    assert 200 < planned_reply_limit(sums(100), replace(MODEL, context_limit=256)) < 256 - 2


def test_a_wider_model_gets_a_lower_rate_and_a_larger_one_takes_longer():
    small_plan, small_config = plan_for(labels(500), MODEL)
    large_plan, large_config = plan_for(labels(500), replace(MODEL, hidden_size=2304, parameters=10**10))
    assert small_config.learning_rate == 1e-3
    assert large_config.learning_rate == 5e-4
    assert large_plan.seconds > 10 * small_plan.seconds


def test_four_times_the_peak_in_bf16_saves_less_than_half_the_time_unless_the_kernels_multiply():
    fp32_plan, _ = plan_for(labels(500), MODEL)
    bf16 = replace(MODEL, flops=4 * MODEL.flops, in_bf16=True)
    bf16_plan, _ = plan_for(labels(500), bf16)
    kernels_plan, _ = plan_for(labels(500), replace(bf16, multiplies_by_kernels=True))
    assert 0.5 * fp32_plan.seconds < bf16_plan.seconds < fp32_plan.seconds
    assert 0.25 * fp32_plan.seconds < kernels_plan.seconds < 0.8 * bf16_plan.seconds


def test_a_built_in_scorer_with_partial_credit_is_followed_by_rl(monkeypatch):
    graded = replace(SCORERS["contains"], is_graded=True)
    monkeypatch.setitem(SCORERS, "contains", graded)
    config = planned_config(labels(100), scorer="contains")
    assert config.algorithm == "grpo"
    assert config.warm_start > 0


@pytest.mark.parametrize(
    ("is_graded", "given", "shown"),
    [(False, {}, "success rate"), (True, {}, "mean reward"), (True, {"metric": "success_rate"}, "success rate")],
)
def test_the_plan_names_the_metric_of_a_built_in_scorer(monkeypatch, is_graded, given, shown):
    scorer = replace(SCORERS["contains"], is_graded=is_graded)
    monkeypatch.setitem(SCORERS, "contains", scorer)
    plan, _ = plan_for(labels(100), scorer="contains", **given)
    assert [line.choice for line in plan.lines if line.topic == "Metric"] == [shown]


def test_answers_are_imitated_only_if_a_plug_in_scorer_accepts_them(tmp_path):
    Path("same.py").write_text("def score(reply, task):\n    return reply == task['answer']")
    Path("other.py").write_text("def score(reply, task):\n    return reply != task['answer']")
    accepted = planned_config(labels(100), scorer="same", plugins=tmp_path)
    assert accepted.algorithm == "grpo"
    assert accepted.warm_start > 0
    refused = planned_config(labels(100), scorer="other", plugins=tmp_path)
    assert refused.algorithm == "grpo"
    assert refused.warm_start == 0
    assert planned_config(labels(100), scorer="regex").imitation_steps == 0


def test_an_environment_keeps_the_settings_that_it_was_accepted_with():
    plan, config = plan_for("fetch")
    assert config == config.model_copy(update=dict(RunConfig()))
    assert plan.max_new_tokens == 8
    assert plan.seconds > 0
    with pytest.raises(Invalid, match="generates tasks without end"):
        plan_for("fetch", epochs=1)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"epochs": 4}, {"algorithm": "sft", "steps": 4}),
        ({"steps": 7}, {"algorithm": "sft", "epochs": 7}),
        ({"steps": 2, "epochs": 6}, {"algorithm": "sft"}),
        ({"algorithm": "grpo"}, {"warm_start": 0, "epochs": None, "steps": 24, "lora_rank": 8}),
        ({"algorithm": "rloo", "epochs": 2, "batch_size": 50}, {"steps": 9}),
        ({"warm_start": 10}, {"algorithm": "grpo", "epochs": None, "imitation_batch_size": 4}),
        ({"temperature": 0.7, "learning_rate": 0.01}, {"algorithm": "grpo", "warm_start": 6, "imitation_rate": 0.01}),
        ({"eval_split": "validation"}, {"validate_every": 0}),
        ({"tune": "all"}, {"learning_rate": 5e-5}),
        ({"resume_run": "earlier", "steps": 0}, {"total_steps": 0}),
        ({"algorithm": "baseline"}, {"total_steps": 0, "epochs": None}),
    ],
    ids=str,
)
def test_what_follows_from_what_the_user_sets(given, expected):
    config = planned_config(labels(300), **given)
    assert {name: getattr(config, name) for name in expected} == expected


@settings(max_examples=25)
@given(
    rows=st.sampled_from([labels(30), solutions(30)]),
    given=st.fixed_dictionaries(
        {},
        optional={
            "algorithm": st.sampled_from(["sft", "grpo", "ppo"]),
            "steps": st.integers(1, 9),
            "batch_size": st.integers(1, 40),
            "learning_rate": st.just(3e-4),
            "lr_schedule": st.sampled_from(["constant", "linear"]),
            "lora_rank": st.just(3),
            "eval_tasks": st.integers(1, 99),
            "validate_every": st.integers(0, 9),
            "max_new_tokens": st.just(7),
        },
    ),
)
def test_what_the_user_sets_wins(rows, given):
    plan, config = plan_for(rows, **given)
    assert plan.settings.keys() == set(DERIVED) - given.keys()
    assert plan.max_new_tokens == given.get("max_new_tokens", plan.max_new_tokens)
    assert config.imitation_rate == given.get("learning_rate", config.imitation_rate)
    assert config.imitation_batch_size == given.get("batch_size", config.imitation_batch_size)


def test_a_split_with_no_task_is_refused():
    with pytest.raises(Invalid, match="too few tasks to hold any out for validation"):
        plan_for(labels(2), eval_split="validation")
    assert planned_config(labels(2)).validate_every == 0


@pytest.mark.slow
def test_a_dry_run_prints_the_plan_on_standard_error(tmp_path):
    piece_model(tmp_path / "model")
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, sums(50, "Show each step."))))
    aliases = json.dumps({"tiny": str(tmp_path / "model")})
    flags = ["--tasks", "sums.jsonl", "--base-model", "tiny", "--dry-run", "--thinking"]
    done = evomesh("train", *flags, EVOMESH_MODEL_ALIASES=aliases)
    printed_tasks = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(printed_tasks) == 50
    assert "up to 512 tokens" in done.stderr
    assert "For tiny on" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_dry_run_says_what_it_cannot_know_without_the_model():
    done = evomesh(
        "train", "fetch", "--base-model", "no/such", "--dry-run", HF_HUB_OFFLINE="1", EVOMESH_URL="http://127.0.0.1:1"
    )
    assert done.returncode == 0
    assert done.stdout == ""
    assert "24 steps of 4 tasks" in done.stderr
    assert "not estimated" in done.stderr.splitlines()[-1]


def test_json_tasks_are_imitated_judged_by_their_mean_reward_and_get_room_for_a_longer_reply():
    schema = {"type": "object", "properties": {"words": {"type": "array"}}}
    rows = [
        {"prompt": f"List {n} words. Think step by step.", "answer": {"words": ["word"] * n}, "schema": schema}
        for n in range(1, 100)
    ]
    plan, config = plan_for(rows)
    assert config.metric == "mean_reward"
    assert line_about(plan, "Method").startswith("imitation, then grpo")
    assert "response_format" in line_about(plan, "Schema")
    assert plan.max_new_tokens == 2 * 100 + 32


def test_a_row_s_schema_counts_towards_the_context():
    rows = [
        {"prompt": f"List {n}.", "answer": {"words": ["word"] * 400}, "schema": {"type": "object", "title": str(n)}}
        for n in range(40)
    ]
    rows[0]["schema"]["description"] = "word " * 500
    assert 400 < planned_reply_limit(rows, replace(MODEL, context_limit=1000)) < 1000 - 500
