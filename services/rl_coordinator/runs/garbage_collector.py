"""Deleting the files of a run that nothing needs: replaced checkpoints, and what dead attempts left half done."""

import asyncio
import logging
from functools import partial

from sqlalchemy import Connection, select, update

from evomesh.contracts.runs import FINAL_STATES
from evomesh.contracts.workers import run_cache_folder, run_folder
from evomesh.infra.storage.artifacts import Artifacts, StoreDown
from evomesh.infra.storage.database import Database
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.tables import Run, batches, runs

log = logging.getLogger(__name__)

_PAGE_SIZE = 100


async def collect(database: Database, artifacts: Artifacts) -> None:
    """Go through the runs that are marked `needs_gc`."""
    last_number = 0
    while page := await database.run(partial(_marked_runs, after=last_number)):
        for run, needed in page:
            last_number = run.number
            try:
                await asyncio.to_thread(_delete_unneeded, artifacts, run, needed)
            except StoreDown as error:  # this costs only disk space, and must not hold up other runs
                log.warning("Run %s keeps files that nothing needs, for now. %s", run.run_id, error)
            else:
                await database.run(partial(_unmark, run=run))


def checkpoints_in_use(sql: Connection, run: Run, *, by_others: bool = False) -> set[str]:
    """The checkpoints in a run's folder that any run names."""
    folder = run_folder(run.id)
    keys: set[str] = set()
    for column in (runs.c.start_checkpoint, runs.c.checkpoint, runs.c.earlier_checkpoint):
        in_folder = select(column).where(column > f"{folder}/", column < f"{folder}0")  # "0" follows "/"
        if by_others:
            in_folder = in_folder.where(runs.c.number != run.number)
        keys.update(sql.scalars(in_folder))
    return keys


def _marked_runs(sql: Connection, after: int) -> list[tuple[Run, set[str]]]:
    page = select(runs).where(runs.c.needs_gc, runs.c.number > after).order_by(runs.c.number).limit(_PAGE_SIZE)
    return [(run, _needed_files(sql, run)) for run in all_rows(sql, Run, page)]


def _needed_files(sql: Connection, run: Run) -> set[str]:
    needed = checkpoints_in_use(sql, run)
    if run.result and run.result.model_key and run.files_left != "none":
        needed.add(run.result.model_key)
    if not run.files_left:
        needed.update(sql.scalars(select(batches.c.key).filter_by(run=run.number)))
        if run.result and run.result.trajectories_key:
            needed.add(run.result.trajectories_key)
    return needed


def _delete_unneeded(artifacts: Artifacts, run: Run, needed: set[str]) -> None:
    """The run may have moved on since its row was read, so files that could still be recorded are left alone."""
    root = run_folder(run.id)
    if run.status in FINAL_STATES and artifacts.names(run_cache_folder(run.id)):
        artifacts.delete(run_cache_folder(run.id))
    for attempt_name in artifacts.names(root):
        attempt = _number_after("attempt-", attempt_name)
        if attempt is None or attempt > run.attempt:
            continue
        folder = f"{root}/{attempt_name}"
        has_ended = attempt < run.attempt or run.worker is None
        for name in artifacts.names(folder):
            key = f"{folder}/{name}"
            step = _number_after("checkpoint-", name)
            is_old_checkpoint = step is not None and step < run.step
            if key not in needed and (has_ended or is_old_checkpoint):
                artifacts.delete(key)
        if run.files_left and not artifacts.names(folder):
            artifacts.delete(folder)


def _unmark(sql: Connection, run: Run) -> None:
    """A run that has changed meanwhile stays marked."""
    sql.execute(update(runs).filter_by(number=run.number, updated_at=run.updated_at).values(needs_gc=False))


def _number_after(prefix: str, name: str) -> int | None:
    digits = name.removeprefix(prefix)
    return int(digits) if name.startswith(prefix) and digits.isdecimal() else None
