"""Deleting the files of a run that nothing needs: replaced checkpoints, and what dead attempts left half done."""

import asyncio
import logging
from functools import partial

from sqlalchemy import Connection, select, update

from evomesh.contracts.workers import run_folder
from evomesh.infra.storage.artifacts import Artifacts, StoreDown
from evomesh.infra.storage.database import Database
from rl_coordinator.tables import Run, batches, runs

log = logging.getLogger(__name__)


async def tidy(database: Database, artifacts: Artifacts) -> None:
    after = 0
    while page := await database.run(partial(_untidy, after)):
        for run, needed in page:
            try:
                await asyncio.to_thread(_sweep, artifacts, run, needed)
            except StoreDown as error:  # it costs only disk space, and must not hold up other runs
                log.warning("Run %s keeps files that nothing needs, for now. %s", run.run_id, error)
            else:
                await database.run(partial(_mark_tidy, run))
        after = page[-1][0].number


def held_in(sql: Connection, run: Run, *, by_others: bool = False) -> list[str]:
    """The checkpoints in a run's folder that a row names."""
    low, high = f"{run_folder(run.id)}/", f"{run_folder(run.id)}0"  # "0" follows "/"
    holders = [runs.c.number != run.number] if by_others else []
    columns = runs.c.start_checkpoint, runs.c.checkpoint, runs.c.earlier_checkpoint
    return [
        key for column in columns for key in sql.scalars(select(column).where(column > low, column < high, *holders))
    ]


def _mark_tidy(run: Run, sql: Connection) -> None:
    unchanged = runs.c.number == run.number, runs.c.updated_at == run.updated_at
    sql.execute(update(runs).where(*unchanged).values(untidy=False))


def _untidy(after: int, sql: Connection) -> list[tuple[Run, set[str | None]]]:
    found = []
    for run in sql.execute(
        select(runs).where(runs.c.untidy, runs.c.number > after).order_by("number").limit(100)
    ).all():
        result = run.result or {}
        needed = {*held_in(sql, run), result.get("model_key") if run.files_left != "none" else None}
        if not run.files_left:
            needed |= {*sql.scalars(select(batches.c.key).filter_by(run=run.number)), result.get("trajectories_key")}
        found.append((run, needed))
    return found


def _sweep(artifacts: Artifacts, run: Run, needed: set[str | None]) -> None:
    for attempt in artifacts.names(root := run_folder(run.id)):
        number = _number(attempt, "attempt-")
        # The record may have moved on since it was read, so what could still come to count is left alone.
        if number is None or number > run.attempt:
            continue
        live = number == run.attempt and run.worker is not None
        for name in artifacts.names(f"{root}/{attempt}"):
            step, key = _number(name, "checkpoint-"), f"{root}/{attempt}/{name}"
            if key not in needed and (not live or (step is not None and step < run.step)):
                artifacts.delete(key)
        if run.files_left and not artifacts.names(f"{root}/{attempt}"):
            artifacts.delete(f"{root}/{attempt}")


def _number(name: str, prefix: str) -> int | None:
    digits = name.removeprefix(prefix)
    return int(digits) if name.startswith(prefix) and digits.isdecimal() else None
