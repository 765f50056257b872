"""Reading an import for a run: as episodes to learn from, or as the run's environment."""

from collections.abc import Callable, Collection, Iterable, Sequence
from random import Random

from evomesh.chat.messages import for_template
from evomesh.contracts.workers import ImitatedImport, ImportedEpisodes
from evomesh.core.errors import Invalid
from evomesh.core.operator_secrets import redactor_for
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.data.task_files.held_out_prompts import HeldOutPrompts
from evomesh.data.task_files.task_set import TaskSet
from evomesh.data.trajectories.redaction import redact
from evomesh.data.trajectories.splitting import questions_in, split_threads
from evomesh.data.trajectories.trajectory import Trajectory, conversations_of
from evomesh.envs.logs import LogsEnvironment
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import episodes_in

_MEDIA = ("image", "video", "audio")  # a message may have a placeholder for what is in such a column


def stored_episodes(artifacts: Artifacts, imported: ImportedEpisodes) -> list[Trajectory]:
    stored = (episode for key in imported.shards for episode in episodes_in(artifacts, key))
    episodes = {episode.id: episode for episode in stored if episode.run_id == imported.run_id}
    return [episodes[key] for key in sorted(episodes)]  # so that the order of the rows decides nothing


def training_episodes(episodes: Sequence[Trajectory]) -> list[Trajectory]:
    """Those with a reply, whose prompt the import does not hold out."""
    held_out = {episode.prompt_digest() for episode in episodes if episode.split != "train"}
    return [episode for episode in episodes if _has_reply(episode) and episode.prompt_digest() not in held_out]


def as_trainable(episodes: Sequence[Trajectory], settings: Settings, warn: Callable[[str], None]) -> list[Trajectory]:
    """Without their secrets, since a model can learn one by heart, and is published."""
    texts = list(filter(_is_plain_chat, episodes))
    if len(texts) < len(episodes):
        warn(f"Imported episodes with images, files or custom tools are not imitated: {len(episodes) - len(texts):,}.")
    redactor = redactor_for(settings)
    return [redact(episode, redactor) for episode in texts]


def logs_environment(
    imported: ImportedEpisodes,
    settings: Settings,
    config: RunConfig,
    given: Collection[str] | None,
    warn: Callable[[str], None] = lambda _: None,
    ancestors_task_sets: Iterable[TaskSet] = (),
    ancestors_imports: Sequence[ImitatedImport] = (),
) -> LogsEnvironment:
    artifacts = Artifacts.of(settings)
    # The split comes first, so that it does not depend on what this worker takes for a secret.
    threads = split_threads(_with_prompt_and_reply(stored_episodes(artifacts, imported)))
    trainable = as_trainable(
        [episode for own in threads.values() for thread in own for episode in thread], settings, warn
    )
    by_id = {episode.id: episode for episode in trainable}

    trained = _trained_questions(artifacts, ancestors_task_sets, ancestors_imports)
    left_out = 0
    for split, own in threads.items():
        unseen = [
            thread
            for thread in own
            if split == "train" or not any(questions_in(episode.messages) in trained for episode in thread)
        ]
        left_out += len(own) - len(unseen)
        kept = ([by_id[episode.id] for episode in thread if episode.id in by_id] for thread in unseen)
        threads[split] = [thread for thread in kept if thread]
    if left_out:
        warn(f"Held-out conversations that an ancestor of this run trained on are left out: {left_out:,}.")
    return LogsEnvironment(threads, config, given)


def without_imitated(tasks: TaskSet, imports: Sequence[ImitatedImport], artifacts: Artifacts) -> tuple[TaskSet, int]:
    """Drop the held-out tasks that were asked in what the run's ancestors learnt from, and count them."""
    held_out = HeldOutPrompts([tasks])
    seen: set[str] = set()
    for imitated in imports:
        for episode in _trained_episodes(artifacts, imitated):
            seen |= held_out.asked_in(episode)
    if not seen:
        return tasks, 0
    rest = tasks.model_copy(update={"rows": [row for row in tasks.rows if row.id not in seen]})
    test_tasks = tasks.splits().draw("test", len(tasks.rows), Random(0))
    if all(tasks.rows[index].id in seen for index in test_tasks):
        raise Invalid("An ancestor of this run imitated an import that asks all of its test tasks. Give it new tasks.")
    return rest, len(seen)


def _trained_episodes(artifacts: Artifacts, imitated: ImitatedImport) -> list[Trajectory]:
    episodes = stored_episodes(artifacts, imitated)
    if imitated.was_environment:
        return [episode for thread in split_threads(_with_prompt_and_reply(episodes))["train"] for episode in thread]
    held_out_then = HeldOutPrompts(TaskSet.unpack(artifacts.read(key)) for key in imitated.task_sets)
    trained = (each for each in training_episodes(episodes) if imitated.with_bad_episodes or each.is_good is not False)
    return [episode for episode in trained if not held_out_then.asked_in(episode)]


def _trained_questions(
    artifacts: Artifacts, task_sets: Iterable[TaskSet], imports: Sequence[ImitatedImport]
) -> set[tuple[str, ...]]:
    """The user's messages of each conversation that an ancestor trained on, up to any point."""
    conversations = [episode.messages for imitated in imports for episode in _trained_episodes(artifacts, imitated)]
    for tasks in task_sets:
        indices = tasks.splits().draw("train", len(tasks.rows), Random(0)) if tasks.rows else []
        conversations += [tasks.rows[index].messages for index in indices]
    questions = map(questions_in, conversations)
    return {own[:length] for own in questions for length in range(1, len(own) + 1)}


def _has_reply(episode: Trajectory) -> bool:
    return bool(episode.reply_indices()) and not episode.error


def _with_prompt_and_reply(episodes: Sequence[Trajectory]) -> list[Trajectory]:
    return [
        episode
        for episode in episodes
        if _has_reply(episode) and any(message.get("content") for message in episode.messages[: episode.prompt_length])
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
