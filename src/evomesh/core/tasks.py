"""Tasks, splits, rewards, and the ways in which an episode can end."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import AfterValidator
from pydantic_core import to_json

from evomesh.core.names import Name

Action = str | dict[str, Any]  # a reply's text, or a call as `name` and `arguments`
Split = Literal["train", "validation", "test"]
Ending = Literal["done", "invalid_action", "unfinished", "horizon", "repeating", "context_full", "error", "timeout"]
# What caused an episode's error. An `unclear` error is blamed on the reply if it recurs while other episodes finish.
Cause = Literal["reply", "outage", "unclear"]

MAX_TASKS = 1_000_000
_MAX_RESOURCES_BYTES = 100_000  # a command gets them in one environment variable
SUCCESS = "task_success"
# In a trajectory's metadata: each distinct `response_format` or `tool_choice` that a reply was sampled under.
CONSTRAINTS = "constraints"
JUDGE = "judge"  # a reward part, and in a trajectory's metadata what the judge said
TEACHER = "teacher"  # in the metadata of a trajectory that the run's teacher played: its name
IMITATED = "imitated"  # beside it: whether the episode was good enough for that
ONLY_SUCCESS: Mapping[str, float] = MappingProxyType({SUCCESS: 1.0})


def is_unjudged(ending: str | None, metadata: Mapping[str, Any]) -> bool:
    """The scorer got no answer, the episode was cut short, or the agent failed when its turns or context ran out."""
    return ending in ("unfinished", "repeating") or bool(metadata.get("failed_at_limit"))


@dataclass(frozen=True)
class Task:
    id: str  # derived from the content, so that equal tasks have one id
    data: dict[str, Any]


def _check_size(resources: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(resources)) > _MAX_RESOURCES_BYTES:
        raise ValueError(f"must be at most {_MAX_RESOURCES_BYTES:,} bytes as JSON")
    return resources


Resources = Annotated[dict[Name, Any], AfterValidator(_check_size)]
