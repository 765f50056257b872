"""`watch`, `champions` and `decisions`: the agents that the controller monitors."""

from argparse import ArgumentParser, Namespace

from evomesh.cli.arguments import Commands, add_command, add_fields, count, given, list_first
from evomesh.cli.config_file import add_config_flag, apply_config
from evomesh.cli.output import Row, format_time, print_json, print_list, print_result
from evomesh.contracts.controller import AgentInfo, AgentList, ChampionInfo, ChampionList, DecisionList
from evomesh.contracts.events.evolution import DECIDED
from evomesh.core.errors import Invalid
from evomesh.core.run_config import READ_BY_RL, RunConfig
from evomesh.core.settings import Settings, command_name
from evomesh.sdk.api import Api, parse_reply
from evomesh.sdk.output import format_score, say

# The settings that a user may choose for the runs that the controller starts.
TRAINING_FLAGS = tuple(name for name in READ_BY_RL if name not in DECIDED)
_AGENT_FLAGS = ("environment", "base_model")


def register(commands: Commands) -> None:
    parser = add_command(commands, "watch", watch)
    _add_agent_flags(parser, environment_help="without one, the agents are listed")
    parser.add_argument("--every", type=float, metavar="SECONDS", help="between two tests; default: 3600")
    parser.add_argument("--target", type=float, metavar="N", help="don't retrain on a plateau at this fitness or more")
    parser.add_argument("--stop", action="store_true", help="stop testing the agent; fitness reports still count")
    parser.add_argument("--remove", action="store_true", help="forget the agent, with its fitness and its champions")
    add_config_flag(parser)
    add_fields(parser.add_argument_group("settings for its runs"), RunConfig, TRAINING_FLAGS)
    usual = "every target base_model stop remove steps learning_rate eval_tasks config json"
    list_first(parser, usual.split())

    parser = add_command(commands, "champions", champions)
    _add_agent_flags(parser, environment_help="default: all")
    parser.add_argument("--rollback", action="store_true", help="go back to the previous champion")
    parser.add_argument("--to-base", action="store_true", help="with --rollback: to the base model if there is none")
    parser.add_argument("--approve", action="store_true", help="promote the canary that waits for approval")
    parser.add_argument("--withdraw", action="store_true", help="end the canary, and keep the champion")

    parser = add_command(commands, "decisions", decisions)
    _add_agent_flags(parser, environment_help="default: all")


def _add_agent_flags(parser: ArgumentParser, environment_help: str) -> None:
    parser.add_argument("environment", nargs="?", help=environment_help)
    parser.add_argument("--base-model", metavar="NAME", help="an agent is an environment and a base model")
    parser.add_argument("--limit", type=count, metavar="N", help="the most rows in a list; default: 50")


def watch(arguments: Namespace, settings: Settings) -> None:
    """have an agent's champion tested at intervals, and retrained when it stalls"""
    apply_config(arguments)
    api = Api(settings)
    options = given(arguments, ("every", "target"))
    training = given(arguments, TRAINING_FLAGS)
    if training:
        options["training"] = training
    if arguments.environment is None:
        if options or arguments.stop or arguments.remove:
            raise Invalid("Name the environment to watch.")
        _list_agents(api, arguments)
        return
    if options and (arguments.stop or arguments.remove):
        raise Invalid("--stop and --remove take no settings.")

    agent = given(arguments, _AGENT_FLAGS)
    if arguments.remove:
        document = api.post("/agentgym/agents/remove", agent)
        outcome = "is removed."
    elif arguments.stop:
        document = api.post("/agentgym/agents/unwatch", agent)
        outcome = "is watched no more."
    else:
        document = api.post("/agentgym/agents/watch", agent | options)
        every = parse_reply(AgentInfo, document).every
        outcome = f"is tested every {every:g} s. See `{command_name()} decisions`."
    print_result(arguments.json, document, f"{parse_reply(AgentInfo, document).environment} {outcome}")


def _list_agents(api: Api, arguments: Namespace) -> None:
    document = api.get("/agentgym/agents", base_model=arguments.base_model, limit=arguments.limit)
    if arguments.json:
        print_json(document)
        return
    rows = [
        {
            "ENVIRONMENT": agent.environment,
            "BASE MODEL": agent.base_model,
            "EVERY (S)": None if agent.every is None else f"{agent.every:.4g}",
            "FITNESS": None if agent.fitness is None else f"{agent.fitness:.4g}",
            "CHAMPION": agent.champion,
            "IN FLIGHT": agent.in_flight,
        }
        for agent in parse_reply(AgentList, document).agents
    ]
    print_list(rows, if_empty=f"There is no agent yet. Try `{command_name()} watch fetch`.")


def champions(arguments: Namespace, settings: Settings) -> None:
    """list the champions, the newest first, roll one back, or decide on a canary"""
    api = Api(settings)
    agent = given(arguments, _AGENT_FLAGS)
    if arguments.to_base and not arguments.rollback:
        raise Invalid("--to-base goes with --rollback.")
    actions = [name for name in ("rollback", "approve", "withdraw") if getattr(arguments, name)]
    if len(actions) > 1:
        raise Invalid(f"--{actions[0]} and --{actions[1]} don't go together.")
    if actions:
        options = {"to_base": True} if arguments.to_base else {}
        document = api.post(f"/agentgym/champions/{actions[0]}", agent | options)
        champion = parse_reply(AgentInfo, document).champion
        print_result(arguments.json, document, f"The champion is now {champion or 'the base model'}.")
        return

    document = api.get("/agentgym/champions", limit=arguments.limit, **agent)
    if arguments.json:
        print_json(document)
        return
    for info in parse_reply(AgentList, api.get("/agentgym/agents", limit=500, **agent)).agents:
        if not info.repository_is_current:
            say(f"The repository of {info.environment} has not moved yet. {info.repository_problem or ''}")
    print_list(
        [_champion_row(champion) for champion in parse_reply(ChampionList, document).champions],
        if_empty=f"There is no champion yet. Try `{command_name()} watch fetch` or `{command_name()} evolve fetch`.",
    )


def _champion_row(champion: ChampionInfo) -> Row:
    repository = champion.repository.model_url if champion.repository else champion.repository_problem
    if not repository and champion.status == "champion":
        repository = "being written"
    gate = champion.gate
    return {
        "ENVIRONMENT": champion.environment,
        "BASE MODEL": champion.base_model,
        "RUN": champion.run_id,
        "STATUS": champion.status,
        "METRIC": gate.metric,
        "RIVAL": format_score(gate.metric, gate.baseline),
        "SCORE": format_score(gate.metric, gate.trained),
        "PROMOTED (UTC)": format_time(champion.promoted_at),
        "REPOSITORY": repository,
    }


def decisions(arguments: Namespace, settings: Settings) -> None:
    """list what the controller has decided and why, the newest first"""
    document = Api(settings).get("/agentgym/decisions", limit=arguments.limit, **given(arguments, _AGENT_FLAGS))
    if arguments.json:
        print_json(document)
        return
    rows = [
        {
            "TIME (UTC)": format_time(decision.decided_at),
            "ENVIRONMENT": decision.environment,
            "ACTION": decision.action,
            "REASON": decision.reason,
            "RUN": decision.run_id,
            "WHY": decision.explanation,
        }
        for decision in parse_reply(DecisionList, document).decisions
    ]
    print_list(rows, if_empty=f"Nothing has been decided yet. Report fitness, or try `{command_name()} watch fetch`.")
