"""`train`, `eval`, `runs`, `show` and `cancel`: clients of a running mesh."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import get_args

from evomesh.cli import populations, wrong_answers
from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.config_file import add_config_flag, apply_config
from evomesh.cli.follow import follow, format_steps, succeeded
from evomesh.cli.output import (
    format_score,
    format_time,
    hint_on_interrupt,
    print_json,
    print_list,
    print_result,
    print_table,
    say,
)
from evomesh.cli.run_request import EVAL_FLAGS, TRAIN_FLAGS, WITHOUT_FLAGS, RunRequest, add_request_flags
from evomesh.cli.summary import print_summary
from evomesh.contracts.runs import AcceptedRun, RunList, RunState, RunStatus
from evomesh.core.errors import NotFound, Unavailable
from evomesh.core.settings import Settings, command_name
from evomesh.sdk.client import Client, Json, parse_reply


def register(commands: Commands) -> None:
    _add_start_flags(add_command(commands, "train", train), TRAIN_FLAGS)
    _add_start_flags(add_command(commands, "eval", evaluate), EVAL_FLAGS)

    parser = add_command(commands, "runs", list_runs)
    parser.add_argument("--status", choices=get_args(RunState))
    parser.add_argument("--limit", type=count, metavar="N", help="default: 50")

    parser = add_command(commands, "show", show)
    parser.add_argument("run", help="the id of a run or a population")
    parser.add_argument("--follow", action="store_true", help="wait for its end, with a progress bar")
    parser.add_argument(
        "--schedule", action="store_true", help="print a population's best settings, for `train --config`"
    )
    wrong_answers.add_flags(parser)

    parser = add_command(commands, "cancel", cancel)
    parser.add_argument("run", help="the id of a run or a population")


def _add_start_flags(parser: ArgumentParser, fields: Sequence[str]) -> None:
    parser.add_argument(
        "--run-id", dest="training_run_id", metavar="ID", help="the run's id, which makes the request idempotent"
    )
    parser.add_argument("--detach", action="store_true", help="print the run id, and don't wait")
    add_config_flag(parser, WITHOUT_FLAGS)
    add_request_flags(parser, fields)


def train(arguments: Namespace, settings: Settings) -> int:
    """start a run, and follow it until it is published"""
    return _start(arguments, settings)


def evaluate(arguments: Namespace, settings: Settings) -> int:
    """score a base model, or a run's checkpoint (--from-run), on held-out tasks"""
    return _start(arguments, settings, algorithm="baseline")


def _start(arguments: Namespace, settings: Settings, algorithm: str | None = None) -> int:
    apply_config(arguments)
    request = RunRequest(arguments, settings, training_run_id=arguments.training_run_id, algorithm=algorithm)
    if arguments.dry_run:
        request.print_dry_run(settings)
        return 0

    client = Client(settings)
    with request.prepared(client):
        document = client.start(request.fields)
        run = parse_reply(AcceptedRun, document)
        for warning in run.warnings:
            say(f"Warning: {warning}")
        if arguments.detach:
            print_result(arguments.json, document, run.run_id)
            return 0
        say(f"Run {run.run_id} is accepted. Watch it at {client.dashboard_url('runs', run.run_id)}")
        runner_arguments = [arguments.agent, "--name", run.environment] if arguments.agent else None
        status = _follow(client, run.run_id, runner_arguments)
    return _print_outcome(status, as_json=arguments.json)


def _follow(client: Client, run_id: str, runner_arguments: list[str] | None = None) -> Json:
    """With `--agent`, Ctrl-C also ends the runner, which `runner_arguments` would start again."""
    state = "The run goes on."
    if runner_arguments:
        state = f"The run now waits for `{command_name()} runner {shlex.join(runner_arguments)}`."
    with hint_on_interrupt(run_id, state):
        return follow(client, run_id)


def _print_outcome(document: Json, *, as_json: bool) -> int:
    run = parse_reply(RunStatus, document)
    if as_json:
        print_json(document)
    else:
        print_summary(run)
    return 0 if succeeded(run) else 1


def list_runs(arguments: Namespace, settings: Settings) -> None:
    """list runs, the newest first"""
    document = Client(settings).get("/agentgym/train/jobs", status=arguments.status, limit=arguments.limit)
    if arguments.json:
        print_json(document)
        return
    rows = [
        {
            "RUN": run.run_id,
            "STATUS": run.status,
            "ENVIRONMENT": run.environment,
            "STEP": format_steps(run),
            "METRIC": run.metric,
            "BEFORE": format_score(run.metric, run.baseline_score),
            "AFTER": format_score(run.metric, run.score),
            "CREATED (UTC)": format_time(run.created_at),
            "BASE MODEL": run.base_model,
        }
        for run in parse_reply(RunList, document).jobs
    ]
    print_list(rows, if_empty=f"There are no such runs. Start one with `{command_name()} train fetch`.")


def show(arguments: Namespace, settings: Settings) -> int:
    """show a run or a population: its state, plan, scores, publication, or wrong answers"""
    client = Client(settings)
    if wrong_answers.are_requested(arguments):
        if arguments.follow:
            _follow(client, arguments.run)
        wrong_answers.print_wrong_answers(client, arguments)
        return 0
    if arguments.schedule:
        print(populations.schedule_of(client, arguments.run), end="")
        return 0
    if _is_population(client, arguments.run):
        return populations.show(client, arguments.run, wait=arguments.follow, as_json=arguments.json)
    if arguments.follow:
        return _print_outcome(_follow(client, arguments.run), as_json=arguments.json)

    document = client.status(arguments.run)
    if arguments.json:
        print_json(document)
        return 0
    run = parse_reply(RunStatus, document)
    print_summary(run)
    if run.plan:
        print("\nThe plan")
        print_table(("", line.topic, f"{line.choice}. {line.reason}") for line in run.plan.lines)
    return 0


def cancel(arguments: Namespace, settings: Settings) -> None:
    """cancel a run that is waiting or training, or a population with all its members"""
    client = Client(settings)
    name = arguments.run
    if _is_population(client, name):
        document = client.post(f"{populations.population_path(name)}/cancel", {})
        print_result(arguments.json, document, f"Population {name} is cancelled.")
    else:
        print_result(arguments.json, client.cancel(name), f"Run {name} is cancelled.")


def _is_population(client: Client, name: str) -> bool:
    """If the name is neither a run nor a population, the error is that there is no such run."""
    try:
        client.status(name)
    except NotFound:
        with suppress(NotFound, Unavailable):
            client.get(populations.population_path(name))
            return True
        raise
    return False
