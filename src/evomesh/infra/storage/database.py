"""A service's database. Transactions are plain functions, run one at a time in a thread."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Column, ColumnElement, Connection, delete, select
from sqlalchemy.exc import DatabaseError, DBAPIError, InterfaceError, OperationalError

from evomesh.core.errors import Invalid, Unavailable
from evomesh.infra.storage import engines

log = logging.getLogger(__name__)

T = TypeVar("T")


def is_outage(error: BaseException) -> bool:
    """Whether the database is at fault (locked, full, damaged) and not what was asked of it."""
    state = getattr(getattr(error, "orig", None), "sqlstate", None)
    if str(state).startswith("54"):  # a value beyond one of its limits
        return False
    if state in ("25006", "25P03"):  # read-only, as after a failover; idle for too long
        return True
    return isinstance(error, OperationalError | InterfaceError) or type(error) is DatabaseError


class Database:
    def __init__(self, file: Path, url: str | None = None, schema: str | None = None) -> None:
        """With a `url`, the tables are in that PostgreSQL and not in the file."""
        self._engine = engines.postgres(url, file.stem, schema) if url else engines.sqlite(file)
        self._schema = schema
        self._name = f"{self._engine.url.database} at {self._engine.url.host}" if url else file.name
        if url and file.exists():
            log.warning("DATABASE_URL is set, so what %s holds is not used.", file)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="database")
        self._waiting: list[tuple[Callable[[Connection], Any], asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None
        self._paused_because: str | None = None
        self._fence: Callable[[Connection], None] | None = None

    async def run(self, work: Callable[[Connection], T]) -> T:
        """Run the function in a transaction, which commits unless it raises."""
        self._check_open()
        return await asyncio.get_running_loop().run_in_executor(self._thread, copy_context().run, self._transact, work)

    async def run_unfenced(self, work: Callable[[Connection], T]) -> T:
        """For setting up, and for the lease itself. It also works while the database is paused."""
        return await asyncio.wrap_future(self._thread.submit(self._transact, work, fenced=False))

    def pause(self, reason: str) -> None:
        """Transactions fail as in an outage, until `resume`."""
        self._paused_because = reason

    def resume(self, fence: Callable[[Connection], None]) -> None:
        """The fence runs first in each transaction."""
        self._fence = fence
        self._paused_because = None

    async def run_grouped(self, work: Callable[[Connection], T]) -> T:
        """Like `run`, with a group commit: calls that wait at the same time share one transaction."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((work, outcome))
        if not self._committing or self._committing.done():
            self._committing = asyncio.create_task(self._commit_waiting())
        return await outcome

    async def _commit_waiting(self) -> None:
        while self._waiting:
            group = self._waiting
            self._waiting = []
            try:
                outcomes = await self.run(partial(_run_each, [work for work, _ in group]))
            except Exception as error:  # noqa: BLE001 (each caller gets it)
                outcomes = [(None, error)] * len(group)
            for (_, outcome), (result, failure) in zip(group, outcomes, strict=True):
                if outcome.done():  # its caller was cancelled
                    continue
                if failure:
                    outcome.set_exception(failure)
                else:
                    outcome.set_result(result)

    async def purge(self, key: Column[Any], *conditions: ColumnElement[bool]) -> None:
        """Delete rows, a few at a time, so that other work goes on."""
        some = delete(key.table).where(key.in_(select(key).where(*conditions).limit(5000)))
        while await self.run(lambda sql: sql.execute(some).rowcount):
            pass

    def wait(self, work: Callable[[Connection], T]) -> T:
        """Like `run`, but blocking. It is for long work that has a thread of its own."""
        self._check_open()
        return self._thread.submit(self._transact, work).result()

    async def await_server(self, migrate: Callable[[], None], *, is_shared: bool) -> None:
        """Until it answers and has the tables, transactions fail as in an outage."""
        self._paused_because = f"The database {self._name} has not answered yet"
        while self._paused_because:
            try:
                await self.run_unfenced(partial(engines.prepare_postgres, schema=self._schema, is_shared=is_shared))
                migrate()
                self._paused_because = None
            except Unavailable as error:
                self._paused_because = str(error)
                log.warning("%s. Trying again.", error)
                await asyncio.sleep(1)
            except DBAPIError as error:
                raise Invalid(f"The schema can't be set up in the database {self._name}: {_cause(error)}") from error

    def migrate(self, versions: Path, prefix: str, version_table: str) -> None:
        """Not in the thread: Alembic keeps its state in globals."""

        def upgrade(sql: Connection) -> None:
            config = Config(attributes={"connection": sql, "prefix": prefix, "version_table": version_table})
            config.set_main_option("path_separator", "newline")
            locations = {"script_location": Path(__file__).parent / "migrations", "version_locations": versions}
            for option, path in locations.items():
                config.set_main_option(option, str(path).replace("%", "%%"))
            command.upgrade(config, "head")

        try:
            self._transact(upgrade)
        except CommandError as error:
            raise Invalid(
                f"The database {self._name} was written by a newer evomesh ({error}). Upgrade to open it."
            ) from error
        except DBAPIError as error:
            raise Invalid(f"The tables can't be set up in the database {self._name}: {_cause(error)}") from error

    def close(self) -> None:
        self._thread.shutdown()
        self._engine.dispose()

    def _check_open(self) -> None:
        if self._paused_because:
            raise Unavailable(self._paused_because)

    def _transact(self, work: Callable[[Connection], T], *, fenced: bool = True) -> T:
        try:
            with self._engine.begin() as sql:
                if fenced and self._fence:
                    self._fence(sql)
                return work(sql)
        except DBAPIError as error:
            if is_outage(error):
                raise Unavailable(f"The database {self._name} is unavailable: {_cause(error)}") from error
            raise


def _cause(error: DBAPIError) -> str:
    return str(error.orig).partition("\n")[0]


def _run_each(works: list[Callable[[Connection], Any]], sql: Connection) -> list[tuple[Any, Exception | None]]:
    """Only a function that raises is rolled back. SQLAlchemy's own savepoints cost as much as three statements."""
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
