"""The environments of one run: which tasks they give, in which shares, and what is added to their prompts."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from random import Random

from evomesh.core.errors import EvomeshError, Invalid, Unavailable
from evomesh.core.messages import Message, text_message, tool_call_message
from evomesh.core.run_config import PREFERENCE, RunConfig
from evomesh.core.tasks import JUDGE, Resources, Split, Task
from evomesh.core.text import shorten
from evomesh.envs.agent_env import AgentEnvironment, Runners
from evomesh.envs.base import TaskSource
from evomesh.envs.logs import LogsEnvironment
from evomesh.envs.user_errors import describe_error
from evomesh.rollout.agent_episode_runner import AgentEpisodeRunner
from evomesh.rollout.episode_runner import EpisodeRunner
from evomesh.rollout.event_loop import EventLoopThread, wait_for_all
from evomesh.rollout.record import EpisodeRecord

NamedTask = tuple[str, Task]  # with the name of its environment

_TASKS_TRIED_FOR_SOLUTIONS = 32  # some tasks may have none


class EnvironmentMixture:
    def __init__(
        self,
        sources: Mapping[str, TaskSource],
        config: RunConfig,
        geometry: Mapping[str, float] | None = None,
        check_cancelled: Callable[[], None] = lambda: None,
        runners: Runners | None = None,
    ) -> None:
        """`geometry` holds more reward weights. `runners` play the episodes of users' agents."""
        self.sources = sources
        self.agents = {name: source.spec for name, source in sources.items() if isinstance(source, AgentEnvironment)}
        self.logs = next((source for source in sources.values() if isinstance(source, LogsEnvironment)), None)
        self.max_new_tokens = config.max_new_tokens or max(source.max_new_tokens for source in sources.values())
        self.warnings: list[str] = []
        self._config = config
        self._check_cancelled = check_cancelled
        self._shares = {name: (config.mix or {}).get(name, 1.0) for name in sources}
        self._example_task_ids: dict[str, set[str]] = {name: set() for name in sources}
        self._solvable: set[str] = set()
        self._geometry = geometry or {}
        weights = self._checked_reward_weights(self._geometry)
        self.resources = self._checked_resources()

        self.loop = EventLoopThread()
        self.episode_runners: dict[str, EpisodeRunner] = {}
        for name, source in sources.items():
            if isinstance(source, AgentEnvironment):
                runner = AgentEpisodeRunner(name, source, self.loop, weights, config.env_timeout, runners, self.warn)
                runner.has_judge = bool(config.judge)
                self.episode_runners[name] = runner
            else:
                self.episode_runners[name] = EpisodeRunner(name, source, self.loop, weights, config.env_timeout)
                self.episode_runners[name].max_repeats = config.max_repeats
        self.set_prompts(config.system_prompt, config.resources or {})
        try:
            self._open_sources()
            self._prepare_solutions()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if not self.loop.stuck:
            for name, source in self.sources.items():
                with suppress(Exception):
                    self.loop.run(self.episode_runners[name].with_timeout(source.close()))
        self.loop.close()

    def warn(self, warning: str, example: str = "") -> None:
        """Each warning is given once, with its first example."""
        if not any(earlier.startswith(warning) for earlier in self.warnings):
            self.warnings.append(warning + example)

    def set_prompts(self, system_prompt: str | None, resources: Resources) -> None:
        """For the episodes from now on. Each agent gets those of the resources that it has declared."""
        for name, episode_runner in self.episode_runners.items():
            episode_runner.system_prompt = system_prompt
            if isinstance(episode_runner, AgentEpisodeRunner):
                declared = self.agents[name].resources
                episode_runner.resources = {key: resources.get(key, default) for key, default in declared.items()}

    def set_reward_weights(self, weights: Mapping[str, float]) -> None:
        for episode_runner in self.episode_runners.values():
            episode_runner.set_reward_weights({**self._geometry, **weights})

    def begin_batch(self) -> None:
        for episode_runner in self.episode_runners.values():
            episode_runner.begin_batch()

    def draw(self, split: Split, count: int, seed: str, among: Collection[str] = ()) -> list[NamedTask]:
        """Tasks of all environments, or of those `among`, each environment by its share."""
        shares = {name: share for name, share in self._shares.items() if not among or name in among}
        rng = Random(f"{seed}/mix") if split == "train" else None
        drawn = []
        for name, wanted in _apportion(shares, count, rng).items():
            shown = self._example_task_ids[name] if split == "train" else set()
            tasks = self.sources[name].tasks(split, wanted + len(shown), Random(seed))
            unseen = [task for task in tasks if task.id not in shown]
            for task in (unseen or tasks)[:wanted]:
                if len(self.sources) > 1:
                    task = Task(f"{name}/{task.id}", task.data)
                drawn.append((name, task))
        return drawn

    def every_training_task(self, seed: str) -> list[NamedTask]:
        """Shuffled. Only for a single environment that has an end to its tasks."""
        (source,) = self.sources.values()
        sizes = source.sizes()
        assert sizes
        return self.draw("train", sizes["train"], seed)

    def demonstrations(self, count: int, seed: str) -> list[EpisodeRecord]:
        """A sample of training tasks, played by their own solutions."""
        return self.successful_solutions(self.draw("train", count, seed, self._solvable))

    def successful_solutions(self, tasks: Sequence[NamedTask]) -> list[EpisodeRecord]:
        """The episodes of those tasks whose own solution succeeds. There must be at least one."""
        episodes = self.solve(tasks)
        solved = [episode for episode in episodes if episode.is_worth_imitating]
        failed = [episode for episode in episodes if not episode.is_worth_imitating]
        if not solved:
            raise _unsolved(failed[0])
        if failed:
            self.warn("Some tasks are not imitated. The first: ", str(_unsolved(failed[0])))
        return solved

    def solve(self, tasks: Sequence[NamedTask]) -> list[EpisodeRecord]:
        """Play each task with its own solution."""
        return self.replay([(name, task, self.solution(name, task) or []) for name, task in tasks])

    def solution(self, name: str, task: Task) -> list[Message] | None:
        try:
            actions = self.sources[name].solution(task)
            if actions is None:
                return None
            if isinstance(actions, str):
                actions = [actions]
            return [reply_from(action) for action in actions]
        except Exception as error:
            raise Invalid(f"The environment {name} can't give a solution: {describe_error(error)}") from error

    def replay(self, scripts: Sequence[tuple[str, Task, Sequence[Message]]]) -> list[EpisodeRecord]:
        """Play each task with replies that are written already."""
        episodes = [EpisodeRecord(name, task) for name, task, _ in scripts]
        replays = [
            self.episode_runners[name].replay(episode, replies)
            for episode, (name, _, replies) in zip(episodes, scripts, strict=True)
        ]
        self.begin_batch()
        self.loop.run(wait_for_all(replays), self._check_cancelled)
        return episodes

    def _checked_reward_weights(self, geometry: Mapping[str, float]) -> dict[str, float]:
        """A weight for an unknown part is an error in the run config, and only a warning in `geometry`."""
        configured = self._config.reward_weights or {}
        parts = list(dict.fromkeys(part for source in self.sources.values() for part in source.reward_weights))
        if self._config.judge:
            if JUDGE in parts:
                raise Invalid(f"judge: {' or '.join(self.sources)} has a reward part of that name already. Rename it.")
            parts.append(JUDGE)

        def lacks(part: str) -> str:
            return f"{' or '.join(self.sources)} has no reward part {part!r}. The parts are: {', '.join(parts)}."

        for part in (part for stage in self._config.all_stages for part in stage.reward_weights or {}):
            if part not in parts:
                raise Invalid(f"reward_weights: {lacks(part)}")
        for part in geometry:
            if part not in parts:
                self.warnings.append(f"geometry_config: {part}_weight has no effect, since {lacks(part)}")
        return {**geometry, **configured}

    def _checked_resources(self) -> Resources:
        configured = self._config.resources or {}
        declared = {name: value for spec in self.agents.values() for name, value in spec.resources.items()}
        for name in configured:
            if name not in declared:
                hint = f"It has: {', '.join(declared)}." if declared else "An agent declares them in its runner."
                raise Invalid(f"resources: {' or '.join(self.sources)} has no resource {name!r}. {hint}")
        return declared | configured

    def _open_sources(self) -> None:
        for name, source in self.sources.items():
            try:
                self.loop.run(self.episode_runners[name].with_timeout(source.open()), self._check_cancelled)
            except Invalid:
                raise
            except Exception as error:
                self._check_cancelled()
                raise Unavailable(f"The environment {name} can't be used: {describe_error(error)}") from error

    def _prepare_solutions(self) -> None:
        """If the run needs solutions: find the environments that have some, and add their worked examples."""
        config = self._config
        has_other_episodes = config.trajectories_from or config.teacher or self.logs or config.learns_from_feedback
        if config.algorithm in PREFERENCE and not has_other_episodes:
            raise Invalid(
                f"{config.algorithm} learns from good and bad episodes. Name an import as the environment, or give "
                "trajectories_from."
            )
        imitates_solutions = config.imitation_steps and not has_other_episodes
        if not (imitates_solutions or config.worked_examples):
            return
        for name, source in self.sources.items():
            tasks = source.tasks("train", _TASKS_TRIED_FOR_SOLUTIONS, Random(0))
            if any(self.solution(name, task) for task in tasks):
                self._solvable.add(name)
        lacking = " and ".join(name for name in self.sources if name not in self._solvable)
        if not self._solvable:
            advice = "Imitate" if self.agents else "Give it a `solution` method, or imitate"
            raise Invalid(
                f"A warm start and worked examples need solutions, and {lacking} has none. "
                f"{advice} a stronger model with teacher, or its run with trajectories_from."
            )
        if lacking:
            self.warnings.append(f"{lacking} has no solutions, so it gets no warm start and no worked examples.")
        for name in self._solvable:
            self._add_worked_examples(name)

    def _add_worked_examples(self, name: str) -> None:
        """They are the same for every seed, so that a run's prompt can be reproduced."""
        for task in self.sources[name].tasks("train", self._config.worked_examples, Random("examples")):
            (episode,) = self.solve([(name, task)])
            if not episode.is_worth_imitating:
                raise _unsolved(episode)
            messages = list(episode.messages)  # they begin with the examples so far
            if messages[0]["role"] == "system":
                messages.pop(0)
            if messages[-1]["role"] == "user":  # the next prompt follows the last reply
                messages.pop()
            self.episode_runners[name].worked_examples = messages
            self._example_task_ids[name].add(task.id)


def _apportion(shares: Mapping[str, float], count: int, rng: Random | None) -> dict[str, int]:
    """Systematic sampling: evenly spaced marks on the line of the shares. Without `rng`, each gets at least one."""
    if len(shares) == 1:
        return dict.fromkeys(shares, count)
    ends = list(accumulate(shares.values()))
    offset = rng.random() if rng else 0.5
    marks = [(number + offset) / count * ends[-1] for number in range(count)]
    hits = Counter(min(bisect_right(ends, mark), len(ends) - 1) for mark in marks)
    minimum = 0 if rng else 1
    counts = {name: max(hits[index], minimum) for index, name in enumerate(shares)}
    return {name: tasks for name, tasks in counts.items() if tasks}


def reply_from(action: object) -> Message:
    """A solution's or a teacher's action as a message. One with the weight 0 is played, and not imitated."""
    match action:
        case str():
            return text_message("assistant", action)
        case {"name": str(name), "arguments": dict(arguments), **more}:
            reply = tool_call_message([{"name": name, "arguments": arguments}])
        case {"content": str(content), **more} if more.keys() <= {"role", "weight"}:
            reply = text_message("assistant", content)
        case _:
            shown = shorten(repr(action), 80)
            raise Invalid(f"a reply must be a text, or a call with `name` and `arguments`, not {shown}")
    return reply | {"weight": 0} if more.get("weight") == 0 else reply


def _unsolved(episode: EpisodeRecord) -> EvomeshError:
    if episode.error:
        return Unavailable(f"The environment {episode.environment} failed: {episode.error}")
    task = shorten(str(episode.task.data), 200)
    return Invalid(f"In the environment {episode.environment}, a task's own solution does not succeed: {task}")
