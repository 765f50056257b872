"""The routes for datasets and publications. The publisher does the work."""

import asyncio
import time
from datetime import datetime
from typing import Annotated
from uuid import UUID, uuid4

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, Field
from sqlalchemy import exists, select

from evomesh.contracts.publications import (
    GET_JOB,
    PUBLISH_DATASET,
    JobRef,
    JobState,
    PublishDataset,
    PublishedDataset,
    TrajectoryQuery,
)
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.validation import validate
from evomesh.infra.messaging.bus import Bus
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.bodies import json_value
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.tables import PublicationRow, publications

_MAX_WAIT_SECONDS = 600


class DatasetSummary(BaseModel):
    dataset_id: str | None
    repo_url: str | None
    trajectory_count: int | None
    number: int = Field(description="Pass it as `before` to list older datasets.")
    created_at: datetime


class DatasetList(BaseModel):
    datasets: list[DatasetSummary]
    count: int


def router(bus: Bus, database: Database) -> APIRouter:
    routes = APIRouter(prefix="/agentgym")

    @routes.get("/publications/{job}")
    async def publication(job: UUID) -> JobState:
        """What became of the `publish.requested` with this id."""
        return await call_method(bus, GET_JOB, JobRef(job=job))

    @routes.post("/dataset/publish", response_model_exclude_unset=True)
    async def publish_dataset(
        ids: Annotated[object, Depends(json_value)],
        dataset_name: str,
        session_id: str = "",
        run_id: str = "",
        private: bool | None = None,
    ) -> PublishedDataset:
        """The body is an array of trajectory ids. With no ids, session or run, it takes all that are unpublished."""
        if not ids and (session_id or run_id):
            ids = None
        query = validate(TrajectoryQuery, {"ids": ids, "session_id": session_id or None, "run_id": run_id or None})
        job = uuid4()
        request = PublishDataset(job=job, name=dataset_name, private=private, query=query)
        await call_method(bus, PUBLISH_DATASET, request)
        state = await _wait_for_job(bus, job)
        if state.event is None:
            raise Invalid(state.reason)
        return PublishedDataset.model_validate(state.event)

    @routes.get("/datasets")
    async def datasets(
        limit: Annotated[int, Query(ge=1, le=1000)] = 100, before: Annotated[int, Query(ge=0, lt=2**63)] = 2**63 - 1
    ) -> DatasetList:
        """The newest first, each as it was last published."""
        later = publications.alias()
        is_replaced = exists().where(
            later.c.repo_url == publications.c.repo_url, later.c.number > publications.c.number
        )
        query = (
            select(publications.c.number, publications.c.facts, publications.c.created_at)
            .where(publications.c.number < before, publications.c.repo_url.is_not(None), ~is_replaced)
            .order_by(publications.c.number.desc())
            .limit(limit)
        )
        rows = await database.run(lambda sql: all_rows(sql, PublicationRow, query))
        summaries = [
            DatasetSummary.model_validate(row.facts | {"number": row.number, "created_at": row.created_at})
            for row in rows
        ]
        return DatasetList(datasets=summaries, count=len(summaries))

    return routes


async def _wait_for_job(bus: Bus, job: UUID) -> JobState:
    """Poll until the job has ended. If it meets an outage or takes too long, it goes on without the caller."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while True:
        state = await call_method(bus, GET_JOB, JobRef(job=job))
        if state.status != "pending":
            return state
        if state.reason or time.monotonic() > deadline:
            reason = state.reason or "It takes long."
            raise Unavailable(f"{reason} The publisher goes on with it: see /agentgym/publications/{job}.")
        await asyncio.sleep(0.2)
