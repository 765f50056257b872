import inspect
import re
from pathlib import Path
from random import Random

import pytest

from evomesh.core.errors import Invalid, NotFound
from evomesh.core.settings import Settings
from evomesh.envs import reasoning_gym
from evomesh.envs.catalog import Catalog

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not reasoning_gym.is_installed(), reason="It needs the extra reasoning-gym."),
]

EVALUATING = sorted(reasoning_gym._EVALUATING_LISTS | reasoning_gym._EVALUATING_FORMULAS)


def load(generator):
    return Catalog(Settings()).load(f"reasoning-gym.{generator}")


async def play(source, task, reply):
    episode = source.episode(task)
    await episode.reset()
    feedback = await episode.step(reply)
    return feedback.reward, feedback.success


async def test_a_reply_is_scored_by_the_generator():
    source = load("chain_sum")
    (task,) = source.tasks("test", 1, Random(0))
    answer = task.data["answer"]
    assert await play(source, task, f"It is <answer>0.5</answer>, no: <answer>{answer}</answer>") == (1, True)
    assert await play(source, task, answer) == (1, True)
    assert await play(source, task, "<answer>0.5</answer>") == (0, False)


async def test_a_reply_that_the_scorer_cannot_read_is_wrong():
    source = load("prime_factorization")
    assert await play(source, source.tasks("test", 1, Random(0))[0], "no idea") == (0, False)


def test_the_splits_share_no_question_though_the_generator_repeats_itself():
    source = load("prime_factorization")  # it has 999
    splits = {split: source.tasks(split, 2000, Random(0)) for split in ("train", "validation", "test")}
    questions = [task.data["prompt"] for tasks in splits.values() for task in tasks]
    assert 800 < len(set(questions)) == len(questions) < 1000
    assert load("prime_factorization").tasks("test", 9, Random(1)) == splits["test"][:9]


@pytest.mark.parametrize("generator", EVALUATING)
def test_a_reply_is_never_run_as_code_and_right_ones_still_count(generator):
    source = load(generator)
    tasks = source.tasks("test", 4, Random(0))
    for reply in (
        "open('ran', 'w')",
        "[open('ran', 'w')]",
        " 1! + open('ran', 'w')",
        "9**9**9**9",
        "2**(1/0.0000000001)",
    ):
        assert source.score(reply, tasks[0]) < 0.1
    assert not Path("ran").exists()
    for task in tasks:
        own_score = source._dataset.score_answer(task.data["answer"], source._entries[task.id])
        assert source.score(source.solution(task)[0], task) == own_score


def test_no_other_scorer_evaluates_its_reply():
    from reasoning_gym.factory import DATASETS

    runs_reply = re.compile(r"\b(eval|exec|parse_expr|sympify)\((answer|user)")
    evaluating = [name for name, (kind, _) in DATASETS.items() if runs_reply.search(inspect.getsource(kind))]
    assert sorted(evaluating) == EVALUATING


def test_a_wrong_name_a_missing_extra_and_a_broken_scorer_are_explained(monkeypatch):
    with pytest.raises(NotFound, match=r"Did you mean reasoning-gym\.chain_sum\?"):
        load("chainsum")
    with pytest.raises(Invalid, match="takes any reply for right"):
        load("game_of_life_halting")
    monkeypatch.setattr(reasoning_gym, "is_installed", lambda: False)
    with pytest.raises(NotFound, match=r"Install evomesh with `\[reasoning-gym\]`"):
        load("chain_sum")
