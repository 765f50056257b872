"""Playing an environment without a model, to find where it breaks its contract."""

from collections.abc import Callable, Iterable
from contextlib import closing
from random import Random
from typing import get_args

from pydantic import BaseModel

from evomesh.core.errors import EvomeshError
from evomesh.core.hashing import digest
from evomesh.core.messages import Message, Tool, text_message, tool_call_message
from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import SUCCESS, Split, Task
from evomesh.core.text import shorten
from evomesh.envs.base import TaskSource
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.rollout.record import EpisodeRecord

_TASKS_PLAYED = 4
MAX_TASKS_COUNTED = 10_000
_MAX_LEAKED_SHARE = 0.1
# What an untrained model says.
_NONSENSE = ("I don't know.", "", 'Action: -1 é 你好\n{"x": [\n' + "and so on " * 30)
_BLANK_VALUES = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}


class Report(BaseModel):
    problems: list[str] = []
    warnings: list[str] = []
    tasks: dict[Split, int] = {}  # up to 10,000 are counted
    episodes: int = 0
    reward_weights: dict[str, float] = {}
    tools: list[Tool] = []
    example: list[Message] = []


def check(name: str, load: Callable[[], TaskSource], timeout: float) -> Report:
    report = Report()
    config = RunConfig(env_timeout=timeout)
    try:
        with closing(EnvironmentMixture({name: load()}, config)) as mixture:
            _examine(name, mixture, report)
        with closing(EnvironmentMixture({name: load()}, config)) as reloaded:
            if _test_task_ids(mixture.sources[name]) != _test_task_ids(reloaded.sources[name]):
                report.problems.append(
                    "Its tasks differ each time it is loaded, so a resumed run would be tested on others. Draw them "
                    "from a seeded random.Random, in a fixed order."
                )
    except EvomeshError as error:
        report.problems.append(str(error))
    report.problems = list(dict.fromkeys(report.problems))
    return report


def _test_task_ids(source: TaskSource) -> list[str]:
    return [task.id for task in source.tasks("test", 64, Random(0))]


def _examine(name: str, mixture: EnvironmentMixture, report: Report) -> None:
    source = mixture.sources[name]
    report.tasks = {split: len(source.tasks(split, MAX_TASKS_COUNTED, Random(0))) for split in get_args(Split)}
    report.reward_weights = dict(source.reward_weights)
    report.warnings = list(mixture.warnings)
    tasks = [task for _, task in mixture.draw("train", _TASKS_PLAYED, "check")]

    def play(scripts: Iterable[tuple[Task, list[Message]]]) -> list[EpisodeRecord]:
        episodes = mixture.replay([(name, task, replies) for task, replies in scripts])
        report.episodes += len(episodes)
        report.problems += [f"{_last_action(episode)}: {episode.error}" for episode in episodes if episode.error]
        return episodes

    openings = play((task, []) for task in tasks)
    if report.problems:
        return
    report.tools = openings[0].tools
    report.example = openings[0].messages
    reopened = play((task, []) for task in tasks)
    if [episode.messages for episode in openings] != [episode.messages for episode in reopened]:
        report.warnings.append(
            "A task's prompt differs from one episode to the next. That trains, but more slowly, and a resumed run "
            "will not equal an unbroken one."
        )
    else:
        leaked = _leaked_share(mixture)
        if leaked > _MAX_LEAKED_SHARE:
            report.warnings.append(
                f"{leaked:.0%} of the test tasks that were tried look like training tasks to the model. Unless they "
                "differ later on, they are not held out. Does a task hold an id, or more that the model never sees?"
            )

    nonsense = [text_message("assistant", text) for text in _NONSENSE]
    nonsense += [_blank_call(tool) for tool in report.tools]
    nonsense_episodes = play((tasks[number % len(tasks)], [reply] * 3) for number, reply in enumerate(nonsense))
    if any(episode.success for episode in nonsense_episodes):
        report.warnings.append("A reply that makes no sense counts as a success.")

    solutions = [mixture.solution(name, task) or [] for task in tasks]
    if all(solutions):
        # Side by side, which shows state that episodes share.
        _examine_solutions(play(zip(tasks, solutions, strict=True)), report)
    else:
        report.example = nonsense_episodes[0].messages
        if SUCCESS not in report.reward_weights:
            report.warnings.append(f"It has no reward part {SUCCESS}, so only `Feedback(success=True)` is a success.")
    close_error = mixture.episode_runners[name].close_error
    if close_error:
        report.problems.append(f"On {close_error}")


def _examine_solutions(episodes: list[EpisodeRecord], report: Report) -> None:
    report.example = episodes[0].messages
    unsolved = [episode for episode in episodes if not (episode.is_worth_imitating or episode.error)]
    if unsolved:
        task = shorten(str(unsolved[0].task.data), 200)
        report.problems.append(f"Its own solution does not end in success, for the task {task}.")
    if any(episode.is_worth_imitating and not episode.success for episode in episodes):
        report.warnings.append("Its own solution gets a reward below 1, so runs are judged by their mean reward.")


def _leaked_share(mixture: EnvironmentMixture) -> float:
    """The share of some test tasks that play exactly like one of some training tasks."""

    def conversations(split: Split, count: int) -> list[str]:
        return [digest(episode.messages) for episode in mixture.solve(mixture.draw(split, count, "check"))]

    trained = conversations("train", 24)
    tested = conversations("test", 12)
    return sum(conversation in trained for conversation in tested) / len(tested)


def _blank_call(tool: Tool) -> Message:
    function = tool["function"]
    arguments = {}
    for name, schema in function["parameters"].get("properties", {}).items():
        arguments[name] = schema["enum"][0] if schema.get("enum") else _BLANK_VALUES.get(str(schema.get("type")))
    return tool_call_message([{"name": function["name"], "arguments": arguments}])


def _last_action(episode: EpisodeRecord) -> str:
    replies = episode.reply_indices()
    if not replies:
        return "On reset"
    reply = episode.messages[replies[-1]]
    if reply.get("tool_calls"):
        function = reply["tool_calls"][0]["function"]
        return f"On the call {function['name']}({shorten(str(function['arguments']), 60)})"
    return f"On the reply {shorten(reply['content'], 30)!r}"
