"""The operator's map from names to servers."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from evomesh.core.env_dialects import DIALECTS, Ranges
from evomesh.core.errors import Invalid
from evomesh.core.names import Name
from evomesh.core.tasks import MAX_TASKS

PMOVES = "pmoves-hirag"
_KNOWN = (*DIALECTS, "openenv")


def _url(url: str) -> str:
    parts = urlsplit(url := url.strip().rstrip("/"))
    if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname or parts.port == 0 or parts.query:
        raise ValueError("must be an address such as http://127.0.0.1:36001")
    return url


def _span(ends: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= ends[0] <= ends[1] < ends[0] + MAX_TASKS:
        raise ValueError(f"must be the first and the last task's number, for up to {MAX_TASKS:,} tasks")
    return ends


def _dialect(name: str) -> str:
    if name not in _KNOWN:
        raise ValueError(f"must be one of {', '.join(_KNOWN)}")
    return name


def _by_split(given: Any) -> Any:
    return {"all": given} if isinstance(given, list) else given


ServerUrl = Annotated[str, AfterValidator(_url)]
_Spans = Annotated[
    dict[Literal["all", "train", "validation", "test"], Annotated[tuple[int, int], AfterValidator(_span)]],
    BeforeValidator(_by_split),
]


class EnvServer(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    url: ServerUrl = Field(default="", repr=False)  # it may hold a password
    dialect: Annotated[str, AfterValidator(_dialect)] = ""
    tasks: _Spans = {}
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
    """Every server, with its address and dialect settled."""
    settled = {}
    for name, server in {**({PMOVES: EnvServer()} if pmoves_url else {}), **servers}.items():
        if not (url := server.url or (pmoves_url if name == PMOVES else None)):
            raise Invalid(f"EVOMESH_ENV_SERVERS: {name} needs a `url`.")
        named = (word for word in re.split("[-_.]", name.lower()) if word in _KNOWN)
        guess = "openenv" if url.startswith("ws") else "textcraft" if name == PMOVES else next(named, None)
        if not (dialect := server.dialect or guess):
            raise Invalid(
                f"EVOMESH_ENV_SERVERS: say what {name} speaks, as in "
                f'{{"{name}": {{"url": "…", "dialect": "openenv"}}}}. The dialects are: {", ".join(_KNOWN)}.'
            )
        if url.startswith("ws") and dialect != "openenv":
            raise Invalid(f"EVOMESH_ENV_SERVERS: {name} speaks {dialect}, so its `url` must start with http.")
        settled[name] = server.model_copy(update={"url": url, "dialect": dialect})
    return settled
