"""Turning the flags of `train`, `eval` and `demo` into a request for a run."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from evomesh.cli import task_files
from evomesh.cli.arguments import add_fields, given
from evomesh.cli.own_agent import OwnAgent
from evomesh.cli.plans import print_dry_run_plan
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.core.errors import Invalid
from evomesh.core.run_config import READ_BY_EVAL, RunConfig
from evomesh.core.settings import Settings, command_name
from evomesh.core.validation import validate, without_none
from evomesh.sdk.api import Api, Json
from evomesh.sdk.client import Client
from evomesh.sdk.task_files import TaskFiles, is_registered_agent

_VERSIONS = ("base_revision", "task_versions")
TRAIN_FLAGS = ("base_model", "publish", *_VERSIONS, *RunConfig.model_fields)
EVAL_FLAGS = ("base_model", *_VERSIONS, *READ_BY_EVAL)
WITHOUT_FLAGS = ("num_epochs", "population_id", "trigger_reason", "geometry_config")

Source = OwnAgent | TaskFiles


def add_request_flags(parser: ArgumentParser, fields: Sequence[str]) -> None:
    parser.add_argument(
        "environment",
        nargs="?",
        help="one that `envs` lists; with --tasks, the name to store them under (by default the file's)",
    )
    add_fields(parser, TrainRequested, fields)
    add_source_flags(parser)


def add_source_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--agent",
        metavar="FILE.py:FUNCTION",
        help="run this agent of yours for as long as the command lasts, as `runner` would",
    )
    task_files.add_flags(parser)


class RunRequest:
    """A request for a run, with what the mesh needs before it is sent: tasks from a file, or an agent."""

    def __init__(self, arguments: Namespace, settings: Settings | None, **defaults: str | None) -> None:
        """`settings` lead to the mesh, if it is running already."""
        self._source = load_source(arguments, settings)
        self.fields = without_none(defaults)
        self.fields |= given(arguments, (*TRAIN_FLAGS, *WITHOUT_FLAGS, "environment"))
        if self._source:
            self.fields["environment"] = self._source.name
        if "environment" not in self.fields and "trajectories_from" in self.fields:
            self.fields["environment"] = self.fields.pop("trajectories_from")
        if "environment" not in self.fields:
            raise Invalid("Name an environment, such as fetch, or give --tasks FILE or --agent FILE.py:FUNCTION.")

        # Check now, before an agent is registered or a mesh is started.
        if self._source and not arguments.dry_run:
            validate(TrainRequested, self.fields)
            if isinstance(self._source, TaskFiles):
                self._source.tasks.splits()

    def print_dry_run(self, settings: Settings) -> None:
        """Print the tasks on standard output, and the plan on standard error."""
        if self._source is None:
            print_dry_run_plan(self.fields, None, settings)
            return
        print_source(self._source)
        try:
            self._source.tasks.splits()
        except Invalid:  # too few tasks for a plan, which has just been said
            return
        print_dry_run_plan(self.fields, self._source.tasks, settings)

    @contextmanager
    def prepared(self, client: Client) -> Iterator[Json]:
        """Gives the request to send, once the tasks are uploaded, or while the agent runs."""
        if isinstance(self._source, OwnAgent):
            with self._source.running_in_background(client.api):
                yield self.fields
        else:
            yield client.upload(self.fields, self._source)


def print_source(source: Source) -> None:
    if isinstance(source, OwnAgent):
        source.print_tasks()
    else:
        task_files.print_tasks(source)


def load_source(arguments: Namespace, settings: Settings | None) -> Source | None:
    if arguments.agent and getattr(arguments, "detach", False):
        raise Invalid(f"--agent runs only while this command does. For --detach, start `{command_name()} runner`.")
    if arguments.agent:
        # Here these two flags are settings of the run, and not of the agent.
        agent_arguments = Namespace(**vars(arguments) | {"resources": None, "reward_weights": None})
        return OwnAgent(agent_arguments, [arguments.agent], arguments.environment, is_command=False)
    if arguments.tasks:
        for_agent = bool(
            settings and not arguments.dry_run and is_registered_agent(Api(settings), arguments.environment)
        )
        return task_files.read_files(arguments, for_agent=for_agent)
    task_files.refuse_stray_flags(arguments)
    return None
