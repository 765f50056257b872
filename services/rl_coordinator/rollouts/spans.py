"""An attempt's spans in the database. They are deduplicated by rollout, attempt and id, and the first copy stays."""

from collections.abc import Iterable, Sequence
from uuid import uuid4

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, insert, select

from evomesh.contracts.rollouts import MAX_SPAN_BYTES, MAX_SPANS, Span, SpanCounts, StoredSpan
from evomesh.core.batching import batched
from rl_coordinator.tables import spans

EncodedSpan = tuple[str, bytes]  # the id, and the other fields as JSON

_INSERT = insert(spans)


def encode(batch: Iterable[Span]) -> list[EncodedSpan]:
    return [(span.id or uuid4().hex, to_json(span, exclude={"id"}, inf_nan_mode="null")) for span in batch]


def add(sql: Connection, rollout: int, attempt: int, stored_count: int, batch: Sequence[EncodedSpan]) -> SpanCounts:
    known_ids: set[str] = set()
    if stored_count:
        known_ids.update(sql.scalars(select(spans.c.id).filter_by(rollout=rollout, attempt=attempt)))

    counts = SpanCounts()
    rows = []
    for span_id, body in batch:
        position = len(known_ids)
        if span_id in known_ids:
            counts.duplicates += 1
        elif len(body) > MAX_SPAN_BYTES or position >= MAX_SPANS:
            counts.failed += 1
        else:
            rows.append(
                {"rollout": rollout, "attempt": attempt, "id": span_id, "position": position, "body": body.decode()}
            )
            known_ids.add(span_id)
    if rows:
        sql.execute(_INSERT, rows)
    counts.inserted = len(rows)
    return counts


def read(sql: Connection, rollout: int, attempt: int, skip: int = 0, max_bytes: int = 2**62) -> list[StoredSpan]:
    """In the order of their arrival: as many as take about `max_bytes`, and at least one."""
    query = select(spans.c.id, spans.c.body).filter_by(rollout=rollout, attempt=attempt).where(spans.c.position >= skip)
    with sql.execute(query.order_by(spans.c.position)) as rows:
        pages = batched(rows, MAX_SPANS, lambda row: len(row.body.encode()) + len(row.id) + 10, max_bytes)
        first_page = next(pages, [])
    return [StoredSpan(id=row.id, **from_json(row.body)) for row in first_page]
