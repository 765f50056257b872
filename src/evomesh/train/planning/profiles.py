"""What the planner knows of a run's tasks, measured on a sample that is played with its own solutions."""

import heapq
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean, median

from evomesh.chat.messages import for_template
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message, text_of
from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import Split
from evomesh.data.task_files.task_set import TaskRow, TaskSet
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.envs.logs import LogsEnvironment
from evomesh.model.profile import ModelProfile
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.rollout.record import EpisodeRecord
from evomesh.scorers import SCORERS, answers, as_reply, is_worked_out
from evomesh.scorers.labels import Labels
from evomesh.scorers.marks import asks_for_mark

_SAMPLED_ROWS = 64  # that are played
_INSPECTED_ROWS = 1000  # that are only read
_SAMPLED_EPISODES = 4  # an environment's episodes may be slow
_LONGEST_TEXTS = 200  # by characters; the longest by tokens is among them
_BYTES_PER_TOKEN = 4
_ASSUMED_PROMPT_TOKENS = 200
_MIN_SOLUTION_WORDS = 8
_ASKS_FOR_WORK = re.compile(
    r"step[- ]by[- ]step|show (your|each|all|the) (work|step|reasoning)|explain your"
    r"|(think|reason) (first|carefully)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class EpisodeSize:
    """An average episode, in tokens."""

    shared: float  # the prefix that all episodes have in common, which a batch computes once
    prompt: float  # the rest of what the model reads
    reply: float | None  # None where there is no solution to go by
    turns: float
    measured: bool = True  # False for a guess


@dataclass(frozen=True)
class FileProfile:
    scorer: str
    has_schemas: bool
    has_corpus: bool  # its answers are looked up in a corpus
    can_imitate: bool  # it has answers, and the scorer accepts them
    free_text: bool
    worked_solutions: bool
    asks_for_work: bool  # most prompts ask the model to show its steps, and the reply is not just JSON
    numbered_classes: bool  # its answers are 0, 1, 2 and so on, which are names and not results
    longest_answer: int  # in tokens
    longest_prompt: int
    mean_prompt: int


@dataclass(frozen=True)
class TaskProfile:
    sizes: Mapping[Split, int] | None  # None for a mix, and where tasks are generated without end
    episode: EpisodeSize
    max_new_tokens: int  # the environments' own
    file: FileProfile | None  # None unless the run has just one environment, and that is a task file
    mixed_files: Sequence[FileProfile]  # the task files of a mix
    logs: LogsEnvironment | None = None
    has_rewards: bool = True

    @property
    def is_dataset(self) -> bool:
        return bool(self.file or self.logs)

    def training_tasks(self, config: RunConfig) -> int:
        """The tasks of one epoch. Worked examples are shown in the prompt, and are not trained on."""
        if not self.sizes:
            raise Invalid("epochs: this environment generates tasks without end, so it has no epochs. Give steps.")
        return max(self.sizes["train"] - config.worked_examples, 1)

    def validation_tasks(self, config: RunConfig) -> int:
        return self._available("validation", config.validation_tasks)

    def test_tasks(self, config: RunConfig) -> int:
        return self._available(config.eval_split, config.eval_tasks)

    def _available(self, split: Split, wanted: int) -> int:
        return min(wanted, self.sizes[split]) if self.sizes else wanted


def profile_tasks(
    mixture: EnvironmentMixture, uploaded: Mapping[str, TaskSet], model: ModelProfile | None, *, mixed: bool
) -> TaskProfile:
    main_runner = next(iter(mixture.episode_runners.values()))
    if mixture.logs:
        size = _logged_size(mixture.logs, model)
        return TaskProfile(
            mixture.logs.sizes(), size, mixture.max_new_tokens, None, [], mixture.logs, has_rewards=False
        )
    has_rewards = all(source.reward_weights for source in mixture.sources.values())
    files = {name: tasks for name, tasks in uploaded.items() if name not in mixture.agents}
    played = _play_sample(mixture, files)
    episode_size = _episode_size(played, model)
    instructions = main_runner.system_prompt or ""
    profiles = [_profile_file(tasks, played, instructions, episode_size, model) for tasks in files.values()]
    if mixed:
        return TaskProfile(
            None, episode_size, mixture.max_new_tokens, file=None, mixed_files=profiles, has_rewards=has_rewards
        )
    sizes = main_runner.source.sizes()
    file = profiles[0] if profiles else None
    return TaskProfile(sizes, episode_size, mixture.max_new_tokens, file=file, mixed_files=[], has_rewards=has_rewards)


def _logged_size(logs: LogsEnvironment, model: ModelProfile | None) -> EpisodeSize:
    """A pair counts with both of its replies."""
    examples = [logs.examples(task)[0] for task in logs.tasks("train", _SAMPLED_ROWS, Random(0))]
    size = _episode_size([side for example in examples for side in example.sides], model)
    return replace(size, reply=(size.reply or 0) * len(examples[0].sides))


def _profile_file(
    tasks: TaskSet, played: Sequence[EpisodeRecord], instructions: str, size: EpisodeSize, model: ModelProfile | None
) -> FileProfile:
    sample = tasks.rows[:: max(1, len(tasks.rows) // _INSPECTED_ROWS)]
    solved = sum(episode.success if episode.has_rewards else episode.is_worth_imitating for episode in played)
    allows_work = not (tasks.has_schemas or tasks.scorer == "json")
    share_asking_for_work = fmean(_asks_for_work(f"{instructions}\n{_prompt_text(row)}") for row in sample)
    replies = [as_reply(row.answer) for row in tasks.rows if row.answer is not None]
    prompts = [_prompt_text(row) + _own_schema_text(row) for row in tasks.rows]
    return FileProfile(
        scorer=tasks.scorer,
        has_schemas=tasks.has_schemas,
        has_corpus=bool(tasks.corpus),
        can_imitate=2 * solved > len(played),
        free_text=tasks.free_text,
        worked_solutions=_has_worked_solutions(tasks.scorer, sample),
        asks_for_work=allows_work and share_asking_for_work > 0.5,
        numbered_classes=_has_numbered_classes(tasks),
        longest_answer=_longest(replies, model),
        mean_prompt=round(size.shared + size.prompt),
        longest_prompt=round(size.shared) + _longest(prompts, model),
    )


def _longest(texts: Sequence[str], model: ModelProfile | None) -> int:
    """The longest text's length in tokens. Without a tokenizer it is in bytes, since a token is at least a byte."""
    candidates = heapq.nlargest(_LONGEST_TEXTS, set(texts), key=lambda text: (len(text.encode()), text))
    lengths = [model.count_tokens(text) if model else len(text.encode()) for text in candidates]
    return max(lengths, default=0)


def _prompt_text(row: TaskRow) -> str:
    return "\n".join(str(message["content"]) for message in row.messages)


def _own_schema_text(row: TaskRow) -> str:
    """A schema for the whole file is in the shared prefix."""
    return json.dumps(row.json_schema, ensure_ascii=False) if row.json_schema else ""


def _asks_for_work(prompt: str) -> bool:
    return asks_for_mark(prompt) or bool(_ASKS_FOR_WORK.search(prompt))


def _has_numbered_classes(tasks: TaskSet) -> bool:
    labels = Labels.find([row.answer for row in tasks.rows], tasks.scorer)
    if not labels or not labels.names:
        return False
    names = set(labels.names)
    numberings = [range(first, first + len(names)) for first in (-1, 0, 1)]
    return any(names == set(map(str, numbering)) for numbering in numberings)


def _has_worked_solutions(scorer: str, rows: Sequence[TaskRow]) -> bool:
    """Only a scorer that looks for the result accepts another way to it."""
    if scorer in SCORERS and scorer not in ("number", "math", "choice"):
        return False
    texts = [answer for row in rows for answer in answers(row.answer) if isinstance(answer, str)]
    if not texts:
        return False
    mark_their_result = fmean(map(is_worked_out, texts)) > 0.5
    min_words = _MIN_SOLUTION_WORDS // 2 if mark_their_result else _MIN_SOLUTION_WORDS
    return median(len(text.split()) for text in texts) >= min_words


def _play_sample(mixture: EnvironmentMixture, files: Collection[str]) -> list[EpisodeRecord]:
    """Training tasks, played with their solutions. A file's task without a solution still shows its prompt."""
    only_files = all(name in files for name in mixture.episode_runners)
    count = _SAMPLED_ROWS if only_files else _SAMPLED_EPISODES
    scripts = []
    for name, task in mixture.draw("train", count, "plan"):
        try:
            solution = mixture.solution(name, task)
        except Invalid:  # a run that needs the solution reports the error itself
            solution = None
        if solution or name in files:
            scripts.append((name, task, solution or []))
    if not scripts:
        return []
    return [episode for episode in mixture.replay(scripts) if episode.messages]


def _shared_prefix_length(sequences: Sequence[list[int]]) -> int:
    if len(sequences) < 2:
        return 0
    for position, tokens in enumerate(zip(*sequences, strict=False)):
        if len(set(tokens)) > 1:
            return position
    return min(map(len, sequences))


def _episode_size(played: Sequence[EpisodeRecord | Trajectory], model: ModelProfile | None) -> EpisodeSize:
    if not played:
        return EpisodeSize(shared=0, prompt=_ASSUMED_PROMPT_TOKENS, reply=None, turns=1, measured=False)

    replies = [_replies_of(episode) for episode in played]
    reply = fmean(_count_tokens(messages, model) for messages in replies)
    turns = fmean(map(len, replies))
    encoded = (
        [model.encode(list(map(for_template, episode.messages)), episode.tools) for episode in played] if model else []
    )
    if encoded and all(encoded):
        shared = _shared_prefix_length(encoded)
        total = fmean(map(len, encoded))
    else:
        shared = 0
        total = fmean(_count_tokens(episode.messages, model) for episode in played)
    return EpisodeSize(shared, prompt=max(total - shared - reply, 1), reply=reply or None, turns=max(turns, 1))


def _replies_of(episode: EpisodeRecord | Trajectory) -> list[Message]:
    return [episode.messages[index] for index in episode.reply_indices()]


def _count_tokens(messages: Sequence[Message], model: ModelProfile | None) -> float:
    """An estimate without the chat template: each message's text and calls, and one token to end it."""
    total = 0.0
    for message in messages:
        text = text_of(message.get("content"))
        if message.get("tool_calls"):
            text += json.dumps(message["tool_calls"])
        total += 1 + (model.count_tokens(text) if model else len(text.encode()) / _BYTES_PER_TOKEN)
    return total
