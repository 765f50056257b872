"""The user's own agent: loading it from a function or a command, reading its tasks, and registering it."""

import asyncio
import io
import logging
import os
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from functools import partial
from typing import Any

from pydantic_core import to_json

from evomesh.cli.arguments import given, json_value
from evomesh.cli.output import print_json_lines
from evomesh.cli.task_files import read_files, refuse_stray_flags
from evomesh.contracts.environments import StoredTasks
from evomesh.contracts.rollouts import AgentSpec
from evomesh.core.errors import Invalid, located
from evomesh.core.names import Name
from evomesh.core.tasks import Split
from evomesh.core.text import storable
from evomesh.core.validation import StrictModel, validate
from evomesh.data.task_files.for_agents import as_given
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.python_env import as_plain, each_task
from evomesh.envs.user_errors import describe_error
from evomesh.scorers import NO_SCORER
from evomesh.sdk.api import Api, parse_reply
from evomesh.sdk.commands import CommandAgent
from evomesh.sdk.functions import FunctionAgent
from evomesh.sdk.output import say
from evomesh.sdk.runner import Runner
from evomesh.sdk.task_files import format_sizes

DEFAULT_CONCURRENCY = 32
_FLAGS = ("resources", "reward_weights", "attempts")
_SETTINGS = ("name", "scorer", "tasks", *AgentSpec.model_fields)  # all that @agent takes


class _Names(StrictModel):
    name: Name
    scorer: Name | None


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("in place of what @agent declares")
    group.add_argument("--resources", type=json_value, metavar="JSON", help="named values, such as a prompt template")
    group.add_argument("--reward-weights", type=json_value, metavar="JSON", help="its reward parts, with their weights")
    group.add_argument("--attempts", type=int, metavar="N", help="tries at one rollout; default: 3")


class OwnAgent:
    """The agent is loaded and its tasks are read at once, so that a mistake shows before anything starts."""

    def __init__(self, arguments: Namespace, target: Sequence[str], name: str | None, *, is_command: bool) -> None:
        """`target` is a command with its arguments, or holds only FILE.py:FUNCTION."""
        if is_command and not name:
            raise Invalid("Give the command's agent a name, with --name.")
        with redirect_stdout(sys.stderr):  # the agent's file may print
            self.play = CommandAgent(target) if is_command else FunctionAgent(target[0])
            declared = self.play.declared if isinstance(self.play, FunctionAgent) else {}
            declared = declared | given(arguments, _FLAGS)
            _refuse_unknown_settings(declared)
            with located("The agent's settings"):
                name = name or declared.get("name")
                names = validate(_Names, {"name": name, "scorer": arguments.scorer or declared.get("scorer")})
                fields = {key: value for key, value in declared.items() if key in AgentSpec.model_fields}
                spec = validate(AgentSpec, storable(as_plain(fields, "A setting")))
            self.name = names.name
            self.tasks, self._notes = _read_tasks(arguments, declared.get("tasks"), names.scorer)
        self.tasks.agent = spec

    def print_tasks(self) -> None:
        verbatim = self.tasks.verbatim
        rows = enumerate(self.tasks.rows)
        print_json_lines(row.more["task"] if verbatim else self.tasks.task(index).data for index, row in rows)
        self._report(self.tasks.splits().sizes() if self.tasks.rows else {})

    def register(self, api: Api) -> None:
        document = api.upload(f"/internal/agents/{self.name}", io.BytesIO(to_json(self.tasks)), method="PUT")
        self._report(parse_reply(StoredTasks, document).sizes)

    def runner(self, api: Api, concurrency: int = DEFAULT_CONCURRENCY, *, direct: bool = False) -> Runner:
        register_again = partial(asyncio.to_thread, self.register, api)
        return Runner(self.name, self.play, api.url, api.settings, concurrency, register_again, direct=direct)

    @contextmanager
    def running_in_background(self, api: Api) -> Iterator[None]:
        """For `train --agent`: a runner that lasts as long as the command follows its run."""
        self.register(api)
        loop = asyncio.new_event_loop()
        stopping = asyncio.Event()
        serving = self.runner(api).serve(stopping, drain=0)
        thread = threading.Thread(target=loop.run_until_complete, args=(serving,), daemon=True)

        messaging_log = logging.getLogger("evomesh.infra.messaging")
        previous_level = messaging_log.level
        messaging_log.setLevel(logging.ERROR)  # the command itself reports an outage of the mesh
        thread.start()
        try:
            with redirect_stdout(sys.stderr):  # what the agent prints is no part of the command's result
                yield
        finally:
            loop.call_soon_threadsafe(stopping.set)
            thread.join()
            loop.close()
            messaging_log.setLevel(previous_level)

    def _report(self, sizes: Mapping[Split, int]) -> None:
        for note in self._notes:
            say(note)
        if any(sizes.values()):
            say(format_sizes(sizes))
        else:
            say(f"{self.name} has no tasks yet. Give it some with --tasks FILE, here or to `train`.")


def _refuse_unknown_settings(declared: Mapping[str, object]) -> None:
    for key in declared:
        if key not in _SETTINGS:
            nearest = get_close_matches(key, _SETTINGS, n=1, cutoff=0)[0]
            raise Invalid(f"@agent has no setting `{key}`. The nearest is `{nearest}`.")


def _read_tasks(arguments: Namespace, declared_tasks: Any, scorer: str | None) -> tuple[TaskSet, list[str]]:
    """The tasks, and notes on how they were read. `--tasks` replaces the tasks that @agent declares."""
    if arguments.tasks:
        file = read_files(Namespace(**vars(arguments) | {"scorer": scorer}), for_agent=True)
        return file.tasks, file.notes
    if declared_tasks is None:
        refuse_stray_flags(arguments)
        return TaskSet(scorer=NO_SCORER, rows=[]), []

    refuse_stray_flags(arguments, allowed=["scorer"])
    if isinstance(declared_tasks, str | os.PathLike):
        raise Invalid("@agent: `tasks` takes the tasks themselves. For a file, give --tasks FILE.")
    try:
        source = declared_tasks() if callable(declared_tasks) else declared_tasks
        tasks = [(storable(as_plain(task)), split) for task, split in each_task(source)]
    except Exception as error:
        raise Invalid(f"The agent's tasks can't be read. {describe_error(error)}") from error
    if not tasks:
        raise Invalid("@agent: `tasks` is empty.")
    return as_given(tasks, scorer or NO_SCORER).task_set()
