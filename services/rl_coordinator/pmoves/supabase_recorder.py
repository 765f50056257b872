"""Keeping a copy in Supabase: runs, publications and trajectories from the database, and events from the broker."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from nats.aio.client import Client
from nats.aio.msg import Msg
from sqlalchemy import Connection, Table, bindparam, select, update

from evomesh.contracts.events.fields import Observation
from evomesh.contracts.events.topics import TOPICS
from evomesh.contracts.events.wire import decode
from evomesh.core.batching import batched
from evomesh.core.concurrency import AsyncFunction
from evomesh.core.errors import Invalid
from evomesh.infra.messaging.consumer import delivery_of
from evomesh.infra.messaging.mailbox import Delivery
from evomesh.infra.service.service import Service
from evomesh.infra.storage.supabase import EVENTS, PUBLICATIONS, RUNS, TRAJECTORIES, Supabase
from rl_coordinator.forwarding import Outages, consumer_jobs, event_id
from rl_coordinator.pmoves import sessions, supabase_rows
from rl_coordinator.tables import JsonObject, PublicationRow, Run, SyncedRow, publications, runs, trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, Entry, TrajectoryCatalog

log = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH_ROWS = 200
_BATCH_BYTES = 2**20
_CHECK_EVERY_ROUNDS = 15  # to notice an outage while there is nothing to copy
_TABLES = "rows"  # the source of what is copied from the database. An event's source is its subject
# Observations are recorded as trajectories, and not again as events.
_SUBJECTS = [subject for subject, topic in TOPICS.items() if not issubclass(topic.model, Observation)]


class SupabaseRecorder:
    def __init__(self, service: Service, catalog: TrajectoryCatalog, supabase: Supabase) -> None:
        self._catalog = catalog
        self._database = service.database
        self._supabase = supabase
        self._rounds = 0
        self.outages = Outages(max_backoff_seconds=15, log_suffix="The record will catch up.")
        self.outages.problems[_TABLES] = "Supabase has not answered yet."
        self._refused_counter = service.metrics.counter("supabase_refused", "Rows left out of the record.")
        service.periodic(self._copy_tables, every=1)

    # Events.

    async def prepare(self, client: Client) -> list[AsyncFunction]:
        """Returns a job for each subject. The jobs of an earlier connection are over, and so are their problems."""
        for subject in _SUBJECTS:
            self.outages.problems.pop(subject, None)
        return await consumer_jobs(client, "supabase", _SUBJECTS, self._copy_events)

    async def _copy_events(self, subject: str, messages: list[Msg]) -> None:
        for batch in batched(messages, _BATCH_ROWS, lambda message: len(message.data), _BATCH_BYTES):
            rows = [_event_row(delivery_of(message)) for message in batch]
            valid_rows = [row for row in rows if row]
            await self._retry(subject, partial(self._upsert, EVENTS, "event_id", valid_rows))
            for message in batch:
                await message.ack()

    # Tables.

    async def _copy_tables(self) -> None:
        if self._rounds == 0:
            await self._database.run(_retry_refused_rows)
        if self._rounds % _CHECK_EVERY_ROUNDS == 0:
            await self._retry(_TABLES, self._supabase.check)
        self._rounds += 1
        while await self._retry(_TABLES, self._copy_batches):
            pass

    def _copy_batches(self) -> bool:
        """One batch of each table, so that a long import does not keep runs waiting. Says if more may be left."""
        run_count = self._copy_runs()
        self._copy_publications()
        trajectory_count = self._copy_trajectories()
        return _BATCH_ROWS in (run_count, trajectory_count)

    def _copy_runs(self) -> int:
        changed = self._catalog.rows(Run, select(runs).where(runs.c.needs_sync).limit(_BATCH_ROWS))
        written = self._upsert(RUNS, "run_id", [supabase_rows.run_row(run) for run in changed])
        self._mark_synced(runs, changed, "run_id", written)
        return len(changed)

    def _copy_publications(self) -> None:
        query = select(publications).where(publications.c.needs_sync).order_by(publications.c.number)
        for publication in self._catalog.rows(PublicationRow, query.limit(_BATCH_ROWS)):
            dataset = supabase_rows.dataset_columns(publication.dataset_id, publication.repo_url)
            self._supabase.update(TRAJECTORIES, publication.borrowed, dataset)
            written = self._upsert(PUBLICATIONS, "id", [supabase_rows.publication_row(publication)])
            self._mark_synced(publications, [publication], "id", written)

    def _copy_trajectories(self) -> int:
        query = ENTRIES.where(trajectories.c.needs_sync).order_by(trajectories.c.number)
        changed = self._catalog.rows(Entry, query.limit(_BATCH_ROWS))
        for batch in batched(changed, _BATCH_ROWS, lambda entry: entry.size, _BATCH_BYTES):
            written = self._upsert(TRAJECTORIES, "session_id", self._trajectory_rows(batch))
            self._mark_synced(trajectories, batch, "session_id", written)
        return len(changed)

    def _trajectory_rows(self, entries: Sequence[Entry]) -> list[JsonObject]:
        """A trajectory that can't be read is left out."""
        rows: dict[str, JsonObject] = {}  # by session
        try:
            for entry, trajectory in self._catalog.load(entries):
                rows[entry.session_id] = supabase_rows.trajectory_row(entry, trajectory)
        except Invalid as error:
            if len(entries) > 1:
                return [row for entry in entries for row in self._trajectory_rows([entry])]
            log.error("%s is left out of the record. %s", entries[0].id, error)
            self._refused_counter.inc()
            return []

        session_numbers = {entry.session_id: entry.number for entry in entries if not entry.shard}
        for existing in self._supabase.find(TRAJECTORIES, "session_id", list(session_numbers)):
            session_id = existing["session_id"]
            self._merge_session(session_numbers[session_id], rows[session_id], existing)
        return list(rows.values())

    def _merge_session(self, number: int, row: JsonObject, existing: JsonObject) -> None:
        """A session may have begun before this mesh did. Its row keeps its id, and we adopt its earlier events."""
        our_events = row["trajectory_data"]
        events = supabase_rows.read_trajectory_data(existing["trajectory_data"]) | our_events
        earlier_events = {key: event for key, event in events.items() if key not in our_events}
        if earlier_events:
            self._database.wait(lambda sql: sessions.append_events(sql, [(number, sessions.NewEvents(earlier_events))]))

        row.update(
            id=existing["id"], created_at=existing["created_at"], trajectory_data=events, event_count=len(events)
        )
        for column in ("task_type", "environment", "agent_id"):
            if row[column] is None:
                row[column] = existing[column]

    def _mark_synced(self, table: Table, sent: Sequence[SyncedRow], key: str, written: set[str]) -> None:
        """A row that has changed in the meantime keeps `needs_sync`. For a row that was refused, that becomes null."""
        if not sent:
            return
        changed_at = table.c.get("updated_at", table.c.created_at)
        unchanged = update(table).where(table.c.number == bindparam("row_number"), changed_at == bindparam("as_of"))
        parameters = [
            {
                "row_number": row.number,
                "as_of": getattr(row, changed_at.name),
                "needs_sync": False if getattr(row, key) in written else None,
            }
            for row in sent
        ]
        self._database.wait(lambda sql: sql.execute(unchanged, parameters))

    # Writing.

    def _upsert(self, table: str, key: str, rows: Sequence[JsonObject]) -> set[str]:
        """Returns the keys of the rows that Supabase took."""
        refused = self._supabase.upsert(table, key, [self._redacted(row) for row in rows])
        self._refused_counter.inc(len(refused))
        return {row[key] for row in rows} - refused

    def _redacted(self, row: JsonObject) -> JsonObject:
        """The catalog has redacted trajectories already."""
        return row | {
            column: self._catalog.redactor.clean(row[column]) for column in row.keys() & {"config", "payload"}
        }

    async def _retry(self, source: str, work: Callable[[], T]) -> T:
        """Run `work` in a thread until Supabase answers."""
        return await self.outages.retry(source, partial(asyncio.to_thread, work))


def _retry_refused_rows(sql: Connection) -> None:
    for table in (runs, publications, trajectories):
        sql.execute(update(table).where(table.c.needs_sync.is_(None)).values(needs_sync=True))


def _event_row(delivery: Delivery) -> JsonObject | None:
    """None for a bad message. If a service takes its subject, it is recorded as an `event.rejected`."""
    try:
        envelope, payload = decode(delivery.subject, delivery.body)
    except Invalid:
        return None
    return {
        "event_id": event_id(delivery, envelope),
        "event_type": delivery.subject,
        "payload": payload.as_sent(),
        "correlation_id": envelope.correlation_id if envelope else None,
        "created_at": delivery.stored_at,
    }
