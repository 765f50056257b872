"""The reply of /internal/dashboard/mesh, which the dashboard and `evomesh doctor` read."""

from typing import Literal

from pydantic import BaseModel

from evomesh.contracts.omitted import OmittedIfNone
from evomesh.contracts.runs import RunSummary
from evomesh.contracts.service import Health


class ServiceDown(BaseModel):
    """Stands for the health of a service that does not answer."""

    service: str
    status: Literal["down"]
    reason: str


class WorkerInfo(BaseModel):
    name: str
    device: str | None
    run_id: OmittedIfNone[str] = None  # left out for an idle worker


class MeshOverview(BaseModel):
    version: str
    services: list[Health | ServiceDown]
    runners: int
    # These are left out while the coordinator has no database.
    counts: OmittedIfNone[dict[str, int]] = None  # of runs, by status
    queue: OmittedIfNone[list[RunSummary]] = None
    workers: OmittedIfNone[list[WorkerInfo]] = None
