"""The routes for datasets and publications. The publisher does the work."""

import asyncio
import time
from typing import TYPE_CHECKING, Annotated, Any
from uuid import UUID, uuid4

from fastapi import APIRouter, Depends
from fastapi import Query as InQuery
from sqlalchemy import exists, select

from evomesh.contracts.events.topics import PUBLISHER
from evomesh.contracts.publications import JobRef, JobState, PublishDataset, TrajectoryQuery
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.validation import validate
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.bodies import json_value
from rl_coordinator.tables import publications

if TYPE_CHECKING:
    from rl_coordinator.service import Coordinator

_WAIT_SECONDS = 600


def router(coordinator: "Coordinator") -> APIRouter:
    routes = APIRouter(prefix="/agentgym")

    @routes.get("/publications/{job}")
    async def publication(job: UUID) -> JobState:
        """What became of the `publish.requested` with this id."""
        return JobState.model_validate(await call(coordinator.bus, PUBLISHER, "job", JobRef(job=job)))

    @routes.post("/dataset/publish")
    async def publish_dataset(
        ids: Annotated[Any, Depends(json_value)],
        dataset_name: str,
        session_id: str = "",
        run_id: str = "",
        private: bool | None = None,
    ) -> Any:
        """The body is an array of trajectory ids. With no ids, session or run, it takes all that are unpublished."""
        named = session_id or run_id
        query = {"ids": (ids or None) if named else ids, "session_id": session_id or None, "run_id": run_id or None}
        order = PublishDataset(job=uuid4(), name=dataset_name, private=private, query=validate(TrajectoryQuery, query))
        await call(coordinator.bus, PUBLISHER, "dataset", order)
        deadline = time.monotonic() + _WAIT_SECONDS
        while (state := await publication(order.job)).status == "pending":
            if state.reason or time.monotonic() > deadline:
                where = f"/agentgym/publications/{order.job}"
                raise Unavailable(f"{state.reason or 'It takes long.'} The publisher goes on with it: see {where}.")
            await asyncio.sleep(0.2)
        if state.event is None:
            raise Invalid(state.reason)
        return state.event

    @routes.get("/datasets")
    async def datasets(
        limit: Annotated[int, InQuery(ge=1, le=1000)] = 100, before: Annotated[int, InQuery(ge=0, lt=2**63)] = 2**63 - 1
    ) -> Any:
        """The newest first, each as it was last published."""
        one, later = publications.c, publications.alias().c
        replaced = exists().where(later.repo_url == one.repo_url, later.number > one.number)
        query = select(one.number, one.facts, one.created_at).order_by(one.number.desc()).limit(limit)
        query = query.where(one.number < before, one.repo_url.is_not(None), ~replaced)
        rows = [
            {key: facts[key] for key in ("dataset_id", "repo_url", "trajectory_count")}
            | {"number": number, "created_at": created_at}
            for number, facts, created_at in await coordinator.database.run(lambda sql: sql.execute(query).all())
        ]
        return {"datasets": rows, "count": len(rows)}

    return routes
