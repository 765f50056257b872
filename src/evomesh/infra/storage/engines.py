"""Connecting to SQLite or PostgreSQL. On both, a service's transactions run one at a time, also across processes."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError

from evomesh.core.errors import Invalid
from evomesh.core.extras import require_extra
from evomesh.core.text import storable

_TIMEOUTS = {"connect_timeout": 3, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}
# For the transaction alone, which a pooler allows. The second frees the lock of a process that is frozen.
_LIMITS = "set_config('lock_timeout', '2s', true), set_config('idle_in_transaction_session_timeout', '60s', true)"


def sqlite(file: Path) -> Engine:
    file.parent.mkdir(parents=True, exist_ok=True)
    engine = create_engine(URL.create("sqlite", database=str(file)), connect_args={"timeout": 1})

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
            connection.execute(f"PRAGMA {pragma}")

    # The driver's own late BEGIN would break savepoints, and let two writers deadlock.
    event.listen(engine, "begin", lambda sql: sql.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine


def postgres(address: str, owner: str, schema: str | None = None) -> Engine:
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        url = None  # its message would show the password
    if url is None or url.get_backend_name() not in ("postgres", "postgresql") or "@" in (url.host or ""):
        raise Invalid(
            "DATABASE_URL must be like postgresql://user@host:5432/name, with any @ in a password as %40. "
            "Unset it for SQLite."
        )
    require_extra("psycopg", extra="cluster", purpose="DATABASE_URL")
    options = {name: value for name, value in _TIMEOUTS.items() if name not in url.query}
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
        path = f", set_config('search_path', '\"{schema}\"', true)" if schema else ""
        name = f"'{schema}'" if schema else "current_schema()"
        sql.exec_driver_sql(f"SELECT {_LIMITS}{path}; SELECT pg_advisory_xact_lock({key - 2**31}, hashtext({name}))")

    return engine


def prepare_postgres(sql: Connection, schema: str | None, *, is_shared: bool) -> None:
    """Make sure that our tables would land where the operator wants them."""
    if schema and sql.scalar(text("SELECT current_schema()")) != schema:
        sql.exec_driver_sql("SELECT pg_advisory_xact_lock(0, 0)")  # the services may start together
        sql.exec_driver_sql(f'CREATE SCHEMA IF NOT EXISTS "{schema}"')
        if sql.scalar(text("SELECT current_schema()")) != schema:
            raise Invalid(f"EVOMESH_DATABASE_SCHEMA: the database's user may not use the schema {schema}.")
    asked = re.search(r"search_path=\"?(\w+)", str(sql.engine.url.query.get("options", "")))
    if asked and not schema and asked[1].lower() not in sql.execute(text("SHOW search_path")).scalar_one().lower():
        raise Invalid(
            "DATABASE_URL has a search_path that the server ignores, as a pooler does. Take it out, and set "
            "EVOMESH_DATABASE_SCHEMA to the schema that is to hold the tables, or that holds them already."
        )
    tables = inspect(sql).get_table_names(schema)
    if tables and not is_shared and not any(name.endswith("_mailbox_version") for name in tables):
        raise Invalid(
            f"DATABASE_URL names a database with another program's tables, such as {min(tables)}. Unset it for SQLite, "
            "give evomesh a schema of its own with EVOMESH_DATABASE_SCHEMA, or set EVOMESH_DATABASE_SHARED=true."
        )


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
