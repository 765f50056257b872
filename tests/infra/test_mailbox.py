"""The inbox and outbox transaction, without a broker."""

import json
from datetime import timedelta

import pytest
from sqlalchemy import insert, literal_column, select, update

from evo_controller.store import get_or_add_agent
from evo_controller.tables import fitness
from evomesh.contracts.events.payloads import FitnessReported, TrainRequested
from evomesh.core.clock import now
from evomesh.core.errors import Conflict
from evomesh.infra.messaging.mailbox import Delivery
from evomesh.infra.messaging.rejections import ReplayRequest, replay
from evomesh.infra.messaging.streams import RETENTION
from tests.support.broker import envelope
from tests.support.databases import migrated

SUBJECT = FitnessReported.subject


def report(value=0.5):
    return {"environment": "fetch", "fitness": value}


def delivery(document, position):
    return Delivery(SUBJECT, json.dumps(document).encode(), position, now())


def handler(tx, event):
    """Changes state and sends, and only then finds out whether it can go on."""
    agent = get_or_add_agent(tx.sql, "fetch", None).number
    row = {"agent": agent, "source": "report", "fitness": event.payload.fitness, "reported_at": now()}
    tx.sql.execute(insert(fitness), row)
    tx.send(TrainRequested(environment="fetch"), event.origin)
    if event.payload.fitness == -1:
        raise Conflict("fitness: refused")
    assert event.payload.fitness != -2


@pytest.fixture
def mailbox(tmp_path, database_url):
    mailbox = migrated("evo-controller", tmp_path, database_url)
    yield mailbox
    mailbox.database.close()


async def column(mailbox, *columns):
    def read(sql):
        return list(
            sql.scalars(select(*columns).order_by(literal_column("rowid" if sql.dialect.name == "sqlite" else "ctid")))
        )

    return await mailbox.database.run(read)


async def test_the_key_is_the_envelopes_id_else_the_position_and_never_the_body(mailbox):
    wrapped = envelope(SUBJECT, report())
    fetch = [(wrapped, "1"), (wrapped, "2"), (report(), "3"), (report(), "4"), (report(), "4")]
    outcomes = await mailbox.receive(SUBJECT, [delivery(*one) for one in fetch], handler)
    assert outcomes == ["handled", "duplicate", "handled", "handled", "duplicate"]
    assert len(await column(mailbox, fitness.c.fitness)) == 3


async def test_a_failing_handler_leaves_no_trace_and_holds_up_nothing(mailbox):
    fetch = [delivery(report(value), str(value)) for value in (1, -1, -2, 2)]
    assert await mailbox.receive(SUBJECT, fetch, handler) == ["handled", "rejected", "rejected", "handled"]
    assert await mailbox.receive(SUBJECT, fetch, handler) == ["duplicate"] * 4
    assert await column(mailbox, fitness.c.fitness) == [1, 2]
    sent = [subject.split(".")[2] for subject in await column(mailbox, mailbox.tables.outbox.c.subject)]
    assert sent == ["requested", "rejected", "rejected", "requested"]
    reasons = set(await column(mailbox, mailbox.tables.rejected.c.reason))
    assert reasons == {"fitness: refused", "the evo-controller failed with AssertionError"}


async def test_a_rejected_event_can_be_mended_under_its_old_id(mailbox):
    bad = envelope(SUBJECT, report("high"))
    fetch = [delivery(bad, "1"), delivery(bad, "2"), delivery(bad | {"payload": report()}, "3")]
    assert await mailbox.receive(SUBJECT, fetch, handler) == ["rejected", "duplicate", "handled"]


async def test_a_valid_event_that_broke_its_handler_replays_as_it_was(mailbox):
    await mailbox.receive(SUBJECT, [delivery(envelope(SUBJECT, report(-2), correlation_id="chain"), "1")], handler)
    [rejection] = await column(mailbox, mailbox.tables.rejected.c.id)
    with pytest.raises(AssertionError):
        await replay(mailbox, {SUBJECT: handler}, ReplayRequest(id=rejection))
    await replay(mailbox, {SUBJECT: lambda tx, event: None}, ReplayRequest(id=rejection))
    sent = json.loads((await column(mailbox, mailbox.tables.outbox.c.body))[-1])
    assert sent["topic"] == SUBJECT
    assert sent["payload"] == report(-2)
    assert sent["correlation_id"] == "chain"


async def test_a_replays_rehearsal_leaves_no_trace(mailbox):
    await mailbox.receive(SUBJECT, [delivery(report("high"), "1")], handler)
    [rejection] = await column(mailbox, mailbox.tables.rejected.c.id)
    await replay(mailbox, {SUBJECT: handler}, ReplayRequest(id=rejection, payload=report()))
    assert await column(mailbox, fitness.c.fitness) == []
    assert (await column(mailbox, mailbox.tables.outbox.c.subject))[1:] == [SUBJECT]


async def test_the_inbox_remembers_longer_than_outbox_and_stream_together(mailbox):
    outbox = mailbox.tables.outbox
    fetch = [delivery(report(), "1"), delivery(report(), "2")]
    await mailbox.receive(SUBJECT, fetch, handler)
    await mailbox.database.run(lambda sql: sql.execute(update(outbox).where(outbox.c.number == 1).values(sent_to="a")))

    await mailbox.prune(now() + RETENTION - timedelta(hours=1))
    assert sorted(await column(mailbox, outbox.c.number)) == [1, 2]
    await mailbox.prune(now() + 2 * RETENTION + timedelta(days=1))
    assert await column(mailbox, outbox.c.number) == [2], "an unsent event is kept for ever"
    assert await mailbox.receive(SUBJECT, fetch, handler) == ["duplicate", "duplicate"]
    await mailbox.prune(now() + timedelta(days=365))
    assert await column(mailbox, mailbox.tables.inbox.c.key) == []
