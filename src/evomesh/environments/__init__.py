"""The environments that a request can name."""

from collections.abc import Callable, Collection, Mapping

from evomesh.environments.base import Environment
from evomesh.environments.fetch import Fetch
from evomesh.errors import Invalid, NotFound

_INSTALLED: Mapping[str, Callable[[], Environment]] = {"fetch": Fetch}


def load_environment(name: str, reward_parts: Collection[str] = ()) -> Environment:
    if name not in _INSTALLED:
        raise NotFound(f"There is no environment named {name!r}. Name one of: {', '.join(_INSTALLED)}.")
    environment = _INSTALLED[name]()
    if unknown := sorted(set(reward_parts) - environment.reward_weights.keys()):
        known = ", ".join(environment.reward_weights)
        raise Invalid(f"reward_weights: {name} has no reward part {unknown[0]!r}. Its parts are: {known}.")
    return environment
