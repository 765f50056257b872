"""Handing trajectories to the publisher, and noting where they went."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from typing import Any
from uuid import UUID

from sqlalchemy import ColumnElement, Connection, insert, or_, select, tuple_, update

from evomesh.contracts.publications import Part, PublicationFinished, Selection, SelectTrajectories, TrajectoryQuery
from evomesh.core.batching import batched
from evomesh.core.clock import now
from evomesh.core.errors import Unavailable
from evomesh.core.tasks import Split
from evomesh.data.trajectories.shards import as_line, pack
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.supabase import TRAJECTORIES
from rl_coordinator.pmoves.sessions import session_uuid
from rl_coordinator.pmoves.supabase_rows import read_trajectory
from rl_coordinator.runs import lifecycle
from rl_coordinator.tables import publications, trajectories
from rl_coordinator.tables import runs as runs_table
from rl_coordinator.trajectories.catalog import ENTRIES, Entry, TrajectoryCatalog
from rl_coordinator.trajectories.exports import held_out, scan

_ANSWER_SECONDS = 3
_CANDIDATES = ENTRIES.add_columns(held_out(trajectories).label("held_out"))


class Selections:
    def __init__(self, catalogue: TrajectoryCatalog) -> None:
        self._catalogue, self._artifacts = catalogue, catalogue.artifacts
        self._working: dict[tuple[UUID, str], asyncio.Task[Any]] = {}

    async def select(self, request: SelectTrajectories) -> Any:
        return await self._in_time((request.job, "select"), partial(self._select, request))

    async def settle(self, settlement: PublicationFinished) -> None:
        await self._in_time((settlement.job, "settle"), partial(self._settle, settlement))

    async def _in_time(self, name: tuple[UUID, str], work: partial[Any]) -> Any:
        """Long work goes on after the answer, and the publisher asks again."""
        if name not in self._working:
            self._working[name] = asyncio.create_task(asyncio.to_thread(work))
        task = self._working[name]
        await asyncio.wait([task], timeout=_ANSWER_SECONDS)
        if not task.done():
            raise Unavailable("The coordinator is still going through the trajectories.")
        self._working.pop(name, None)
        return task.result()

    def _select(self, request: SelectTrajectories) -> Selection:
        folder = _folder(request.job)
        if self._artifacts.exists(f"{folder}/done"):
            return Selection.model_validate_json(self._artifacts.read(f"{folder}/selection.json"))
        self._catalogue.catch_up()
        parts, members = list[Part](), dict[str, list[Any]](held=[], borrowed=[])
        lines = ((one.split, as_line(one)) for one in self._gather(request.query, members))
        for page in batched(lines, 5000, lambda line: len(line[1]), 8 * 2**20):
            by_split = defaultdict[Split, list[bytes]](list)
            for split, line in page:
                by_split[split].append(line)
            for split, chosen in by_split.items():
                parts.append(Part(split=split, key=f"{folder}/{len(parts)}.jsonl.gz", episodes=len(chosen)))
                self._artifacts.write(parts[-1].key, pack(chosen))
        found = sum(part.episodes for part in parts)
        selection = Selection(parts=parts, missing=max(0, len(set(request.query.ids or ())) - found))
        self._artifacts.write(f"{folder}/members.json", json.dumps(members).encode())
        self._artifacts.write(f"{folder}/selection.json", selection.model_dump_json().encode())
        self._artifacts.write(f"{folder}/done", b"")
        return selection

    def _gather(self, query: TrajectoryQuery, members: dict[str, list[Any]]) -> Iterator[Trajectory]:
        """What we hold, and then what only Supabase does."""
        column, wanted = "id", sorted(set(map(str, query.ids or ())))
        if query.ids is None and query.session_id:
            column, wanted = "session_id", [session_uuid(query.session_id)]
        lacking = set(wanted)
        for entry, trajectory in self._catalogue.load(self._entries(query, column, wanted), raw=True):
            lacking.discard(getattr(entry, column))
            members["held"].append((entry.number, entry.event_count))
            relabelled = entry.held_out and trajectory.split == "train"
            yield trajectory.model_copy(update={"split": "test"}) if relabelled else trajectory
        if supabase := self._catalogue.supabase:
            for row in supabase.find(TRAJECTORIES, column, sorted(lacking)):
                members["borrowed"].append(row["id"])
                yield read_trajectory(row)

    def _entries(self, query: TrajectoryQuery, column: str, wanted: list[str]) -> Iterator[Entry]:
        if query.ids is not None or query.session_id:
            pages = (_CANDIDATES.where(trajectories.c[column].in_(page)) for page in batched(wanted, 500))
            return iter(sorted(chain.from_iterable(map(self._catalogue.entries, pages)), key=lambda one: one.number))
        if query.run_id:
            return scan(self._catalogue, _CANDIDATES, query.run_id)
        kept = publications.c.dataset_id == query.dataset_id
        entries = scan(self._catalogue, _CANDIDATES.where(or_(trajectories.c.publication.is_(None), kept)), None)
        is_withheld = cache(lambda folder: self._catalogue.database.wait(partial(_wants_no_dataset, folder)))
        return (one for one in entries if one.publication or not is_withheld((one.shard or "").rpartition("/")[0]))

    def _settle(self, settlement: PublicationFinished) -> None:
        folder, wait = _folder(settlement.job), self._catalogue.database.wait
        if facts := settlement.facts:
            self._catalogue.catch_up()
            members: dict[str, list[Any]] = {"held": [], "borrowed": []}
            if self._artifacts.exists(f"{folder}/done"):
                members = json.loads(self._artifacts.read(f"{folder}/members.json"))
            number = wait(partial(_note, str(settlement.job), facts, members["borrowed"]))
            groups = [_as_they_were(page) for page in batched(members["held"], 500)]
            if (run_id := settlement.own_run) and facts.get("dataset_id"):
                recorded = wait(lambda sql: lifecycle.batches_of(sql, lifecycle.get(sql, run_id)))
                groups = [trajectories.c.shard == batch.key for batch in recorded]
            for group in groups:
                wait(partial(_mark, group, number))
            wait(partial(_unmark_replaced, facts.get("repo_url") or "", number))
        self._artifacts.delete(f"{folder}/done")
        self._artifacts.delete(folder)


def _wants_no_dataset(folder: str, sql: Connection) -> bool:
    """Whether that is the folder of a run that asked for none. Its episodes go out only when they are named."""
    if not folder.startswith("runs/"):
        return False
    config = sql.execute(select(runs_table.c.config).filter_by(id=folder.split("/")[1])).scalar_one()
    return config["publish"] in ("none", "model")


def _folder(job: UUID) -> str:
    return f"selections/{job}"


def _note(job: str, facts: dict[str, Any], borrowed: list[str], sql: Connection) -> int:
    if (number := sql.scalar(select(publications.c.number).where(publications.c.id == job))) is None:
        row = {key: facts.get(key) for key in ("dataset_id", "repo_url")}
        row |= {"id": job, "facts": facts, "borrowed": borrowed, "unrecorded": True, "created_at": now()}
        number = sql.scalar(insert(publications).values(row).returning(publications.c.number))
    return int(number or 0)


def _as_they_were(members: list[list[int]]) -> ColumnElement[bool]:
    """A session may have grown since it was selected."""
    size = tuple_(trajectories.c.number, trajectories.c.event_count)
    return trajectories.c.number.in_([number for number, _ in members]) & size.in_([tuple(one) for one in members])


def _unmark_replaced(repo_url: str, latest: int, sql: Connection) -> None:
    same = select(publications.c.number).where(publications.c.repo_url == repo_url, publications.c.number < latest)
    if replaced := sql.scalars(same).all():
        _mark(trajectories.c.publication.in_(replaced), None, sql)


def _mark(which: ColumnElement[bool], publication: int | None, sql: Connection) -> None:
    sql.execute(update(trajectories).where(which).values(publication=publication, unrecorded=True, updated_at=now()))
