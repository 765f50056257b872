"""evomesh's side: the worker's own trainer, with its defaults."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import psutil

from benchmarks.speed.side import Stopwatch, forget_peak_memory
from benchmarks.speed.work import LEARNING_RATE, MODEL, Noisy, Work
from evomesh.core.run_config import RunConfig
from evomesh.model import hardware
from evomesh.model.base_models import fetch_base_model
from evomesh.model.engines.trie import PrefixTree
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import make_algorithm
from evomesh.train.base import Algorithm
from evomesh.train.context import RunContext
from evomesh.train.loop import train_step


def config_for(work: Work, memory_budget_gb: float | None = None) -> RunConfig:
    sizes = {"batch_size": work.tasks, "group_size": work.group_size, "horizon": 100}
    return RunConfig(learning_rate=LEARNING_RATE, memory_budget_gb=memory_budget_gb, **sizes)


def trainer_for(work: Work, policy: Policy, config: RunConfig) -> Algorithm:
    if work.fixed_length:
        policy.chat.stop_ids = frozenset()
    return make_algorithm(RunContext(policy, EnvironmentMixture({"work": Noisy(work.environment)}, config), config))


def train(work: Work, stopwatch: Stopwatch, memory_budget_gb: float | None = None) -> None:
    hardware.tune_process()
    config = config_for(work, memory_budget_gb)
    policy = Policy(fetch_base_model(MODEL, None, config, {}, None, lambda: None), config)
    trainer = trainer_for(work, policy, config)
    counts = count_work(policy)
    # The adapter's gradients and Adam's two moments come with the first step, and are no working memory.
    resting = psutil.Process().memory_info().rss + 3 * sum(p.nbytes for p in policy.parameters.values())
    if memory_budget_gb:
        forget_peak_memory()  # loading can take more than a small budget

    for number in itertools.count(1):
        with stopwatch.step() as figures:
            counts.clear()
            episodes, metrics = train_step(trainer, number)
            assert metrics["trained_tokens"] == metrics["sampled_tokens"], "A group was left out."
            # A plain trainer reads each turn's context to sample, then each episode forwards and backwards.
            episode_tokens = sum(len(episode.turns[-1].inputs) for episode in episodes)
            turn_tokens = sum(len(turn.inputs) for episode in episodes for turn in episode.turns)
            figures.update(counts, reply_tokens=metrics["sampled_tokens"], resting_gb=resting / 1e9)
            figures.update(plain_tokens=episode_tokens, plain_work=turn_tokens + 2 * episode_tokens)
            figures.update(sampler_gap=metrics["sampler_gap"], sampler_gap_mean=metrics["sampler_gap_mean"])


def count_work(policy: Policy) -> Counter[str]:
    """The frozen weights' products that can't be avoided: one forward and one backward for each distinct token."""
    counts: Counter[str] = Counter()
    model = policy.model
    chunks = policy.engine.chunks
    body = sum(p.numel() for p in model.base_model.layers.parameters() if p.dim() == 2 and not p.requires_grad)

    def count(turns: Sequence[Turn]) -> Iterator[slice]:
        tree = PrefixTree()
        acting = set()
        for turn in turns:
            leaf = tree.add(turn.inputs)
            acting.update(tree.paths[leaf][-len(turn.sampled) :].tolist())
        counts["tree_tokens"] += len(tree)
        counts["flops"] += 4 * (len(tree) * body + len(acting) * model.get_output_embeddings().weight.numel())
        return chunks(turns)

    policy.engine.chunks = count
    return counts
