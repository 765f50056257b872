"""Turning the flags of `train`, `eval` and `demo` into a request for a run."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from evomesh.cli import task_files
from evomesh.cli.arguments import add_fields, given
from evomesh.cli.own_agent import OwnAgent
from evomesh.cli.plans import print_dry_run_plan
from evomesh.cli.task_files import TaskFile
from evomesh.contracts.environments import EnvironmentList
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.core.errors import EvomeshError, Invalid
from evomesh.core.run_config import READ_BY_EVAL, RunConfig
from evomesh.core.settings import Settings, command_name
from evomesh.core.validation import validate, without_none
from evomesh.sdk.client import Client, parse_reply

TRAIN_FLAGS = ("base_model", "publish", *RunConfig.model_fields)
EVAL_FLAGS = ("base_model", *READ_BY_EVAL)
WITHOUT_FLAGS = ("num_epochs", "population_id", "trigger_reason", "geometry_config")


def add_request_flags(parser: ArgumentParser, fields: Sequence[str]) -> None:
    parser.add_argument(
        "environment",
        nargs="?",
        help="one that `envs` lists; with --tasks, the name to store them under (by default the file's)",
    )
    add_fields(parser, TrainRequested, fields)
    add_source_flags(parser)
    parser.set_defaults(request_flags=fields)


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
        self.fields |= given(arguments, (*arguments.request_flags, *WITHOUT_FLAGS, "environment"))
        if self._source:
            self.fields["environment"] = self._source.name
        if "environment" not in self.fields and "trajectories_from" in self.fields:
            self.fields["environment"] = self.fields.pop("trajectories_from")
        if "environment" not in self.fields:
            raise Invalid("Name an environment, such as fetch, or give --tasks FILE or --agent FILE.py:FUNCTION.")

        # Check now, so that an upload replaces no stored tasks for a run that would be refused.
        if self._source and not arguments.dry_run:
            validate(TrainRequested, self.fields)
            check_splits(self._source)

    def print_dry_run(self, settings: Settings) -> None:
        """Print the tasks on standard output, and the plan on standard error."""
        if self._source is None:
            print_dry_run_plan(self.fields, None, settings)
            return
        self._source.print_tasks()
        try:
            self._source.tasks.splits()
        except Invalid:  # too few tasks for a plan, which has just been said
            return
        print_dry_run_plan(self.fields, self._source.tasks, settings)

    def prepared(self, client: Client) -> AbstractContextManager[None]:
        return prepared(self._source, client)


def check_splits(source: OwnAgent | TaskFile) -> None:
    if isinstance(source, TaskFile):
        source.tasks.splits()  # raises if there are too few tasks to split


@contextmanager
def prepared(source: OwnAgent | TaskFile | None, client: Client) -> Iterator[None]:
    """Upload the tasks, or register the agent and run it while the block lasts."""
    if isinstance(source, OwnAgent):
        source.register(client)
        with source.running_in_background(client):
            yield
        return
    if source:
        source.upload(client)
    yield


def load_source(arguments: Namespace, settings: Settings | None) -> OwnAgent | TaskFile | None:
    if arguments.agent and getattr(arguments, "detach", False):
        raise Invalid(f"--agent runs only while this command does. For --detach, start `{command_name()} runner`.")
    if arguments.agent:
        # Here these two flags are settings of the run, and not of the agent.
        agent_arguments = Namespace(**vars(arguments) | {"resources": None, "reward_weights": None})
        return OwnAgent(agent_arguments, [arguments.agent], arguments.environment, is_command=False)
    if arguments.tasks:
        for_agent = not arguments.dry_run and _is_registered_agent(settings, arguments.environment)
        return TaskFile(arguments, for_agent=for_agent)
    task_files.refuse_stray_flags(arguments)
    return None


def _is_registered_agent(settings: Settings | None, name: str | None) -> bool:
    if settings is None or not name:
        return False
    try:
        listing = parse_reply(EnvironmentList, Client(settings).get("/agentgym/environments"))
    except EvomeshError:  # so that a mistake in the file is reported first
        return False
    return any(entry.name == name and entry.kind == "agent" for entry in listing.environments)
