"""The given episodes that a run learns from: another run's, an import's, or its agent's rated calls."""

from collections.abc import Mapping

from evomesh.contracts.workers import RunLease
from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings
from evomesh.data.feedback import RatedCalls
from evomesh.data.task_files.held_out_prompts import HeldOutPrompts
from evomesh.data.task_files.task_set import TaskSet
from evomesh.data.trajectories.offline import OfflineExample, examples_for
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import batches_in, episodes_in, lines_in
from evomesh.rollout.mixture import EnvironmentMixture
from rl_worker.imports import as_trainable, stored_episodes, training_episodes

_NEEDED = {"dpo": "pair of a better and a worse episode with one prompt", "kto": "rated episode"}


def read_demonstrations(
    lease: RunLease, settings: Settings, mixture: EnvironmentMixture, task_sets: Mapping[str, TaskSet]
) -> list[OfflineExample[Trajectory]]:
    artifacts = Artifacts.of(settings)
    algorithm = lease.config.algorithm
    source = lease.config.trajectories_from
    if lease.demonstrations:
        examples = examples_for(algorithm, _training_episodes_of_run(artifacts, lease.demonstrations))
        if not examples:
            raise Invalid(
                f"Run {source} has no {_NEEDED.get(algorithm, 'successful training episode to imitate')}. "
                "A baseline run collects some with eval_split train."
            )
        return examples
    if not lease.imported:
        return []

    episodes = training_episodes(stored_episodes(artifacts, lease.imported))
    if algorithm == "sft":
        episodes = [episode for episode in episodes if episode.is_good is not False]
    episodes = _without_held_out_tasks(episodes, mixture, task_sets)
    examples = examples_for(algorithm, as_trainable(episodes, settings, mixture.warn))
    if not examples:
        raise Invalid(
            f"The import {source} has no {_NEEDED.get(algorithm, 'episode to imitate that is not rated bad')}. One "
            "must have a reply and only text, be in the split train, and not ask one of the run's held-out tasks."
        )
    return examples


def read_feedback(
    lease: RunLease, artifacts: Artifacts, mixture: EnvironmentMixture, task_sets: Mapping[str, TaskSet]
) -> list[RatedCalls]:
    """Without the calls that ask one of the run's fixed held-out tasks, unless they are held out too."""
    if not lease.feedback:
        return []
    examples = list(map(RatedCalls.model_validate_json, lines_in(artifacts, lease.feedback.key)))
    held_out = HeldOutPrompts(task_sets.values())
    kept = [each for each in examples if each.use == "held_out" or not any(map(held_out.asked_in, each.calls))]
    if len(kept) < len(examples):
        mixture.warn(f"Rated calls that ask a held-out task are not trained on: {len(examples) - len(kept):,}.")
    if not any(example.use == "fresh" for example in kept):
        raise Invalid("All newly rated calls ask held-out tasks, so there is nothing to learn from.")
    return kept


def _training_episodes_of_run(artifacts: Artifacts, manifest: str) -> list[Trajectory]:
    """Its held-out episodes stay held out."""
    episodes = (episode for batch in batches_in(artifacts, manifest) for episode in episodes_in(artifacts, batch.key))
    return [
        episode
        for episode in episodes
        if episode.split == "train" and episode.is_good is not None and not episode.error
    ]


def _without_held_out_tasks(
    episodes: list[Trajectory], mixture: EnvironmentMixture, task_sets: Mapping[str, TaskSet]
) -> list[Trajectory]:
    """Logs from production may well hold the very questions that the model is tested on."""
    files = {name: tasks for name, tasks in task_sets.items() if tasks.rows and not tasks.verbatim}
    for name in mixture.sources:
        if name not in files:
            mixture.warn(
                f"It can't be checked whether the import holds held-out tasks of {name}, which is no task file. "
                "If it does, the score is too high."
            )
    held_out = HeldOutPrompts(files.values())
    kept = [episode for episode in episodes if not held_out.asked_in(episode)]
    if len(kept) < len(episodes):
        mixture.warn(f"Imported episodes that ask a held-out task are not imitated: {len(episodes) - len(kept):,}.")
    return kept
