"""The episodes that a run with `trajectories_from` imitates: another run's, or an import's."""

from collections.abc import Mapping

from evomesh.chat.messages import for_template
from evomesh.contracts.workers import RunLease
from evomesh.core.errors import Invalid
from evomesh.core.operator_secrets import redactor_for
from evomesh.core.settings import Settings
from evomesh.data.task_files.held_out_prompts import HeldOutPrompts
from evomesh.data.task_files.task_set import TaskSet
from evomesh.data.trajectories.redaction import redact
from evomesh.data.trajectories.trajectory import Trajectory, conversations_of
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import batches_in, episodes_in
from evomesh.rollout.mixture import EnvironmentMixture


def read_demonstrations(
    lease: RunLease, settings: Settings, mixture: EnvironmentMixture, task_sets: Mapping[str, TaskSet]
) -> list[Trajectory]:
    artifacts = Artifacts.of(settings)
    source = lease.config.trajectories_from
    if lease.demonstrations:
        return _successes_of_run(artifacts, lease.demonstrations, source)
    if not lease.imported_shards:
        return []

    stored = (episode for key in lease.imported_shards for episode in episodes_in(artifacts, key))
    episodes = _usable([episode for episode in stored if episode.run_id == source], mixture)
    episodes = _without_held_out_tasks(episodes, mixture, task_sets)
    if not episodes:
        raise Invalid(
            f"The import {source} has no episode to imitate. One must have a reply and only text, be in the split "
            "train, not be rated bad, and not ask one of the run's held-out tasks."
        )
    redactor = redactor_for(settings)  # a model can learn a secret by heart, and is published
    return [redact(episode, redactor) for episode in episodes]


def _successes_of_run(artifacts: Artifacts, manifest: str, run_id: str | None) -> list[Trajectory]:
    """Its held-out episodes stay held out."""
    episodes = (episode for batch in batches_in(artifacts, manifest) for episode in episodes_in(artifacts, batch.key))
    successes = [episode for episode in episodes if episode.split == "train" and episode.is_good]
    if not successes:
        raise Invalid(
            f"Run {run_id} has no successful training episode to imitate. "
            "A baseline run collects some with eval_split train."
        )
    return successes


def _usable(episodes: list[Trajectory], mixture: EnvironmentMixture) -> list[Trajectory]:
    held_out = {episode.prompt_digest() for episode in episodes if episode.split != "train"}
    good = [
        episode
        for episode in episodes
        if episode.is_good is not False
        and episode.reply_indices()
        and not episode.error
        and episode.prompt_digest() not in held_out
    ]
    texts = list(filter(_has_only_text, good))
    if len(texts) < len(good):
        mixture.warn(f"Imported episodes with images or files are not imitated: {len(good) - len(texts):,}.")
    return texts


def _has_only_text(episode: Trajectory) -> bool:
    if any(episode.metadata.get(column) for column in ("image", "images", "videos", "audios")):
        return False
    messages = (message for conversation in conversations_of(episode) for message in conversation.messages)
    return all(isinstance(for_template(message)["content"], str) for message in messages)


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
    kept = [episode for episode in episodes if not held_out.are_asked_in(episode)]
    if len(kept) < len(episodes):
        mixture.warn(f"Imported episodes that ask a held-out task are not imitated: {len(episodes) - len(kept):,}.")
    return kept
