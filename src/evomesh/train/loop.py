"""The training loop. It needs no broker: a `Recorder` is all that it sees of the world outside."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from evomesh.contracts.events.fields import Metrics
from evomesh.contracts.runs import BatchKind
from evomesh.gate.paired import min_test_tasks
from evomesh.rollout.metrics import held_out_metrics, unfinished_warning
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.base import Algorithm
from evomesh.train.context import RunContext


@dataclass(frozen=True)
class BatchReport:
    """One step, or the test before or after training."""

    kind: BatchKind
    step: int
    episodes: list[EpisodeRecord]
    metrics: Metrics
    save_weights: Callable[[Path], None] | None  # writes a step's checkpoint, or the final model, into a folder


class Recorder(Protocol):
    """Stores checkpoints, and reports progress."""

    def set_phase(self, phase: str) -> None:
        """Say what the run is doing now."""

    def record(self, report: BatchReport) -> None:
        """Return once the episodes and the weights are stored. Only the first rank calls this."""

    def open_checkpoint(self) -> AbstractContextManager[Path | None]:
        """The folder of the checkpoint to resume from, if there is one."""


def train(algorithm: Algorithm, recorder: Recorder, *, steps_done: int = 0, has_baseline: bool = False) -> None:
    """Take a run to its end. An earlier attempt may have recorded its baseline test, and some steps.

    `algorithm` is a `Trainer`, of `train/trainer.py`, for RL and for imitation: whenever weights are trained.
    """
    context = algorithm.context
    config = context.config
    _warn_of_too_few_test_tasks(context)

    def record(report: BatchReport) -> None:
        warning = unfinished_warning(report.episodes, report.kind, context.mixture.max_new_tokens)
        if warning:
            context.mixture.warn(*warning)
        context.ranks.on_first(lambda: recorder.record(report))

    def restore_checkpoint() -> None:
        with recorder.open_checkpoint() as folder:
            if folder:
                algorithm.restore(folder, inherited=steps_done == 0)
                algorithm.load_weights(context.steps_before + steps_done)

    # The baseline test, which the gate compares the final test with.
    is_gated = config.eval_split == "test" and not context.only_evaluates
    if is_gated and not has_baseline:
        recorder.set_phase("testing the starting model")
        episodes = context.evaluate("test")
        record(BatchReport("baseline", 0, episodes, _test_metrics(context, episodes), None))

    context.ranks.each(restore_checkpoint)

    # The steps. The first `warm_start` of them imitate solutions. `should_stop` is early stopping.
    step = steps_done
    with closing(algorithm):
        while step < config.total_steps and not algorithm.should_stop:
            step += 1
            recorder.set_phase("warming up on solutions" if step <= config.warm_start else "training")
            episodes, metrics = train_step(algorithm, context.steps_before + step)

            is_last = step == config.total_steps or algorithm.should_stop
            if config.validate_every and (is_last or step == config.warm_start or step % config.validate_every == 0):
                metrics |= algorithm.measure(episodes)
                if not is_last or algorithm.best_step is not None:  # or there is no other checkpoint to choose
                    metrics |= algorithm.validate(context.steps_before + step)

            record(BatchReport("step", step, episodes, metrics, algorithm.save))

    # The final test, with the best weights.
    algorithm.finish(step)
    recorder.set_phase("collecting episodes" if config.eval_split == "train" else "testing")
    episodes = context.evaluate(config.eval_split)
    export = context.policy.export if is_gated and algorithm.has_weights else None
    record(BatchReport("final", step, episodes, _test_metrics(context, episodes), export))


def train_step(algorithm: Algorithm, step: int) -> tuple[list[EpisodeRecord], Metrics]:
    """Returns the episodes that the model played, and the step's metrics."""
    started = time.monotonic()
    batch = algorithm.collect(step)
    algorithm.assign_advantages(batch)
    metrics = algorithm.update(batch)
    algorithm.load_weights(step)
    return batch.episodes, metrics | {"seconds": time.monotonic() - started}


def _test_metrics(context: RunContext, episodes: list[EpisodeRecord]) -> Metrics:
    return context.summarize(episodes) | held_out_metrics(episodes)


def _warn_of_too_few_test_tasks(context: RunContext) -> None:
    needed = min_test_tasks(context.config.gate_level)
    held_out = len(context.draw("test", needed, "test"))
    if held_out < needed and held_out <= context.config.eval_tasks:
        context.mixture.warn(
            f"Only {held_out} of the tasks are held out. With fewer than {needed} no model can pass the gate."
        )
