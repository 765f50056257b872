"""The reply of /internal/dashboard/mesh, which the dashboard and `evomesh doctor` read."""

from typing import Literal

from pydantic import BaseModel, Field

from evomesh.contracts.runs import RunSummary
from evomesh.contracts.service import Health


def _is_none(value: object) -> bool:
    return value is None


class ServiceDown(BaseModel):
    """Stands for the health of a service that does not answer."""

    service: str
    status: Literal["down"]
    reason: str


class WorkerInfo(BaseModel):
    name: str
    device: str | None
    run_id: str | None = Field(default=None, exclude_if=_is_none)  # left out for an idle worker


class MeshOverview(BaseModel):
    version: str
    services: list[Health | ServiceDown]
    runners: int
    # These are left out while the coordinator has no database.
    counts: dict[str, int] | None = Field(default=None, exclude_if=_is_none)  # of runs, by status
    queue: list[RunSummary] | None = Field(default=None, exclude_if=_is_none)
    workers: list[WorkerInfo] | None = Field(default=None, exclude_if=_is_none)
