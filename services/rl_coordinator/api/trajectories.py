"""The routes for trajectories: looking at them, bringing them in and taking them out."""

import asyncio
import gzip
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Annotated, Any
from uuid import UUID

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import Response, StreamingResponse
from pydantic_core import to_json
from sqlalchemy import func, select

from evomesh.core.errors import NotFound
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.data.trajectories.importing import Labels, read_trajectories
from evomesh.data.trajectories.shards import as_line
from evomesh.infra.service.bodies import chunks
from evomesh.infra.storage.supabase import TRAJECTORIES
from rl_coordinator.pmoves.sessions import session_uuid
from rl_coordinator.pmoves.supabase_rows import trajectory_row
from rl_coordinator.tables import trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, TrajectoryCatalog
from rl_coordinator.trajectories.exports import Export, export
from rl_coordinator.trajectories.wrong_answers import WrongQuery, find_wrong

if TYPE_CHECKING:
    from rl_coordinator.service import Coordinator

_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "parquet": "application/vnd.apache.parquet"}


def router(coordinator: "Coordinator") -> APIRouter:
    catalogue, settings = coordinator.catalogue, coordinator.settings
    uploads, largest = settings.home / "uploads", int(settings.max_import_gb * 1e9)
    routes = APIRouter(prefix="/agentgym")

    @routes.get("/trajectories")
    def listing(
        session_id: str = "",
        run_id: str = "",
        unpublished_only: bool = False,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: Annotated[int, Query(ge=0, lt=2**63)] = 2**63 - 1,
    ) -> Response:
        """The newest first."""
        catalogue.catch_up()
        filters = (
            (session_id, trajectories.c.session_id == session_uuid(session_id)),
            (run_id, trajectories.c.run_id == run_id),
            (unpublished_only, trajectories.c.publication.is_(None)),
        )
        query = ENTRIES.where(trajectories.c.number < before, *(condition for given, condition in filters if given))
        entries = catalogue.entries(query.order_by(trajectories.c.number.desc()).limit(limit))
        rows = [{"number": entry.number} | trajectory_row(entry, one) for entry, one in catalogue.load(entries)]
        return Response(to_json({"trajectories": rows, "count": len(rows)}), media_type="application/json")

    @routes.get("/trajectories/stats")
    def stats() -> Any:
        return _count(catalogue)

    @routes.get("/stats")
    def stats_and_links() -> Any:
        links = {"nats_connected": not coordinator.bus.problem, "supabase_connected": coordinator.supabase_connected()}
        return links | _count(catalogue)

    @routes.post("/trajectories/import")
    async def import_(request: Request) -> Any:
        """The body is the file. With one bad row, none is stored."""
        labels = validate(Labels, dict(request.query_params))
        uploads.mkdir(parents=True, exist_ok=True)  # on disk, which the system's folder for these may not be
        with TemporaryFile(dir=uploads) as file, TemporaryFile(dir=uploads) as spool:
            async for chunk in chunks(request, largest, _too_large(largest)):
                file.write(chunk)
            file.seek(0)
            return await asyncio.to_thread(_import, catalogue, file, spool, labels, largest)

    @routes.get("/trajectories/export")
    def export_(
        request: Request,
        min_reward: float | None = None,
        max_reward: float | None = None,
        raw: bool = False,
        skip_damaged: bool = False,
    ) -> Response:
        """Takes `form` (rows, sft, dpo), `format` (jsonl, parquet), `run_id` and `split` too."""
        typed = {"min_reward": min_reward, "max_reward": max_reward, "raw": raw, "skip_damaged": skip_damaged}
        wanted = validate(Export, {**request.query_params, **typed})
        return StreamingResponse(export(catalogue, wanted), media_type=_MEDIA_TYPES[wanted.format])

    @routes.get("/trajectories/wrong")
    def wrong(query: Annotated[WrongQuery, Query()]) -> Response:
        """The wrong answers in a run's final test, in the order of its tasks."""
        return Response(to_json(find_wrong(catalogue, query)), media_type="application/json")

    @routes.get("/trajectories/{trajectory_id}")
    def one(trajectory_id: str) -> Any:
        try:
            wanted = str(UUID(trajectory_id))
        except ValueError as error:
            raise HTTPException(400, f"{shorten(trajectory_id, 100)!r} is not a UUID.") from error
        catalogue.catch_up()
        for entry, found in catalogue.load(catalogue.entries(ENTRIES.where(trajectories.c.id == wanted))):
            return {"number": entry.number} | trajectory_row(entry, found)
        for row in catalogue.supabase.find(TRAJECTORIES, "id", [wanted]) if catalogue.supabase else ():
            return catalogue.redactor.clean(row)
        raise NotFound(f"There is no trajectory {wanted}.")

    return routes


def _count(catalogue: TrajectoryCatalog) -> dict[str, int]:
    catalogue.catch_up()
    sums = select(func.count(), func.sum(trajectories.c.event_count), func.count(trajectories.c.publication))
    total, events, published = catalogue.entries(sums)[0]
    return {
        "total_trajectories": total,
        "total_events": int(events or 0),  # PostgreSQL sums into a decimal
        "unpublished_count": total - published,
        "published_count": published,
    }


def _too_large(limit: int) -> str:
    return f"The file is over the limit of {limit / 1e9:g} GB (EVOMESH_MAX_IMPORT_GB). Import it in parts."


def _import(
    catalogue: TrajectoryCatalog, file: IO[bytes], spool: IO[bytes], labels: Labels, largest: int
) -> dict[str, int]:
    rows = 0
    with gzip.open(spool, "wb", compresslevel=1) as checked:
        for trajectory in read_trajectories(file, labels, largest):
            checked.write(f"{trajectory.id} ".encode() + as_line(trajectory))
            rows += 1
    spool.seek(0)
    with gzip.open(spool) as checked:
        added = catalogue.add((id_.decode(), line) for id_, line in (both.split(b" ", 1) for both in checked))
    return {"rows": rows, "added": added, "known": rows - added}
