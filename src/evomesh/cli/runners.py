"""`runner` and `rollouts`: running the user's own agent for the mesh, and listing how its attempts went."""

import asyncio
import logging
import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from typing import NoReturn, get_args

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from evomesh.cli import own_agent, task_files
from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.output import format_time, print_json, print_list
from evomesh.cli.own_agent import DEFAULT_CONCURRENCY, OwnAgent
from evomesh.contracts.rollouts import RolloutList, RolloutState
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.settings import Settings, command_name
from evomesh.core.text import shorten
from evomesh.sdk.api import Api, parse_reply, path_segment
from evomesh.sdk.output import StatusLine, say
from evomesh.sdk.run import Run
from evomesh.sdk.runner import Runner


def register(commands: Commands) -> None:
    parser = add_command(commands, "runner", run, json=False)
    parser.usage = (
        "%(prog)s FILE.py:FUNCTION [options]\n       %(prog)s --name NAME [options] -- COMMAND [ARGUMENT ...]"
    )
    parser.add_argument(
        "agent", nargs="+", metavar="FILE.py:FUNCTION", help="or, after `--`, a command in any language"
    )
    parser.add_argument("--name", help="the agent's name as an environment; by default the function's name")
    parser.add_argument(
        "-n",
        "--concurrency",
        type=count,
        default=DEFAULT_CONCURRENCY,
        metavar="N",
        help=f"attempts at a time; default: {DEFAULT_CONCURRENCY}",
    )
    parser.add_argument(
        "--drain",
        type=count,
        default=10,
        metavar="SECONDS",
        help="on SIGTERM or Ctrl-C, how long attempts may go on before they are handed back; default: 10",
    )
    parser.add_argument(
        "--direct",
        action="store_true",
        help="for an agent in a container: give it the coordinator's address, "
        "and leave this runner's secrets in its calls",
    )
    own_agent.add_flags(parser)
    task_files.add_flags(parser, corpus=False)

    parser = add_command(commands, "rollouts", list_rollouts)
    parser.add_argument("run", nargs="?", help="only this run's")
    parser.add_argument("--id", help="print one rollout as JSON, with its attempts and their spans")
    parser.add_argument("--status", choices=get_args(RolloutState))
    parser.add_argument("--limit", type=count, metavar="N", help="default: 50")


def run(arguments: Namespace, settings: Settings) -> None:
    """run your own agent on the mesh's tasks, until Ctrl-C"""
    if not 1 <= arguments.concurrency <= 4096:
        raise Invalid("--concurrency: must be 1 to 4096")
    is_command = "--" in sys.argv or len(arguments.agent) > 1
    agent = OwnAgent(arguments, arguments.agent, arguments.name, is_command=is_command)
    if arguments.dry_run:
        agent.print_tasks()
        return

    _start_logging(settings)
    api = Api(settings)
    _register_when_mesh_is_up(agent, api)
    train_command = f"{command_name()} train {agent.name}"
    say(f"Running {agent.name}, {arguments.concurrency} at a time. Train it with `{train_command}`.")
    runner = agent.runner(api, arguments.concurrency, direct=arguments.direct)
    asyncio.run(_serve_until_signal(runner, arguments.drain))
    _exit_now()


def _start_logging(settings: Settings) -> None:
    """Only evomesh's logger is set up, so the agent's own logging stays as the agent has set it."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    logger = logging.getLogger("evomesh")
    logger.addHandler(handler)
    logger.setLevel(settings.log_level)
    logger.propagate = False


def _register_when_mesh_is_up(agent: OwnAgent, api: Api) -> None:
    status = StatusLine()

    def report(state: RetryCallState) -> None:
        assert state.outcome
        status.say(f"{state.outcome.exception()} Waiting for it.")

    retrying = Retrying(retry=retry_if_exception_type(Unavailable), wait=wait_fixed(0.5), before_sleep=report)
    retrying(agent.register, api)


async def _serve_until_signal(runner: Runner, drain: float) -> None:
    stopping = asyncio.Event()
    serving = asyncio.current_task()
    assert serving

    def on_signal() -> None:
        if stopping.is_set():  # a second signal ends the drain
            serving.cancel()
        stopping.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, on_signal)
    loop.add_signal_handler(signal.SIGTERM, on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
        loop.add_signal_handler(signal.SIGHUP, stopping.set)
    with suppress(asyncio.CancelledError):
        await runner.serve(stopping, drain)


def _exit_now() -> NoReturn:
    """Threads that the agent has started could hold up a normal exit for ever."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def list_rollouts(arguments: Namespace, settings: Settings) -> None:
    """list the rollouts of your own agents, the newest first"""
    api = Api(settings)
    if arguments.id:
        if arguments.run or arguments.status or arguments.limit:
            raise Invalid("--id names one rollout, and goes alone.")
        print_json(api.get(f"/agentgym/rollouts/{path_segment(arguments.id)}"))
        return
    if arguments.run:
        Run(api, arguments.run).status_document()  # so that a mistyped run id is an error, and not an empty list

    document = api.get("/agentgym/rollouts", run_id=arguments.run, status=arguments.status, limit=arguments.limit)
    if arguments.json:
        print_json(document)
        return
    rows = [
        {
            "ROLLOUT": rollout.id,
            "RUN": rollout.run_id,
            "STATUS": rollout.status,
            "ATTEMPTS": rollout.attempt,
            "TURNS": rollout.turns,
            "RETURNED": rollout.reward,
            "CREATED (UTC)": format_time(rollout.created_at),
            "ERROR": shorten(rollout.error, 100) if rollout.error else None,
        }
        for rollout in parse_reply(RolloutList, document).rollouts
    ]
    print_list(rows, if_empty="There are no such rollouts.")
