"""Which trajectories there are and where they lie: those of runs, those that were imported, and sessions."""

import hashlib
import logging
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row, Select, insert, select, update

from evomesh.batching import batched
from evomesh.clock import now
from evomesh.errors import Invalid
from evomesh.storage.artifacts import Artifacts
from evomesh.storage.database import Database
from evomesh.storage.supabase import Supabase
from evomesh.text import storable
from evomesh.trajectories.record import Trajectory, digest
from evomesh.trajectories.shards import lines_of, pack
from rl_coordinator.tables import batches, publications, trajectories
from rl_coordinator.trajectories import sessions

log = logging.getLogger(__name__)

Entry = Row[*tuple[Any, ...]]

ENTRIES = select(trajectories, publications.c.dataset_id, publications.c.repo_url).outerjoin(publications)
_UNREADABLE = (OSError, EOFError, ValueError, zlib.error, Invalid)
_SHARD_ROWS, _SHARD_BYTES, _PAGE_ROWS, _PAGE_BYTES = 500, 2 * 2**20, 2000, 8 * 2**20


class Catalogue:
    def __init__(self, database: Database, artifacts: Artifacts, supabase: Supabase | None) -> None:
        self.database, self.artifacts, self.supabase = database, artifacts, supabase
        self._adding = threading.Lock()
        self._unreadable: set[str] = set()

    def catch_up(self) -> None:
        """Take in the batches that runs have recorded. A reader calls this first, and so misses none."""
        waiting = select(batches.c.key).where(~batches.c.catalogued).order_by(batches.c.run, batches.c.step)
        with self._adding:
            for key in self.database.wait(lambda sql: sql.scalars(waiting).all()):
                if key not in self._unreadable:
                    self._take_in(key)

    def _take_in(self, key: str) -> None:
        try:
            with self.artifacts.open(key) as shard:
                for rows in batched(_describe(key, lines_of(shard)), _SHARD_ROWS):
                    self.database.wait(partial(_insert_new, rows))
        except _UNREADABLE as error:
            log.warning("%s is left out of the trajectories until the next start: %r", key, error)
            self._unreadable.add(key)
        else:
            self.database.wait(
                lambda sql: sql.execute(update(batches).where(batches.c.key == key).values(catalogued=True))
            )

    def add(self, lines: Iterable[tuple[str, bytes]]) -> int:
        """Store the trajectories whose ids are new, and count them."""
        added = 0
        self.catch_up()
        for batch in batched(lines, _SHARD_ROWS, lambda one: len(one[1]), _SHARD_BYTES):
            by_id = dict(batch)
            with self._adding:
                known = self.database.wait(partial(_known, list(by_id)))
                if new := [line for id_, line in by_id.items() if id_ not in known]:
                    shard = pack(new)
                    # Named by its content, so that what a crash leaves is written over by the next try.
                    key = f"imports/{hashlib.sha256(shard).hexdigest()[:32]}.jsonl.gz"
                    self.artifacts.write(key, shard)
                    self.database.wait(partial(_insert_new, list(_describe(key, new))))
                    added += len(new)
        return added

    def entries(self, query: Select[*tuple[Any, ...]]) -> Sequence[Entry]:
        return self.database.wait(lambda sql: sql.execute(query).all())

    def load(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Trajectory]]:
        """In their order, reading each shard once for a page of them."""
        for page in batched(entries, _PAGE_ROWS, lambda entry: entry.size, _PAGE_BYTES):
            wanted = defaultdict[str, set[int]](set)
            for entry in page:
                wanted[entry.shard].add(entry.position)
            lines = {(key, at): line for key in wanted if key for at, line in self._lines(key, wanted[key])}
            for entry in page:
                if entry.shard:
                    yield entry, Trajectory.model_validate_json(lines[entry.shard, entry.position])
                else:
                    events = self.database.wait(partial(sessions.events_of, entry.number))
                    yield entry, sessions.as_trajectory(entry._mapping, events)

    def _lines(self, key: str, positions: set[int]) -> list[tuple[int, bytes]]:
        try:
            with self.artifacts.open(key) as shard:
                lines = zip(range(max(positions) + 1), lines_of(shard), strict=False)
                return [(position, line) for position, line in lines if position in positions]
        except _UNREADABLE as error:
            raise Invalid(f"The artifact {key} is missing or damaged ({type(error).__name__}).") from error


def _describe(key: str, lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    moment = now()
    for position, line in enumerate(lines):
        one = Trajectory.model_validate_json(line)
        prompt = one.prompt_digest()
        yield {
            **dict.fromkeys(("id", "session_id"), str(one.id)),
            **storable({"run_id": one.run_id and one.run_id[:500], "environment": one.environment}, nul=False),
            **one.model_dump(include={"split", "reward", "success"}),
            "usable": bool(one.reply_indices()) and not one.error,
            "prompt": prompt,
            "siblings": digest(one.run_id, one.step, prompt),
            "shard": key,
            "position": position,
            "size": len(line),
            "event_count": len(one.messages),
            "unrecorded": True,
            **dict.fromkeys(("created_at", "updated_at"), moment),
        }


def _known(ids: list[str], sql: Connection) -> set[str]:
    return set(sql.scalars(select(trajectories.c.id).where(trajectories.c.id.in_(ids))))


def _insert_new(rows: list[dict[str, Any]], sql: Connection) -> None:
    known = _known([row["id"] for row in rows], sql)
    if new := [row for row in rows if row["id"] not in known]:
        sql.execute(insert(trajectories), new)
