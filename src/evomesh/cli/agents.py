"""`watch`, `champions` and `decisions`: the agents that the controller looks after."""

from argparse import ArgumentParser, Namespace
from typing import Any

from evomesh.cli.arguments import Commands, add_command, add_fields, count, given
from evomesh.cli.client import Client
from evomesh.cli.output import moment, print_json, print_result, print_table, say, score
from evomesh.contracts.events.evolution import DECIDED
from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig, read_by_rl
from evomesh.core.settings import Settings, command_name

TRAINING_FLAGS = tuple(name for name in RunConfig.model_fields if name not in DECIDED and read_by_rl(name))


def register(commands: Commands) -> None:
    parser = _for_an_agent(add_command(commands, "watch", watch), "without one, the agents are listed")
    parser.add_argument("--every", type=float, metavar="SECONDS", help="between two tests; default: 3600")
    parser.add_argument("--target", type=float, metavar="N", help="leave it alone while it is flat at this fitness")
    parser.add_argument("--stop", action="store_true", help="test it no more; reports still count")
    parser.add_argument("--remove", action="store_true", help="forget the agent, with its fitness and its champions")
    add_fields(parser.add_argument_group("settings for its runs"), RunConfig, TRAINING_FLAGS)

    parser = _for_an_agent(add_command(commands, "champions", champions), "default: all")
    parser.add_argument("--rollback", action="store_true", help="go back to the champion before")
    parser.add_argument("--to-base", action="store_true", help="with --rollback: even if there is none")

    _for_an_agent(add_command(commands, "decisions", decisions), "default: all")


def watch(arguments: Namespace, settings: Settings) -> None:
    """have an agent's champion tested at intervals, and retrained when it stalls"""
    client, training = Client(settings), given(arguments, TRAINING_FLAGS)
    own = given(arguments, ("every", "target")) | ({"training": training} if training else {})
    if arguments.environment is None:
        if own or arguments.stop or arguments.remove:
            raise Invalid("Name the environment to watch.")
        return _list(arguments, client.get("/agentgym/agents", **given(arguments, ("base_model", "limit"))))
    if own and (arguments.stop or arguments.remove):
        raise Invalid("--stop and --remove take no settings.")
    agent = given(arguments, ("environment", "base_model"))
    if arguments.remove:
        removed = client.post("/agentgym/agents/remove", agent)
        return print_result(arguments.json, removed, f"{removed['environment']} is removed.")
    found = (
        client.post("/agentgym/agents/unwatch", agent)
        if arguments.stop
        else client.post("/agentgym/agents/watch", agent | own)
    )
    if arguments.json:
        return print_json(found)
    if arguments.stop:
        return print(f"{found['environment']} is watched no more.")
    return print(f"{found['environment']} is tested every {found['every']:g} s. See `{command_name()} decisions`.")


def champions(arguments: Namespace, settings: Settings) -> None:
    """list the champions, the newest first, or roll one back"""
    client, agent = Client(settings), given(arguments, ("environment", "base_model"))
    if arguments.to_base and not arguments.rollback:
        raise Invalid("--to-base goes with --rollback.")
    if arguments.rollback:
        found = client.post("/agentgym/champions/rollback", agent | {"to_base": arguments.to_base})
        return print_result(arguments.json, found, f"The champion is now {found['champion'] or 'the base model'}.")
    listing = client.get("/agentgym/champions", limit=arguments.limit, **agent)
    if arguments.json:
        return print_json(listing)
    for one in client.get("/agentgym/agents", limit=500, **agent)["agents"]:
        if not one["repository_is_current"]:
            say(f"The repository of {one['environment']} has not moved yet. {one['repository_problem'] or ''}")
    if not listing["champions"]:
        return say(f"There is no champion yet. Try `{command_name()} watch fetch` or `{command_name()} evolve fetch`.")
    header = "ENVIRONMENT", "BASE MODEL", "RUN", "STATUS", "METRIC", "RIVAL", "SCORE", "PROMOTED (UTC)", "REPOSITORY"
    return print_table([header, *map(_champion_cells, listing["champions"])])


def decisions(arguments: Namespace, settings: Settings) -> None:
    """list what the controller has decided and why, the newest first"""
    listing = Client(settings).get("/agentgym/decisions", **given(arguments, ("environment", "base_model", "limit")))
    if arguments.json:
        return print_json(listing)
    if not listing["decisions"]:
        return say(f"Nothing has been decided yet. Report fitness, or try `{command_name()} watch fetch`.")
    names = "environment", "action", "reason", "run_id", "explanation"
    rows = ([moment(one["decided_at"]), *(one[name] for name in names)] for one in listing["decisions"])
    return print_table([("TIME (UTC)", "ENVIRONMENT", "ACTION", "REASON", "RUN", "WHY"), *rows])


def _for_an_agent(parser: ArgumentParser, without: str) -> ArgumentParser:
    parser.add_argument("environment", nargs="?", help=without)
    parser.add_argument("--base-model", metavar="NAME", help="an agent is an environment and a base model")
    parser.add_argument("--limit", type=count, metavar="N", help="of a list; default: 50")
    return parser


def _list(arguments: Namespace, listing: dict[str, Any]) -> None:
    if arguments.json:
        return print_json(listing)
    if not listing["agents"]:
        return say(f"There is no agent yet. Try `{command_name()} watch fetch`.")
    names = "environment", "base_model", "every", "fitness", "champion", "in_flight"
    header = "ENVIRONMENT", "BASE MODEL", "EVERY (S)", "FITNESS", "CHAMPION", "IN FLIGHT"
    rows = (
        [f"{one[name]:.4g}" if isinstance(one[name], float) else one[name] for name in names]
        for one in listing["agents"]
    )
    return print_table([header, *rows])


def _champion_cells(one: dict[str, Any]) -> list[object]:
    metric = one["gate"]["metric"]
    where = (one["repository"] or {}).get("model_url") or one["repository_problem"]
    return [
        *(one[name] for name in ("environment", "base_model", "run_id", "status")),
        metric,
        *(score(metric, one["gate"][name]) for name in ("baseline", "trained")),
        moment(one["promoted_at"]),
        where or ("being written" if one["status"] == "champion" else None),
    ]
