"""`envs` and `envs check`: which environments there are, and whether an environment keeps its contract."""

import json
import sys
from argparse import SUPPRESS, Namespace
from contextlib import redirect_stdout
from functools import partial

from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.output import print_fields, print_json, print_table
from evomesh.contracts.environments import EnvironmentList
from evomesh.core.errors import Invalid, NotFound, Unavailable
from evomesh.core.messages import Message
from evomesh.core.settings import Settings
from evomesh.core.text import shorten
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import Catalog
from evomesh.rollout.env_check import MAX_TASKS_COUNTED, Report, check
from evomesh.sdk.api import Api, Json, parse_reply, path_segment
from evomesh.sdk.output import say


def register(commands: Commands) -> None:
    group = add_command(commands, "envs", list_environments)
    parser = add_command(group.add_subparsers(metavar="COMMAND"), "check", check_environment, json=False)
    # It has no default, which would overwrite a --json that stands before `check`.
    parser.add_argument("--json", action="store_true", default=SUPPRESS, help="print the result as JSON")
    parser.add_argument("name", help="an environment of this machine's settings, or uploaded tasks")
    parser.add_argument("--env-timeout", type=count, default=30, metavar="SECONDS", help="default: 30")


def list_environments(arguments: Namespace, settings: Settings) -> None:
    """list the environments and scorers that a run can name"""
    document: Json
    try:
        document = Api(settings).get("/agentgym/environments")
    except Unavailable:
        document = {"environments": [], "worker_answered": False, "scorers": []}
    if not parse_reply(EnvironmentList, document).worker_answered:
        say("No worker answers, so this is what one would have with the settings here.")
        local = Catalog(settings).listing().model_dump()
        document["environments"] = local["environments"] + document["environments"]
        document["scorers"] = local["scorers"]

    if arguments.json:
        print_json(document)
        return
    listing = parse_reply(EnvironmentList, document)
    rows = [(entry.name, entry.kind, entry.description) for entry in listing.environments]
    print_table([("NAME", "KIND", "WHAT"), *rows])
    say(f"Scorers: {', '.join(listing.scorers)}.")


def check_environment(arguments: Namespace, settings: Settings) -> int:
    """play an environment here, without a model, and report where it breaks its contract"""
    if not 1 <= arguments.env_timeout <= 86_400:
        raise Invalid("--env-timeout: must be 1 to 86400 seconds")
    name = arguments.name
    catalog = Catalog(settings)
    is_local = any(entry.name == name for entry in catalog.listing().environments)
    uploaded = None if is_local else _download_tasks(settings, name)
    with redirect_stdout(sys.stderr):  # a plug-in may print
        report = check(name, partial(catalog.load, name, uploaded), arguments.env_timeout)
    if arguments.json:
        print_json(report.model_dump())
    else:
        _print_report(name, report)
    return 1 if report.problems else 0


def _download_tasks(settings: Settings, name: str) -> TaskSet | None:
    try:
        chunks = Api(settings).download(f"/internal/tasks/{path_segment(name)}")
        return TaskSet.unpack(b"".join(chunks))
    except (NotFound, Unavailable):  # the check then reports that there is no such environment
        return None


def _print_report(name: str, report: Report) -> None:
    sizes = [f"{size:,}{'+' if size == MAX_TASKS_COUNTED else ''} {split}" for split, size in report.tasks.items()]
    result = f"{name} is not fit to train in." if report.problems else f"{name} passed, in {report.episodes} episodes."
    print_fields(
        [
            ("Tasks", ", ".join(sizes)),
            ("Rewards", ", ".join(f"{part} {weight:g}" for part, weight in report.reward_weights.items())),
            ("Tools", ", ".join(tool["function"]["name"] for tool in report.tools)),
            *((f"  {message['role']}", _format_message(message)) for message in report.example),
            *(("Warning", warning) for warning in report.warnings),
            *(("Problem", problem) for problem in report.problems),
            ("Result", result),
        ]
    )


def _format_message(message: Message) -> str:
    parts = [message["content"]]
    for call in message.get("tool_calls", ()):
        function = call["function"]
        parts.append(f"{function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})")
    return shorten(" ".join(parts).strip(), 200)
