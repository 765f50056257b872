"""Times whole training steps beside TRL's GRPOTrainer, and at ten times the size. It takes about 35 minutes.

The two sides take turns, so that a machine whose speed drifts treats both alike. Each one's first step is not timed.
"""

import argparse
import json
import os
import platform
import sys
import time
from contextlib import closing
from importlib.metadata import version
from statistics import fmean
from typing import Any

import torch

from benchmarks.speed.side import Figures, Side, mean
from benchmarks.speed.work import MODEL, SCALES, WORKS

BUDGET_GB = 0.5


def matmul_peak() -> float:
    """In GFLOP/s: the best of a few large fp32 products."""
    square = torch.randn(1536, 1536)
    times = []
    for _ in range(10):
        started = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - started)
    return 2 * len(square) ** 3 / min(times) / 1e9


def compare(work: str, rounds: int, micro_batch: int | None) -> dict[str, Any]:
    micro_batch = micro_batch or WORKS[work].micro_batch
    ours = []
    theirs = []
    peaks = []
    with (
        closing(Side("ours", WORKS[work])) as we,
        closing(Side("theirs", WORKS[work], micro_batch=micro_batch)) as they,
    ):
        we.step()
        they.step()
        for _ in range(rounds):
            ours.append(we.step())
            theirs.append(they.step())
            ours.append(we.step())
            peaks.append(matmul_peak())
            print(work, *(f"{step['seconds']:.1f} s" for step in (ours[-2], theirs[-1], ours[-1])), file=sys.stderr)

    def summary(steps: list[Figures], *more: str) -> dict[str, Any]:
        means = {name: round(mean(steps, name), 2) for name in ("seconds", "sampled_tokens", *more)}
        return means | {
            "each": [round(step["seconds"], 1) for step in steps],
            "peak_gb": round(steps[-1]["peak_gb"], 2),
        }

    return {
        "ratio": round(mean(theirs, "seconds") / mean(ours, "seconds"), 2),
        "memory_ratio": round(ours[-1]["peak_gb"] / theirs[-1]["peak_gb"], 2),
        "share_of_matmul_peak": round(mean(ours, "flops") / mean(ours, "seconds") / 1e9 / fmean(peaks), 2),
        "matmul_peak_gflops": round(fmean(peaks)),
        "evomesh": summary(ours, "plain_tokens", "tree_tokens"),
        "trl": summary(theirs) | {"micro_batch": micro_batch},
    }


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*WORKS, "scale"], default=[*WORKS, "scale"])
    parser.add_argument("--rounds", type=int, default=3, help="TRL's timed steps; evomesh takes two for each")
    parser.add_argument("--micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32], help="TRL's; default: its best")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    results = {
        name: scale() if name == "scale" else compare(name, arguments.rounds, arguments.micro_batch)
        for name in arguments.only
    }
    machine = {"machine": platform.machine(), "threads": torch.get_num_threads(), "model": MODEL}
    print(json.dumps(results | machine | {package: version(package) for package in ("torch", "transformers", "trl")}))


if __name__ == "__main__":
    main()
