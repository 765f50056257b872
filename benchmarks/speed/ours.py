"""evomesh's side: the worker's own trainer, with its defaults."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import psutil

from benchmarks.speed.side import Stopwatch
from benchmarks.speed.work import LEARNING_RATE, MODEL, Noisy, Work
from evomesh.core.run_config import RunConfig
from evomesh.model import hardware
from evomesh.model.base_models import obtain
from evomesh.model.engines.trie import PrefixTree
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.context import RunContext
from evomesh.train.trainer import Trainer


def recipe_for(work: Work, memory_budget_gb: float | None = None) -> RunConfig:
    sizes = {"batch_size": work.tasks, "group_size": work.group_size, "horizon": 100}
    return RunConfig(learning_rate=LEARNING_RATE, memory_budget_gb=memory_budget_gb, **sizes)


def trainer_for(work: Work, policy: Policy, recipe: RunConfig) -> Trainer:
    if work.fixed_length:
        policy.chat.stop_ids = frozenset()
    return Trainer(RunContext(policy, EnvironmentMixture({"work": Noisy(work.environment)}, recipe), recipe))


def train(work: Work, stopwatch: Stopwatch, memory_budget_gb: float | None = None) -> None:
    hardware.tune_process()
    recipe = recipe_for(work, memory_budget_gb)
    policy = Policy(obtain(MODEL, None, recipe, {}, None, lambda: None), recipe)
    trainer = trainer_for(work, policy, recipe)
    counts = count_work(policy)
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
            figures.update(plain_tokens=episodes, plain_work=turns + 2 * episodes, sampler_gap=metrics["sampler_gap"])


def count_work(policy: Policy) -> Counter[str]:
    """The frozen weights' products that can't be avoided: one forward and one backward for each distinct token."""
    counts, model, chunks = Counter[str](), policy.model, policy.engine.chunks
    body = sum(p.numel() for p in model.base_model.layers.parameters() if p.dim() == 2 and not p.requires_grad)

    def count(turns: Sequence[Turn]) -> Iterator[slice]:
        tree, acting = PrefixTree(), set()
        for turn in turns:
            leaf = tree.add(turn.inputs)
            acting.update(tree.paths[leaf][-len(turn.sampled) :].tolist())
        counts["tree_tokens"] += len(tree)
        counts["flops"] += 4 * (len(tree) * body + len(acting) * model.get_output_embeddings().weight.numel())
        return chunks(turns)

    policy.engine.chunks = count
    return counts
