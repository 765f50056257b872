"""The routes for listing, importing and exporting trajectories."""

import asyncio
import gzip
from collections import Counter
from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import IO, Annotated, Any
from uuid import UUID

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import StreamingResponse

from evomesh.contracts.trajectories import (
    ImportCounts,
    StoredTrajectory,
    TrajectoryList,
    TrajectoryStats,
    WrongAnswerList,
    WrongAnswersQuery,
)
from evomesh.core.errors import NotFound
from evomesh.core.settings import Settings
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.data.formats import FORMATS
from evomesh.data.trajectories.importing import ImportOptions, read_trajectories
from evomesh.data.trajectories.shards import as_line
from evomesh.infra.service.bodies import stream_body
from evomesh.infra.storage.supabase import TRAJECTORIES, Supabase
from rl_coordinator.pmoves.sessions import session_uuid
from rl_coordinator.pmoves.supabase_rows import stored_trajectory
from rl_coordinator.tables import trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, TrajectoryCatalog
from rl_coordinator.trajectories.exports import ExportQuery, export
from rl_coordinator.trajectories.wrong_answers import find_wrong_answers


def router(catalog: TrajectoryCatalog, settings: Settings, supabase: Supabase | None) -> APIRouter:
    routes = APIRouter(prefix="/agentgym/trajectories")

    @routes.get("")
    def list_trajectories(
        session_id: str = "",
        run_id: str = "",
        unpublished_only: bool = False,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: Annotated[int, Query(ge=0, lt=2**63)] = 2**63 - 1,
    ) -> TrajectoryList:
        """The newest first."""
        query = ENTRIES.where(trajectories.c.number < before)
        if session_id:
            query = query.where(trajectories.c.session_id == session_uuid(session_id))
        if run_id:
            query = query.where(trajectories.c.run_id == run_id)
        if unpublished_only:
            query = query.where(trajectories.c.publication.is_(None))
        found = catalog.find(query.order_by(trajectories.c.number.desc()).limit(limit))
        stored = [stored_trajectory(entry, trajectory) for entry, trajectory in found]
        return TrajectoryList(trajectories=stored, count=len(stored))

    @routes.get("/stats")
    def trajectory_stats() -> TrajectoryStats:
        return catalog.stats()

    @routes.post("/import")
    async def import_trajectories(request: Request) -> ImportCounts:
        """The body is the file. If one row is bad, no row is stored."""
        options = validate(ImportOptions, dict(request.query_params))
        max_bytes = int(settings.max_import_gb * 1e9)
        too_large = f"The file is over the limit of {max_bytes / 1e9:g} GB (EVOMESH_MAX_IMPORT_GB). Import it in parts."
        folder = settings.home / "uploads"  # on disk, whereas the system's temporary folder may be in memory
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder) as upload, TemporaryFile(dir=folder) as spool:
            async for chunk in stream_body(request, max_bytes, too_large):
                upload.write(chunk)
            upload.seek(0)
            return await asyncio.to_thread(_import_file, catalog, upload, spool, options, max_bytes)

    @routes.get("/export", response_class=StreamingResponse)
    def export_trajectories(
        request: Request,
        min_reward: float | None = None,
        max_reward: float | None = None,
        raw: bool = False,
        skip_damaged: bool = False,
    ) -> StreamingResponse:
        """Takes `form` (rows, sft, dpo), `format` (jsonl, parquet), `run_id` and `split` too."""
        parsed = {"min_reward": min_reward, "max_reward": max_reward, "raw": raw, "skip_damaged": skip_damaged}
        query = validate(ExportQuery, {**request.query_params, **parsed})
        return StreamingResponse(export(catalog, query), media_type=FORMATS[query.format].media_type)

    @routes.get("/wrong")
    def list_wrong_answers(query: Annotated[WrongAnswersQuery, Query()]) -> WrongAnswerList:
        """The wrong answers in a run's final test, in the order of its tasks."""
        return find_wrong_answers(catalog, query)

    @routes.get("/{trajectory_id}")
    def get_trajectory(trajectory_id: str) -> StoredTrajectory | dict[str, Any]:
        """For a trajectory that only Supabase holds, the reply is its row there."""
        try:
            trajectory_id = str(UUID(trajectory_id))
        except ValueError as error:
            raise HTTPException(400, f"{shorten(trajectory_id, 100)!r} is not a UUID.") from error
        found = next(catalog.find(ENTRIES.where(trajectories.c.id == trajectory_id)), None)
        if found:
            return stored_trajectory(*found)
        row = next(supabase.find(TRAJECTORIES, "id", [trajectory_id]), None) if supabase else None
        if row is None:
            raise NotFound(f"There is no trajectory {trajectory_id}.")
        return dict(catalog.redactor.clean(row))

    return routes


def _import_file(
    catalog: TrajectoryCatalog, upload: IO[bytes], spool: IO[bytes], options: ImportOptions, max_bytes: int
) -> ImportCounts:
    """Every row is checked, and written to `spool` behind its id, before the first row is stored."""
    ratings: Counter[bool | None] = Counter()
    with gzip.open(spool, "wb", compresslevel=1) as checked:
        for trajectory in read_trajectories(upload, options, max_bytes):
            checked.write(f"{trajectory.id} ".encode() + as_line(trajectory))
            ratings[trajectory.is_good] += 1
    spool.seek(0)
    with gzip.open(spool) as checked:
        added = catalog.add(_split_off_ids(checked))
    rows = ratings.total()
    return ImportCounts(rows=rows, added=added, known=rows - added, good=ratings[True], bad=ratings[False])


def _split_off_ids(spooled_lines: Iterable[bytes]) -> Iterator[tuple[str, bytes]]:
    for spooled in spooled_lines:
        trajectory_id, line = spooled.split(b" ", 1)
        yield trajectory_id.decode(), line
