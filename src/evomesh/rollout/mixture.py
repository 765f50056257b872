"""The environments of one run: which tasks they give, in which shares, and how their prompts are dressed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from random import Random
from typing import Any

from evomesh.core.errors import EvomeshError, Invalid, Unavailable
from evomesh.core.messages import Message, text_message, tool_call_message
from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import Split, Task
from evomesh.core.text import shorten
from evomesh.envs.agent_env import AgentEnvironment
from evomesh.envs.base import TaskSource
from evomesh.envs.user_errors import blame
from evomesh.rollout.agent_episode_runner import AgentEpisodeRunner
from evomesh.rollout.episode_runner import EpisodeRunner
from evomesh.rollout.event_loop import EventLoopThread
from evomesh.rollout.transcript import Transcript

log = logging.getLogger(__name__)

_TRIED_FOR_SOLUTIONS = 32  # some tasks may have none


class EnvironmentMixture:
    def __init__(
        self,
        gyms: Mapping[str, TaskSource],
        recipe: RunConfig,
        geometry: Mapping[str, float] | None = None,
        pulse: Callable[[], None] = lambda: None,
    ) -> None:
        """`geometry` has reward weights too, but one without a part is only warned of."""
        parts = list(dict.fromkeys(part for gym in gyms.values() for part in gym.reward_weights))
        lack = f"{' or '.join(gyms)} has no reward part {{!r}}. The parts are: {', '.join(parts)}.".format
        if unknown := [part for part in recipe.reward_weights or {} if part not in parts]:
            raise Invalid(f"reward_weights: {lack(unknown[0])}")
        self.warnings = [
            f"geometry_config: {part}_weight has no effect, since {lack(part)}"
            for part in geometry or {}
            if part not in parts
        ]
        self.agents = {name: gym.spec for name, gym in gyms.items() if isinstance(gym, AgentEnvironment)}
        declared = {name: value for spec in self.agents.values() for name, value in spec.resources.items()}
        if strange := [name for name in recipe.resources or {} if name not in declared]:
            known = f"It has: {', '.join(declared)}." if declared else "An agent declares them in its runner."
            raise Invalid(f"resources: {' or '.join(gyms)} has no resource {strange[0]!r}. {known}")
        self.resources = declared | (recipe.resources or {})
        self.stage, self._pulse, self._recipe = EventLoopThread(), pulse, recipe
        weights = {**(geometry or {}), **(recipe.reward_weights or {})}
        self.referees = {
            name: (AgentEpisodeRunner if name in self.agents else EpisodeRunner)(
                name, gym, self.stage, weights, recipe.env_timeout, self.warn
            )
            for name, gym in gyms.items()
        }
        self.dress(recipe.system_prompt, recipe.resources or {})
        self._shares = {name: (recipe.mix or {}).get(name, 1.0) for name in gyms}
        self._shown: dict[str, set[str]] = {name: set() for name in gyms}  # the worked examples' tasks
        self.max_new_tokens = recipe.max_new_tokens or max(gym.max_new_tokens for gym in gyms.values())
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for referee in self.referees.values() if not self.stage.stuck else ():
            with suppress(Exception):
                self.stage.run(referee.ask(referee.gym.close()))
        self.stage.close()

    def warn(self, words: str, example: str = "") -> None:
        """Once, with the first example."""
        if not any(warning.startswith(words) for warning in self.warnings):
            self.warnings.append(words + example)

    def dress(self, system_prompt: str | None, resources: Mapping[str, Any]) -> None:
        """For the episodes from now on. Each agent gets those of the resources that it has declared."""
        for name, referee in self.referees.items():
            own = self.agents[name].resources if name in self.agents else {}
            referee.preamble, referee.resources = system_prompt, {key: resources.get(key, own[key]) for key in own}

    def draw(self, split: Split, count: int, seed: str, among: Collection[str] = ()) -> list[tuple[str, Task]]:
        """Tasks, each with its environment's name."""
        drawn, weights = [], {name: weight for name, weight in self._shares.items() if not among or name in among}
        for name, share in _apportion(weights, count, Random(f"{seed}/mix") if split == "train" else None).items():
            shown = self._shown[name] if split == "train" else set()
            tasks = self.referees[name].gym.tasks(split, share + len(shown), Random(seed))
            for task in ([task for task in tasks if task.id not in shown] or tasks)[:share]:
                drawn.append((name, Task(f"{name}/{task.id}", task.data) if len(self._shares) > 1 else task))
        return drawn

    def every_training_task(self, seed: str) -> list[tuple[str, Task]]:
        """Shuffled. Only for one environment that has an end to its tasks."""
        (referee,) = self.referees.values()
        sizes = referee.gym.sizes()
        assert sizes
        return self.draw("train", sizes["train"], seed)

    def demonstrations(self, count: int, seed: str) -> list[Transcript]:
        """Training tasks, played by their own solutions."""
        return self.solved(self.draw("train", count, seed, self._solvable))

    def solved(self, tasks: Sequence[tuple[str, Task]]) -> list[Transcript]:
        """Those of the tasks whose own solution succeeds. There must be one."""
        played = self.solve(tasks)
        solved = [transcript for transcript in played if transcript.is_worth_imitating]
        failed = [transcript for transcript in played if not transcript.is_worth_imitating]
        if not solved:
            raise _unsolved(failed[0])
        if failed:
            self.warn("Some tasks are not imitated. The first: ", str(_unsolved(failed[0])))
        return solved

    def solve(self, tasks: Sequence[tuple[str, Task]]) -> list[Transcript]:
        return self.perform([(name, task, self.solution(name, task) or []) for name, task in tasks])

    def solution(self, name: str, task: Task) -> list[Message] | None:
        try:
            actions = self.referees[name].gym.solution(task)
            return None if actions is None else list(map(_as_reply, [actions] if isinstance(actions, str) else actions))
        except Exception as error:
            raise Invalid(f"The environment {name} can't give a solution: {blame(error)}") from error

    def perform(self, scripts: Sequence[tuple[str, Task, Sequence[Message]]]) -> list[Transcript]:
        """Play each task with replies that are written already."""

        async def one(name: str, task: Task, replies: Sequence[Message]) -> Transcript:
            transcript, left = Transcript(name, task), iter(replies)

            async def agent() -> Message:
                return next(left)

            await self.referees[name].play(transcript, agent, len(replies))
            return transcript

        async def every() -> list[Any]:
            return await asyncio.gather(*(one(*script) for script in scripts), return_exceptions=True)

        self.begin_round()
        return self.stage.run(every(), self._pulse)

    def begin_round(self) -> None:
        for referee in self.referees.values():
            referee.begin_round()

    def _open(self) -> None:
        recipe = self._recipe
        for name, referee in self.referees.items():
            try:
                self.stage.run(referee.ask(referee.gym.open()), self._pulse)
            except Invalid:
                raise
            except Exception as error:
                self._pulse()
                raise Unavailable(f"The environment {name} can't be used: {blame(error)}") from error
        imitates = recipe.imitation_steps and not recipe.trajectories_from
        if not (imitates or recipe.worked_examples):
            return
        firsts = {name: one.gym.tasks("train", _TRIED_FOR_SOLUTIONS, Random(0)) for name, one in self.referees.items()}
        self._solvable = {name for name, tasks in firsts.items() if any(self.solution(name, task) for task in tasks)}
        if lacking := " and ".join(name for name in firsts if name not in self._solvable):
            if not self._solvable:
                cure = "Imitate" if self.agents else "Give it a `solution` method, or imitate"
                cure += " a stronger model's run with trajectories_from."
                raise Invalid(f"A warm start and worked examples need solutions, and {lacking} has none. {cure}")
            self.warnings.append(f"{lacking} has no solutions, so it gets no warm start and no worked examples.")
        for name in self._solvable:
            self._add_examples(self.referees[name])

    def _add_examples(self, referee: EpisodeRunner) -> None:
        """The same for every seed, so that a run's prompt can be had again."""
        for task in referee.gym.tasks("train", self._recipe.worked_examples, Random("examples")):
            (played,) = self.solve([(referee.name, task)])
            if not played.is_worth_imitating:
                raise _unsolved(played)
            # With the examples before it, and up to its last reply, since the next prompt follows.
            end = len(played.messages) - (played.messages[-1]["role"] == "user")
            referee.examples = played.messages[played.messages[0]["role"] == "system" : end]
            self._shown[referee.name].add(task.id)


def _apportion(weights: Mapping[str, float], count: int, rng: Random | None) -> dict[str, int]:
    """Evenly spaced marks on the line of the weights. Without chance, every environment gets at least one."""
    if len(weights) == 1:
        return dict.fromkeys(weights, count)
    ends, offset = list(accumulate(weights.values())), rng.random() if rng else 0.5
    marks = ((number + offset) / count * ends[-1] for number in range(count))
    hits = Counter(min(sum(end <= mark for end in ends), len(ends) - 1) for mark in marks)
    shares = {name: hits[index] or int(rng is None) for index, name in enumerate(weights)}
    return {name: share for name, share in shares.items() if share}


def _as_reply(action: Any) -> Message:
    match action:
        case str():
            return text_message("assistant", action)
        case {"name": str(name), "arguments": dict(arguments)}:
            return tool_call_message([{"name": name, "arguments": arguments}])
    raise Invalid(f"a reply must be a text, or a call with `name` and `arguments`, not {shorten(repr(action), 80)}")


def _unsolved(played: Transcript) -> EvomeshError:
    if played.error:
        return Unavailable(f"The environment {played.environment} failed: {played.error}")
    task = shorten(str(played.task.data), 200)
    return Invalid(f"In the environment {played.environment}, a task's own solution does not succeed: {task}")
