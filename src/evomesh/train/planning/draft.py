"""A plan in the making."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from evomesh.contracts.plan import PlanLine
from evomesh.core.run_config import DERIVED, WITHOUT_GRADIENTS, RunConfig
from evomesh.core.validation import validate
from evomesh.model.profile import ModelProfile
from evomesh.train.planning.profiles import TaskProfile

SET_BY_USER = "As you set it."


@dataclass
class Draft:
    """What is known, and what the rules have added so far."""

    requested: RunConfig
    given: Collection[str]  # the settings that the user set
    tasks: TaskProfile
    model: ModelProfile | None
    derived: dict[str, object] = field(default_factory=dict)
    lines: list[PlanLine] = field(default_factory=list)

    @property
    def left_out(self) -> set[str]:
        """The settings that are the planner's to derive."""
        return set(DERIVED).difference(self.given)

    @property
    def config(self) -> RunConfig:
        """The run config with all that is derived so far."""
        return validate(RunConfig, self.derived | self.requested.model_dump(exclude=self.left_out))

    @property
    def uses_outside_model(self) -> bool:
        return self.model is None and self.config.algorithm in WITHOUT_GRADIENTS

    def user_value(self, name: str, default: object = None) -> Any:
        return getattr(self.requested, name) if name in self.given else default

    def derive(self, name: str, value: object) -> Any:
        """Propose a value for a setting. Returns the value that holds, which is the user's if there is one."""
        self.derived[name] = value
        return self.user_value(name, default=value)

    def add_line(self, topic: str, choice: str, reason: str) -> None:
        self.lines.append(PlanLine(topic=topic, choice=choice, reason=reason))

    def reason_for(self, name: str, reason_if_derived: str) -> str:
        return SET_BY_USER if name in self.given else reason_if_derived
