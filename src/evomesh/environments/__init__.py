"""The environments that a request can name."""

from collections.abc import Callable, Mapping

from evomesh.environments.base import Environment
from evomesh.environments.fetch import Fetch
from evomesh.errors import NotFound

_INSTALLED: Mapping[str, Callable[[], Environment]] = {"fetch": Fetch}


def load_environment(name: str) -> Environment:
    if name not in _INSTALLED:
        raise NotFound(f"There is no environment named {name!r}. Name one of: {', '.join(_INSTALLED)}.")
    return _INSTALLED[name]()
