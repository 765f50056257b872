"""evomesh's side of imitation: the worker's own trainer, on the rows as a task file."""

import csv
import io
import itertools

from benchmarks.speed.ours import count_work
from benchmarks.speed.sft_work import BATCH_SIZE, LORA_RANK, SftWork
from benchmarks.speed.side import Stopwatch
from benchmarks.speed.work import LEARNING_RATE, MODEL
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.reading import read_tasks
from evomesh.envs.base import TaskSource
from evomesh.envs.catalog import Catalog
from evomesh.model import hardware
from evomesh.model.base_models import fetch_base_model
from evomesh.model.policy import Policy
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import make_algorithm
from evomesh.train.context import RunContext
from evomesh.train.loop import train_step

_EPOCHS = 100


def train(work: SftWork, stopwatch: Stopwatch) -> None:
    hardware.tune_process()
    sizes = {"epochs": _EPOCHS, "steps": _EPOCHS, "batch_size": BATCH_SIZE, "lora_rank": LORA_RANK}
    config = RunConfig(algorithm="sft", learning_rate=LEARNING_RATE, **sizes)
    policy = Policy(fetch_base_model(MODEL, None, config, {}, None, lambda: None), config)
    source = _task_source(work)
    assert source.sizes()["train"] == len(work.rows), "A row was left out."
    trainer = make_algorithm(RunContext(policy, EnvironmentMixture({"work": source}, config), config))
    counts = count_work(policy)

    for number in itertools.count(1):
        with stopwatch.step() as figures:
            counts.clear()
            _, metrics = train_step(trainer, number)
            figures.update(counts, reply_tokens=metrics["trained_tokens"], updates=metrics["updates"])


def _task_source(work: SftWork) -> TaskSource:
    """A task file must hold out some rows, so two are added for that."""
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["prompt", "answer", "split"])
    writer.writerows([*row, "train"] for row in work.rows)
    writer.writerows([["Hello", "greeting", "validation"], ["Goodbye", "farewell", "test"]])
    task_set, _ = read_tasks(file.getvalue().encode(), TaskFileOptions()).task_set()
    return Catalog(Settings()).load("work", task_set)
