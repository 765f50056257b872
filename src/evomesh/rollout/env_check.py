"""Playing an environment without a model, to find where it breaks its contract."""

from collections.abc import Callable, Iterator
from contextlib import closing
from random import Random
from typing import Any, get_args

from pydantic import BaseModel

from evomesh.core.errors import EvomeshError
from evomesh.core.hashing import digest
from evomesh.core.messages import Message, Tool, text_message, tool_call_message
from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import SUCCESS, Split, Task
from evomesh.core.text import shorten
from evomesh.envs.base import TaskSource
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.rollout.transcript import Transcript

_TASKS = 4
_COUNTED = 10_000
# What an untrained model says.
_NONSENSE = ("I don't know.", "", 'Action: -1 é 你好\n{"x": [\n' + "and so on " * 30)
_BLANKS = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}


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
    try:
        with closing(EnvironmentMixture({name: load()}, RunConfig(env_timeout=timeout))) as course:
            _examine(name, course, report)
        with closing(EnvironmentMixture({name: load()}, RunConfig(env_timeout=timeout))) as again:
            if _drawn(name, course) != _drawn(name, again):
                report.problems.append(
                    "Its tasks differ each time it is loaded, so a resumed run would be tested on others. Draw them "
                    "from a seeded random.Random, in a fixed order."
                )
    except EvomeshError as error:
        report.problems.append(str(error))
    report.problems = list(dict.fromkeys(report.problems))
    return report


def _drawn(name: str, course: EnvironmentMixture) -> list[str]:
    return [task.id for task in course.referees[name].gym.tasks("test", 64, Random(0))]


def _examine(name: str, course: EnvironmentMixture, report: Report) -> None:
    referee = course.referees[name]
    report.tasks = {split: len(referee.gym.tasks(split, _COUNTED, Random(0))) for split in get_args(Split)}
    report.reward_weights, report.warnings = dict(referee.gym.reward_weights), list(course.warnings)
    tasks = [task for _, task in course.draw("train", _TASKS, "check")]

    def play(scripts: list[tuple[Task, list[Message]]], doing: str) -> list[Transcript]:
        played = course.perform([(name, task, replies) for task, replies in scripts])
        report.episodes += len(played)
        report.problems += [f"{_where(one) or doing}: {one.error}" for one in played if one.error]
        return played

    openings = play([(task, []) for task in tasks], "On reset")
    if report.problems:
        return
    report.tools, report.example = openings[0].tools, openings[0].messages
    if [one.messages for one in openings] != [one.messages for one in play([(t, []) for t in tasks], "On reset")]:
        report.warnings.append(
            "A task's prompt differs from one episode to the next. That trains, but more slowly, and a resumed run "
            "will not equal an unbroken one."
        )
    elif repeated := _repeated(name, course):
        report.warnings.append(
            f"{repeated:.0%} of the test tasks that were tried look like training tasks to the model. Unless they "
            "differ later on, they are not held out. Does a task hold an id, or more that the model never sees?"
        )

    replies = [*(text_message("assistant", text) for text in _NONSENSE), *_blank_calls(report.tools)]
    muddled = play([(tasks[n % len(tasks)], [reply] * 3) for n, reply in enumerate(replies)], "On reset")
    if any(one.success for one in muddled):
        report.warnings.append("A reply that makes no sense counts as a success.")

    if all(solutions := [course.solution(name, task) or [] for task in tasks]):
        # Side by side, which shows state that episodes share.
        solved = play(list(zip(tasks, solutions, strict=True)), "On reset")
        report.example = solved[0].messages
        report.problems += [
            f"Its own solution does not end in success, for the task {shorten(str(one.task.data), 200)}."
            for one in solved
            if not (one.is_worth_imitating or one.error)
        ][:1]
        if any(one.is_worth_imitating and not one.success for one in solved):
            report.warnings.append("Its own solution gets a reward below 1, so runs are judged by their mean reward.")
    else:
        report.example = muddled[0].messages
        if SUCCESS not in report.reward_weights:
            report.warnings.append(f"It has no reward part {SUCCESS}, so only `Feedback(success=True)` is a success.")
    if referee.trouble_closing:
        report.problems.append(f"On {referee.trouble_closing}")


def _repeated(name: str, course: EnvironmentMixture) -> float:
    """The share of some test tasks that play exactly like one of some training tasks, if that is over a tenth."""
    sizes: dict[Split, int] = {"train": 24, "test": 12}
    seen, tested = (
        [digest(one.messages) for one in course.solve(course.draw(split, size, "check"))]
        for split, size in sizes.items()
    )
    return share if (share := sum(one in seen for one in tested) / len(tested)) > 0.1 else 0


def _blank_calls(tools: list[Tool]) -> Iterator[Message]:
    for function in (tool["function"] for tool in tools):
        schemas: dict[str, Any] = function["parameters"].get("properties", {})
        arguments = {key: (one.get("enum") or [_BLANKS.get(str(one.get("type")))])[0] for key, one in schemas.items()}
        yield tool_call_message([{"name": function["name"], "arguments": arguments}])


def _where(played: Transcript) -> str | None:
    if not (indices := played.reply_indices()):
        return None
    reply = played.messages[indices[-1]]
    if calls := reply.get("tool_calls"):
        return f"On the call {calls[0]['function']['name']}({shorten(str(calls[0]['function']['arguments']), 60)})"
    return f"On the reply {shorten(reply['content'], 30)!r}"
