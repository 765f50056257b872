"""evomesh's side: the worker's own trainer, with its defaults."""

import itertools
import os
from collections import Counter
from typing import Any

import psutil
import torch

from benchmarks.speed.side import Stopwatch
from benchmarks.speed.work import LEARNING_RATE, MODEL, Noisy, Work
from evomesh.recipe import Recipe
from evomesh.training import hardware
from evomesh.training.base_models import obtain
from evomesh.training.policy import Policy
from evomesh.training.trainer import Trainer


def train(work: Work, stopwatch: Stopwatch, memory_budget_gb: float | None = None) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # as TRL's side
    hardware.tune_process()
    sizes = {"batch_size": work.tasks, "group_size": work.group_size, "horizon": 100}
    recipe = Recipe(learning_rate=LEARNING_RATE, memory_budget_gb=memory_budget_gb, **sizes)
    policy = Policy(obtain(MODEL, None, recipe, {}, None, lambda: None), recipe)
    if work.fixed_length:
        policy.chat.stop_ids = frozenset()
    trainer, counts = Trainer(policy, Noisy(work.environment), recipe), _count_work(policy.model)
    # The adapter's gradients and Adam's two moments come with the first step, and are no working memory.
    resting = psutil.Process().memory_info().rss + 3 * sum(p.nbytes for p in policy.parameters.values())

    for number in itertools.count(1):
        with stopwatch.step() as figures:
            counts.clear()
            rollouts, metrics = trainer.step(number)
            assert metrics["trained_tokens"] == metrics["sampled_tokens"], "A group was left out."
            # A plain trainer reads each turn's context to sample, then each episode forwards and backwards.
            episodes = sum(len(rollout.turns[-1].inputs) for rollout in rollouts)
            turns = sum(len(turn.inputs) for rollout in rollouts for turn in rollout.turns)
            figures.update(counts, sampled_tokens=metrics["sampled_tokens"], resting_gb=resting / 1e9)
            figures.update(plain_tokens=episodes, plain_work=turns + 2 * episodes)


def _count_work(model: Any) -> Counter[str]:
    """The frozen weights' products that can't be avoided: one forward and one backward for each distinct token."""
    counts, head = Counter[str](), model.get_output_embeddings()
    body = sum(p.numel() for p in model.base_model.layers.parameters() if p.dim() == 2 and not p.requires_grad)

    def count(rows: int, weights: int) -> None:
        counts["flops"] += 4 * rows * weights * torch.is_grad_enabled()

    def count_body(_: object, inputs: tuple[torch.Tensor]) -> None:
        counts["tree_tokens"] += inputs[0].numel() * torch.is_grad_enabled()
        count(inputs[0].numel(), body)

    model.get_input_embeddings().register_forward_pre_hook(count_body)
    head.register_forward_pre_hook(lambda _, inputs: count(len(inputs[0]), head.weight.numel()))
    return counts
