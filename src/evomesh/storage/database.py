"""A service's database. Transactions are plain functions, run one at a time in a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, DateTime, Dialect, TypeDecorator, create_engine, event
from sqlalchemy.exc import DatabaseError, DBAPIError, OperationalError

from evomesh.clock import as_utc
from evomesh.errors import Invalid, Unavailable

T = TypeVar("T")


class UtcTime(TypeDecorator[datetime]):
    """SQLite forgets time zones."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return as_utc(value) if value else None

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return as_utc(value) if value else None


def is_outage(error: BaseException) -> bool:
    """Whether the database is at fault (locked, full, damaged) and not what was asked of it."""
    return isinstance(error, OperationalError) or type(error) is DatabaseError


class Database:
    def __init__(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._file = file
        self._engine = create_engine(URL.create("sqlite", database=str(file)), connect_args={"timeout": 1})
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="database")
        event.listen(self._engine, "connect", _configure)
        # The driver's own late BEGIN would break savepoints, and let two writers deadlock.
        event.listen(self._engine, "begin", lambda sql: sql.exec_driver_sql("BEGIN IMMEDIATE"))

    async def run(self, work: Callable[[Connection], T]) -> T:
        """Run the function in a transaction, which commits unless it raises."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work)

    def wait(self, work: Callable[[Connection], T]) -> T:
        """The same, for long work that has a thread of its own."""
        return self._thread.submit(self._transact, work).result()

    def migrate(self, versions: Path, prefix: str, version_table: str) -> None:
        """Not in the thread: Alembic keeps its state in globals."""

        def upgrade(sql: Connection) -> None:
            config = Config(attributes={"connection": sql, "prefix": prefix, "version_table": version_table})
            config.set_main_option("path_separator", "newline")
            for option, path in (
                ("script_location", Path(__file__).parent / "migrations"),
                ("version_locations", versions),
            ):
                config.set_main_option(option, str(path).replace("%", "%%"))
            command.upgrade(config, "head")

        try:
            self._transact(upgrade)
        except CommandError as error:
            raise Invalid(f"{self._file} was written by a newer evomesh ({error}). Upgrade to open it.") from error

    def close(self) -> None:
        self._thread.shutdown()
        self._engine.dispose()

    def _transact(self, work: Callable[[Connection], T]) -> T:
        try:
            with self._engine.begin() as sql:
                return work(sql)
        except DBAPIError as error:
            if is_outage(error):
                raise Unavailable(f"The database {self._file.name} is unavailable: {error.orig}") from error
            raise


def _configure(connection: Any, _: object) -> None:
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
