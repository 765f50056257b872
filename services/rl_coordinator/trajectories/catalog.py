"""The index of all trajectories, and where each is stored. Those of runs and imports are lines of shard files."""

import hashlib
import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from sqlalchemy import ColumnElement, Connection, FromClause, Select, delete, exists, func, insert, select, update
from sqlalchemy.orm import Mapped

from evomesh.contracts.trajectories import TrajectoryStats
from evomesh.core.batching import batched
from evomesh.core.clock import now
from evomesh.core.errors import Damaged, Invalid, NotFound
from evomesh.core.hashing import digest
from evomesh.core.redaction import Redactor
from evomesh.core.text import storable
from evomesh.data.trajectories.redaction import redact
from evomesh.data.trajectories.shards import pack
from evomesh.data.trajectories.trajectory import PREFERENCE_PAIR, Trajectory
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.episodes import lines_in
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.tables import Base, Run, TrajectoryRow, batches, imported_shards, publications, trajectories

log = logging.getLogger(__name__)

_READ_ERRORS = (OSError, ValueError, Invalid)
_SHARD_ROWS = 500
_SHARD_BYTES = 2 * 2**20
_PAGE_ROWS = 2000
_PAGE_BYTES = 8 * 2**20

ENTRIES = select(trajectories, publications.c.dataset_id, publications.c.repo_url).outerjoin(publications)


class Entry(TrajectoryRow):
    """A row of `ENTRIES`: a trajectory's row, with the dataset that it was last published in."""

    __abstract__ = True

    dataset_id: Mapped[str | None]
    repo_url: Mapped[str | None]


R = TypeVar("R", bound=Base)
E = TypeVar("E", bound=Entry)
Query = Select[*tuple[Any, ...]]


class ExternalTrajectories(Protocol):
    """Trajectories that come from other systems, and are in no shard."""

    def session_id(self, name: str) -> str:
        """What the column `session_id` holds for a session of this name."""

    def load_session(self, entry: Entry) -> Trajectory: ...

    def find_remote(self, column: str, values: Sequence[str]) -> Iterator[tuple[str, Trajectory]]:
        """Trajectories that the catalog lacks, each with its id in the other system."""


class TrajectoryCatalog:
    def __init__(
        self, database: Database, artifacts: Artifacts, redactor: Redactor, external: ExternalTrajectories
    ) -> None:
        self.database = database
        self.artifacts = artifacts
        self.redactor = redactor
        self.external = external
        self._indexing = threading.Lock()
        self._unreadable_shards: set[str] = set()

    # Adding.

    def catch_up(self) -> None:
        """Index the shards that runs and imports have stored. A reader calls this first, and so misses none."""
        with self._indexing:
            for key in self.database.wait(_unindexed_shards):
                if key not in self._unreadable_shards:
                    self._index_shard(key)

    def add(self, lines: Iterable[tuple[str, bytes]]) -> int:
        """Store the trajectories whose ids are new, and count them. One transaction accepts all of their shards."""
        self.catch_up()
        keys: list[str] = []
        for batch in batched(lines, _SHARD_ROWS, lambda id_and_line: len(id_and_line[1]), _SHARD_BYTES):
            lines_by_id = dict(batch)
            known_ids = self.database.wait(partial(_known_ids, list(lines_by_id)))
            new_lines = [line for trajectory_id, line in lines_by_id.items() if trajectory_id not in known_ids]
            if not new_lines:
                continue
            shard = pack(new_lines)
            # The name comes from the content, so that a retry overwrites what a crash has left.
            key = f"imports/{hashlib.sha256(shard).hexdigest()[:32]}.jsonl.gz"
            self.artifacts.write(key, shard)
            if key not in keys:
                keys.append(key)
        with self._indexing:
            self.database.wait(partial(_accept_import, keys))
            return sum(self._index_shard(key) for key in keys)

    def _index_shard(self, key: str) -> int:
        """Returns how many of the shard's trajectories are new."""
        added = 0
        try:
            for rows in batched(_rows_of_shard(key, lines_in(self.artifacts, key)), _SHARD_ROWS):
                added += self.database.wait(partial(_insert_new, rows))
        except _READ_ERRORS as error:
            log.warning("%s is left out of the trajectories until the next start: %r", key, error)
            self._unreadable_shards.add(key)
        else:
            self.database.wait(partial(_mark_indexed, key))
        return added

    # Querying the index.

    def rows(self, row_type: type[R], query: Query) -> list[R]:
        return self.database.wait(lambda sql: all_rows(sql, row_type, query))

    def scan(self, row_type: type[R], query: Query, run_id: str | None) -> Iterator[R]:
        """The oldest first, up to what is there now. Each query is short, so that other work gets the database too."""
        number = trajectories.c.number
        in_run = [trajectories.c.run_id == run_id] if run_id else []
        first = self.database.wait(lambda sql: sql.scalar(select(func.min(number)).where(*in_run))) or 0
        last = self.database.wait(lambda sql: sql.scalar(select(func.max(number)).where(*in_run))) or 0
        for start in range(first, last + 1, _PAGE_ROWS):
            in_page = number.between(start, min(start + _PAGE_ROWS - 1, last))
            yield from self.rows(row_type, query.where(in_page, *in_run).order_by(number))

    def stats(self) -> TrajectoryStats:
        self.catch_up()
        query = select(func.count(), func.sum(trajectories.c.event_count), func.count(trajectories.c.publication))
        total, events, published = self.database.wait(lambda sql: sql.execute(query).one())
        return TrajectoryStats(
            total_trajectories=total,
            total_events=int(events or 0),  # PostgreSQL sums into a decimal
            unpublished_count=total - published,
            published_count=published,
        )

    # Loading.

    def find(self, query: Query) -> Iterator[tuple[Entry, Trajectory]]:
        """Catch up, and load what a query on `ENTRIES` selects."""
        self.catch_up()
        return self.load(self.rows(Entry, query))

    def load(self, entries: Iterable[E], *, raw: bool = False) -> Iterator[tuple[E, Trajectory]]:
        """In the order of the entries. Secrets are redacted, unless `raw`."""
        for page in batched(entries, _PAGE_ROWS, lambda entry: entry.size, _PAGE_BYTES):
            lines = self._read_lines(page)
            for entry in page:
                if entry.shard:
                    trajectory = Trajectory.model_validate_json(lines[entry.shard, entry.position])
                else:
                    trajectory = self.external.load_session(entry)
                yield entry, trajectory if raw else redact(trajectory, self.redactor)

    def _read_lines(self, entries: Iterable[Entry]) -> dict[tuple[str, int | None], bytes]:
        """By shard and position. Each shard is read once, and only as far as needed."""
        entries_by_shard: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            if entry.shard:
                entries_by_shard[entry.shard].append(entry)

        lines: dict[tuple[str, int | None], bytes] = {}
        for key, in_shard in entries_by_shard.items():
            unread = {entry.position for entry in in_shard}
            try:
                for position, line in enumerate(lines_in(self.artifacts, key)):
                    if position in unread:
                        lines[key, position] = line
                        unread.remove(position)
                    if not unread:
                        break
            except _READ_ERRORS as error:
                raise Damaged(describe_damage(in_shard[0].run_id, key)) from error
        return lines


def entries_of_batch(run: Run, **batch_columns: object) -> Query:
    """A query for the episodes of one of the run's batches, in the order of its tasks."""
    if run.files_left:
        raise NotFound("The run's episodes were deleted, to make room.")
    shard = select(batches.c.key).filter_by(run=run.number, **batch_columns).scalar_subquery()
    return ENTRIES.where(trajectories.c.shard == shard).order_by(trajectories.c.position)


def is_held_out(table: FromClause) -> ColumnElement[bool]:
    """Whether any episode with the row's prompt is held out. So a copy that has lost its split is held out too."""
    other = trajectories.alias()
    return exists().where(other.c.prompt == table.c.prompt, other.c.split.in_(("validation", "test"))).correlate(table)


def describe_damage(run_id: str | None, key: str) -> str:
    owner = f"run {run_id}" if run_id else "an import"
    return f"Some trajectories of {owner} can't be read: the stored file {key} is missing or damaged."


def _rows_of_shard(key: str, lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    indexed_at = now()
    for position, line in enumerate(lines):
        trajectory = Trajectory.model_validate_json(line)
        prompt_digest = trajectory.prompt_digest()
        # Several imported pairs may have one prompt, and a reply that wins one of them may lose another.
        pair = [trajectory.metadata[PREFERENCE_PAIR]] if PREFERENCE_PAIR in trajectory.metadata else []
        yield {
            "id": str(trajectory.id),
            "session_id": str(trajectory.id),
            "run_id": storable(trajectory.run_id and trajectory.run_id[:500], nul=False),
            "environment": storable(trajectory.environment, nul=False),
            "split": trajectory.split,
            "reward": trajectory.reward,
            "success": trajectory.success,
            "usable": bool(trajectory.reply_indices()) and not trajectory.error,
            "prompt": prompt_digest,
            "siblings": digest(trajectory.run_id, trajectory.step, prompt_digest, *pair),
            "shard": key,
            "position": position,
            "size": len(line),
            "event_count": len(trajectory.messages),
            "created_at": indexed_at,
            "updated_at": indexed_at,
        }


def _unindexed_shards(sql: Connection) -> list[str]:
    of_runs = select(batches.c.key).where(~batches.c.catalogued).order_by(batches.c.run, batches.c.step)
    of_imports = select(imported_shards.c.key)
    return [*sql.scalars(of_runs), *sql.scalars(of_imports)]


def _accept_import(keys: list[str], sql: Connection) -> None:
    accepted = set(sql.scalars(select(imported_shards.c.key)))
    rows = [{"key": key} for key in keys if key not in accepted]
    if rows:
        sql.execute(insert(imported_shards), rows)


def _mark_indexed(key: str, sql: Connection) -> None:
    sql.execute(delete(imported_shards).filter_by(key=key))
    sql.execute(update(batches).where(~batches.c.catalogued, batches.c.key == key).values(catalogued=True))


def _known_ids(ids: list[str], sql: Connection) -> set[str]:
    return set(sql.scalars(select(trajectories.c.id).where(trajectories.c.id.in_(ids))))


def _insert_new(rows: list[dict[str, Any]], sql: Connection) -> int:
    known_ids = _known_ids([row["id"] for row in rows], sql)
    new_rows = [row for row in rows if row["id"] not in known_ids]
    if new_rows:
        sql.execute(insert(trajectories), new_rows)
    return len(new_rows)
