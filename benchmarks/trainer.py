"""Times whole training steps beside TRL's trainers, and at ten times the size. It takes about half an hour.

The two sides take turns, so that a machine whose speed drifts treats both alike. Each one's first step is not timed.
Each work's figures go to standard error as soon as it is done.
"""

import argparse
import json
import os
import platform
import sys
import timeit
from contextlib import closing
from functools import partial
from importlib.metadata import version
from statistics import fmean
from typing import Any

import torch

from benchmarks.speed.sft_work import banking_sample
from benchmarks.speed.side import Figures, Side, mean
from benchmarks.speed.work import MODEL, SCALES, WORKS
from evomesh.model import hardware
from evomesh.model.engines.frozen import FrozenWeights, packed

BUDGET_GB = 0.5
_PEAK_SIZE = 1536
_BF16_MICRO_BATCH = 4  # the fastest for TRL


def matmul_peak() -> float:
    """In GFLOP/s: the fastest of a few large products, by every routine and type that the CPU has hardware for."""
    times = []
    for dtype in {torch.float32, hardware.precision()}:
        square = torch.randn(_PEAK_SIZE, _PEAK_SIZE, dtype=dtype)
        from_bf16 = square.bfloat16().to(dtype)  # as most checkpoints are, which can be packed more tightly
        layouts = (FrozenWeights(square, None), packed(square, None), packed(from_bf16, None))
        for routine in (square.matmul, *(weights.forward for weights in layouts if weights)):
            times += timeit.repeat(partial(routine, square), number=1, repeat=5)
    return 2 * _PEAK_SIZE**3 / min(times) / 1e9


def compare(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    settings = {"precision": arguments.trl_precision, "attention": arguments.trl_attention}
    if name == "sft":
        work = banking_sample()
        modules = ("ours_sft", "theirs_sft")
        settings["batching"] = arguments.trl_batching
    else:
        work = WORKS[name]
        modules = ("ours", "theirs")
        fastest = work.micro_batch if arguments.trl_precision == "float32" else _BF16_MICRO_BATCH
        settings["micro_batch"] = arguments.micro_batch or fastest

    ours = []
    theirs = []
    peaks = []
    with closing(Side(modules[0], work)) as we, closing(Side(modules[1], work, **settings)) as they:
        we.step()
        they.step()
        for _ in range(arguments.rounds):
            ours.append(we.step())
            theirs.append(they.step())
            ours.append(we.step())
            peaks.append(matmul_peak())

    figures = {
        "ratio": round(mean(theirs, "seconds") / mean(ours, "seconds"), 2),
        "memory_ratio": round(ours[-1]["peak_gb"] / theirs[-1]["peak_gb"], 2),
        "share_of_matmul_peak": round(mean(ours, "flops") / mean(ours, "seconds") / 1e9 / fmean(peaks), 2),
        "matmul_peak_gflops": round(fmean(peaks)),
        "evomesh": _summary(ours),
        "trl": _summary(theirs) | settings,
    }
    print(name, json.dumps(figures), file=sys.stderr)
    return figures


def _summary(steps: list[Figures]) -> dict[str, Any]:
    shown = ("seconds", "reply_tokens", "plain_tokens", "tree_tokens", "updates", "sampler_gap", "sampler_gap_mean")
    means = {name: round(mean(steps, name), 3) for name in shown if name in steps[0]}
    return means | {"each": [round(step["seconds"], 1) for step in steps], "peak_gb": round(steps[-1]["peak_gb"], 2)}


def scale() -> dict[str, Any]:
    steps = {}
    for work in SCALES:
        with closing(Side("ours", SCALES[work], memory_budget_gb=BUDGET_GB)) as we:
            we.step()
            steps[work] = we.step()
    return {"budget_gb": BUDGET_GB} | {
        work: {
            "seconds": round(step["seconds"], 1),
            "time_growth": round(step["seconds"] / steps["base"]["seconds"], 1),
            "plain_growth": round(step["plain_work"] / steps["base"]["plain_work"], 1),
            "working_gb": round(step["peak_gb"] - step["resting_gb"], 2),
        }
        for work, step in steps.items()
    }


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for both sides too
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKS, "sft", "scale"], default=[*WORKS, "sft", "scale"])
    parser.add_argument("--rounds", type=int, default=3, help="TRL's timed steps; evomesh takes two for each")
    parser.add_argument("--micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32], help="TRL's; default: its best")
    if hardware.precision() == torch.float32:
        precision, attention, batching = "float32", "sdpa", "length_grouping"
    else:  # TRL's fastest in bf16, where torch's own attention is slow on a CPU
        precision, attention, batching = "autocast", "eager", "packing"
    parser.add_argument("--trl-precision", choices=["float32", "bfloat16", "autocast"], default=precision)
    parser.add_argument("--trl-attention", choices=["sdpa", "eager"], default=attention)
    parser.add_argument("--trl-batching", choices=["packing", "length_grouping"], default=batching)
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    results = {name: scale() if name == "scale" else compare(name, arguments) for name in arguments.only}
    machine = {"machine": platform.machine(), "threads": torch.get_num_threads(), "model": MODEL}
    machine["precision"] = str(hardware.precision())
    print(json.dumps(results | machine | {package: version(package) for package in ("torch", "transformers", "trl")}))


if __name__ == "__main__":
    main()
