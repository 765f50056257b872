"""From the flags of `train`, `eval` and `demo` to a request for a run."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from evomesh.cli import side_runner, task_files
from evomesh.cli.arguments import add_fields
from evomesh.cli.client import Client
from evomesh.cli.own_agent import OwnAgent
from evomesh.cli.plans import print_dry_plan
from evomesh.cli.task_files import TaskFile
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.core.errors import EvomeshError, Invalid
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.core.validation import validate

TRAIN_FLAGS = ("base_model", "publish", *RunConfig.model_fields)
EVAL_FLAGS = (
    "base_model",
    "from_run",
    "eval_tasks",
    "eval_split",
    "mix",
    "system_prompt",
    "thinking",
    "resources",
    "runner_wait",
    "seed",
    "deadline",
    "device",
    "worked_examples",
    "env_timeout",
    "horizon",
    "max_new_tokens",
    "reward_weights",
    "memory_budget_gb",
)


def add_request(parser: ArgumentParser, flags: Sequence[str]) -> None:
    about = "one that `envs` lists; with --tasks, the name to store them under (by default the file's)"
    parser.add_argument("environment", nargs="?", help=about)
    about = "run this agent of yours for as long as the run lasts, as `runner` would"
    parser.add_argument("--agent", metavar="FILE.py:FUNCTION", help=about)
    add_fields(parser, TrainRequested, flags)
    task_files.add_flags(parser)
    parser.set_defaults(request_flags=flags)


class Request:
    """A request for a run, and what must be there before it is sent: tasks from a file, or an agent."""

    def __init__(self, arguments: Namespace, settings: Settings | None, **defaults: str | None) -> None:
        """`settings` lead to the mesh, if it runs already."""
        given = {name: getattr(arguments, name) for name in arguments.request_flags}
        self._agent = self._file = None
        if arguments.agent:
            # These flags are the run's here, and not the agent's.
            own = Namespace(**vars(arguments) | dict.fromkeys(("resources", "reward_weights")))
            self._agent = OwnAgent(own, [arguments.agent], arguments.environment, is_command=False)
        elif arguments.tasks:
            self._file = TaskFile(
                arguments, for_agent=not arguments.dry_run and _is_agent(settings, arguments.environment)
            )
        else:
            task_files.refuse_stray_flags(arguments, but=["dry_run"])
        given["environment"] = named.name if (named := self._agent or self._file) else arguments.environment
        self.fields = {name: value for some in (defaults, given) for name, value in some.items() if value is not None}
        if "environment" not in self.fields:
            raise Invalid("Name an environment, such as fetch, or give --tasks FILE or --agent FILE.py:FUNCTION.")
        if named and not arguments.dry_run:  # so that nothing is replaced for a run that would be refused
            validate(TrainRequested, self.fields)
            if self._file:
                self._file.check_size()

    def print_dry_run(self, settings: Settings) -> None:
        """The tasks on standard output, and the plan on standard error."""
        source = self._agent or self._file
        if source is None:
            return print_dry_plan(self.fields, None, settings)
        source.print_tasks()
        try:
            source.tasks.pool()
        except Invalid:  # too few to plan with, which has just been said
            return None
        return print_dry_plan(self.fields, source.tasks, settings)

    @contextmanager
    def provided_for(self, client: Client) -> Iterator[None]:
        if self._file:
            self._file.upload(client)
        if self._agent:
            self._agent.register(client)
        with side_runner.running(self._agent, client) if self._agent else nullcontext():
            yield


def _is_agent(settings: Settings | None, name: str | None) -> bool:
    with suppress(EvomeshError):  # then a mistake in the file shows first
        listed = Client(settings).get("/agentgym/environments")["environments"] if settings and name else []
        return any((one["name"], one["kind"]) == (name, "agent") for one in listed)
    return False
