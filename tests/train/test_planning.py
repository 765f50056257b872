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
from evomesh.train.planning.preview import preview
from tests.support.commands import evomesh
from tests.support.toys import piece_model

# A word is a token.
MODEL = ModelProfile(
    name="words",
    parameters=10**8,
    hidden_size=576,
    context_limit=8192,
    reasons=False,
    encode=lambda messages, tools: [hash(word) for one in messages for word in one["content"].split()],
    count_tokens=lambda text: len(text.split()),
    hardware="a test",
    flops=1e11,
)


def labels(count, words=8):
    return [{"prompt": f"ticket {n} " + "word " * words, "answer": f"kind_{'abc'[n % 3]}"} for n in range(count)]


def solutions(count):
    return [
        {"prompt": f"Double {n}.", "answer": f"Twice {n} is {n} and {n} together, which is {2 * n}.\n#### {2 * n}"}
        for n in range(count)
    ]


def sums(count, asks=""):
    return [{"prompt": f"Double {n}. {asks}", "answer": str(2 * n)} for n in range(count)]


def planned(rows, model=MODEL, scorer=None, plugins=None, **given):
    """The plan, and the settings that the run would have."""
    uploaded = {}
    if not isinstance(rows, str):
        uploaded["mine"] = read_tasks(
            "\n".join(map(json.dumps, rows)).encode(), TaskFileOptions(scorer=scorer)
        ).task_set()[0]
    catalog = Catalog(Settings(EVOMESH_PLUGINS=plugins))
    plan = preview(catalog, "mine" if uploaded else rows, RunConfig(**given), list(given), uploaded, model)
    return plan, RunConfig(**given | plan.settings)


def line(plan, topic):
    return next(f"{one.choice}. {one.reason}" for one in plan.lines if one.topic == topic)


def test_a_large_file_of_labels_is_imitated_in_whole_epochs_and_tested_whole():
    plan, recipe = planned(labels(10_000, words=30))
    assert (recipe.algorithm, recipe.epochs, recipe.batch_size, recipe.lr_schedule) == ("sft", 2, 16, "linear")
    assert (recipe.steps, 1900 < recipe.eval_tasks < 2100, plan.max_new_tokens) == (10, True, 10)
    assert 2 <= recipe.steps // recipe.validate_every <= recipe.steps
    assert "The whole test split" in line(plan, "Test")


def test_a_huge_test_split_is_capped_and_the_plan_says_so():
    plan, recipe = planned(labels(27_000, words=1))
    assert (recipe.eval_tasks, "The most by default, of 5," in line(plan, "Test")) == (5000, True)


def test_forty_rows_get_small_batches_and_many_passes():
    plan, recipe = planned(labels(40))
    assert (recipe.algorithm, recipe.epochs, recipe.steps, recipe.batch_size) == ("sft", 10, 10, 4)
    assert "So few can hardly show a gain" in line(plan, "Test")


def test_worked_solutions_are_imitated_and_then_reinforced_at_another_rate():
    plan, recipe = planned(solutions(300))
    assert (recipe.algorithm, recipe.warm_start, recipe.epochs, recipe.steps) == ("grpo", 6, 6, 24)
    assert (recipe.imitation_rate, recipe.learning_rate) == (1e-3, 4e-4)
    assert (recipe.imitation_batch_size, recipe.batch_size, plan.max_new_tokens) == (8, 4, 512)


@pytest.mark.parametrize("asks", ["Show each step.", r"Put the result in \boxed{}.", "Think step by step."])
def test_bare_answers_are_not_imitated_where_the_prompt_asks_for_working(asks):
    plan, recipe = planned(sums(100, asks))
    assert (recipe.algorithm, recipe.warm_start, plan.max_new_tokens) == ("grpo", 0, 512)
    assert planned(sums(100))[1].algorithm == "sft"


def test_a_reasoning_model_gets_room_and_is_not_taught_to_skip_its_reasoning():
    thinker = replace(MODEL, reasons=True)
    plan, recipe = planned(labels(100), thinker)
    assert (recipe.algorithm, recipe.warm_start, plan.max_new_tokens) == ("grpo", 0, 10 + 2048)
    assert planned("fetch", thinker)[0].max_new_tokens == 8 + 2048


def test_classes_that_are_numbered_need_no_room_to_work():
    numbered = [row | {"answer": str(n % 3)} for n, row in enumerate(labels(100))]
    assert (planned(numbered)[0].max_new_tokens, planned(sums(100))[0].max_new_tokens) == (64, 512)


def test_long_prompts_leave_their_reply_what_is_left():
    rows = sums(50, "word " * 1700)
    assert 200 < planned(rows, replace(MODEL, context_limit=2048))[0].max_new_tokens < 2048 - 1702


def test_worked_solutions_to_multiple_choice_are_imitated():
    rows = [
        {
            "prompt": f"Is {n} even? Think step by step.\nA. yes\nB. no",
            "answer": f"Halve {n}. The answer is {'AB'[n % 2]}.",
        }
        for n in range(50)
    ]
    assert planned(rows)[1].warm_start > 0


@pytest.mark.parametrize("other", ["fetch", "mine"])
def test_a_file_in_a_mix_keeps_its_room(other):
    plan, recipe = planned(sums(100), mix={other: 1})
    assert (recipe.algorithm, recipe.eval_tasks, plan.max_new_tokens) == ("grpo", 64, 512)


def test_the_room_for_a_reply_fits_the_context():
    assert 200 < planned(sums(100), replace(MODEL, context_limit=256))[0].max_new_tokens < 256 - 2


def test_a_wider_model_gets_a_lower_rate_and_a_larger_one_takes_longer():
    small, large = (
        planned(labels(500), model) for model in (MODEL, replace(MODEL, hidden_size=2304, parameters=10**10))
    )
    assert (small[1].learning_rate, large[1].learning_rate) == (1e-3, 5e-4)
    assert large[0].seconds > 10 * small[0].seconds


def test_answers_are_imitated_only_if_a_plug_in_scorer_accepts_them(tmp_path):
    Path("same.py").write_text("def score(reply, task):\n    return reply == task['answer']")
    Path("other.py").write_text("def score(reply, task):\n    return reply != task['answer']")
    same, other = (planned(labels(100), scorer=name, plugins=tmp_path)[1] for name in ("same", "other"))
    assert [(one.algorithm, one.warm_start > 0) for one in (same, other)] == [("grpo", True), ("grpo", False)]
    assert planned(labels(100), scorer="regex")[1].imitation_steps == 0


def test_an_environment_keeps_the_settings_that_it_was_accepted_with():
    plan, recipe = planned("fetch")
    assert (recipe, plan.max_new_tokens, plan.seconds > 0) == (recipe.model_copy(update=dict(RunConfig())), 8, True)
    with pytest.raises(Invalid, match="generates tasks without end"):
        planned("fetch", epochs=1)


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
    recipe = planned(labels(300), **given)[1]
    assert {name: getattr(recipe, name) for name in expected} == expected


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
    plan, recipe = planned(rows, **given)
    assert plan.settings.keys() == set(DERIVED) - given.keys()
    assert plan.max_new_tokens == given.get("max_new_tokens", plan.max_new_tokens)
    assert recipe.imitation_rate == given.get("learning_rate", recipe.imitation_rate)
    assert recipe.imitation_batch_size == given.get("batch_size", recipe.imitation_batch_size)


def test_a_split_with_no_task_is_refused():
    with pytest.raises(Invalid, match="too few tasks to hold any out for validation"):
        planned(labels(2), eval_split="validation")
    assert planned(labels(2))[1].validate_every == 0


def test_a_dry_run_prints_the_plan_on_standard_error(tmp_path):
    piece_model(tmp_path / "model")
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, sums(50, "Show each step."))))
    aliases = json.dumps({"tiny": str(tmp_path / "model")})
    done = evomesh(
        "train",
        "--tasks",
        "sums.jsonl",
        "--base-model",
        "tiny",
        "--dry-run",
        "--thinking",
        EVOMESH_MODEL_ALIASES=aliases,
    )
    assert len(list(map(json.loads, done.stdout.splitlines()))) == 50
    assert "up to 512 tokens" in done.stderr
    assert "For tiny on" in done.stderr.splitlines()[-1]


def test_a_dry_run_says_what_it_cannot_know_without_the_model():
    done = evomesh(
        "train", "fetch", "--base-model", "no/such", "--dry-run", HF_HUB_OFFLINE="1", EVOMESH_URL="http://127.0.0.1:1"
    )
    assert (done.returncode, done.stdout) == (0, "")
    assert "24 steps of 4 tasks" in done.stderr
    assert "not estimated" in done.stderr.splitlines()[-1]
