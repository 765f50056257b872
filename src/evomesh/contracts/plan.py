"""A run's plan: the derived settings, and the reasons for them in words."""

from typing import Any

from pydantic import BaseModel


class PlanLine(BaseModel):
    topic: str
    choice: str
    reason: str


class Plan(BaseModel):
    settings: dict[str, Any]  # values for the fields of `RunConfig` that the request left out
    max_new_tokens: int
    lines: list[PlanLine]  # the last line estimates the time
    seconds: float | None  # None if the time can't be estimated
