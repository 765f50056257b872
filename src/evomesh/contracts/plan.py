"""A run's plan: the derived settings, and the reasons for them in words."""

from typing import Any

from pydantic import BaseModel


class PlanLine(BaseModel):
    topic: str
    choice: str
    reason: str


class Plan(BaseModel):
    settings: dict[str, Any]  # only those that the request left out
    max_new_tokens: int
    lines: list[PlanLine]  # the last is about the time
    seconds: float | None  # None where it can't be estimated
