"""`train`, `eval`, `runs`, `show` and `cancel`: clients of a running mesh."""

import shlex
from argparse import Namespace
from contextlib import suppress
from typing import get_args

from evomesh.cli import populations, wrong_answers
from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.client import Client
from evomesh.cli.follow import Status, follow, print_summary, steps_done, succeeded
from evomesh.cli.output import moment, print_json, print_result, print_table, say, score
from evomesh.cli.requests import EVAL_FLAGS, TRAIN_FLAGS, Request, add_request
from evomesh.contracts.runs import RunState
from evomesh.core.errors import Invalid, NotFound, Unavailable
from evomesh.core.settings import Settings, command_name


def register(commands: Commands) -> None:
    for parser, flags in (
        (add_command(commands, "train", train), TRAIN_FLAGS),
        (add_command(commands, "eval", evaluate), EVAL_FLAGS),
    ):
        parser.add_argument(
            "--run-id", dest="training_run_id", metavar="ID", help="choose one, and asking twice is harmless"
        )
        parser.add_argument("--detach", action="store_true", help="print the run id, and don't wait")
        add_request(parser, flags)

    parser = add_command(commands, "runs", list_runs)
    parser.add_argument("--status", choices=get_args(RunState))
    parser.add_argument("--limit", type=count, metavar="N", help="default: 50")

    parser = add_command(commands, "show", show)
    parser.add_argument("run", help="the id of a run or a population")
    parser.add_argument("--follow", action="store_true", help="wait for its end, with a progress bar")
    wrong_answers.add_flags(parser)

    add_command(commands, "cancel", cancel).add_argument("run", help="the id of a run or a population")


def train(arguments: Namespace, settings: Settings) -> int:
    """start a run, and follow it until it is published"""
    return _start(arguments, settings)


def evaluate(arguments: Namespace, settings: Settings) -> int:
    """score a base model, or a run's checkpoint (--from-run), on held-out tasks"""
    return _start(arguments, settings, algorithm="baseline")


def _start(arguments: Namespace, settings: Settings, **fixed: str) -> int:
    if arguments.agent and arguments.detach:
        raise Invalid(f"--agent runs only while this command does. For --detach, start `{command_name()} runner`.")
    request = Request(arguments, settings, training_run_id=arguments.training_run_id, **fixed)
    if arguments.dry_run:
        request.print_dry_run(settings)
        return 0
    client = Client(settings)
    with request.provided_for(client):
        accepted = client.start(request.fields)
        for warning in accepted["warnings"]:
            say(f"Warning: {warning}")
        if arguments.detach:
            print_result(arguments.json, accepted, accepted["run_id"])
            return 0
        say(f"Run {accepted['run_id']} is accepted. Watch it at {client.page('runs', accepted['run_id'])}")
        status = _follow(
            client, accepted["run_id"], arguments.agent and [arguments.agent, "--name", accepted["environment"]]
        )
    return _sum_up(arguments, status)


def list_runs(arguments: Namespace, settings: Settings) -> None:
    """list runs, the newest first"""
    listing = Client(settings).get("/agentgym/train/jobs", status=arguments.status, limit=arguments.limit)
    if arguments.json:
        return print_json(listing)
    if not listing["jobs"]:
        return say(f"There are no such runs. Start one with `{command_name()} train fetch`.")
    header = "RUN", "STATUS", "ENVIRONMENT", "STEP", "METRIC", "BEFORE", "AFTER", "CREATED (UTC)", "BASE MODEL"
    return print_table([header, *map(_cells, listing["jobs"])])


def show(arguments: Namespace, settings: Settings) -> int:
    """show a run or a population: its state, plan, scores, publication, or wrong answers"""
    client = Client(settings)
    if wrong_answers.are_asked_for(arguments):
        if arguments.follow:
            _follow(client, arguments.run)
        wrong_answers.print_wrong_answers(client, arguments)
        return 0
    if _is_population(client, arguments.run):
        return populations.show(client, arguments.run, wait=arguments.follow, as_json=arguments.json)
    if arguments.follow:
        return _sum_up(arguments, _follow(client, arguments.run))
    status = client.status(arguments.run)
    if arguments.json:
        print_json(status)
        return 0
    print_summary(status)
    if status["plan"]:
        print("\nThe plan")
        print_table(("", line["topic"], f"{line['choice']}. {line['reason']}") for line in status["plan"]["lines"])
    return 0


def cancel(arguments: Namespace, settings: Settings) -> None:
    """cancel a run that is waiting or training, or a population with all its members"""
    client, name = Client(settings), arguments.run
    if _is_population(client, name):
        return print_result(
            arguments.json, client.post(f"{populations.path_of(name)}/cancel", {}), f"Population {name} is cancelled."
        )
    return print_result(arguments.json, client.cancel(name), f"Run {name} is cancelled.")


def _is_population(client: Client, name: str) -> bool:
    try:
        client.status(name)
    except NotFound:
        with suppress(NotFound, Unavailable):
            return bool(client.get(populations.path_of(name)))
        raise
    return False


def _follow(client: Client, run_id: str, runner: list[str] | None = None) -> Status:
    try:
        return follow(client, run_id)
    except KeyboardInterrupt:
        waits = f"The run now waits for `{command_name()} runner {shlex.join(runner or ())}`."
        ways = f"See `{command_name()} show {run_id} --follow` or `{command_name()} cancel {run_id}`."
        say(f"{waits if runner else 'The run goes on.'} {ways}")
        raise


def _sum_up(arguments: Namespace, status: Status) -> int:
    (print_json if arguments.json else print_summary)(status)
    return 0 if succeeded(status) else 1


def _cells(run: Status) -> list[object]:
    return [
        run["run_id"],
        run["status"],
        run["environment"],
        steps_done(run),
        run["metric"],
        score(run["metric"], run["baseline_score"]),
        score(run["metric"], run["score"]),
        moment(run["created_at"]),
        run["base_model"],
    ]
