"""An import as an environment. It gives no rewards: a model is measured against the logged replies, or by a judge."""

from collections.abc import Collection, Mapping, Sequence
from random import Random
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES, Message, text_message, text_of
from evomesh.core.run_config import ASKS_FOR_RL, OFFLINE, PREFERENCE, RunConfig
from evomesh.core.run_metrics import Metric
from evomesh.core.tasks import Split, Task
from evomesh.data.trajectories.offline import OfflineExample, examples_for, pairs_in, suitable_algorithm
from evomesh.data.trajectories.splitting import Thread
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.envs.base import Episode, Feedback, TaskSource

_Examples = list[OfflineExample[Trajectory]]

_MIN_REPLY_TOKENS = 64
_MAX_REPLY_TOKENS = 2048
_BYTES_PER_TOKEN = 3  # on the low side
_LACKS = {
    "sft": "episode that is not rated bad",
    "dpo": "pair of a better and a worse reply to one prompt",
    "kto": "rated episode",
    "loss": "episode that is not rated bad",
    "preference_accuracy": "good and bad episode",
}


class LogsEnvironment(TaskSource):
    """A training task is one example. A held-out task is a whole thread, so that the gate's tasks are independent."""

    is_instant = True
    has_foreign_prompts = True

    def __init__(self, threads: Mapping[Split, list[Thread]], config: RunConfig, given: Collection[str] | None) -> None:
        """`given` names the settings that the user set. It is None once the run has its plan."""
        self.reward_weights = {}
        self._system_prompt = config.system_prompt
        self._examples: dict[str, _Examples] = {}
        training = [episode for thread in threads["train"] for episode in thread]
        self.algorithm, self.reason = _choose_algorithm(training, config, given)
        self.metric: Metric | None = config.metric
        if self.metric is None and not config.judge:
            self.metric = "preference_accuracy" if self.algorithm in PREFERENCE else "loss"

        self._tasks: dict[Split, list[Task]] = {"train": self._training_tasks(training, config)}
        for split in ("validation", "test"):
            self._tasks[split] = [self._add_task(examples) for examples in self._held_out(threads[split]) if examples]
        if not self._tasks["train"]:
            raise Invalid(f"{self.algorithm}: the import has no {_LACKS.get(self.algorithm, 'prompt')} to train on.")
        if not self._tasks["test"]:
            raise Invalid(f"{self.metric}: the import's test split has no {_LACKS.get(str(self.metric), 'prompt')}.")

        lengths = sorted(_reply_bytes(episode) for episode in training)
        long_reply = lengths[len(lengths) * 9 // 10] // _BYTES_PER_TOKEN
        self.max_new_tokens = min(max(long_reply, _MIN_REPLY_TOKENS), _MAX_REPLY_TOKENS)

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        tasks = self._tasks[split]
        return rng.sample(tasks, min(count, len(tasks))) if split == "train" else tasks[:count]

    def sizes(self) -> dict[Split, int]:
        return {split: len(tasks) for split, tasks in self._tasks.items()}

    def episode(self, task: Task) -> Episode:
        return _FirstReply(task.data)

    def examples(self, task: Task) -> _Examples:
        """The logged episodes of a task, under the run's system prompt."""
        return [
            OfflineExample(self._with_system_prompt(example.good), self._with_system_prompt(example.bad))
            for example in self._examples[task.id]
        ]

    def _training_tasks(self, episodes: list[Trajectory], config: RunConfig) -> list[Task]:
        if self.algorithm in OFFLINE and not config.teacher:
            examples = examples_for(self.algorithm, episodes)
        else:  # a task for each prompt, with a reply that a warm start may imitate if it has one
            by_prompt = {episode.prompt_digest(): OfflineExample(bad=episode) for episode in episodes}
            by_prompt |= {example.sides[0].prompt_digest(): example for example in examples_for("sft", episodes)}
            examples = list(by_prompt.values())
        return [self._add_task([example]) for example in examples]

    def _held_out(self, threads: list[Thread]) -> list[_Examples]:
        if self.metric == "loss":
            return [examples_for("sft", thread) for thread in threads]
        if self.metric == "preference_accuracy":
            return _held_out_pairs(threads)
        return [[OfflineExample(thread[0])] for thread in threads]

    def _add_task(self, examples: _Examples) -> Task:
        first = examples[0].sides[0]
        task_id = digest([str(side.id) for example in examples for side in example.sides])
        self._examples[task_id] = examples
        return Task(task_id, {"prompt": first.messages[: first.prompt_length], "tools": first.tools})

    def _with_system_prompt(self, episode: Trajectory | None) -> Trajectory | None:
        if episode is None or not self._system_prompt:
            return episode
        has_own = episode.messages[0]["role"] in SYSTEM_ROLES
        system = text_message("system", "\n\n".join(filter(None, [self._system_prompt, episode.system_prompt])))
        messages = [system, *episode.messages[int(has_own) :]]
        prompt_length = episode.prompt_length + len(messages) - len(episode.messages)
        return episode.model_copy(update={"messages": messages, "prompt_length": prompt_length})


def _choose_algorithm(episodes: list[Trajectory], config: RunConfig, given: Collection[str] | None) -> tuple[str, str]:
    if given is None or "algorithm" in given:
        return config.algorithm, "As you set it."
    if config.teacher or set(given) & set(ASKS_FOR_RL):
        return config.algorithm, "The request has a teacher or a setting for RL, so only the import's prompts are used."
    return suitable_algorithm(episodes)


def _held_out_pairs(threads: list[Thread]) -> list[_Examples]:
    """Of the threads that have no pair, each good one is matched with a bad one, while both kinds last."""
    tasks = []
    unmatched: dict[bool, list[Trajectory]] = {True: [], False: []}
    for thread in threads:
        pairs = pairs_in(thread)
        rated = [episode for episode in thread if episode.is_good is not None]
        if pairs:
            tasks.append(pairs)
        elif rated:
            unmatched[bool(rated[0].is_good)].append(rated[0])
    return tasks + [[OfflineExample(good, bad)] for good, bad in zip(unmatched[True], unmatched[False], strict=False)]


def _reply_bytes(episode: Trajectory) -> int:
    reply = episode.messages[episode.reply_indices()[0]]
    return len(f"{text_of(reply.get('content'))}{reply.get('tool_calls') or ''}".encode())


class _FirstReply(Episode):
    """A log can't say what another reply would have led to, so the episode ends with the first."""

    def __init__(self, task: dict[str, Any]) -> None:
        self._prompt: Sequence[Message] = task["prompt"]
        self.tools = task["tools"]

    async def reset(self) -> list[Message]:
        return list(self._prompt)

    async def step(self, reply: str) -> Feedback:
        return Feedback(done=True)

    async def call(self, name: str, arguments: dict[str, Any]) -> Feedback:
        return Feedback(done=True)
