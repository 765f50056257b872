"""Finding the run that a name stands for."""

from evomesh.contracts.controller import AgentList
from evomesh.core.errors import Invalid, NotFound, Unavailable
from evomesh.core.names import is_name
from evomesh.core.text import shorten
from evomesh.sdk.api import Api, parse_reply, path_segment


def run_named(api: Api, name: str) -> str:
    """The run with that id, or else the champion in the environment with that name."""
    try:
        api.get(f"/agentgym/train/status/{path_segment(name)}")
    except NotFound:
        return _champion(api, name)
    return name


def _champion(api: Api, environment: str) -> str:
    unknown = f"There is no run {shorten(environment, 100)!r}, and no champion in an environment of that name."
    if not is_name(environment):
        raise NotFound(unknown)
    try:
        agents = parse_reply(AgentList, api.get("/agentgym/agents", environment=environment, limit=500)).agents
    except Unavailable as error:
        raise NotFound(f"{unknown} {error}") from error
    run_ids = [agent.champion for agent in agents if agent.champion]
    if not run_ids:
        raise NotFound(unknown)
    if len(run_ids) > 1:
        raise Invalid(f"{environment} has a champion for each of several base models. Name one: {', '.join(run_ids)}.")
    return run_ids[0]
