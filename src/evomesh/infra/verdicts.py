"""The gate, applied to the test episodes that runs have stored."""

from dataclasses import dataclass

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import Batch, BatchKind, RunRecord
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.run_metrics import METRICS, Metric
from evomesh.core.tasks import is_unjudged
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.gate.feedback import forgetting_test, with_feedback
from evomesh.gate.paired import STARTING_MODEL, paired_test
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import batches_in, episodes_in


@dataclass(frozen=True)
class Result:
    """A model's result on one test task."""

    score: float | None  # None if it could not be measured
    failed: bool  # the episode ended in an error
    unjudged: bool = False  # the episode got no final reward


def verdict(
    artifacts: Artifacts,
    run: RunRecord,
    level: float,
    rival: RunRecord | None = None,
    metric: Metric | None = None,
    rival_name: str = STARTING_MODEL,
) -> Gate:
    """Compares a completed run with the model that it started from, or with the model that the run `rival` tested."""
    metric = metric or run.metric
    if rival and METRICS[metric].is_relative:
        raise Invalid(f"Each run measures {metric} against its own starting model, so two runs can't be compared.")
    before = results_of(artifacts, rival, "final", metric) if rival else results_of(artifacts, run, "baseline", metric)
    after = results_of(artifacts, run, "final", metric)
    gate = compare(before, after, level, metric, rival_name)
    if not run.config.learns_from_feedback:
        return gate
    assert run.result
    p_value_of_loss = forgetting_test(*_paired_scores(before, after, metric), metric)
    return with_feedback(gate, p_value_of_loss, run.result.fitness_metrics or {})


def compare(
    before: dict[str, Result], after: dict[str, Result], level: float, metric: Metric, rival_name: str = STARTING_MODEL
) -> Gate:
    """Compares two models on the tasks that both were tested on."""
    gate = paired_test(*_paired_scores(before, after, metric), level, metric, rival_name)
    left_out = len(after.keys() - before.keys())
    if not left_out:
        return gate
    reason = f"{gate.reason} Tasks that {rival_name} did not meet as they are now were left out: {left_out:,}."
    return gate.model_copy(update={"reason": reason})


def _paired_scores(
    before: dict[str, Result], after: dict[str, Result], metric: Metric
) -> tuple[list[float], list[float]]:
    """An error never favours the later model."""
    pairs = [(before[task], after[task]) for task in after if task in before]
    measured = [result.score for pair in pairs for result in pair if result.score is not None]
    if not measured:
        raise Invalid("The two models were tested on different tasks, so they can't be compared. Train again.")
    worst = max(measured) if metric == "loss" else min(0.0, *measured)

    old_scores = []
    new_scores = []
    for old, new in pairs:
        is_played = METRICS[metric].is_reward or metric == "win_rate"
        if not is_played and old.score is None and new.score is None:  # too long for the model's context
            continue
        has_failed = is_played and (new.failed or (new.unjudged and worst < 0))
        new_score = worst if new.score is None or has_failed else new.score
        new_scores.append(new_score)
        old_scores.append(new_score if old.score is None else old.score)
    return old_scores, new_scores


def batches_of(artifacts: Artifacts, run: RunRecord) -> list[Batch]:
    """The stored batches of a completed run."""
    assert run.result
    assert run.result.trajectories_key
    return batches_in(artifacts, run.result.trajectories_key)


def results_of(artifacts: Artifacts, run: RunRecord, kind: BatchKind, metric: Metric) -> dict[str, Result]:
    """Keyed by the task's whole content, so that a task whose answer has changed counts as another task."""
    results = {}
    for batch in batches_of(artifacts, run):
        if batch.kind != kind:
            continue
        for episode in episodes_in(artifacts, batch.key):
            results[digest(episode.task_id, episode.task)] = Result(
                score=_score(episode, metric),
                failed=bool(episode.error),
                unjudged=is_unjudged(episode.ending, episode.metadata),
            )
    return results


def _score(episode: Trajectory, metric: Metric) -> float | None:
    if not METRICS[metric].is_reward:
        return episode.metadata.get(metric)
    return episode.reward if metric == "mean_reward" else episode.success
