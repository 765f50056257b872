"""A service's database. Transactions are plain functions, run one at a time in a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial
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
        self._gathered: list[tuple[Callable[[Connection], Any], asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None
        event.listen(self._engine, "connect", _configure)
        # The driver's own late BEGIN would break savepoints, and let two writers deadlock.
        event.listen(self._engine, "begin", lambda sql: sql.exec_driver_sql("BEGIN IMMEDIATE"))

    async def run(self, work: Callable[[Connection], T]) -> T:
        """Run the function in a transaction, which commits unless it raises."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work)

    async def together(self, work: Callable[[Connection], T]) -> T:
        """The same, sharing one commit with the calls that wait beside it."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._gathered.append((work, outcome))
        if not self._committing or self._committing.done():
            self._committing = asyncio.create_task(self._commit_gathered())
        return await outcome

    async def _commit_gathered(self) -> None:
        while self._gathered:
            group, self._gathered = self._gathered, []
            try:
                outcomes = await self.run(partial(_each, [work for work, _ in group]))
            except Exception as error:  # noqa: BLE001 (each caller gets it)
                outcomes = [(None, error)] * len(group)
            for (_, outcome), (result, failure) in zip(group, outcomes, strict=True):
                if not outcome.done():
                    outcome.set_exception(failure) if failure else outcome.set_result(result)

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


def _each(works: list[Callable[[Connection], Any]], sql: Connection) -> list[tuple[Any, Exception | None]]:
    """One that raises is undone alone. SQLAlchemy's own savepoints cost as much as three statements."""
    outcomes: list[tuple[Any, Exception | None]] = []
    for work in works:
        sql.exec_driver_sql("SAVEPOINT one")
        try:
            outcomes.append((work(sql), None))
        except Exception as error:
            if is_outage(error):
                raise
            sql.exec_driver_sql("ROLLBACK TO one")
            outcomes.append((None, error))
        sql.exec_driver_sql("RELEASE one")
    return outcomes


def _configure(connection: Any, _: object) -> None:
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
