"""`runner` and `rollouts`: running your own agent for the mesh, and seeing how its attempts went."""

import asyncio
import logging
import os
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress
from functools import partial
from typing import NoReturn, get_args
from urllib.parse import quote

from evomesh.cli import own_agent
from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.client import Client
from evomesh.cli.output import moment, print_json, print_table, say
from evomesh.cli.own_agent import OwnAgent
from evomesh.cli.task_files import add_flags
from evomesh.contracts.rollouts import RolloutState
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.settings import Settings, command_name
from evomesh.core.text import shorten
from evomesh.sdk.runner import Runner


def register(commands: Commands) -> None:
    parser = add_command(commands, "runner", run, json=False)
    parser.usage = (
        "%(prog)s FILE.py:FUNCTION [options]\n       %(prog)s --name NAME [options] -- COMMAND [ARGUMENT ...]"
    )
    parser.add_argument(
        "agent", nargs="+", metavar="FILE.py:FUNCTION", help="or, after `--`, a command in any language"
    )
    parser.add_argument("--name", help="the environment that runs name; by default the function's name")
    about = f"attempts at a time; default: {own_agent.CONCURRENCY}"
    parser.add_argument("-n", "--concurrency", type=count, default=own_agent.CONCURRENCY, metavar="N", help=about)
    about = "on SIGTERM or Ctrl-C, how long attempts may go on before they are handed back; default: 10"
    parser.add_argument("--drain", type=count, default=10, metavar="SECONDS", help=about)
    about = (
        "for an agent in a container: give it the coordinator's address, and leave this runner's secrets in its calls"
    )
    parser.add_argument("--direct", action="store_true", help=about)
    own_agent.add_flags(parser)
    add_flags(parser, corpus=False)

    parser = add_command(commands, "rollouts", rollouts)
    parser.add_argument("run", nargs="?", help="only this run's")
    parser.add_argument("--id", help="print one rollout as JSON, with its attempts and their spans")
    parser.add_argument("--status", choices=get_args(RolloutState))
    parser.add_argument("--limit", type=count, metavar="N", help="default: 50")


def run(arguments: Namespace, settings: Settings) -> None:
    """run your own agent on the mesh's tasks, until Ctrl-C"""
    if not 1 <= arguments.concurrency <= 4096:
        raise Invalid("--concurrency: must be 1 to 4096")
    agent = OwnAgent(
        arguments, arguments.agent, arguments.name, is_command="--" in sys.argv or len(arguments.agent) > 1
    )
    if arguments.dry_run:
        agent.print_tasks()
        return
    _start_logging(settings)
    client, told = Client(settings), None
    while True:
        try:
            agent.register(client)
            break
        except Unavailable as error:
            if str(error) != told:
                say(f"{(told := str(error))} Waiting for it.")
            time.sleep(0.5)
    say(
        f"Running {agent.name}, {arguments.concurrency} at a time. Train it with `{command_name()} train {agent.name}`."
    )
    register_again = partial(asyncio.to_thread, agent.register, client)
    runner = Runner(
        agent.name, agent.play, client.url, settings, arguments.concurrency, register_again, direct=arguments.direct
    )
    asyncio.run(_serve(runner, arguments.drain))
    _leave()


def rollouts(arguments: Namespace, settings: Settings) -> None:
    """list the rollouts of outside agents, the newest first"""
    client = Client(settings)
    if arguments.id:
        if arguments.run or arguments.status or arguments.limit:
            raise Invalid("--id names one rollout, and goes alone.")
        return print_json(client.get(f"/agentgym/rollouts/{quote(arguments.id, safe='')}"))
    if arguments.run:
        client.status(arguments.run)  # a mistyped one is an error, and not an empty list
    listing = client.get("/agentgym/rollouts", run_id=arguments.run, status=arguments.status, limit=arguments.limit)
    if arguments.json:
        return print_json(listing)
    if not listing["rollouts"]:
        return say("There are no such rollouts.")
    rows = (
        [
            *(one[key] for key in ("id", "run_id", "status", "attempt", "turns", "reward")),
            moment(one["created_at"]),
            one["error"] and shorten(one["error"], 100),
        ]
        for one in listing["rollouts"]
    )
    return print_table([("ROLLOUT", "RUN", "STATUS", "ATTEMPTS", "TURNS", "RETURNED", "CREATED (UTC)", "ERROR"), *rows])


async def _serve(runner: Runner, drain: float) -> None:
    stopping, serving = asyncio.Event(), asyncio.current_task()
    assert serving
    for number in (signal.SIGINT, signal.SIGTERM):  # a second one ends the wait
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: serving.cancel() if stopping.is_set() else stopping.set()
        )
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stopping.set)
    with suppress(asyncio.CancelledError):
        await runner.serve(stopping, drain)


def _start_logging(settings: Settings) -> None:
    """Only ours: the agent's own logging stays as it has set it."""
    handler, ours = logging.StreamHandler(), logging.getLogger("evomesh")
    handler.setFormatter(logging.Formatter("%(message)s"))
    ours.addHandler(handler)
    ours.setLevel(settings.log_level)
    ours.propagate = False


def _leave() -> NoReturn:
    """Threads that the agent has started would hold up the exit without bound."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
