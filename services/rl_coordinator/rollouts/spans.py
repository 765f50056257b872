"""Storing an attempt's spans. A span is known by its rollout, its attempt and its id, and the first copy stays."""

from collections.abc import Iterable, Sequence
from typing import Any
from uuid import uuid4

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, insert, select

from evomesh.contracts.rollouts import MAX_SPAN_BYTES, MAX_SPANS, Span, SpanCounts
from evomesh.core.batching import batched
from rl_coordinator.tables import spans

Packed = tuple[str, bytes]  # an id, and the rest as JSON

_INSERT = insert(spans)


def pack(batch: Iterable[Span]) -> list[Packed]:
    return [(span.id or uuid4().hex, to_json(span, exclude={"id"}, inf_nan_mode="null")) for span in batch]


def add(sql: Connection, rollout: int, attempt: int, stored: int, batch: Sequence[Packed]) -> SpanCounts:
    known = set(sql.scalars(select(spans.c.id).filter_by(rollout=rollout, attempt=attempt))) if stored else set()
    tally, rows = SpanCounts(), list[dict[str, Any]]()
    for name, body in batch:
        if name in known:
            tally.duplicates += 1
        elif len(body) > MAX_SPAN_BYTES or len(known) >= MAX_SPANS:
            tally.failed += 1
        else:
            rows.append(
                {"rollout": rollout, "attempt": attempt, "id": name, "position": len(known), "body": body.decode()}
            )
            known.add(name)
    if rows:
        sql.execute(_INSERT, rows)
    tally.inserted = len(rows)
    return tally


def of(sql: Connection, rollout: int, attempt: int, skip: int = 0, room: int = 2**62) -> list[dict[str, Any]]:
    """In the order of their arrival, as many as take about `room` bytes, and at least one."""
    query = select(spans.c.id, spans.c.body).filter_by(rollout=rollout, attempt=attempt).where(spans.c.position >= skip)
    with sql.execute(query.order_by(spans.c.position)) as rows:
        page = next(batched(rows, MAX_SPANS, lambda row: len(row.body.encode()) + len(row.id) + 10, room), [])
    return [{"id": row.id} | from_json(row.body) for row in page]
