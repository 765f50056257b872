"""Sessions: other systems' events that share a session id make one trajectory, which grows with each event."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID, uuid4, uuid5

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, func, insert, select, update

from evomesh.contracts.events.payloads import GeometryEvent, TokenismGeometryEvent
from evomesh.core.clock import now
from evomesh.core.text import storable
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.messaging.mailbox import Event, Transaction
from rl_coordinator.tables import JsonObject, session_events, trajectories

_NAMESPACE = UUID("6f1d3c0a-8b5e-4e0f-9d57-2a4c7e91b3d6")


@dataclass
class NewEvents:
    """Events to append to a session. A label that is None keeps its value."""

    events: JsonObject  # by their keys
    task_type: str | None = None
    environment: str | None = None


def session_uuid(name: str) -> str:
    """Supabase's column takes only UUIDs, so any other name is mapped to one."""
    try:
        return str(UUID(name))
    except ValueError:
        return str(uuid5(_NAMESPACE, name))


def add_event(tx: Transaction, event: Event[GeometryEvent] | Event[TokenismGeometryEvent]) -> None:
    """An event without a session belongs to no trajectory."""
    data = storable(event.payload.as_sent())
    name = _session_name(data)
    if name is None:
        return
    key = f"event_{event.origin.parent_id or uuid4()}"
    stored = {
        "timestamp": data.get("ts") or event.stored_at.isoformat(),
        "subject": event.payload.subject,
        "event_type": data.get("type"),
        "data": data,
    }
    new = NewEvents({key: stored}, task_type=_label(data, "task_type"), environment=_label(data, "environment"))
    tx.gather(_add_events, (session_uuid(name), new))


def _session_name(data: JsonObject) -> str | None:
    for key in ("session_id", "session"):
        name = data.get(key)
        if isinstance(name, str | int) and name != "":
            return str(name)
    return None


def _label(data: JsonObject, key: str) -> str | None:
    return storable(data[key], nul=False) if isinstance(data.get(key), str) else None


def _add_events(tx: Transaction, additions: list[tuple[str, NewEvents]]) -> None:
    """Each addition names its session. A session that is new gets a trajectory."""
    trajectory_ids = {session_id: str(uuid5(_NAMESPACE, f"trajectory/{session_id}")) for session_id, _ in additions}
    query = select(trajectories.c.id, trajectories.c.number).where(trajectories.c.id.in_(trajectory_ids.values()))
    numbers = dict(tx.sql.execute(query).all())
    new_rows = [
        {"id": trajectory_id, "session_id": session_id, "prompt": trajectory_id, "siblings": trajectory_id}
        for session_id, trajectory_id in trajectory_ids.items()
        if trajectory_id not in numbers
    ]
    if new_rows:
        insert_empty = insert(trajectories).values(
            split="train", usable=False, size=0, event_count=0, created_at=now(), updated_at=now()
        )
        tx.sql.execute(insert_empty, new_rows)
        numbers = dict(tx.sql.execute(query).all())
    append_events(tx.sql, [(numbers[trajectory_ids[session_id]], new) for session_id, new in additions])


def append_events(sql: Connection, additions: list[tuple[int, NewEvents]]) -> None:
    """Each addition has its trajectory's number. No dataset has the new events, so the session is unpublished again."""
    event_rows = []
    changes = []
    for number, new in additions:
        for key, event in new.events.items():
            event_rows.append({"trajectory": number, "key": key, "event": event})
        changes.append(
            {
                "trajectory_number": number,
                "new_bytes": len(to_json(new.events)),
                "new_events": len(new.events),
                "new_task_type": new.task_type,
                "new_environment": new.environment,
            }
        )
    sql.execute(insert(session_events), event_rows)

    column = trajectories.c
    grow = update(trajectories).values(
        publication=None,
        needs_sync=True,
        updated_at=now(),
        size=column.size + bindparam("new_bytes"),
        event_count=column.event_count + bindparam("new_events"),
        task_type=func.coalesce(bindparam("new_task_type", type_=column.task_type.type), column.task_type),
        environment=func.coalesce(bindparam("new_environment", type_=column.environment.type), column.environment),
    )
    sql.execute(grow.where(column.number == bindparam("trajectory_number")), changes)


def events_of(sql: Connection, trajectory_number: int) -> JsonObject:
    query = select(session_events.c.key, session_events.c.event).filter_by(trajectory=trajectory_number)
    return dict(sql.execute(query.order_by(session_events.c.number)).all())


def as_trajectory(
    trajectory_id: str,
    session_id: str,
    events: JsonObject,
    *,
    task_type: str | None,
    environment: str | None,
    created_at: datetime | None,
) -> Trajectory:
    """A session has no messages: its events are under `metadata`."""
    return Trajectory(
        id=trajectory_id,
        environment=environment,
        task_id=session_id,
        started_at=created_at,
        metadata={"session_id": session_id, "task_type": task_type, "events": events},
    )
