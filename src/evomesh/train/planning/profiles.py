"""What the planner knows of a model and of the tasks."""

import heapq
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, median

from evomesh.core.errors import Invalid
from evomesh.core.messages import Message
from evomesh.core.tasks import Split
from evomesh.data.task_files.task_set import TaskRow, TaskSet
from evomesh.model.profile import ModelProfile
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.rollout.transcript import Transcript
from evomesh.scorers import SCORERS, answers, as_reply, is_worked_out
from evomesh.scorers.labels import Labels
from evomesh.scorers.marks import asks_for_mark

_SAMPLED_ROWS = 64
_SAMPLED_EPISODES = 4  # an environment's episodes may be slow
_LONGEST_TEXTS = 200  # by characters; the longest by tokens is among them
_BYTES_A_TOKEN = 4
_ASSUMED_PROMPT_TOKENS = 200
_WORDS_OF_A_SOLUTION = 8
_ASKS_FOR_WORK = re.compile(
    r"step[- ]by[- ]step|show (your|each|all|the) (work|step|reasoning)|explain your"
    r"|(think|reason) (first|carefully)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class EpisodeSize:
    """An average episode, in tokens."""

    shared: float  # the opening that all episodes have in common, which a batch computes once
    prompt: float  # the rest of what the model reads
    reply: float | None  # None where there is no solution to go by
    turns: float
    measured: bool = True


@dataclass(frozen=True)
class FileProfile:
    scorer: str
    searched: bool  # its answers are looked up in a corpus
    can_imitate: bool  # it has answers, and the scorer accepts them
    free_text: bool
    worked_solutions: bool
    asks_for_work: bool
    numbered_classes: bool  # its answers are 0, 1, 2 and so on, which are names and not results
    longest_answer: int  # in tokens
    longest_prompt: int
    usual_prompt: int


@dataclass(frozen=True)
class TaskProfile:
    sizes: Mapping[Split, int] | None  # None for a mix, and where tasks are generated without end
    episode: EpisodeSize
    max_new_tokens: int  # the environments' own
    file: FileProfile | None  # None unless the run has just one environment, and that is a task file
    mixed_files: Sequence[FileProfile]  # the task files of a mix


def profile_tasks(
    course: EnvironmentMixture, uploaded: Mapping[str, TaskSet], model: ModelProfile | None, *, mixed: bool
) -> TaskProfile:
    name = next(iter(course.referees))
    files = {name: tasks for name, tasks in uploaded.items() if name not in course.agents}
    played = _play_sample(course, files)
    episode = _episode_size(played, model)
    instructions = course.referees[name].preamble or ""
    profiles = [_profile_file(tasks, played, instructions, episode, model) for tasks in files.values()]
    if mixed:
        return TaskProfile(None, episode, course.max_new_tokens, file=None, mixed_files=profiles)
    sizes = course.referees[name].gym.sizes()
    return TaskProfile(sizes, episode, course.max_new_tokens, file=profiles[0] if profiles else None, mixed_files=[])


def _profile_file(
    tasks: TaskSet, played: Sequence[Transcript], instructions: str, episode: EpisodeSize, model: ModelProfile | None
) -> FileProfile:
    sample = tasks.rows[:: max(1, len(tasks.rows) // 1000)]
    solved = sum(transcript.success for transcript in played)
    return FileProfile(
        scorer=tasks.scorer,
        searched=bool(tasks.corpus),
        can_imitate=2 * solved > len(played),
        free_text=tasks.free_text,
        worked_solutions=_has_worked_solutions(tasks.scorer, sample),
        asks_for_work=fmean(_asks_for_work(f"{instructions}\n{_prompt_text(row)}") for row in sample) > 0.5,
        numbered_classes=_has_numbered_classes(tasks),
        longest_answer=_longest([as_reply(row.answer) for row in tasks.rows if row.answer is not None], model),
        usual_prompt=round(episode.shared + episode.prompt),
        longest_prompt=round(episode.shared) + _longest([_prompt_text(row) for row in tasks.rows], model),
    )


def _longest(texts: Sequence[str], model: ModelProfile | None) -> int:
    """Without a tokenizer it is in bytes, since a token is at least a byte."""
    candidates = heapq.nlargest(_LONGEST_TEXTS, set(texts), key=lambda text: (len(text.encode()), text))
    return max((model.count_tokens(text) if model else len(text.encode()) for text in candidates), default=0)


def _prompt_text(row: TaskRow) -> str:
    return "\n".join(str(message["content"]) for message in row.messages)


def _asks_for_work(prompt: str) -> bool:
    return asks_for_mark(prompt) or bool(_ASKS_FOR_WORK.search(prompt))


def _has_numbered_classes(tasks: TaskSet) -> bool:
    labels = Labels.find([row.answer for row in tasks.rows], tasks.scorer)
    names = set(labels.names) if labels else set()
    return bool(names) and any(names == set(map(str, range(first, first + len(names)))) for first in (-1, 0, 1))


def _has_worked_solutions(scorer: str, rows: Sequence[TaskRow]) -> bool:
    """Only a scorer that looks for the result accepts another way to it."""
    if scorer in SCORERS and scorer not in ("number", "math", "choice"):
        return False
    texts = [answer for row in rows for answer in answers(row.answer) if isinstance(answer, str)]
    if not texts:
        return False
    marked = fmean(map(is_worked_out, texts)) > 0.5
    return median(len(text.split()) for text in texts) >= (
        _WORDS_OF_A_SOLUTION // 2 if marked else _WORDS_OF_A_SOLUTION
    )


def _play_sample(course: EnvironmentMixture, files: Collection[str]) -> list[Transcript]:
    """Training tasks, played by their solutions. Without those a file still shows its prompts."""
    only_files = all(name in files for name in course.referees)
    scripts = []
    for name, task in course.draw("train", _SAMPLED_ROWS if only_files else _SAMPLED_EPISODES, "plan"):
        try:
            solution = course.solution(name, task)
        except Invalid:  # a run that needs it says so
            solution = None
        if solution or name in files:
            scripts.append((name, task, solution or []))
    return [transcript for transcript in course.perform(scripts) if transcript.messages] if scripts else []


def _shared_length(sequences: Sequence[list[int]]) -> int:
    if len(sequences) < 2:
        return 0
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, columns))


def _episode_size(played: Sequence[Transcript], model: ModelProfile | None) -> EpisodeSize:
    if not played:
        return EpisodeSize(shared=0, prompt=_ASSUMED_PROMPT_TOKENS, reply=None, turns=1, measured=False)

    def count(message: Message) -> float:
        text = (message["content"] or "") + json.dumps(message.get("tool_calls") or "").strip('"')
        return 1 + (model.count_tokens(text) if model else len(text.encode()) / _BYTES_A_TOKEN)

    reply = fmean(sum(count(one.messages[index]) for index in one.reply_indices()) for one in played)
    turns = fmean(len(one.reply_indices()) for one in played)
    encoded = [model.encode(one.messages, one.tools) for one in played] if model else []
    if encoded and all(encoded):
        shared = _shared_length(encoded)
        total = fmean(map(len, encoded))
    else:
        shared = 0
        total = fmean(sum(map(count, one.messages)) for one in played)
    return EpisodeSize(shared, prompt=max(total - shared - reply, 1), reply=reply or None, turns=max(turns, 1))
