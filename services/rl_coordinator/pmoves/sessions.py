"""Trajectories that grow from other systems' events: all that share a session are one."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID, uuid4, uuid5

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, func, insert, select, update

from evomesh.core.clock import now
from evomesh.core.text import storable
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.messaging.mailbox import Event, Transaction
from rl_coordinator.tables import session_events, trajectories

_LABELS = ("task_type", "environment")
_NAMESPACE = UUID("6f1d3c0a-8b5e-4e0f-9d57-2a4c7e91b3d6")


def session_uuid(session: str) -> str:
    """Supabase's column takes nothing else, so any other name stands for one."""
    with suppress(ValueError):
        return str(UUID(session))
    return str(uuid5(_NAMESPACE, session))


def add_event(tx: Transaction, event: Event[Any]) -> None:
    """One without a session belongs to no trajectory."""
    data = storable(event.payload.as_sent())
    given = (data.get(key) for key in ("session_id", "session"))
    if (name := next((one for one in given if isinstance(one, str | int) and one != ""), None)) is None:
        return
    stamp = data.get("ts") or event.stored_at.isoformat()
    stored = {"timestamp": stamp, "subject": event.payload.subject, "event_type": data.get("type"), "data": data}
    labels = {key: data[key] for key in _LABELS if isinstance(data.get(key), str)}
    events = {f"event_{event.origin.parent_id or uuid4()}": stored}
    tx.gather(_add_all, (session_uuid(str(name)), events, storable(labels, nul=False)))


def _add_all(tx: Transaction, additions: list[tuple[str, dict[str, Any], dict[str, str]]]) -> None:
    ids = {session: str(uuid5(_NAMESPACE, f"trajectory/{session}")) for session, _, _ in additions}
    known = select(trajectories.c.id, trajectories.c.number).where(trajectories.c.id.in_(ids.values()))
    numbers = dict(tx.sql.execute(known).all())
    if new := [
        {"session_id": session} | dict.fromkeys(("id", "prompt", "siblings"), id_)
        for session, id_ in ids.items()
        if id_ not in numbers
    ]:
        empty = {"split": "train", "usable": False, "unrecorded": True, "size": 0, "event_count": 0}
        tx.sql.execute(insert(trajectories).values(created_at=now(), updated_at=now(), **empty), new)
        numbers = dict(tx.sql.execute(known).all())
    _extend_all(tx.sql, [(numbers[ids[session]], events, labels) for session, events, labels in additions])


def extend(number: int, events: dict[str, Any], labels: dict[str, str], sql: Connection) -> None:
    _extend_all(sql, [(number, events, labels)])


def _extend_all(sql: Connection, additions: list[tuple[int, dict[str, Any], dict[str, str]]]) -> None:
    """A dataset that a session was in lacks these events, so it counts as unpublished again."""
    rows = [
        {"trajectory": number, "key": key, "event": events[key]} for number, events, _ in additions for key in events
    ]
    sql.execute(insert(session_events), rows)
    one = trajectories.c
    changed = {
        "publication": None,
        "unrecorded": True,
        "updated_at": now(),
        "size": one.size + bindparam("bytes"),
        "event_count": one.event_count + bindparam("events"),
        **{key: func.coalesce(bindparam(f"new_{key}", type_=one[key].type), one[key]) for key in _LABELS},
    }
    growth = [
        {"of": number, "bytes": len(to_json(events)), "events": len(events)}
        | {f"new_{key}": labels.get(key) for key in _LABELS}
        for number, events, labels in additions
    ]
    sql.execute(update(trajectories).where(one.number == bindparam("of")).values(changed), growth)


def events_of(number: int, sql: Connection) -> dict[str, Any]:
    query = select(session_events.c.key, session_events.c.event).where(session_events.c.trajectory == number)
    return dict(sql.execute(query.order_by(session_events.c.number)).all())


def as_trajectory(row: Mapping[Any, Any], events: dict[str, Any]) -> Trajectory:
    """It has no messages: what was said is under `metadata`."""
    return Trajectory(
        id=row["id"],
        environment=row["environment"],
        task_id=row["session_id"],
        started_at=row["created_at"],
        metadata={"session_id": row["session_id"], "task_type": row["task_type"], "events": events},
    )
