"""The training loop. It needs no broker: a `Recorder` is all that it sees of the world outside."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Protocol

from evomesh.contracts.events.fields import Metrics
from evomesh.contracts.runs import BatchKind
from evomesh.gate.paired import min_test_tasks
from evomesh.rollout.metrics import held_out_metrics, unfinished_warning
from evomesh.rollout.record import EpisodeRecord
from evomesh.train import held_out
from evomesh.train.base import Algorithm
from evomesh.train.context import RunContext


@dataclass(frozen=True)
class BatchReport:
    """One step, or one test."""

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


def train(
    algorithm: Algorithm, recorder: Recorder, *, steps_done: int = 0, tests_done: Collection[BatchKind] = ()
) -> None:
    """Take a run to its end. An earlier attempt may have recorded some of its tests and steps.

    `algorithm` is a `Trainer`, of `train/trainer.py`, for RL and for imitation: whenever weights are trained.
    """
    context = algorithm.context
    config = context.config
    is_gated = config.eval_split == "test" and not context.only_evaluates
    if not config.learns_from_feedback:  # which need not win on them
        _warn_of_too_few_test_tasks(context)

    def record(kind: BatchKind, step: int, episodes: list[EpisodeRecord], metrics: Metrics, tokens_before: int) -> None:
        metrics["computed_tokens"] = context.meter.tokens - tokens_before
        warning = unfinished_warning(episodes, kind, context.mixture.max_new_tokens)
        if warning:
            context.mixture.warn(*warning)
        if context.judge:
            metrics |= context.judge.usage_metrics()
        save_weights = algorithm.save if kind == "step" else None
        if kind == "final" and is_gated and algorithm.has_weights:
            save_weights = context.policy.export
        context.ranks.on_first(lambda: recorder.record(BatchReport(kind, step, episodes, metrics, save_weights)))

    def test(kind: BatchKind, step: int, phase: str) -> None:
        if kind not in tests_done:
            recorder.set_phase(phase)
            tokens_before = context.meter.tokens
            latency = _latency(context)  # first, while no cache has seen the tasks
            episodes = _test_episodes(context, kind)
            metrics = context.summarize(episodes) | held_out_metrics(episodes) | latency
            if kind == "final":
                metrics |= algorithm.test_metrics()
            record(kind, step, episodes, metrics, tokens_before)

    def restore_checkpoint() -> None:
        with recorder.open_checkpoint() as folder:
            if folder:
                algorithm.restore(folder, inherited=steps_done == 0)
                algorithm.load_weights(context.steps_before + steps_done)

    def should_stop() -> bool:
        if step < config.total_steps and context.judge_budget_is_low(step):
            context.mixture.warn("Training stopped early, to leave enough of judge_budget for the test.")
            return True
        return algorithm.should_stop

    # The baseline test, which the gate compares the final test with. A teacher is scored beside it.
    if is_gated:
        test("baseline", 0, "testing the starting model")
    held_out.play_rivals(context)
    if is_gated and context.teacher and context.metric not in ("loss", "preference_accuracy"):
        test("teacher", 0, "testing the teacher")

    context.ranks.each(restore_checkpoint)

    # The steps. The first `warm_start` of them imitate. `should_stop` is early stopping, or the budget.
    step = steps_done
    with closing(algorithm):
        while step < config.total_steps and not should_stop():
            if is_gated and context.teacher and step == config.warm_start > 0:  # to show what the later steps add
                test("warm_start", step, "testing after the warm start")
            step += 1
            recorder.set_phase("warming up on solutions" if step <= config.warm_start else "training")
            tokens_before = context.meter.tokens
            episodes, metrics = train_step(algorithm, context.steps_before + step)

            is_last = step == config.total_steps or should_stop()
            if config.validate_every and (is_last or step == config.warm_start or step % config.validate_every == 0):
                metrics |= algorithm.measure(episodes)
                if not is_last or algorithm.best_step is not None:  # or there is no other checkpoint to choose
                    metrics |= algorithm.validate(context.steps_before + step)

            record("step", step, episodes, metrics, tokens_before)

    # The final test, with the best weights.
    algorithm.finish(step)
    test("final", step, "collecting episodes" if config.eval_split == "train" else "testing")


def train_step(algorithm: Algorithm, step: int) -> tuple[list[EpisodeRecord], Metrics]:
    """Returns the episodes that were played, and the step's metrics."""
    started = time.monotonic()
    batch = algorithm.collect(step)
    algorithm.assign_advantages(batch)
    metrics = algorithm.update(batch)
    algorithm.load_weights(step)
    return batch.episodes, metrics | {"seconds": time.monotonic() - started}


def _test_episodes(context: RunContext, kind: BatchKind) -> list[EpisodeRecord]:
    split = context.config.eval_split
    if kind == "teacher":
        assert context.teacher
        episodes = context.teacher.take_test(context.draw(split, context.config.eval_tasks, split))
        context.add_ratings(episodes)
    else:
        episodes = context.evaluate(split)
    held_out.add_scores(context, episodes, split, is_start=kind == "baseline")
    return episodes


def _latency(context: RunContext) -> Metrics:
    """The median time of a reply when the model has nothing else to do."""
    config = context.config
    if not config.timed_tasks:
        return {}
    tasks = context.draw(config.eval_split, config.timed_tasks, config.eval_split)
    episodes = [episode for task in tasks for episode in context.play([task], "timed", held_out=True)]
    seconds = [value for episode in episodes for value in episode.reply_seconds]
    return {"latency_seconds": median(seconds)} if seconds else {}


def _warn_of_too_few_test_tasks(context: RunContext) -> None:
    needed = min_test_tasks(context.config.gate_level)
    available = len(context.draw("test", needed, "test"))
    if available < needed and available <= context.config.eval_tasks:
        context.mixture.warn(
            f"Only {available} of the tasks are held out. With fewer than {needed} no model can pass the gate."
        )
