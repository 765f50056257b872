"""What a budget of tokens buys: `evolve` with each method, and one run of `train`. Up to 45 minutes a seed and core.

Each search has a mesh of its own, so that it starts from the base model. Finished searches are kept until all are
done, so a benchmark that was stopped goes on. Banking77 is read from `banking77/` under $BENCH_DATA, or downloaded.
"""

import argparse
import csv
import json
import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from benchmarks._data import public_file
from benchmarks._local import evomesh, own_home, running
from benchmarks.banking import SOURCE, cpu_name, part

METHODS = ("evolution", "random_search", "halving", "single_run")
TASKS = ("banking77", "topics")
BUDGET = 100_000
_TOPICS = 10

Figures = dict[str, Any]


def write_topics(folder: Path) -> None:
    """Ten of the intents, as a task for RL: the prompt lists them, and only a right reply is rewarded."""
    for split in ("train", "test"):
        with (folder / f"{split}.csv").open(newline="", encoding="utf-8") as file:
            rows = [(row["text"], row["category"].replace("_", " ")) for row in csv.DictReader(file)]
        topics = sorted({topic for _, topic in rows}, key=lambda topic: (topic.count(" "), topic))[:_TOPICS]
        system = f"Reply with the topic of the message, which is one of: {', '.join(topics)}."
        with (folder / f"topics-{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["system", "text", "answer"])
            writer.writerows((system, text, topic) for text, topic in rows if topic in topics)


def task_flags(folder: Path, task: str) -> list[str]:
    prefix = "topics-" if task == "topics" else ""
    flags = ["--tasks", str(folder / f"{prefix}train.csv"), "--test-file", str(folder / f"{prefix}test.csv")]
    if task == "topics":  # without worked examples the model never succeeds
        return [*flags, "--algorithm", "grpo", "--worked-examples", "6"]
    return [*flags, "--answer-column", "category", "--eval-tasks", "1000"]


def search(folder: Path, task: str, method: str, seed: int, port_offset: int) -> Figures:
    flags = [task, "--budget", str(BUDGET), "--seed", str(seed), *task_flags(folder, task)]
    figures: Figures = {"task": task, "method": method, "seed": seed}
    with own_home(), running(port_offset, workers=1) as mesh:
        url = mesh.urls["coordinator"]
        started = time.monotonic()
        if method == "single_run":
            scores = evomesh(url, "train", *flags)["result"]["fitness_metrics"]
            figures |= {"test": scores["task_success_rate"], "tokens": round(scores["computed_tokens"])}
        else:
            population = evomesh(url, "evolve", "--method", method, *flags)
            figures |= {"test": population["result"]["task_success_rate"], "tokens": population["tokens"]}
            figures["stages"] = population["schedule"].get("stages", [])
        return figures | {"seconds": round(time.monotonic() - started)}


def search_once(folder: Path, task: str, method: str, seed: int, port_offset: int) -> Figures:
    return part(folder, f"{task}-{method}-{seed}", lambda: search(folder, task, method, seed, port_offset))


def summarize(runs: list[Figures]) -> Figures:
    scores = [run["test"] for run in runs]
    return {
        "mean": round(fmean(scores), 3),
        "sd": round(stdev(scores), 3) if len(scores) > 1 else None,
        "seeds": [round(score, 3) for score in scores],
        "tokens": round(fmean(run["tokens"] for run in runs)),
        "seconds": round(fmean(run["seconds"] for run in runs)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--jobs", type=int, default=2, help="meshes at a time, each with one thread and 3 GB")
    parser.add_argument("--keep", action="store_true", help="keep the finished searches afterwards too")
    parser.add_argument("--port-offset", type=int, default=1000)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    folder = Path(sys.prefix, "evolution")
    folder.mkdir(exist_ok=True)
    for name in ("train.csv", "test.csv"):
        (folder / name).write_bytes(public_file(f"banking77/{name}", f"{SOURCE}/{name}"))
    write_topics(folder)

    searches = product(arguments.seeds, arguments.tasks, arguments.methods)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        started = [
            pool.submit(search_once, folder, task, method, seed, arguments.port_offset + 10 * index)
            for index, (seed, task, method) in enumerate(searches)
        ]
        runs = [run.result() for run in started]

    result: Figures = {}
    for method in arguments.methods:
        result[method] = round(fmean(run["test"] for run in runs if run["method"] == method), 3)
    for task in arguments.tasks:
        own = [run for run in runs if run["task"] == task]
        result[task] = {
            method: summarize([run for run in own if run["method"] == method]) for method in arguments.methods
        }
    if not arguments.keep:
        shutil.rmtree(folder)
    print(json.dumps(result | {"cpu": cpu_name()}))


if __name__ == "__main__":
    main()
