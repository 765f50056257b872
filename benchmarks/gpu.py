"""Checks and times training on a GPU. It needs no network, broker or downloaded weights.

Each part prints a line of JSON before the next begins. It exits with 1 if a check fails.
The random model of Qwen3-8B's shape takes 17 GB in the temporary folder, and the plain loop a card with 80 GB.
"""

import argparse
import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from random import Random
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.speed import large, ours
from benchmarks.speed.plain_loop import PlainLoop
from benchmarks.speed.work import GPU_WORKS, TEXTS, TINY_WORKS, Noisy, Work
from evomesh.core.run_config import RunConfig
from evomesh.envs.fetch import Fetch
from evomesh.model import hardware
from evomesh.model.base_models import BaseModelFiles
from evomesh.model.engines import TreeEngine
from evomesh.model.policy import Policy
from evomesh.model.sampling import Turn
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import make_algorithm
from evomesh.train.context import RunContext
from evomesh.train.loop import train_step
from tests.support.models import novice

Figures = dict[str, Any]
PARTS = ("gradients", "learning", "steps")


def gradients(folder: Path, shape: dict[str, Any]) -> Figures:
    """Two layers of the shape, on branching episodes. Errors are relative to transformers and peft in fp32."""
    large.make(folder, TEXTS, shape | {"num_hidden_layers": 2})
    policy = Policy(BaseModelFiles("random", folder), RunConfig())
    for parameter in policy.parameters.values():
        parameter.data += 0.01 * torch.randn_like(parameter)
    adapter = folder / "adapter"
    adapter.mkdir()
    policy.save(adapter)
    turns = _branching_turns(shape["vocab_size"])

    policy.engine.score(turns, 1.0).logprobs_T.sum().backward()
    tree = torch.cat([parameter.grad.flatten() for parameter in policy.parameters.values()])
    exact = _plain_gradient(folder, adapter, turns, torch.float32)
    plain = _plain_gradient(folder, adapter, turns, hardware.precision())
    tree_error = ((tree - exact).norm() / exact.norm()).item()
    plain_error = ((plain - exact).norm() / exact.norm()).item()
    passed = isinstance(policy.engine, TreeEngine) and tree_error <= max(2 * plain_error, 1e-4)
    return {"tree_error": tree_error, "plain_error": plain_error, "passed": passed}


def _branching_turns(vocabulary: int) -> list[Turn]:
    rng = Random(0)

    def tokens(count: int) -> list[int]:
        return [rng.randrange(vocabulary) for _ in range(count)]

    system = tokens(300)
    turns = []
    for prompt in (tokens(40), tokens(70), tokens(101)):
        for _ in range(3):
            first = Turn(system + prompt, rng, tokens(30))
            turns += [first, Turn(first.context + first.sampled + tokens(25), rng, tokens(20))]
    return turns


def _plain_gradient(folder: Path, adapter: Path, turns: list[Turn], dtype: torch.dtype) -> Tensor:
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=hardware.device(), use_kernels=False)
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    for turn in turns:
        ids = torch.tensor([turn.inputs], device=base.device)
        logits = model(input_ids=ids, logits_to_keep=len(turn.sampled)).logits[0].float()
        logits.log_softmax(-1)[range(len(turn.sampled)), turn.sampled].sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def learning(folder: Path) -> Figures:
    """GRPO on `fetch`, from a tiny model that knows the game but mostly gives a wrong command."""
    novice(folder)
    config = RunConfig(learning_rate=2e-3)
    context = RunContext(
        Policy(BaseModelFiles("novice", folder), config), EnvironmentMixture({"fetch": Fetch()}, config), config
    )
    trainer = make_algorithm(context)
    before = fmean(episode.success for episode in context.evaluate())
    for number in range(1, 9):
        train_step(trainer, number)
    after = fmean(episode.success for episode in context.evaluate())
    return {"tasks": config.eval_tasks, "before": before, "after": after, "passed": after >= max(0.9, before + 0.5)}


def steps(
    folder: Path, shape: dict[str, Any], works: dict[str, Work], count: int, *, beside: bool
) -> Iterator[Figures]:
    """evomesh's figures for each work, and then the plain loop's."""
    large.make(folder, TEXTS, shape)
    peak = _matmul_peak(shape["hidden_size"] * 2)
    seconds = {}
    for name, work in works.items():
        figures = _our_steps(folder, work, count)
        seconds[name] = figures["seconds"]
        share = figures.pop("flops") / figures["seconds"] / peak
        yield {"work": name, "side": "evomesh", **figures, "share_of_matmul_peak": round(share, 2)}
    if not beside:
        return
    loop = PlainLoop(folder)
    for name, work in works.items():
        figures = _plain_steps(loop, work, count)
        yield {"work": name, "side": "plain", **figures, "ratio": round(figures["seconds"] / seconds[name], 2)}


def _our_steps(folder: Path, work: Work, count: int) -> Figures:
    _free_memory()
    config = ours.config_for(work)
    policy = Policy(BaseModelFiles("random", folder), config)
    trainer = ours.trainer_for(work, policy, config)
    counts = ours.count_work(policy)
    history: list[dict[str, float]] = []

    def step() -> int:
        counts.clear()
        metrics = train_step(trainer, len(history) + 1)[1]
        assert metrics["trained_tokens"] == metrics["sampled_tokens"], "A group was left out."
        history.append(metrics)
        return int(metrics["sampled_tokens"])

    figures = _timed(step, count)
    gap = max(metrics["sampler_gap"] for metrics in history)
    return figures | {"sampler_gap": round(gap, 3), "flops": counts["flops"]}


def _plain_steps(loop: PlainLoop, work: Work, count: int) -> Figures:
    """With the work's micro-batch, or the largest below it that fits."""
    micro_batch = work.micro_batch
    while True:
        _free_memory()
        try:
            figures = _timed(partial(loop.step, work, Noisy(work.environment), micro_batch), count)
        except torch.OutOfMemoryError:
            if micro_batch == 1:
                raise
            micro_batch //= 2
        else:
            return figures | {"micro_batch": micro_batch}


def _timed(step: Callable[[], int], count: int) -> Figures:
    """The first step is not timed."""
    sampled_tokens = step()
    each = [_seconds(step) for _ in range(count)]
    figures = {
        "seconds": round(fmean(each), 3),
        "each": [round(seconds, 2) for seconds in each],
        "sampled_tokens": sampled_tokens,
    }
    if torch.cuda.is_available():
        figures["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return figures


def _seconds(action: Callable[[], object]) -> float:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    started = now()
    action()
    return now() - started


def _matmul_peak(size: int) -> float:
    """In FLOP/s."""
    square = torch.randn(size, size, dtype=hardware.precision(), device=hardware.device())
    return 2 * size**3 / median(_seconds(lambda: square @ square) for _ in range(20))


def _free_memory() -> None:
    gc.collect()
    hardware.return_freed_memory()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=3, metavar="N", help="timed, for each side")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and little work, which a CPU can do too")
    parser.add_argument("--card-gb", type=float, help="fill the GPU but for this much, and leave out the plain loop")
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu and (arguments.card_gb or not arguments.tiny):
        sys.exit("This benchmark needs a GPU with CUDA, and torch finds none. On a CPU, only --tiny runs.")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    hardware.tune_process()
    shape = large.TINY_SHAPE if arguments.tiny else large.SHAPE
    works = TINY_WORKS if arguments.tiny else GPU_WORKS
    surplus = hardware.free_memory() - int(arguments.card_gb * 1e9) if arguments.card_gb else 0
    ballast = torch.empty(max(0, surplus), dtype=torch.uint8, device=hardware.device())

    parts: dict[str, Callable[[Path], Any]] = {
        "gradients": lambda folder: [gradients(folder, shape)],
        "learning": lambda folder: [learning(folder)],
        "steps": lambda folder: steps(folder, shape, works, arguments.steps, beside=not arguments.card_gb),
    }
    machine = {"device": torch.cuda.get_device_name() if on_gpu else "cpu", "precision": str(hardware.precision())}
    print(json.dumps(machine | {name: version(name) for name in ("torch", "transformers", "peft")}), flush=True)
    passed = True
    for name in arguments.only:
        with TemporaryDirectory() as folder:
            for figures in parts[name](Path(folder)):
                if "peak_gb" in figures:
                    figures["peak_gb"] = round(figures["peak_gb"] - ballast.nbytes / 1e9, 1)
                print(json.dumps({"part": name} | figures), flush=True)
                passed &= figures.get("passed", True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
