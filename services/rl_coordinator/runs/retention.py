"""Making room on disk: the files of old runs are deleted, the oldest first, unless something still needs them."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import NoReturn

from sqlalchemy import ColumnElement, Connection, delete, exists, select, update

from evomesh.contracts.controller import GET_NEEDED_RUNS
from evomesh.contracts.events.topics import SERVICES
from evomesh.contracts.publications import GET_LATEST_PUBLICATION, NOTHING_TO_PUBLISH, VERIFY_PUBLICATION
from evomesh.contracts.runs import FilesLeft, GcReport, GcRequest, RunIds, RunRef, SparedBecause
from evomesh.contracts.service import GET_HEALTH
from evomesh.contracts.workers import STORE_PROBE_KEY, run_folder, run_uuid_of
from evomesh.core.batching import batched
from evomesh.core.clock import now
from evomesh.core.errors import Unavailable
from evomesh.core.validation import StrictModel
from evomesh.infra.messaging.rpc import call_method
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.disk import Reserve
from evomesh.infra.storage.rows import all_rows
from rl_coordinator.runs import garbage_collector, lifecycle, lineage
from rl_coordinator.runs.configs import stored_config
from rl_coordinator.tables import Run, batches, imported_shards, publications, runs, task_sets, trajectories

log = logging.getLogger(__name__)

_UPLOAD_FOLDERS = ("tasks", "corpora", "imports")
_CHECK_INTERVAL_SECONDS = 120
_RECOVERY_SECONDS = 30
_VERIFY_TIMEOUT_SECONDS = 600
_UPLOAD_GRACE_SECONDS = 86_400  # a file is written before a row names it


@dataclass
class _DiskUsage:
    """Sizes in bytes, by key."""

    total: int = 0
    folders: Counter[str] = field(default_factory=Counter)  # each run, and each checkpoint or model in it
    old_uploads: dict[str, int] = field(default_factory=dict)


class _Spared(Exception):
    """A run keeps its files."""

    def __init__(self, reason: SparedBecause) -> None:
        self.reason = reason


class Retention:
    def __init__(self, service: Service, artifacts: Artifacts) -> None:
        self._settings = service.settings
        self._bus = service.bus
        self._database = service.database
        self._artifacts = artifacts
        self._reserve = Reserve(service.settings.home)
        self._clearing = asyncio.Lock()
        self._next_budget_check = 0.0
        self.problem: str | None = None

        service.jobs.append(self._keep_reserve)
        if service.settings.disk_budget_gb:
            service.periodic(self._keep_budget, every=1)

    async def make_room_to_work(self) -> None:
        """On a full disk, give up the reserve and wait until the services have recovered."""
        if not self._reserve.release_if_full():
            return
        for _ in range(_RECOVERY_SECONDS):
            await asyncio.sleep(1)
            if await self._services_are_up():
                return

    async def clear(self, request: GcRequest) -> GcReport:
        """With both limits, a run is cleared only if it is old and the store is over the budget."""
        async with self._clearing:
            run_uuids = await self._database.run(lambda sql: list(sql.scalars(select(runs.c.id))))
            usage = await asyncio.to_thread(_measure, self._artifacts, run_uuids)
            bytes_left = usage.total - await self._clear_uploads(usage, request)

            budget = (request.budget_gb or 0) * 1e9
            cleared: list[str] = []
            spared: Counter[SparedBecause] = Counter()
            old_runs = await self._database.run(partial(_old_runs, days=request.older_than_days))
            for page in batched(old_runs, 50):
                if bytes_left <= budget:
                    break
                needed_by_controller = await call_method(self._bus, GET_NEEDED_RUNS, RunIds(run_ids=page))
                for run_id in page:
                    if bytes_left <= budget:
                        break
                    if run_id in needed_by_controller:
                        spared["controller"] += 1
                        continue
                    try:
                        bytes_left -= await self._clear_run(run_id, usage, request)
                    except _Spared as error:
                        spared[error.reason] += 1
                    else:
                        cleared.append(run_id)

            if cleared and not request.dry_run:
                await garbage_collector.collect(self._database, self._artifacts)
                log.info("The files of %d old runs are deleted", len(cleared))
            return GcReport(runs=cleared, spared=spared, bytes_freed=usage.total - bytes_left, bytes_left=bytes_left)

    async def _clear_uploads(self, usage: _DiskUsage, request: GcRequest) -> int:
        """Returns the bytes freed."""
        unused = await self._database.run(partial(_unused_uploads, keys=list(usage.old_uploads)))
        if not request.dry_run:
            for key in unused:
                await asyncio.to_thread(self._artifacts.delete, key)
        return sum(usage.old_uploads[key] for key in unused)

    async def _clear_run(self, run_id: str, usage: _DiskUsage, request: GcRequest) -> int:
        """Returns the bytes freed, or raises `_Spared`. A published model is kept."""
        run = await self._database.run(lambda sql: lifecycle.get(sql, run_id))
        published_model = None
        if run.result and stored_config(run).publish != "none":
            has_published_weights = await self._require_publication(run_id, verify=not request.unverified)
            if has_published_weights:
                published_model = run.result.model_key

        def forget_files(sql: Connection) -> int:
            _require_unneeded(sql, run, has_supabase=bool(self._settings.supabase_url))
            kept = garbage_collector.checkpoints_in_use(sql, run, by_others=True)
            if published_model:
                kept.add(published_model)
            if not request.dry_run:
                _forget_files(sql, run, "model" if published_model else "none")
            return usage.folders[run_folder(run.id)] - sum(usage.folders[key] for key in kept)

        return await self._database.run(forget_files)

    async def _require_publication(self, run_id: str, *, verify: bool) -> bool:
        """Spare a run whose publication is missing or damaged. Returns whether the publication has weights."""
        ref = RunRef(run_id=run_id)
        state = await call_method(self._bus, GET_LATEST_PUBLICATION, ref)
        has_nothing_to_publish = (state.reason or "").startswith(NOTHING_TO_PUBLISH)
        if state.status != "published" and not has_nothing_to_publish:
            raise _Spared("unpublished")
        if state.status == "published" and verify:
            problem = await call_method(self._bus, VERIFY_PUBLICATION, ref, timeout=_VERIFY_TIMEOUT_SECONDS)
            if problem:
                log.warning("Run %s is not cleared: %s", run_id, problem)
                raise _Spared("unverified")
        return "model_url" in (state.event or {})

    async def _keep_reserve(self) -> NoReturn:
        try:
            while True:
                await asyncio.to_thread(self._reserve.fill)
                await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
        finally:
            self._reserve.release()

    async def _keep_budget(self) -> None:
        if time.monotonic() < self._next_budget_check:
            return
        await self.make_room_to_work()
        if self._bus.problem:
            return
        self._next_budget_check = time.monotonic() + _CHECK_INTERVAL_SECONDS
        budget_gb = self._settings.disk_budget_gb
        try:
            report = await self.clear(GcRequest(budget_gb=budget_gb))
        except Unavailable as error:
            self.problem = f"The disk budget can't be kept. {error}"
            return
        left_gb = report.bytes_left / 1e9
        if budget_gb and left_gb > budget_gb:
            self.problem = (
                f"The artifacts take {left_gb:.3g} GB, over EVOMESH_DISK_BUDGET_GB, and all that is left is needed."
            )
        else:
            self.problem = None

    async def _services_are_up(self) -> bool:
        for service in SERVICES:
            try:
                health = await call_method(self._bus, GET_HEALTH, StrictModel(), service=service)
            except Unavailable:
                return False
            if health.status == "unhealthy":
                return False
        return True


def _measure(artifacts: Artifacts, run_uuids: list[str]) -> _DiskUsage:
    """Only this mesh's files count, since the store may hold others."""
    own_folders = {*map(run_folder, run_uuids), *_UPLOAD_FOLDERS, "selections", STORE_PROBE_KEY}
    usage = _DiskUsage()
    for key, size, written_at in artifacts.files():
        parts = key.split("/")
        is_of_run = parts[0] == "runs"
        folder = "/".join(parts[:2]) if is_of_run else parts[0]
        if folder not in own_folders:
            continue
        usage.total += size
        usage.folders[folder] += size
        if is_of_run and len(parts) > 4:  # runs/UUID/attempt-1/checkpoint-3/FILE
            usage.folders["/".join(parts[:4])] += size
        is_upload = folder in _UPLOAD_FOLDERS and key.endswith((".json.gz", ".jsonl.gz"))
        if is_upload and written_at < time.time() - _UPLOAD_GRACE_SECONDS:
            usage.old_uploads[key] = size
    return usage


def _old_runs(sql: Connection, days: float) -> list[str]:
    """The runs that still have their files, the oldest first."""
    is_old = runs.c.completed_at <= now() - timedelta(days=days)
    query = select(runs.c.run_id).where(is_old, runs.c.files_left.is_(None)).order_by(runs.c.completed_at)
    return list(sql.scalars(query))


def _unused_uploads(sql: Connection, keys: list[str]) -> list[str]:
    if not keys:
        return []
    in_use = set(sql.scalars(select(task_sets.c.key)))
    of_cleared_runs: set[str] = set()
    columns = select(runs.c.config, runs.c.task_sets, runs.c.files_left, runs.c.demonstrations, runs.c.teacher_run)
    for run in all_rows(sql, Run, columns):
        own_files = (run.task_sets or {}).values()
        if run.files_left:
            of_cleared_runs.update(own_files)
        else:  # a run's test leaves out what its ancestors trained on, so it needs their files too
            in_use.update(own_files, lineage.ancestors_task_sets(sql, run))

    def is_unused(key: str) -> bool:
        if key.startswith("corpora/"):  # a corpus is copied into its tasks
            return True
        if key.startswith("imports/"):  # a killed import leaves shards that no row names
            is_listed = exists().where(trajectories.c.shard == key) | exists().where(imported_shards.c.key == key)
            return not sql.scalar(select(is_listed))
        return key in of_cleared_runs and key not in in_use

    return [key for key in keys if is_unused(key)]


def _require_unneeded(sql: Connection, run: Run, *, has_supabase: bool) -> None:
    """Spare a run whose episodes are still needed."""
    publication_numbers = select(trajectories.c.publication).where(_is_episode_of(run))
    publication_facts = select(publications.c.facts).where(publications.c.number.in_(publication_numbers))
    if any(facts.get("training_run_id") != run.run_id for facts in sql.scalars(publication_facts).all()):
        raise _Spared("named_dataset")

    manifest = run.result.trajectories_key if run.result else None
    open_imitators = exists().where(runs.c.completed_at.is_(None), runs.c.demonstrations == manifest)
    if manifest and sql.scalar(select(open_imitators)):
        raise _Spared("imitated")

    open_students = exists().where(runs.c.completed_at.is_(None), runs.c.teacher_run == run.run_id)
    if sql.scalar(select(open_students)):
        raise _Spared("imitated")

    uncatalogued_batches = exists().where(batches.c.run == run.number, ~batches.c.catalogued)
    if sql.scalar(select(uncatalogued_batches)):
        raise _Spared("unlisted")

    unsynced_episodes = exists().where(_is_episode_of(run), trajectories.c.needs_sync)
    if has_supabase and sql.scalar(select(unsynced_episodes)):
        raise _Spared("unrecorded")


def _forget_files(sql: Connection, run: Run, files_left: FilesLeft) -> None:
    """Only rows change. Garbage collection then deletes what no row names, so a crash leaves no dangling key."""
    sql.execute(delete(trajectories).where(_is_episode_of(run)))
    checkpoint_owners = [run_uuid_of(key) for key in (run.start_checkpoint, run.checkpoint) if key]
    affected = update(runs).where(runs.c.id.in_([run.id, *checkpoint_owners]))
    sql.execute(affected.values(needs_gc=True, updated_at=now()))
    cleared = update(runs).filter_by(number=run.number)
    sql.execute(cleared.values(files_left=files_left, checkpoint=None, start_checkpoint=None, needs_sync=True))


def _is_episode_of(run: Run) -> ColumnElement[bool]:
    return trajectories.c.shard.in_(select(batches.c.key).filter_by(run=run.number))
