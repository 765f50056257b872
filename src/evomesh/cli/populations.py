"""`evolve`, and following a population to its end."""

import time
from argparse import Namespace
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from evomesh.cli.agents import TRAINING_FLAGS
from evomesh.cli.arguments import Commands, add_command, add_fields, count, given
from evomesh.cli.client import Client
from evomesh.cli.follow import follow, publication_rows, succeeded
from evomesh.cli.output import change, moment, print_json, print_result, print_table, say, score
from evomesh.contracts.events.evolution import EvolutionRequested
from evomesh.contracts.runs import FINAL_STATES
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import METRICS
from evomesh.core.settings import Settings, command_name

_OWN = tuple(name for name in EvolutionRequested.model_fields if name not in ("environment", "training"))
_SHARED = tuple(name for name in TRAINING_FLAGS if name not in (*_OWN, "steps", "epochs", "early_stopping"))


def register(commands: Commands) -> None:
    parser = add_command(commands, "evolve", evolve)
    parser.add_argument("environment", nargs="?", help="one that `envs` lists; without one, the populations are listed")
    parser.add_argument("--limit", type=count, metavar="N", help="of that list; default: 50")
    parser.add_argument("--detach", action="store_true", help="print the population's id, and don't wait")
    add_fields(parser, EvolutionRequested, _OWN)
    add_fields(
        parser.add_argument_group("settings for all members; one that is given does not evolve"), RunConfig, _SHARED
    )


def evolve(arguments: Namespace, settings: Settings) -> int:
    """train a population whose settings evolve, then test and publish its winner"""
    client = Client(settings)
    request = given(arguments, ("environment", *_OWN)) | {"training": given(arguments, _SHARED)}
    if arguments.environment is None:
        if given(arguments, (*_OWN, *_SHARED)) or arguments.detach:
            raise Invalid("Name the environment to evolve in.")
        _list(client.get("/agentgym/populations", limit=arguments.limit), as_json=arguments.json)
        return 0
    accepted = client.post("/agentgym/populations", request)
    name = accepted["population_id"]
    if arguments.detach:
        print_result(arguments.json, accepted, name)
        return 0
    say(f"Population {name} is accepted. Watch it at {client.page('populations', name)}")
    return show(client, name, wait=True, as_json=arguments.json)


def _list(listing: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        return print_json(listing)
    if not listing["populations"]:
        return say(f"There is no population yet. Try `{command_name()} evolve fetch`.")
    names = "population_id", "status", "environment", "generation"
    rows = (
        [*(one[name] for name in names), _fitness(one, one["best_fitness"]), moment(one["created_at"])]
        for one in listing["populations"]
    )
    return print_table([("POPULATION", "STATUS", "ENVIRONMENT", "GENERATION", "BEST", "CREATED (UTC)"), *rows])


def path_of(population_id: str) -> str:
    return f"/agentgym/populations/{quote(population_id, safe='')}"


def show(client: Client, population_id: str, *, wait: bool, as_json: bool) -> int:
    population, shown, winner = client.get(path_of(population_id)), "", None
    try:
        while wait and population["status"] not in FINAL_STATES:
            if (line := _activity(population)) != shown:
                say(shown := line)
            time.sleep(0.5)
            with suppress(Unavailable):
                population = client.get(path_of(population_id))
        if population["status"] == "completed":
            winner = follow(client, population["final_run"]) if wait else client.status(population["final_run"])
    except KeyboardInterrupt:
        name = command_name()
        say(f"It goes on. See `{name} show {population_id} --follow` or `{name} cancel {population_id}`.")
        raise
    published = ((winner or {}).get("publication") or {}).get("event")
    print_json(population | {"published": published}) if as_json else _print(population, published)
    return int(wait and not (winner and succeeded(winner)))


def _fitness(population: dict[str, Any], fitness: float | None) -> str:
    return score("success_rate" if population["metric"] == "success_rate" else "mean_reward", fitness)


def _activity(population: dict[str, Any]) -> str:
    if population["status"] == "pending":
        return "waiting for the agent's run in flight"
    if population["final_run"]:
        return f"testing the winner, {population['best_run']}"
    done = sum(member["status"] != "running" for member in population["members"])
    place = f"generation {population['generation']} of at most {population['config']['generations']}"
    best = _fitness(population, population["best_fitness"])
    return f"{place}: {done} of {len(population['members'])} members done, best so far {best}"


def _print(population: dict[str, Any], published: dict[str, Any] | None) -> None:
    result = population["result"] or {}
    tested = result.get("training_run_id")
    rows = [
        ("Population", population["population_id"]),
        ("Status", f"{population['status']}. {population['reason'] or ''}"),
        ("Environment", population["environment"]),
        ("Generation", population["generation"]),
        (
            "Best",
            population["best_run"]
            and f"{population['best_run']}, {_fitness(population, population['best_fitness'])} on validation",
        ),
        ("Metric", METRICS[population["metric"]].title.lower()),
        ("Test", tested and change(population["metric"], result["baseline_score"], result["score"])),
        ("Champion", tested and (tested if result["promoted"] else "unchanged")),
        *(publication_rows(published) if published else ()),
    ]
    print_table(row for row in rows if row[1])
    if members := population["members"]:
        names = list(members[0]["genes"])
        cells = (
            [
                one["run_id"],
                one["status"],
                _fitness(population, one["fitness"]),
                *(f"{one['genes'][name]:.3g}" for name in names),
            ]
            for one in members
        )
        print()
        print_table([["MEMBER", "STATUS", "FITNESS", *names], *cells])
