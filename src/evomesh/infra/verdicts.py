"""The gate, applied to the tests that runs have stored."""

from dataclasses import dataclass

from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import BatchKind, RunRecord
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.run_metrics import Metric
from evomesh.core.tasks import is_unjudged
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.gate.paired import STARTING_MODEL, judge
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import batches_in, episodes_in


@dataclass(frozen=True)
class Result:
    """Of one test task."""

    score: float | None  # None if it could not be measured
    failed: bool  # the episode ended in an error
    unjudged: bool = False  # nothing gave it a final reward


def verdict(
    artifacts: Artifacts,
    run: RunRecord,
    level: float,
    rival: RunRecord | None = None,
    metric: Metric | None = None,
    rival_name: str = STARTING_MODEL,
) -> Gate:
    """A completed run against the model that it started from, or against the one that `rival` tested."""
    metric = metric or run.metric
    before = _results(artifacts, rival, "final", metric) if rival else _results(artifacts, run, "baseline", metric)
    after = _results(artifacts, run, "final", metric)
    return compare(before, after, level, metric, rival_name)


def compare(
    before: dict[str, Result], after: dict[str, Result], level: float, metric: Metric, rival_name: str = STARTING_MODEL
) -> Gate:
    """On the tasks that both met. An error never favours the later model."""
    pairs = [(before[task], after[task]) for task in after if task in before]
    known = [result.score for pair in pairs for result in pair if result.score is not None]
    if not known:
        raise Invalid("The two models were tested on different tasks, so they can't be compared. Train again.")
    worst = max(known) if metric == "loss" else min(0.0, *known)

    firsts = []
    seconds = []
    for first, second in pairs:
        if metric == "loss" and first.score is None and second.score is None:  # too long for the model's context
            continue
        has_failed = metric != "loss" and (second.failed or (second.unjudged and worst < 0))
        score = worst if second.score is None or has_failed else second.score
        seconds.append(score)
        firsts.append(score if first.score is None else first.score)
    gate = judge(firsts, seconds, level, metric, rival_name)
    left_out = len(after) - len(pairs)
    if not left_out:
        return gate
    reason = f"{gate.reason} Tasks that {rival_name} did not meet as they are now were left out: {left_out:,}."
    return gate.model_copy(update={"reason": reason})


def _results(artifacts: Artifacts, run: RunRecord, kind: BatchKind, metric: Metric) -> dict[str, Result]:
    """By the task's whole content, so that one whose answer has changed is another task."""
    assert run.result
    results = {}
    for batch in batches_in(artifacts, run.result["trajectories_key"]):
        if batch.kind == kind:
            for episode in episodes_in(artifacts, batch.key):
                unjudged = is_unjudged(episode.ending, episode.metadata)
                result = Result(_score(episode, metric), bool(episode.error), unjudged)
                results[digest(episode.task_id, episode.task)] = result
    return results


def _score(episode: Trajectory, metric: Metric) -> float | None:
    if metric == "loss":
        return episode.metadata.get("loss")
    return episode.reward if metric == "mean_reward" else episode.success
