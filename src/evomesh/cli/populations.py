"""`evolve`, and showing or following a population."""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evomesh.cli.agents import TRAINING_FLAGS
from evomesh.cli.arguments import Commands, add_command, add_fields, count, given, list_first
from evomesh.cli.config_file import add_config_flag, apply_config, as_yaml
from evomesh.cli.output import (
    format_change,
    format_time,
    hint_on_interrupt,
    print_fields,
    print_json,
    print_list,
    print_result,
    print_table,
)
from evomesh.cli.own_agent import OwnAgent
from evomesh.cli.run_request import Source, add_source_flags, load_source, print_source
from evomesh.cli.summary import published_fields
from evomesh.cli.task_files import refuse_stray_flags
from evomesh.contracts.controller import PopulationDetail, PopulationInfo, PopulationList
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.contracts.events.payloads import ModelPublished
from evomesh.contracts.runs import FINAL_STATES, RunStatus
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import METRICS
from evomesh.core.settings import Settings, command_name
from evomesh.core.validation import validate
from evomesh.sdk.api import Api, Json, parse_reply, path_segment
from evomesh.sdk.output import StatusLine, format_score, say
from evomesh.sdk.progress import succeeded
from evomesh.sdk.run import Run

_POPULATION_FLAGS = tuple(name for name in EvolutionRequested.model_fields if name not in ("environment", "training"))
_RUN_LENGTH = ("steps", "epochs", "stages", "early_stopping")  # the population decides how long a member trains
_MEMBER_FLAGS = (*(name for name in TRAINING_FLAGS if name not in _POPULATION_FLAGS + _RUN_LENGTH), "beta")
_POLL_SECONDS = 0.5


def register(commands: Commands) -> None:
    parser = add_command(commands, "evolve", evolve)
    parser.add_argument("environment", nargs="?", help="one that `envs` lists; without one, the populations are listed")
    add_source_flags(parser)
    parser.add_argument("--limit", type=count, metavar="N", help="the most rows in that list; default: 50")
    parser.add_argument("--detach", action="store_true", help="print the population's id, and don't wait")
    parser.add_argument(
        "--save-schedule", type=Path, metavar="FILE", help="write the winner's settings for `train --config`"
    )
    add_config_flag(parser)
    add_fields(parser, EvolutionRequested, _POPULATION_FLAGS)
    members = parser.add_argument_group("settings for all members; one that is given does not evolve")
    add_fields(members, RunConfig, _MEMBER_FLAGS)
    usual = "tasks test_file agent budget base_model method save_schedule config detach json"
    list_first(parser, usual.split())


def evolve(arguments: Namespace, settings: Settings) -> int:
    """train a population whose settings evolve, then test and publish its winner"""
    apply_config(arguments)
    api = Api(settings)
    options = given(arguments, _POPULATION_FLAGS)
    training = given(arguments, _MEMBER_FLAGS)
    if not (arguments.environment or arguments.tasks or arguments.agent):
        if options or training or arguments.detach or arguments.save_schedule:
            raise Invalid("Name the environment to evolve in, or give --tasks FILE or --agent FILE.py:FUNCTION.")
        refuse_stray_flags(arguments)
        _list_populations(api, arguments)
        return 0
    if arguments.detach and arguments.save_schedule:
        raise Invalid(f"--save-schedule has to wait. After --detach, use `{command_name()} show ID --schedule`.")

    source = load_source(arguments, settings)
    if arguments.dry_run:
        if source is None:
            raise Invalid(f"--dry-run goes with --tasks or --agent. `{command_name()} train --dry-run` shows the plan.")
        print_source(source)
        return 0
    request = {"environment": source.name if source else arguments.environment, **options, "training": training}
    if source:  # so that an upload replaces no stored tasks for a request that would be refused
        validate(EvolutionRequested, request)
    with _prepared(source, api):
        document = api.post("/agentgym/populations", request)
        population_id = parse_reply(PopulationInfo, document).population_id
        if arguments.detach:
            print_result(arguments.json, document, population_id)
            return 0
        say(f"Population {population_id} is accepted. Watch it at {api.dashboard_url('populations', population_id)}")
        exit_status = show(api, population_id, wait=True, as_json=arguments.json)
    if arguments.save_schedule and exit_status == 0:
        _save_schedule(api, population_id, arguments.save_schedule)
    return exit_status


@contextmanager
def _prepared(source: Source | None, api: Api) -> Iterator[None]:
    if isinstance(source, OwnAgent):
        with source.running_in_background(api):
            yield
        return
    if source:
        source.tasks.splits()  # raises if there are too few tasks to split
        for note in source.notes_on(source.upload(api)):
            say(note)
    yield


def schedule_of(api: Api, population_id: str) -> str:
    schedule = parse_reply(PopulationDetail, api.get(population_path(population_id))).schedule
    if schedule is None:
        raise Invalid(f"Population {population_id} has no best member whose settings are known.")
    return as_yaml(schedule)


def _save_schedule(api: Api, population_id: str, path: Path) -> None:
    try:
        path.write_text(schedule_of(api, population_id), encoding="utf-8")
    except OSError as error:
        advice = f"`{command_name()} show {population_id} --schedule` prints it."
        raise Invalid(f"The schedule can't be written to {path}: {error.strerror}. {advice}") from error


def _list_populations(api: Api, arguments: Namespace) -> None:
    document = api.get("/agentgym/populations", limit=arguments.limit)
    if arguments.json:
        print_json(document)
        return
    rows = [
        {
            "POPULATION": population.population_id,
            "STATUS": population.status,
            "ENVIRONMENT": population.environment,
            "GENERATION": population.generation,
            "BEST": _format_fitness(population, population.best_fitness),
            "CREATED (UTC)": format_time(population.created_at),
        }
        for population in parse_reply(PopulationList, document).populations
    ]
    print_list(rows, if_empty=f"There is no population yet. Try `{command_name()} evolve fetch`.")


def population_path(population_id: str) -> str:
    return f"/agentgym/populations/{path_segment(population_id)}"


def show(api: Api, population_id: str, *, wait: bool, as_json: bool) -> int:
    """With `wait`, the exit status says whether the population ended in a published winner."""
    winner = None
    with hint_on_interrupt(population_id, "It goes on."):
        document = _follow_population(api, population_id) if wait else api.get(population_path(population_id))
        population = parse_reply(PopulationDetail, document)
        if population.status == "completed" and population.final_run:
            test = Run(api, population.final_run)
            status = test.follow() if wait else test.status_document()
            winner = parse_reply(RunStatus, status)

    published = winner.publication.event if winner and winner.publication else None
    if as_json:
        print_json(document | {"published": published.as_sent() if published else None})
    else:
        _print_population(population, published)
    if not wait:
        return 0
    return 0 if winner and succeeded(winner) else 1


def _follow_population(api: Api, population_id: str) -> Json:
    path = population_path(population_id)
    document = api.get(path)
    status = StatusLine()
    while True:
        population = parse_reply(PopulationDetail, document)
        if population.status in FINAL_STATES:
            return document
        status.say(_activity(population))
        time.sleep(_POLL_SECONDS)
        with suppress(Unavailable):
            document = api.get(path)


def _activity(population: PopulationDetail) -> str:
    if population.status == "pending":
        return "waiting for the agent's run in flight"
    if population.final_run:
        return f"testing the winner, {population.best_run}"
    generation = f"generation {population.generation} of at most {population.config.generations}"
    if population.config.budget:
        generation = f"generation {population.generation}, {_tokens(population)} tokens"
    done = sum(member.status != "running" for member in population.members)
    best = _format_fitness(population, population.best_fitness)
    return f"{generation}: {done} of {len(population.members)} members done, best so far {best}"


def _tokens(population: PopulationDetail) -> str:
    budget = f" of {population.config.budget:,}" if population.config.budget else ""
    return f"{population.tokens or 0:,}{budget}"


def _print_population(population: PopulationDetail, published: ModelPublished | None) -> None:
    fields: list[tuple[str, object]] = [
        ("Population", population.population_id),
        ("Status", f"{population.status}. {population.reason or ''}"),
        ("Environment", population.environment),
        ("Method", population.config.method),
        ("Generation", population.generation),
    ]
    if population.tokens:
        fields.append(("Tokens", _tokens(population)))
    if population.best_run:
        best_fitness = _format_fitness(population, population.best_fitness)
        fields.append(("Best", f"{population.best_run}, {best_fitness} on validation"))
    fields.append(("Metric", METRICS[population.metric].title.lower()))
    result = population.result
    if result and result.training_run_id:
        fields.append(("Test", format_change(population.metric, result.baseline_score, result.score)))
        fields.append(("Champion", result.training_run_id if result.promoted else "unchanged"))
    clear = [effect for effect in population.gene_effects if effect.is_clear]
    if clear:
        better = (f"a {'higher' if effect.correlation > 0 else 'lower'} {effect.gene}" for effect in clear)
        fields.append(("Did better with", ", ".join(better)))
    if published:
        fields.extend(published_fields(published))
    print_fields(fields)

    if population.members:
        genes = list(population.members[0].genes)
        rows = [["MEMBER", "STATUS", "FITNESS", *genes]]
        for member in population.members:
            values = [f"{member.genes[gene]:.3g}" for gene in genes]
            rows.append([member.run_id, member.status, _format_fitness(population, member.fitness), *values])
        print()
        print_table(rows)


def _format_fitness(population: PopulationInfo, fitness: float | None) -> str:
    """Any fitness but a success rate is printed as a plain number."""
    return format_score("success_rate" if population.metric == "success_rate" else "mean_reward", fitness)
