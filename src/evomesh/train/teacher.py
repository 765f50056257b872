"""A run's teacher: it plays tasks for the model to imitate, or scores the model's own tokens."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any
from uuid import UUID

from torch import Tensor

from evomesh.core.batching import batched
from evomesh.core.completions import ChatRequest, ChatRequestError, Completion
from evomesh.core.concurrency import maybe_await
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.hashing import digest
from evomesh.core.messages import text_of
from evomesh.core.tasks import IMITATED, TEACHER, Task
from evomesh.core.text import storable
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.envs.user_errors import describe_error
from evomesh.model.policy import Policy
from evomesh.model.sampler import as_text
from evomesh.model.sampling import Turn
from evomesh.rollout.cache import RunCache
from evomesh.rollout.collector import Collector, Model, Script
from evomesh.rollout.mixture import NamedTask, reply_from
from evomesh.rollout.record import EpisodeRecord
from evomesh.scorers import as_reply

_CACHED = "teacher"
_TASKS_STORED_TOGETHER = 64  # what a kill can cost
_TASKS_TO_GIVE_UP = 64  # without any success
_FIELD = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class TeacherModel:
    model: Model | Script | None  # None for the student, with the weights that it started from
    system_prompt: str | None = None  # that a teacher's own run had


def as_script(teach: Callable[..., Any]) -> Script:
    """A plug-in's `teach(messages, task)`. It gets copies, so that it can change neither."""

    async def reply(task: Task, request: ChatRequest) -> Completion:
        try:
            message = storable(reply_from(await maybe_await(teach(deepcopy(request.messages), deepcopy(task.data)))))
        except (Exception, SystemExit) as error:
            raise ChatRequestError(f"The teacher failed: {describe_error(error)}", status=502) from error
        finish_reason = "tool_calls" if message.get("tool_calls") else "stop"
        return Completion(message=message, finish_reason=finish_reason, prompt_tokens=0, completion_tokens=0)

    return reply


class Teacher:
    def __init__(self, teacher: TeacherModel, student: Collector, cache: RunCache) -> None:
        assert isinstance(student.model, Policy)
        self._teacher = teacher
        self._student = student
        self._student_policy = student.model
        self._config = student.config
        self._cache = cache
        self._model = teacher.model or student.model
        self._tried = 0
        self._solved = 0
        if self._config.algorithm == "distill":
            self._require_same_tokenizer()
        for name, task in student.mixture.draw("train", len(student.mixture.sources), "hint"):
            self._hint(task, name)  # a wrong field should show at once

    def demonstrate(self, tasks: Sequence[NamedTask], seed: str) -> list[EpisodeRecord]:
        """An episode for each training task. Those that are worth imitating say so in their metadata."""
        episodes = self._episodes(tasks, seed, held_out=False)
        self._require_successes(episodes)
        return episodes

    def take_test(self, tasks: Sequence[NamedTask]) -> list[EpisodeRecord]:
        """Only to be scored. A task on which the teacher keeps failing counts against it, and does not end the run."""
        episodes = self._episodes(tasks, "test", held_out=True)
        if all(episode.is_lost for episode in episodes):
            raise Unavailable(f"The teacher can't play: {episodes[0].error}")
        for episode in episodes:
            if episode.is_lost:
                episode.cause = "reply"
                episode.turn_rewards = [self._student.reward_scale.lowest]
        return episodes

    def logprobs(self, episodes: Sequence[EpisodeRecord]) -> list[Tensor | None]:
        """For each turn, the teacher's log-probabilities of its tokens. None if it does not fit in the context."""
        policy = self._model
        assert isinstance(policy, Policy)
        # Under a schema, both choose among the same tokens. A mask fits only an output layer of its own size.
        takes_masks = _vocabulary_size(policy) == _vocabulary_size(self._student_policy)
        turns = []
        for episode in episodes:
            for turn, (messages, tools) in zip(episode.turns, episode.prompts, strict=True):
                request = self._rewrite(episode.task, ChatRequest(messages=messages, tools=tools))
                texts = [as_text(message) for message in request.messages]
                context = policy.chat.encode(texts, tools, thinking=self._config.thinking)
                turns.append(Turn(context, turn.rng, turn.sampled, masks=turn.masks if takes_masks else []))
        fits = [len(turn.inputs) <= (policy.context_limit or inf) for turn in turns]

        def score(share: Sequence[Turn]) -> list[Tensor]:
            return [logprobs_T.cpu() for logprobs_T in policy.engine.logprobs(share, self._student.check_cancelled)]

        with self._own_weights():
            fitting = [turn for turn, is_short_enough in zip(turns, fits, strict=True) if is_short_enough]
            scores = iter(self._student.ranks.split(fitting, score))
        if not all(fits):
            self._student.mixture.warn("Some turns don't fit in the teacher's context, and are not trained on.")
        return [next(scores) if is_short_enough else None for is_short_enough in fits]

    def _episodes(self, tasks: Sequence[NamedTask], seed: str, *, held_out: bool) -> list[EpisodeRecord]:
        """A model plays a task only once, and a function each time."""
        if not isinstance(self._model, Model):
            return self._play(tasks, seed, held_out=held_out)
        ranks = self._student.ranks
        episodes = ranks.on_first(lambda: self._stored(tasks))
        missing = {task.id: (name, task) for name, task in tasks if task.id not in episodes}
        for some in batched(missing.values(), _TASKS_STORED_TOGETHER):
            played = self._play(some, seed, held_out=held_out)
            ranks.on_first(partial(self._store, played))
            episodes |= {episode.task.id: episode for episode in played}
        return [episodes[task.id] for _, task in tasks]

    def _play(self, tasks: Sequence[NamedTask], seed: str, *, held_out: bool) -> list[EpisodeRecord]:
        student = self._student
        collector = Collector(
            self._model,
            student.mixture,
            self._config,
            ranks=student.ranks,
            check_cancelled=student.check_cancelled,
            reward_scale=student.reward_scale,
            rewrite_request=self._rewrite,
        )
        # The student's own sampler may be a server, which has other weights.
        sampler = self._model.engine.fork() if isinstance(self._model, Policy) else None
        with self._own_weights():
            episodes = collector.play(tasks, f"teacher/{seed}", held_out=held_out, sampler=sampler)
        for episode in episodes:
            episode.metadata[TEACHER] = self._config.teacher
            if not held_out:
                episode.metadata[IMITATED] = episode.is_worth_imitating
        return [episode.without_tokens() for episode in episodes]

    @contextmanager
    def _own_weights(self) -> Iterator[None]:
        if self._teacher.model:
            yield
        else:
            with self._student_policy.reference_weights():
                yield

    def _rewrite(self, task: Task, request: ChatRequest) -> ChatRequest:
        """The teacher's view of a request: under its own run's system prompt, and with the hint at its end."""
        if self._teacher.system_prompt not in (None, self._config.system_prompt):
            messages = ChatRequest(messages=request.messages).with_system_prompt(self._teacher.system_prompt).messages
            request = request.model_copy(update={"messages": messages})
        if not self._config.teacher_hint:
            return request
        *earlier, last = request.messages
        hinted = last | {"content": f"{text_of(last.get('content'))}\n\n{self._hint(task)}"}
        return request.model_copy(update={"messages": [*earlier, hinted]})

    def _hint(self, task: Task, environment: str = "the environment") -> str:
        own_fields = task.data.get("task")  # of an agent that gets its tasks as they are
        fields = own_fields if isinstance(own_fields, dict) else task.data
        return _FIELD.sub(partial(_field_text, fields, environment), self._config.teacher_hint or "")

    def _stored(self, tasks: Sequence[NamedTask]) -> dict[str, EpisodeRecord]:
        episodes = {}
        for name, task in tasks:
            stored = self._cache.get(_CACHED, digest(task.id))
            if stored:
                episodes[task.id] = EpisodeRecord.from_trajectory(name, task, Trajectory.model_validate_json(stored))
        return episodes

    def _store(self, episodes: Sequence[EpisodeRecord]) -> None:
        for episode in episodes:
            if not episode.error:
                trajectory = episode.to_trajectory(UUID(int=0), "", "train", 0, has_success=True)
                self._cache.put(_CACHED, digest(episode.task.id), trajectory.model_dump_json().encode())

    def _require_successes(self, episodes: Sequence[EpisodeRecord]) -> None:
        if all(episode.is_lost for episode in episodes):
            raise Unavailable(f"The teacher can't play: {episodes[0].error}")
        self._tried += len(episodes)
        self._solved += sum(episode.metadata[IMITATED] for episode in episodes)
        if not any(episode.metadata[IMITATED] for episode in episodes):
            self._student.mixture.warn("In some steps the teacher solved no task, so there was nothing to imitate.")
        if self._tried >= _TASKS_TO_GIVE_UP and not self._solved:
            raise Invalid(
                f"The teacher solved none of {self._tried:,} tasks, so there is nothing to imitate. Try a stronger "
                "one, a teacher_hint, or a higher max_new_tokens or horizon."
            )

    def _require_same_tokenizer(self) -> None:
        name = self._config.teacher
        if not isinstance(self._model, Policy):
            raise Invalid(f"distill needs the teacher's probabilities, which {name} does not give. Imitate it instead.")
        if self._model.chat.tokenizer.get_vocab() != self._student_policy.chat.tokenizer.get_vocab():
            raise Invalid(f"distill needs a teacher with the model's tokenizer, and {name} has another. Imitate it.")


def _vocabulary_size(policy: Policy) -> int:
    return len(policy.model.get_output_embeddings().weight)


def _field_text(fields: Mapping[str, Any], environment: str, match: re.Match[str]) -> str:
    name = match[1]
    if name not in fields:
        raise Invalid(f"teacher_hint: a task of {environment} has no field {name!r}. It has: {', '.join(fields)}.")
    value = fields[name]
    return as_reply(value) if name == "answer" else str(value)
