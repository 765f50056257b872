"""The episodes that a run with `trajectories_from` imitates: another run's, or an import's."""

from collections.abc import Mapping, Sequence
from random import Random

from evomesh.chat.messages import for_template
from evomesh.contracts.workers import ImitatedImport, RunLease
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

_MEDIA = ("image", "video", "audio")  # a message may have a placeholder for what is in such a column


def read_demonstrations(
    lease: RunLease, settings: Settings, mixture: EnvironmentMixture, task_sets: Mapping[str, TaskSet]
) -> list[Trajectory]:
    artifacts = Artifacts.of(settings)
    source = lease.config.trajectories_from
    if lease.demonstrations:
        return _successes_of_run(artifacts, lease.demonstrations, source)
    if not lease.imported_shards:
        return []

    episodes = _good_episodes(artifacts, source, lease.imported_shards)
    texts = list(filter(_is_plain_chat, episodes))
    if len(texts) < len(episodes):
        mixture.warn(
            f"Imported episodes with images, files or custom tools are not imitated: {len(episodes) - len(texts):,}."
        )
    episodes = _without_held_out_tasks(texts, mixture, task_sets)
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


def without_imitated(tasks: TaskSet, imports: Sequence[ImitatedImport], artifacts: Artifacts) -> tuple[TaskSet, int]:
    """Drop the held-out tasks that were asked in what the run's ancestors imitated, and count them."""
    held_out = HeldOutPrompts([tasks])
    seen: set[str] = set()
    for imitated in imports:
        held_out_then = HeldOutPrompts(TaskSet.unpack(artifacts.read(key)) for key in imitated.task_sets)
        for episode in _good_episodes(artifacts, imitated.run_id, imitated.shards):
            if not held_out_then.asked_in(episode):
                seen |= held_out.asked_in(episode)
    if not seen:
        return tasks, 0
    rest = tasks.model_copy(update={"rows": [row for row in tasks.rows if row.id not in seen]})
    test_tasks = tasks.splits().draw("test", len(tasks.rows), Random(0))
    if all(tasks.rows[index].id in seen for index in test_tasks):
        raise Invalid("An ancestor of this run imitated an import that asks all of its test tasks. Give it new tasks.")
    return rest, len(seen)


def _good_episodes(artifacts: Artifacts, run_id: str | None, shards: Sequence[str]) -> list[Trajectory]:
    stored = (episode for key in shards for episode in episodes_in(artifacts, key))
    episodes = {episode.id: episode for episode in stored if episode.run_id == run_id}.values()
    held_out = {episode.prompt_digest() for episode in episodes if episode.split != "train"}
    return [
        episode
        for episode in episodes
        if episode.is_good is not False
        and episode.reply_indices()
        and not episode.error
        and episode.prompt_digest() not in held_out
    ]


def _is_plain_chat(episode: Trajectory) -> bool:
    for conversation in conversations_of(episode):
        for message in conversation.messages:
            content = for_template(message)["content"]
            if not isinstance(content, str) or not all("function" in call for call in message.get("tool_calls") or ()):
                return False
            if any(f"<{kind}>" in content and episode.metadata.keys() & {kind, f"{kind}s"} for kind in _MEDIA):
                return False
    return not episode.metadata.get("images")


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
