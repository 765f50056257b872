"""What the controller is asked about agents and populations."""

from typing import Any, Self

from pydantic import Field, model_validator

from evomesh.contracts.events.evolution import check_training
from evomesh.core.names import EnvironmentName, ModelName, PopulationId
from evomesh.core.validation import StrictModel


class AgentRef(StrictModel):
    environment: EnvironmentName
    base_model: ModelName | None = Field(default=None, description="By default, what suits the worker.")


class WatchRequest(AgentRef):
    every: float = Field(default=3600, ge=0.1, le=10**8, description="Seconds between two tests of the champion.")
    target: float | None = Field(default=None, description="Leave it alone while it is flat at this fitness or more.")
    training: dict[str, Any] = Field(default={}, description="Settings of `train.requested` for its runs.")

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        check_training(self.training)
        return self


class RollbackRequest(AgentRef):
    to_base: bool = Field(default=False, description="Allow it even if no champion is left.")


class AgentsQuery(StrictModel):
    environment: EnvironmentName | None = None
    base_model: ModelName | None = None
    limit: int = Field(default=50, ge=1, le=500)
    before: int | None = Field(default=None, ge=0, lt=2**63)  # the number of the last row of the page before


class PopulationRef(StrictModel):
    population_id: PopulationId


class LineagePage(PopulationRef):
    skip: int = Field(ge=0, lt=2**31)
