"""Connecting to SQLite or PostgreSQL. On both, a service's transactions run one at a time, also across processes."""

import json
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from evomesh.errors import Invalid
from evomesh.text import storable

_PATIENCE = {"connect_timeout": 3, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}
# For the transaction alone, which a pooler allows. The second frees the lock of a process that is frozen.
_LIMITS = "set_config('lock_timeout', '2s', true), set_config('idle_in_transaction_session_timeout', '60s', true)"


def sqlite(file: Path) -> Engine:
    file.parent.mkdir(parents=True, exist_ok=True)
    engine = create_engine(URL.create("sqlite", database=str(file)), connect_args={"timeout": 1})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    # The driver's own late BEGIN would break savepoints, and let two writers deadlock.
    event.listen(engine, "begin", lambda sql: sql.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine


def postgres(address: str, owner: str) -> Engine:
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        url = None  # its message would show the password
    if url is None or url.get_backend_name() not in ("postgres", "postgresql") or "@" in (url.host or ""):
        raise Invalid(
            "DATABASE_URL must be like postgresql://user@host:5432/name, with any @ in a password as %40. "
            "Unset it for SQLite."
        )
    if not find_spec("psycopg"):
        raise Invalid("DATABASE_URL needs the `cluster` extra. Install evomesh with `[cluster]`.")
    options = {name: value for name, value in _PATIENCE.items() if name not in url.query}
    engine = create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args=options | {"prepare_threshold": None, "client_encoding": "utf8"},  # a pooler keeps none prepared
        json_serializer=_as_json,
        hide_parameters=True,
    )
    event.listen(engine, "connect", _replace_nul)

    @event.listens_for(engine, "begin")
    def lock(sql: Connection) -> None:
        key = zlib.crc32(f"evomesh {owner}".encode())
        sql.exec_driver_sql(
            f"SELECT {_LIMITS}; SELECT pg_advisory_xact_lock({key - 2**31}, hashtext(current_schema()))"
        )

    return engine


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(storable(value))


def _replace_nul(connection: Any, _: object) -> None:
    """PostgreSQL's text can't hold it."""
    from psycopg.types.string import StrDumperUnknown

    class Dumper(StrDumperUnknown):
        def dump(self, obj: str) -> Any:
            return super().dump(storable(obj, nul=False) if "\0" in obj else obj)

    connection.adapters.register_dumper(str, Dumper)
