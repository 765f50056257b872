"""Trains each RL algorithm on fetch with its defaults, and draws the curves. About 13 minutes a seed on two cores.

Exits with 1 unless every run ends at 80% or more on the test tasks.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks._chart import draw
from evomesh.core.run_config import RL, Algorithm, RunConfig
from evomesh.core.tasks import Split
from evomesh.envs.fetch import Fetch
from evomesh.model import hardware
from evomesh.model.base_models import SMALL_MODEL, fetch_base_model
from evomesh.model.policy import Policy
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import make_algorithm
from evomesh.train.context import RunContext
from evomesh.train.loop import train_step

VALIDATE_EVERY = 4


def learn(algorithm: Algorithm, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    hardware.tune_process()
    config = RunConfig(algorithm=algorithm, seed=seed)
    policy = Policy(fetch_base_model(SMALL_MODEL, None, config, {}, None, lambda: None), config)
    trainer = make_algorithm(RunContext(policy, EnvironmentMixture({"fetch": Fetch()}, config), config))

    def success(split: Split) -> float:
        return fmean(episode.success for episode in trainer.context.evaluate(split))

    validation = {0: success("validation")}
    training = []
    for number in range(1, config.steps + 1):
        training.append(train_step(trainer, number)[1]["success_rate"])
        if number % VALIDATE_EVERY == 0:
            validation[number] = success("validation")
    run = {
        "algorithm": algorithm,
        "seed": seed,
        "test": success("test"),
        "validation": validation,
        "training": training,
    }
    print(json.dumps(run), file=sys.stderr)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--algorithms", nargs="+", choices=RL, default=RL)
    parser.add_argument("--chart", type=Path, default=Path("docs/learning.svg"), help="default: %(default)s")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each with one thread and 2.5 GB")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        started = [pool.submit(learn, name, seed) for seed in arguments.seeds for name in arguments.algorithms]
        runs = [run.result() for run in started]
    curves = {name: [run["validation"] for run in runs if run["algorithm"] == name] for name in arguments.algorithms}
    arguments.chart.write_text(draw(curves, "Success on 64 validation tasks, by step. One line for each seed."))
    print(json.dumps({"model": SMALL_MODEL, "runs": runs}))
    sys.exit(any(run["test"] < 0.8 for run in runs))


if __name__ == "__main__":
    main()
