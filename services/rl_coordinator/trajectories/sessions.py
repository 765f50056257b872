"""Trajectories that grow from other systems' events: all that share a session are one."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID, uuid4, uuid5

from pydantic_core import to_json
from sqlalchemy import Connection, insert, select, update

from evomesh.clock import now
from evomesh.messaging.mailbox import Event, Transaction
from evomesh.text import storable
from evomesh.trajectories.record import Trajectory
from rl_coordinator.tables import session_events, trajectories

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
    session = session_uuid(str(name))
    trajectory_id = str(uuid5(_NAMESPACE, f"trajectory/{session}"))
    found = tx.sql.execute(select(trajectories).where(trajectories.c.id == trajectory_id)).first()
    if found is None:
        row = {
            **dict.fromkeys(("id", "prompt", "siblings"), trajectory_id),
            "session_id": session,
            "split": "train",
            "usable": False,
            "unrecorded": True,
            "size": 0,
            "event_count": 0,
            "created_at": now(),
            "updated_at": now(),
        }
        found = tx.sql.execute(insert(trajectories).values(row).returning(trajectories)).one()

    stamp = data.get("ts") or event.stored_at.isoformat()
    stored = {"timestamp": stamp, "subject": event.payload.subject, "event_type": data.get("type"), "data": data}
    labels = {key: data[key] for key in ("task_type", "environment") if isinstance(data.get(key), str)}
    extend(found.number, {f"event_{event.origin.parent_id or uuid4()}": stored}, storable(labels, nul=False), tx.sql)


def extend(number: int, events: dict[str, Any], labels: dict[str, str], sql: Connection) -> None:
    """A dataset that the session was in lacks these events, so it counts as unpublished again."""
    sql.execute(insert(session_events), [{"trajectory": number, "key": key, "event": events[key]} for key in events])
    grown = {
        "size": trajectories.c.size + len(to_json(events)),
        "event_count": trajectories.c.event_count + len(events),
    }
    changed = {"publication": None, "unrecorded": True, "updated_at": now(), **labels, **grown}
    sql.execute(update(trajectories).where(trajectories.c.number == number).values(changed))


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
