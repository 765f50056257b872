"""Keeping Supabase up to date. Rows come from the database, and events from consumers of its own."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, cast
from uuid import NAMESPACE_URL, uuid5

from nats.aio.client import Client
from sqlalchemy import Connection, Table, bindparam, select, update

from evomesh.contracts.events.fields import Observation
from evomesh.contracts.events.topics import TOPICS
from evomesh.contracts.events.wire import decode
from evomesh.core.batching import batched
from evomesh.core.concurrency import Job
from evomesh.core.errors import Invalid, Unavailable
from evomesh.infra.messaging.consumer import delivery_of
from evomesh.infra.messaging.mailbox import Delivery
from evomesh.infra.messaging.pull import Puller
from evomesh.infra.messaging.streams import Route, consumer_name, ensure_consumer, ensure_streams
from evomesh.infra.service.service import Service
from evomesh.infra.storage.supabase import EVENTS, PUBLICATIONS, RUNS, TRAJECTORIES, Supabase
from rl_coordinator.pmoves import sessions, supabase_rows
from rl_coordinator.tables import Run, publications, runs, trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, Entry, TrajectoryCatalog

log = logging.getLogger(__name__)

_BATCH, _BATCH_BYTES = 200, 2**20
_IDLE_ROUNDS = 15  # between two checks that Supabase is still there
_LONGEST_PAUSE = 15


class Recorder:
    def __init__(self, service: Service, catalogue: TrajectoryCatalog, supabase: Supabase) -> None:
        self._catalogue, self._supabase, self._rounds = catalogue, supabase, 0
        self._problems = {"rows": "Supabase has not answered yet."}
        self._refused = service.metrics.counter("supabase_refused", "Rows left out of the record.")
        service.periodic(self._catch_up, every=1)

    @property
    def problem(self) -> str | None:
        return next(iter(self._problems.values()), None)

    async def prepare(self, client: Client) -> list[Job]:
        """Observations are recorded as trajectories, and not again as events."""
        jetstream, self._problems = (
            client.jetstream(timeout=5),
            {k: v for k, v in self._problems.items() if k == "rows"},
        )
        routes = await ensure_streams(jetstream, 1)
        routes = {subject: routes[subject] for subject in routes if not issubclass(TOPICS[subject].model, Observation)}
        for subject, route in routes.items():
            await ensure_consumer(jetstream, consumer_name("supabase", subject), route, None)
        return [partial(self._consume, client, subject, route) for subject, route in routes.items()]

    async def _consume(self, client: Client, subject: str, route: Route) -> NoReturn:
        puller = Puller(client, route.stream, consumer_name("supabase", subject))
        await puller.subscribe()
        while True:
            messages = await puller.fetch()
            for batch in batched(messages, _BATCH, lambda message: len(message.data), _BATCH_BYTES):
                found = list(filter(None, (_event_row(delivery_of(message)) for message in batch)))
                await self._persist(subject, partial(self._write, EVENTS, "event_id", found))
                for message in batch:
                    await message.ack()

    async def _catch_up(self) -> None:
        if not self._rounds:
            await self._catalogue.database.run(_offer_refused_again)
        if self._rounds % _IDLE_ROUNDS == 0:
            await self._persist("rows", self._supabase.check)
        self._rounds += 1
        while await self._persist("rows", self._copy_some):
            pass

    async def _persist(self, name: str, work: Callable[[], object]) -> object:
        pause = 0.5
        while True:
            try:
                result = await asyncio.to_thread(work)
            except Unavailable as error:
                if str(error) not in self._problems.values():
                    log.warning("%s The record will catch up.", error)
                self._problems[name] = str(error)
                await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            else:
                self._problems.pop(name, None)
                return result

    def _copy_some(self) -> bool:
        """One batch of each table, so that a long import does not keep runs waiting. Says if more may be left."""
        entries = self._catalogue.entries
        changed = entries(select(runs).where(runs.c.unrecorded).limit(_BATCH))
        self._mark(
            runs,
            changed,
            "run_id",
            self._write(RUNS, "run_id", [supabase_rows.run_row(cast(Run, run)) for run in changed]),
        )

        for one in entries(select(publications).where(publications.c.unrecorded).order_by("number").limit(_BATCH)):
            self._supabase.update(TRAJECTORIES, one.borrowed, supabase_rows.published(one.dataset_id, one.repo_url))
            self._mark(publications, [one], "id", self._write(PUBLICATIONS, "id", [supabase_rows.publication_row(one)]))

        waiting = entries(ENTRIES.where(trajectories.c.unrecorded).order_by(trajectories.c.number).limit(_BATCH))
        for batch in batched(waiting, _BATCH, lambda entry: entry.size, _BATCH_BYTES):
            written = self._write(TRAJECTORIES, "session_id", self._trajectory_rows(batch))
            self._mark(trajectories, batch, "session_id", written)
        return _BATCH in (len(changed), len(waiting))

    def _trajectory_rows(self, entries: Sequence[Entry]) -> list[dict[str, Any]]:
        try:
            found = {
                entry.session_id: supabase_rows.trajectory_row(entry, one)
                for entry, one in self._catalogue.load(entries)
            }
        except Invalid as error:
            if len(entries) > 1:
                return [row for entry in entries for row in self._trajectory_rows([entry])]
            log.error("%s is left out of the record. %s", entries[0].id, error)
            self._refused.inc()
            return []
        # A session may have begun before this mesh did. Its row keeps its id, and we take over its earlier events.
        numbers = {entry.session_id: entry.number for entry in entries if not entry.shard}
        for earlier in self._supabase.find(TRAJECTORIES, "session_id", list(numbers)):
            row = found[earlier["session_id"]]
            events = supabase_rows.read_data(earlier["trajectory_data"]) | row["trajectory_data"]
            if lacking := {key: events[key] for key in events if key not in row["trajectory_data"]}:
                self._catalogue.database.wait(partial(sessions.extend, numbers[row["session_id"]], lacking, {}))
            kept = {key: earlier[key] for key in ("task_type", "environment", "agent_id") if row[key] is None}
            row |= kept | {key: earlier[key] for key in ("id", "created_at")}
            row |= {"trajectory_data": events, "event_count": len(events)}
        return list(found.values())

    def _write(self, table: str, key: str, found: Sequence[dict[str, Any]]) -> set[str]:
        """The keys of the rows that Supabase took."""
        refused = self._supabase.upsert(table, key, [self._without_secrets(row) for row in found])
        self._refused.inc(len(refused))
        return {row[key] for row in found} - refused

    def _without_secrets(self, row: dict[str, Any]) -> dict[str, Any]:
        """Trajectories come cleaned from the catalogue."""
        return row | {name: self._catalogue.redactor.clean(row[name]) for name in row.keys() & {"config", "payload"}}

    def _mark(self, table: Table, tried: Sequence[Entry], key: str, written: set[str]) -> None:
        """A row that changed in the meantime stays unrecorded. One that was left out becomes null."""
        stamp = table.c.get("updated_at", table.c.created_at)
        unchanged = table.c.number == bindparam("which"), stamp == bindparam("as_of")
        values = [
            {
                "which": row.number,
                "as_of": getattr(row, stamp.name),
                "unrecorded": False if getattr(row, key) in written else None,
            }
            for row in tried
        ]
        if values:
            self._catalogue.database.wait(lambda sql: sql.execute(update(table).where(*unchanged), values))


def _offer_refused_again(sql: Connection) -> None:
    for table in (runs, publications, trajectories):
        sql.execute(update(table).where(table.c.unrecorded.is_(None)).values(unrecorded=True))


def _event_row(delivery: Delivery) -> dict[str, Any] | None:
    """None for a bad message, which is on record as an `event.rejected` if a service takes its subject."""
    with suppress(Invalid):
        envelope, payload = decode(delivery.subject, delivery.body)
        event_id = envelope.id if envelope else delivery.header_id or uuid5(NAMESPACE_URL, delivery.position)
        return {
            "event_id": str(event_id),
            "event_type": delivery.subject,
            "payload": payload.as_sent(),
            "correlation_id": envelope and envelope.correlation_id,
            "created_at": delivery.stored_at,
        }
    return None
