"""`train`, `eval`, `runs`, `show` and `cancel`: clients of a running mesh."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import get_args

from evomesh.cli import comparison, populations, wrong_answers
from evomesh.cli.arguments import Commands, add_command, count, list_first
from evomesh.cli.config_file import add_config_flag, apply_config, as_yaml
from evomesh.cli.output import format_time, hint_on_interrupt, print_json, print_list, print_result, print_table
from evomesh.cli.run_request import EVAL_FLAGS, TRAIN_FLAGS, WITHOUT_FLAGS, RunRequest, add_request_flags
from evomesh.cli.summary import print_summary
from evomesh.contracts.runs import RunList, RunState, RunStatus
from evomesh.core.errors import Invalid, NotFound, Unavailable
from evomesh.core.settings import Settings, command_name
from evomesh.sdk.api import Api, Json, parse_reply
from evomesh.sdk.client import Client
from evomesh.sdk.output import format_score, say
from evomesh.sdk.progress import format_steps, succeeded
from evomesh.sdk.run import Run

_ONLY_IN_EVAL_FILES = [name for name in TRAIN_FLAGS if name not in EVAL_FLAGS]  # as `show --config` may print them


def register(commands: Commands) -> None:
    parser = add_command(commands, "train", train)
    _add_start_flags(parser, TRAIN_FLAGS, WITHOUT_FLAGS)
    usual = "tasks test_file prompt_column answer_column agent base_model steps config dry_run training_run_id"
    list_first(parser, usual.split())

    parser = add_command(commands, "eval", evaluate)
    _add_start_flags(parser, EVAL_FLAGS, (*WITHOUT_FLAGS, *_ONLY_IN_EVAL_FILES))
    parser.add_argument(
        "--compare", nargs="+", action="extend", metavar="NAME", help="runs and models to test, for one table"
    )
    usual = "compare from_run base_model tasks test_file answer_column eval_tasks system_prompt config json"
    list_first(parser, usual.split())

    parser = add_command(commands, "runs", list_runs)
    parser.add_argument("--status", choices=get_args(RunState))
    parser.add_argument("--limit", type=count, metavar="N", help="default: 50")

    parser = add_command(commands, "show", show)
    parser.add_argument("run", help="the id of a run or a population")
    parser.add_argument("--follow", action="store_true", help="wait for its end, with a progress bar")
    parser.add_argument(
        "--schedule", action="store_true", help="print a population's best settings, for `train --config`"
    )
    parser.add_argument("--config", action="store_true", help="print the file that repeats a run, for `train --config`")
    parser.add_argument("--raw", action="store_true", help="with --config: also if a prompt holds a secret")
    wrong_answers.add_flags(parser)

    parser = add_command(commands, "cancel", cancel)
    parser.add_argument("run", help="the id of a run or a population")


def _add_start_flags(parser: ArgumentParser, fields: Sequence[str], only_in_files: Sequence[str]) -> None:
    parser.add_argument(
        "--run-id", dest="training_run_id", metavar="ID", help="the run's id, which makes the request idempotent"
    )
    parser.add_argument("--detach", action="store_true", help="print the run id, and don't wait")
    add_config_flag(parser, only_in_files)
    add_request_flags(parser, fields)


def train(arguments: Namespace, settings: Settings) -> int:
    """start a run, and follow it until it is published"""
    apply_config(arguments)
    return _start(arguments, settings)


def evaluate(arguments: Namespace, settings: Settings) -> int:
    """score a base model or a run's model on held-out tasks, or compare several in one table"""
    apply_config(arguments)
    if getattr(arguments, "algorithm", None) not in (None, "baseline"):
        raise Invalid(f"{arguments.config}: algorithm: eval trains nothing. Use `{command_name()} train --config`.")
    arguments.algorithm = "baseline"
    if arguments.compare:
        return comparison.compare(arguments, settings)
    return _start(arguments, settings)


def _start(arguments: Namespace, settings: Settings) -> int:
    request = RunRequest(arguments, settings, training_run_id=arguments.training_run_id)
    if arguments.dry_run:
        request.print_dry_run(settings)
        return 0

    client = Client(settings.url)
    with request.prepared(client) as fields:
        run, document = client.start(fields, announce=not arguments.detach)
        if arguments.detach:
            print_result(arguments.json, document, run.id)
            return 0
        runner_arguments = [arguments.agent, "--name", fields["environment"]] if arguments.agent else None
        status = _follow(run, runner_arguments)
    return _print_outcome(status, as_json=arguments.json)


def _follow(run: Run, runner_arguments: list[str] | None = None) -> Json:
    """With `--agent`, Ctrl-C also ends the runner, which `runner_arguments` would start again."""
    state = "The run goes on."
    if runner_arguments:
        state = f"The run now waits for `{command_name()} runner {shlex.join(runner_arguments)}`."
    with hint_on_interrupt(run.id, state):
        return run.follow()


def _print_outcome(document: Json, *, as_json: bool) -> int:
    run = parse_reply(RunStatus, document)
    if as_json:
        print_json(document)
    else:
        print_summary(run)
    return 0 if succeeded(run) else 1


def list_runs(arguments: Namespace, settings: Settings) -> None:
    """list runs, the newest first"""
    document = Api(settings).get("/agentgym/train/jobs", status=arguments.status, limit=arguments.limit)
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
    api = Api(settings)
    if wrong_answers.are_requested(arguments):
        if arguments.follow:
            _follow(Run(api, arguments.run))
        wrong_answers.print_wrong_answers(api, arguments)
        return 0
    if arguments.schedule:
        print(populations.schedule_of(api, arguments.run), end="")
        return 0
    if arguments.config:
        _print_config(api, arguments)
        return 0
    if _is_population(api, arguments.run):
        return populations.show(api, arguments.run, wait=arguments.follow, as_json=arguments.json)
    if arguments.follow:
        return _print_outcome(_follow(Run(api, arguments.run)), as_json=arguments.json)

    document = Run(api, arguments.run).status_document()
    if arguments.json:
        print_json(document)
        return 0
    run = parse_reply(RunStatus, document)
    print_summary(run)
    if run.plan:
        print("\nThe plan")
        print_table(("", line.topic, f"{line.choice}. {line.reason}") for line in run.plan.lines)
    return 0


def _print_config(api: Api, arguments: Namespace) -> None:
    if _is_population(api, arguments.run):
        raise Invalid(f"{arguments.run} is a population. --schedule prints the file that trains its winner again.")
    run = Run(api, arguments.run)
    if arguments.follow:
        _follow(run)
    if run.status().plan is None:
        say("The run has no plan, so the file lacks the settings that a plan derives.")
    config = run.config(raw=arguments.raw)
    print_result(arguments.json, config, as_yaml(config).rstrip("\n"))


def cancel(arguments: Namespace, settings: Settings) -> None:
    """cancel a run that is waiting or training, or a population with all its members"""
    api = Api(settings)
    name = arguments.run
    if _is_population(api, name):
        document = api.post(f"{populations.population_path(name)}/cancel", {})
        print_result(arguments.json, document, f"Population {name} is cancelled.")
    else:
        print_result(arguments.json, Run(api, name).cancel_document(), f"Run {name} is cancelled.")


def _is_population(api: Api, name: str) -> bool:
    """If the name is neither a run nor a population, the error is that there is no such run."""
    try:
        Run(api, name).status_document()
    except NotFound:
        with suppress(NotFound, Unavailable):
            api.get(populations.population_path(name))
            return True
        raise
    return False
