"""`envs` and `envs check`: which environments there are, and whether one keeps its contract."""

import json
from argparse import SUPPRESS, Namespace
from contextlib import redirect_stdout, suppress
from functools import partial
from sys import stderr
from typing import Any
from urllib.parse import quote

from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.client import Client
from evomesh.cli.output import print_json, print_table, say
from evomesh.core.errors import Invalid, NotFound, Unavailable
from evomesh.core.messages import Message
from evomesh.core.settings import Settings
from evomesh.core.text import shorten
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import Catalog
from evomesh.rollout.env_check import Report, check


def register(commands: Commands) -> None:
    parser = add_command(commands, "envs", list_environments)
    parser = add_command(parser.add_subparsers(metavar="COMMAND"), "check", check_environment, json=False)
    parser.add_argument(
        "--json", action="store_true", default=SUPPRESS, help="print the result as JSON"
    )  # or before it
    parser.add_argument("name", help="an environment of this machine's settings, or uploaded tasks")
    parser.add_argument("--env-timeout", type=count, default=30, metavar="SECONDS", help="default: 30")


def list_environments(arguments: Namespace, settings: Settings) -> None:
    """list the environments and scorers that a run can name"""
    listing: dict[str, Any] = {"environments": [], "worker_answered": False}
    with suppress(Unavailable):
        listing = Client(settings).get("/agentgym/environments")
    if not listing["worker_answered"]:
        say("No worker answers, so this is what one would have with the settings here.")
        local = Catalog(settings).offer().model_dump()
        listing |= {"environments": local["environments"] + listing["environments"], "scorers": local["scorers"]}
    if arguments.json:
        return print_json(listing)
    print_table([("NAME", "KIND", "WHAT"), *(entry.values() for entry in listing["environments"])])
    return say(f"Scorers: {', '.join(listing['scorers'])}.")


def check_environment(arguments: Namespace, settings: Settings) -> int:
    """play an environment here, without a model, and report where it breaks its contract"""
    if not 1 <= arguments.env_timeout <= 86_400:
        raise Invalid("--env-timeout: must be 1 to 86400 seconds")
    catalog, uploaded = Catalog(settings), None
    if arguments.name not in (entry.name for entry in catalog.offer().environments):
        with suppress(NotFound, Unavailable):  # then the check says that there is none
            stored = Client(settings).download(f"/internal/tasks/{quote(arguments.name, safe='')}")
            uploaded = TaskSet.unpack(b"".join(stored))
    with redirect_stdout(stderr):  # a plug-in may print
        report = check(arguments.name, partial(catalog.load, arguments.name, uploaded), arguments.env_timeout)
    print_json(report.model_dump()) if arguments.json else _print_report(arguments.name, report)
    return int(bool(report.problems))


def _print_report(name: str, report: Report) -> None:
    rows = [
        ("Tasks", ", ".join(f"{size:,}{'+' * (size == 10_000)} {split}" for split, size in report.tasks.items())),
        ("Rewards", ", ".join(f"{part} {weight:g}" for part, weight in report.reward_weights.items())),
        ("Tools", ", ".join(tool["function"]["name"] for tool in report.tools)),
        *((f"  {message['role']}", _shown(message)) for message in report.example),
        *(("Warning", warning) for warning in report.warnings),
        *(("Problem", problem) for problem in report.problems),
        (
            "Result",
            f"{name} is not fit to train in." if report.problems else f"{name} passed, in {report.episodes} episodes.",
        ),
    ]
    print_table(row for row in rows if row[1])


def _shown(message: Message) -> str:
    calls = (call["function"] for call in message.get("tool_calls", ()))
    written = (f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls)
    return shorten(" ".join([message["content"], *written]).strip(), 200)
