"""Which trajectories there are and where they lie: those of runs, those that were imported, and sessions."""

import hashlib
import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row, Select, delete, insert, select, update

from evomesh.core.batching import batched
from evomesh.core.clock import now
from evomesh.core.errors import Damaged, Invalid
from evomesh.core.hashing import digest
from evomesh.core.redaction import Redactor
from evomesh.core.text import storable
from evomesh.data.trajectories.redaction import redact
from evomesh.data.trajectories.shards import pack
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.episodes import lines_in
from evomesh.infra.storage.supabase import Supabase
from rl_coordinator.pmoves import sessions
from rl_coordinator.tables import batches, imported_shards, publications, trajectories

log = logging.getLogger(__name__)

Entry = Row[*tuple[Any, ...]]

ENTRIES = select(trajectories, publications.c.dataset_id, publications.c.repo_url).outerjoin(publications)
_UNREADABLE = (OSError, ValueError, Invalid)
_SHARD_ROWS, _SHARD_BYTES, _PAGE_ROWS, _PAGE_BYTES = 500, 2 * 2**20, 2000, 8 * 2**20


class TrajectoryCatalog:
    def __init__(self, database: Database, artifacts: Artifacts, supabase: Supabase | None, redactor: Redactor) -> None:
        self.database = database
        self.artifacts = artifacts
        self.supabase = supabase
        self.redactor = redactor
        self._adding = threading.Lock()
        self._unreadable: set[str] = set()

    def catch_up(self) -> None:
        """Take in what runs and imports have recorded. A reader calls this first, and so misses none."""
        with self._adding:
            for key in self.database.wait(_waiting):
                if key not in self._unreadable:
                    self._take_in(key)

    def _take_in(self, key: str) -> int:
        """Returns how many of its trajectories are new."""
        added = 0
        try:
            for rows in batched(_describe(key, lines_in(self.artifacts, key)), _SHARD_ROWS):
                added += self.database.wait(partial(_insert_new, rows))
        except _UNREADABLE as error:
            log.warning("%s is left out of the trajectories until the next start: %r", key, error)
            self._unreadable.add(key)
        else:
            self.database.wait(partial(_mark_taken, key))
        return added

    def add(self, lines: Iterable[tuple[str, bytes]]) -> int:
        """Store the trajectories whose ids are new, and count them. One transaction accepts all of their shards."""
        self.catch_up()
        keys: dict[str, None] = {}
        for batch in batched(lines, _SHARD_ROWS, lambda one: len(one[1]), _SHARD_BYTES):
            by_id = dict(batch)
            known = self.database.wait(partial(_known, list(by_id)))
            new = [line for id_, line in by_id.items() if id_ not in known]
            if new:
                shard = pack(new)
                # Named by its content, so that what a crash leaves is written over by the next try.
                key = f"imports/{hashlib.sha256(shard).hexdigest()[:32]}.jsonl.gz"
                self.artifacts.write(key, shard)
                keys[key] = None
        with self._adding:
            self.database.wait(partial(_accept, list(keys)))
            return sum(map(self._take_in, keys))

    def entries(self, query: Select[*tuple[Any, ...]]) -> Sequence[Entry]:
        return self.database.wait(lambda sql: sql.execute(query).all())

    def load(self, entries: Iterable[Entry], *, raw: bool = False) -> Iterator[tuple[Entry, Trajectory]]:
        """In their order, reading each shard once for a page of them. Secrets are removed, unless `raw`."""
        for page in batched(entries, _PAGE_ROWS, lambda entry: entry.size, _PAGE_BYTES):
            by_shard = defaultdict[str, list[Entry]](list)
            for entry in page:
                if entry.shard:
                    by_shard[entry.shard].append(entry)
            lines = {key: self._lines(wanted) for key, wanted in by_shard.items()}
            for entry in page:
                if entry.shard:
                    trajectory = Trajectory.model_validate_json(lines[entry.shard][entry.position])
                else:
                    events = self.database.wait(partial(sessions.events_of, entry.number))
                    trajectory = sessions.as_trajectory(entry._mapping, events)
                yield entry, trajectory if raw else redact(trajectory, self.redactor)

    def _lines(self, entries: list[Entry]) -> dict[int, bytes]:
        """Of one shard, by position."""
        positions = {entry.position for entry in entries}
        try:
            lines = zip(range(max(positions) + 1), lines_in(self.artifacts, entries[0].shard), strict=False)
            return {position: line for position, line in lines if position in positions}
        except _UNREADABLE as error:
            raise Damaged(damage_in_words(entries[0].run_id, entries[0].shard)) from error


def damage_in_words(run_id: str | None, key: str) -> str:
    whose = f"run {run_id}" if run_id else "an import"
    return f"Some trajectories of {whose} can't be read: the stored file {key} is missing or damaged."


def _waiting(sql: Connection) -> list[str]:
    of_runs = select(batches.c.key).where(~batches.c.catalogued).order_by(batches.c.run, batches.c.step)
    return [*sql.scalars(of_runs), *sql.scalars(select(imported_shards.c.key))]


def _accept(keys: list[str], sql: Connection) -> None:
    waiting = set(sql.scalars(select(imported_shards.c.key)))
    new = [{"key": key} for key in keys if key not in waiting]
    if new:
        sql.execute(insert(imported_shards), new)


def _mark_taken(key: str, sql: Connection) -> None:
    sql.execute(delete(imported_shards).filter_by(key=key))
    sql.execute(update(batches).where(~batches.c.catalogued, batches.c.key == key).values(catalogued=True))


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


def _insert_new(rows: list[dict[str, Any]], sql: Connection) -> int:
    known = _known([row["id"] for row in rows], sql)
    if new := [row for row in rows if row["id"] not in known]:
        sql.execute(insert(trajectories), new)
    return len(new)
