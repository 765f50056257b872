"""Storing feedback, and reading it back with the calls that it is about."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from evomesh.contracts.events.feedback import FeedbackReported
from evomesh.contracts.traffic import OPERATOR_SOURCES, GivenFeedback, RecordedCall, StoredFeedback
from evomesh.core.batching import batched
from evomesh.core.clock import now
from evomesh.core.redaction import Redactor
from evomesh.core.tasks import JUDGE
from evomesh.core.text import storable
from evomesh.data.feedback import Vote, without_overruled
from evomesh.data.trajectories.conversations import reply_digest
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.rows import all_rows, first_row
from rl_coordinator.replies import reply_from
from rl_coordinator.tables import CallRow, FeedbackRow, calls, feedback
from rl_coordinator.traffic.recorder import person_key

MAX_VOTES = 100_000  # of an agent. Older ones no longer count

_MAX_CLOCK_ERROR = timedelta(days=7)  # a timestamp further ahead is ignored, or no later one could replace it
_PAGE_SIZE = 500  # each query is short, since replies wait for the same database
_CALLS_PER_PAGE = 50


def calls_of(targets: Collection[str]) -> ColumnElement[bool]:
    return calls.c.id.in_(targets) | calls.c.episode.in_(targets)


def add_feedback(
    sql: Connection, report: FeedbackReported, arrived_at: datetime, redactor: Redactor, *, is_judge: bool = False
) -> StoredFeedback:
    """The later of two reports from one source stands, in whichever order they arrive."""
    correction = report.corrected_reply
    key = {"target": report.target, "source": storable(report.source or "", nul=False), "is_judge": is_judge}
    content = {
        "value": report.value,
        "corrected": reply_digest(correction) if correction else None,
        "correction": redactor.clean(storable(correction)),
        "comment": redactor.clean(storable(report.comment, nul=False)),
    }
    timestamp = report.timestamp if report.timestamp and report.timestamp < arrived_at + _MAX_CLOCK_ERROR else None
    times = {"reported_at": timestamp or arrived_at, "received_at": now()}
    environment = sql.scalar(select(calls.c.environment).where(calls_of([report.target])).limit(1))
    is_matched = environment is not None

    earlier = first_row(sql, FeedbackRow, select(feedback).filter_by(**key))
    if earlier and _is_newer(earlier, timestamp, arrived_at):
        return StoredFeedback(outcome="outdated", is_matched=is_matched)
    if earlier and all(getattr(earlier, name) == value for name, value in content.items()):
        sql.execute(update(feedback).filter_by(**key).values(times))
        return StoredFeedback(outcome="unchanged", is_matched=is_matched)
    sql.execute(delete(feedback).filter_by(**key))
    sql.execute(insert(feedback), key | content | times | {"environment": environment})
    return StoredFeedback(outcome="stored", is_matched=is_matched)


def _is_newer(stored: FeedbackRow, timestamp: datetime | None, arrived_at: datetime) -> bool:
    """A source's timestamps are compared only with each other, since its clock and ours may differ."""
    if timestamp:
        return stored.reported_at > timestamp
    return min(stored.reported_at, stored.received_at) > arrived_at


def read_votes(database: Database, environment: str, trusted_sources: Collection[str]) -> list[Vote]:
    """The agent's newest feedback that rates something. It blocks."""
    trusted = {JUDGE if name == JUDGE else person_key(name) for name in trusted_sources}
    votes: dict[tuple[str, str], Vote] = {}  # a source's newest, whether it was named or is the call's user
    before = None
    while len(votes) < MAX_VOTES:
        page, last_calls = database.wait(partial(_page_of_feedback, environment=environment, before=before))
        if not page:
            break
        before = page[-1].number
        for row in page:
            call = last_calls.get(row.target)
            if call and (row.value is not None or row.corrected):
                vote = _as_vote(row, call, trusted)
                votes.setdefault((vote.target, vote.source), vote)
    return without_overruled(list(votes.values()))


def _page_of_feedback(
    sql: Connection, environment: str, before: int | None
) -> tuple[list[FeedbackRow], dict[str, Any]]:
    """And the last call of each target."""
    columns = feedback.c["number", "target", "source", "is_judge", "value", "corrected"]
    newest = select(*columns).filter_by(environment=environment).order_by(feedback.c.number.desc())
    if before is not None:
        newest = newest.where(feedback.c.number < before)
    page = all_rows(sql, FeedbackRow, newest.limit(_PAGE_SIZE))

    facts = calls.c["number", "id", "episode", "user", "run_id", "canary", "canary_share", "to_challenger", "reply"]
    rated = select(*facts, calls.c.trajectory.is_not(None).label("has_text"))
    last_calls = {}
    for call in sql.execute(rated.where(calls_of([row.target for row in page])).order_by(calls.c.number)):
        last_calls[call.id] = call
        last_calls[call.episode] = call
    return page, last_calls


def _as_vote(row: FeedbackRow, call: Any, trusted: Collection[str]) -> Vote:
    """A correction alone rates the reply as bad, unless it is the same."""
    name = JUDGE if row.is_judge else row.source
    if row.is_judge:
        source = JUDGE
    elif row.source:
        source = person_key(row.source)
    else:
        source = call.user or call.episode
    correction = None if row.corrected == call.reply else row.corrected
    return Vote(
        number=row.number,
        target=row.target,
        episode=call.episode,
        source=source,
        value=float(not correction) if row.value is None else row.value,
        correction=correction,
        source_name=name,
        is_judge=row.is_judge,
        is_trusted=name in OPERATOR_SOURCES or source in trusted,
        call=call.number,
        run_id=call.run_id,
        canary=call.canary,
        canary_share=call.canary_share,
        to_challenger=call.to_challenger,
        has_text=call.has_text,
    )


def read_calls(database: Database, targets: Sequence[str]) -> Iterator[tuple[str, list[CallRow]]]:
    """Each target that still has recorded text, with its calls in order. It blocks."""
    for page in batched(targets, _CALLS_PER_PAGE):
        with_text = select(calls).where(calls_of(page), calls.c.trajectory.is_not(None)).order_by(calls.c.number)
        rows = database.wait(partial(all_rows, row_type=CallRow, statement=with_text))
        for target in page:
            own = [call for call in rows if target in (call.id, call.episode)]
            if own:
                yield target, own


def with_feedback(sql: Connection, rows: Sequence[CallRow]) -> list[RecordedCall]:
    targets = [target for call in rows for target in (call.id, call.episode)]
    given = all_rows(sql, FeedbackRow, select(feedback).where(feedback.c.target.in_(targets)).order_by("number"))
    return [
        reply_from(
            call,
            RecordedCall,
            episode_id=call.episode,
            trajectory=call.trajectory and Trajectory.model_validate_json(call.trajectory).model_dump(mode="json"),
            feedback=[reply_from(row, GivenFeedback) for row in given if row.target in (call.id, call.episode)],
        )
        for call in rows
    ]
