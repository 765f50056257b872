"""Copying the trajectories of a dataset for the publisher, and recording where they were published."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, TypeVar
from uuid import UUID

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Connection, insert, or_, select, tuple_, update
from sqlalchemy.orm import Mapped

from evomesh.contracts.publications import Part, PublicationFinished, Selection, SelectTrajectories, TrajectoryQuery
from evomesh.contracts.workers import run_uuid_of
from evomesh.core.batching import batched
from evomesh.core.clock import now
from evomesh.core.errors import Unavailable
from evomesh.core.tasks import Split
from evomesh.data.trajectories.shards import as_line, pack
from evomesh.data.trajectories.trajectory import Trajectory
from rl_coordinator.runs import lifecycle
from rl_coordinator.tables import JsonObject, publications, runs, trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, Entry, TrajectoryCatalog, is_held_out

T = TypeVar("T")

_REPLY_SECONDS = 3
_PART_ROWS = 5000
_PART_BYTES = 8 * 2**20
_IDS_IN_A_QUERY = 500

_CANDIDATES = ENTRIES.add_columns(is_held_out(trajectories).label("held_out"))


class _Candidate(Entry):
    __abstract__ = True

    held_out: Mapped[bool]


class _Members(BaseModel):
    """The trajectories of a selection. They are marked as published once its job has succeeded."""

    held: list[tuple[int, int]] = []  # the catalog's: the number and the event count of each
    borrowed: list[str] = []  # the ids of those that only another system holds


class Selections:
    def __init__(self, catalog: TrajectoryCatalog) -> None:
        self._catalog = catalog
        self._artifacts = catalog.artifacts
        self._database = catalog.database
        self._tasks: dict[tuple[UUID, str], asyncio.Task[Any]] = {}  # by job and method

    async def select(self, request: SelectTrajectories) -> Selection:
        return await self._reply_in_time((request.job, "select"), partial(self._select, request))

    async def finish(self, finished: PublicationFinished) -> None:
        await self._reply_in_time((finished.job, "finish"), partial(self._finish, finished))

    async def _reply_in_time(self, key: tuple[UUID, str], work: Callable[[], T]) -> T:
        """Long work goes on after the reply, and the publisher asks again."""
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(asyncio.to_thread(work))
        task: asyncio.Task[T] = self._tasks[key]
        await asyncio.wait([task], timeout=_REPLY_SECONDS)
        if not task.done():
            raise Unavailable("The coordinator is still going through the trajectories.")
        self._tasks.pop(key, None)
        return task.result()

    def _select(self, request: SelectTrajectories) -> Selection:
        folder = _folder_of(request.job)
        if self._artifacts.exists(f"{folder}/done"):
            return Selection.model_validate_json(self._artifacts.read(f"{folder}/selection.json"))

        self._catalog.catch_up()
        members = _Members()
        parts = self._write_parts(folder, self._gather(request.query, members))
        requested = len(set(request.query.ids or ()))
        found = sum(part.episodes for part in parts)
        selection = Selection(parts=parts, missing=max(0, requested - found))
        self._artifacts.write(f"{folder}/members.json", members.model_dump_json().encode())
        self._artifacts.write(f"{folder}/selection.json", selection.model_dump_json().encode())
        self._artifacts.write(f"{folder}/done", b"")
        return selection

    def _write_parts(self, folder: str, selected: Iterator[Trajectory]) -> list[Part]:
        parts: list[Part] = []
        lines = ((trajectory.split, as_line(trajectory)) for trajectory in selected)
        for page in batched(lines, _PART_ROWS, lambda split_and_line: len(split_and_line[1]), _PART_BYTES):
            lines_by_split: dict[Split, list[bytes]] = defaultdict(list)
            for split, line in page:
                lines_by_split[split].append(line)
            for split, split_lines in lines_by_split.items():
                key = f"{folder}/{len(parts)}.jsonl.gz"
                self._artifacts.write(key, pack(split_lines))
                parts.append(Part(split=split, key=key, episodes=len(split_lines)))
        return parts

    def _gather(self, query: TrajectoryQuery, members: _Members) -> Iterator[Trajectory]:
        """The catalog's trajectories, and then those that only another system holds. Each is added to `members`."""
        column = "id"
        values: list[str] = []
        candidates: Iterable[_Candidate]
        if query.ids is not None:
            values = sorted({str(trajectory_id) for trajectory_id in query.ids})
            candidates = self._look_up(column, values)
        elif query.session_id:
            column = "session_id"
            values = [self._catalog.external.session_id(query.session_id)]
            candidates = self._look_up(column, values)
        elif query.run_id:
            candidates = self._catalog.scan(_Candidate, _CANDIDATES, query.run_id)
        else:
            candidates = self._unpublished(query.dataset_id)

        not_found = set(values)
        for entry, trajectory in self._catalog.load(candidates, raw=True):
            not_found.discard(getattr(entry, column))
            members.held.append((entry.number, entry.event_count))
            if entry.held_out and trajectory.split == "train":
                trajectory.split = "test"
            yield trajectory
        for remote_id, trajectory in self._catalog.external.find_remote(column, sorted(not_found)):
            members.borrowed.append(remote_id)
            yield trajectory

    def _look_up(self, column: str, values: list[str]) -> list[_Candidate]:
        candidates: list[_Candidate] = []
        for page in batched(values, _IDS_IN_A_QUERY):
            candidates += self._catalog.rows(_Candidate, _CANDIDATES.where(trajectories.c[column].in_(page)))
        return sorted(candidates, key=lambda entry: entry.number)

    def _unpublished(self, dataset_id: str | None) -> Iterator[_Candidate]:
        """With those that the dataset has already, so that they stay in it."""

        @cache
        def is_withheld(folder: str) -> bool:
            return self._database.wait(partial(_run_wants_no_dataset, folder=folder))

        query = _CANDIDATES.where(or_(trajectories.c.publication.is_(None), publications.c.dataset_id == dataset_id))
        for entry in self._catalog.scan(_Candidate, query, run_id=None):
            shard_folder = (entry.shard or "").rpartition("/")[0]
            if entry.publication or not is_withheld(shard_folder):
                yield entry

    def _finish(self, finished: PublicationFinished) -> None:
        folder = _folder_of(finished.job)
        if finished.facts:
            self._record_publication(finished, finished.facts)
        self._artifacts.delete(f"{folder}/done")
        self._artifacts.delete(folder)

    def _record_publication(self, finished: PublicationFinished, result: JsonObject) -> None:
        self._catalog.catch_up()
        folder = _folder_of(finished.job)
        members = _Members()
        if self._artifacts.exists(f"{folder}/done"):
            members = _Members.model_validate_json(self._artifacts.read(f"{folder}/members.json"))
        number = self._database.wait(lambda sql: _insert_publication(sql, str(finished.job), result, members.borrowed))

        run_id = finished.own_run
        if run_id and result.get("dataset_id"):
            run_batches = self._database.wait(lambda sql: lifecycle.batches_of(sql, lifecycle.get(sql, run_id)))
            conditions = [trajectories.c.shard == batch.key for batch in run_batches]
        else:
            conditions = [_unchanged_since_selection(page) for page in batched(members.held, _IDS_IN_A_QUERY)]
        for condition in conditions:
            self._database.wait(partial(_set_publication, condition=condition, publication=number))
        self._database.wait(lambda sql: _unpublish_replaced(sql, result.get("repo_url") or "", number))


def _folder_of(job: UUID) -> str:
    return f"selections/{job}"


def _run_wants_no_dataset(sql: Connection, folder: str) -> bool:
    """The episodes of such a run are published only when a request names them."""
    if not folder.startswith("runs/"):
        return False
    config = sql.execute(select(runs.c.config).filter_by(id=run_uuid_of(folder))).scalar_one()
    return config["publish"] in ("none", "model")


def _insert_publication(sql: Connection, job_id: str, result: JsonObject, borrowed: list[str]) -> int:
    """Idempotent. Returns the publication's number."""
    number = sql.scalar(select(publications.c.number).where(publications.c.id == job_id))
    if number is None:
        statement = insert(publications).values(
            id=job_id,
            dataset_id=result.get("dataset_id"),
            repo_url=result.get("repo_url"),
            facts=result,
            borrowed=borrowed,
            created_at=now(),
        )
        number = sql.execute(statement.returning(publications.c.number)).scalar_one()
    return int(number)


def _unchanged_since_selection(members: list[tuple[int, int]]) -> ColumnElement[bool]:
    """A session may have grown since it was selected."""
    numbers = [number for number, _ in members]
    return trajectories.c.number.in_(numbers) & tuple_(trajectories.c.number, trajectories.c.event_count).in_(members)


def _unpublish_replaced(sql: Connection, repo_url: str, latest: int) -> None:
    """What only an earlier version of the repository had is no longer published."""
    earlier = select(publications.c.number).where(publications.c.repo_url == repo_url, publications.c.number < latest)
    replaced = sql.scalars(earlier).all()
    if replaced:
        _set_publication(sql, trajectories.c.publication.in_(replaced), None)


def _set_publication(sql: Connection, condition: ColumnElement[bool], publication: int | None) -> None:
    statement = update(trajectories).where(condition)
    sql.execute(statement.values(publication=publication, needs_sync=True, updated_at=now()))
