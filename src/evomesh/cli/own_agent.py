"""From a function or a command, and flags, to an agent that the mesh knows."""

import io
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from difflib import get_close_matches
from typing import Any

from pydantic_core import to_json

from evomesh.cli.arguments import json_value
from evomesh.cli.client import Client
from evomesh.cli.output import say
from evomesh.cli.task_files import TaskFile, in_words, refuse_stray_flags
from evomesh.contracts.rollouts import AgentSpec
from evomesh.core.errors import Invalid, located
from evomesh.core.names import Name
from evomesh.core.text import storable
from evomesh.core.validation import StrictModel, validate
from evomesh.data.task_files.for_agents import as_given
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.python_env import as_plain, each_task
from evomesh.envs.user_errors import blame
from evomesh.scorers import NO_SCORER
from evomesh.sdk.commands import Command
from evomesh.sdk.functions import Function

CONCURRENCY = 32
_FLAGS = ("resources", "reward_weights", "attempts")
_DECLARED = (*_FLAGS, "description", "max_new_tokens", "retry_on")


class _Names(StrictModel):
    name: Name
    scorer: Name | None


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("in place of what @agent declares")
    group.add_argument("--resources", type=json_value, metavar="JSON", help="named values, such as a prompt template")
    group.add_argument("--reward-weights", type=json_value, metavar="JSON", help="its reward parts, with their weights")
    group.add_argument("--attempts", type=int, metavar="N", help="tries at one rollout; default: 3")


class OwnAgent:
    """It is loaded, and its tasks are read, at once."""

    def __init__(self, arguments: Namespace, words: Sequence[str], name: str | None, *, is_command: bool) -> None:
        if is_command and not name:
            raise Invalid("Give the command's agent a name, with --name.")
        with redirect_stdout(sys.stderr):  # its file may print
            self.play = Command(words) if is_command else Function(words[0])
            declared = dict(self.play.declared) if isinstance(self.play, Function) else {}
            declared |= {key: value for key in _FLAGS if (value := getattr(arguments, key, None)) is not None}
            own_name, own_scorer, tasks = (declared.pop(key, None) for key in ("name", "scorer", "tasks"))
            for key in declared.keys() - _DECLARED:
                near = get_close_matches(key, ["name", "scorer", "tasks", *_DECLARED], n=1, cutoff=0)
                raise Invalid(f"@agent has no setting `{key}`. The nearest is `{near[0]}`.")
            with located("The agent's settings"):
                names = validate(_Names, {"name": name or own_name, "scorer": arguments.scorer or own_scorer})
                spec = validate(AgentSpec, storable(as_plain(declared, "A setting")))
            self.name = names.name
            self.tasks, self._notes = self._read(arguments, tasks, names.scorer)
        self.tasks.agent = spec

    def print_tasks(self) -> None:
        verbatim = self.tasks.verbatim
        tasks = (row.more["task"] if verbatim else row.task().data for row in self.tasks.rows)
        sys.stdout.buffer.writelines(to_json(task) + b"\n" for task in tasks)
        sys.stdout.flush()
        self._tell(self.tasks.pool().sizes() if self.tasks.rows else {})

    def register(self, client: Client) -> None:
        self._tell(
            client.upload(f"/internal/agents/{self.name}", io.BytesIO(to_json(self.tasks)), method="PUT")["sizes"]
        )

    def _tell(self, sizes: dict[Any, int]) -> None:
        none = f"{self.name} has no tasks yet. Give it some with --tasks FILE, here or to `train`."
        for note in (*self._notes, in_words(sizes) if any(sizes.values()) else none):
            say(note)

    def _read(self, arguments: Namespace, tasks: Any, scorer: str | None) -> tuple[TaskSet, list[str]]:
        if arguments.tasks:
            file = TaskFile(Namespace(**vars(arguments) | {"scorer": scorer}), for_agent=True)
            return file.tasks, file.notes
        refuse_stray_flags(arguments, but=["scorer"] if tasks is not None else [])
        if tasks is None:
            return TaskSet(scorer=NO_SCORER, rows=[]), []
        if isinstance(tasks, str) or hasattr(tasks, "__fspath__"):
            raise Invalid("@agent: `tasks` takes the tasks themselves. For a file, give --tasks FILE.")
        try:
            listed = [
                (storable(as_plain(task)), split) for task, split in each_task(tasks() if callable(tasks) else tasks)
            ]
        except Exception as error:
            raise Invalid(f"The agent's tasks can't be had. {blame(error)}") from error
        if not listed:
            raise Invalid("@agent: `tasks` is empty.")
        return as_given(listed, scorer or NO_SCORER).task_set()
