"""The operator's map from names to servers."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from evomesh.core.env_dialects import Ranges
from evomesh.core.env_protocols import PROTOCOL_OF_DIALECT
from evomesh.core.errors import Invalid
from evomesh.core.names import Name
from evomesh.core.tasks import MAX_TASKS

PMOVES = "pmoves-hirag"
_KNOWN = tuple(PROTOCOL_OF_DIALECT)


def _check_url(url: str) -> str:
    url = url.strip().rstrip("/")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname or parts.port == 0 or parts.query:
        raise ValueError("must be an address such as http://127.0.0.1:36001")
    return url


def _check_range(ends: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= ends[0] <= ends[1] < ends[0] + MAX_TASKS:
        raise ValueError(f"must be the first and the last task's number, for up to {MAX_TASKS:,} tasks")
    return ends


def _check_dialect(name: str) -> str:
    if name not in _KNOWN:
        raise ValueError(f"must be one of {', '.join(_KNOWN)}")
    return name


def _by_split(given: Any) -> Any:
    return {"all": given} if isinstance(given, list) else given


ServerUrl = Annotated[str, AfterValidator(_check_url)]
_TaskRanges = Annotated[
    dict[Literal["all", "train", "validation", "test"], Annotated[tuple[int, int], AfterValidator(_check_range)]],
    BeforeValidator(_by_split),
]


class EnvServer(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    url: ServerUrl = Field(default="", repr=False)  # it may hold a password
    dialect: Annotated[str, AfterValidator(_check_dialect)] = ""
    tasks: _TaskRanges = {}
    concurrency: int | None = Field(default=None, ge=1, le=1024)
    instructions: str | None = None
    max_new_tokens: int | None = Field(default=None, ge=1, le=32_768)
    success_at: float | None = None
    reward_weights: dict[Name, float] = {}  # of further parts, which a step's reply gives by name

    @property
    def ranges(self) -> Ranges:
        return {split: range(first, last + 1) for split, (first, last) in self.tasks.items()}

    @property
    def place(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def describe(self) -> str:
        return f"{self.dialect}, at {self.place}"


def _long_form(given: Any) -> Any:
    return {"url": given} if isinstance(given, str) else given


EnvServers = dict[Name, Annotated[EnvServer, BeforeValidator(_long_form)]]


def with_pmoves(servers: Mapping[str, EnvServer], pmoves_url: str | None) -> dict[str, EnvServer]:
    """Every server, with its URL and dialect filled in."""
    if pmoves_url:
        servers = {PMOVES: EnvServer(), **servers}
    resolved = {}
    for name, server in servers.items():
        url = server.url or (pmoves_url if name == PMOVES else None)
        if not url:
            raise Invalid(f"EVOMESH_ENV_SERVERS: {name} needs a `url`.")
        dialect = server.dialect or _implied_dialect(name, url)
        if not dialect:
            raise Invalid(
                f"EVOMESH_ENV_SERVERS: say what {name} speaks, as in "
                f'{{"{name}": {{"url": "…", "dialect": "openenv"}}}}. The dialects are: {", ".join(_KNOWN)}.'
            )
        if url.startswith("ws") and dialect != "openenv":
            raise Invalid(f"EVOMESH_ENV_SERVERS: {name} speaks {dialect}, so its `url` must start with http.")
        resolved[name] = server.model_copy(update={"url": url, "dialect": dialect})
    return resolved


def _implied_dialect(name: str, url: str) -> str | None:
    if url.startswith("ws"):
        return "openenv"
    if name == PMOVES:
        return "textcraft"
    return next((word for word in re.split("[-_.]", name.lower()) if word in _KNOWN), None)
