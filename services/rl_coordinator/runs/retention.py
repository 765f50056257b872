"""Making room: the files of old runs go, the oldest first, unless something still needs them."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Connection, delete, exists, select, update

from evomesh.contracts.events.topics import CONTROLLER, PUBLISHER, SERVICES
from evomesh.contracts.publications import NOTHING_TO_PUBLISH, JobState
from evomesh.contracts.runs import GcRequest, RunIds, RunRef
from evomesh.contracts.workers import PROBE, run_folder
from evomesh.core.batching import batched
from evomesh.core.clock import now
from evomesh.core.errors import Unavailable
from evomesh.core.validation import StrictModel
from evomesh.infra.messaging.rpc import call
from evomesh.infra.service.service import Service
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.disk import Reserve
from rl_coordinator.runs import garbage_collector, lineage
from rl_coordinator.tables import Run, batches, imported_shards, publications, runs, task_sets, trajectories

log = logging.getLogger(__name__)

_FOLDERS = ("tasks", "corpora", "imports", "selections", PROBE)
_BUDGET_SECONDS = 120
_RECOVERY_SECONDS = 30
_VERIFY_SECONDS = 600
_UPLOAD_GRACE_SECONDS = 86_400  # a file is written before a row names it


class Retention:
    def __init__(self, service: Service, artifacts: Artifacts) -> None:
        self._service, self._database, self._artifacts = service, service.database, artifacts
        self._one_at_a_time, self._due = asyncio.Lock(), 0.0
        self._reserve = Reserve(service.settings.home)
        self.problem: str | None = None

    async def keep_reserve(self) -> NoReturn:
        try:
            while True:
                await asyncio.to_thread(self._reserve.fill)
                await asyncio.sleep(_BUDGET_SECONDS)
        finally:
            self._reserve.release()

    async def make_room_to_work(self) -> None:
        """On a full disk, give up the reserve and wait until the other services are back."""
        if not self._reserve.release_if_full():
            return
        for _ in range(_RECOVERY_SECONDS):
            await asyncio.sleep(1)
            with suppress(Unavailable):
                for service in SERVICES:
                    health = await call(self._service.bus, service, "health", StrictModel())
                    if health["status"] == "unhealthy":
                        break
                else:
                    return

    async def keep_budget(self) -> None:
        if time.monotonic() < self._due:
            return
        await self.make_room_to_work()
        if self._service.bus.problem:
            return
        budget, self._due = self._service.settings.disk_budget_gb, time.monotonic() + _BUDGET_SECONDS
        try:
            left = (await self.clear(GcRequest(budget_gb=budget)))["bytes_left"] / 1e9
        except Unavailable as error:
            self.problem = f"The disk budget can't be kept. {error}"
            return
        words = f"The artifacts take {left:.3g} GB, over EVOMESH_DISK_BUDGET_GB, and all that is left is needed."
        self.problem = words if budget and left > budget else None

    async def clear(self, request: GcRequest) -> dict[str, Any]:
        """With both limits, a run goes only if it is old and the store is over the budget."""
        async with self._one_at_a_time:
            ids = await self._database.run(lambda sql: sql.scalars(select(runs.c.id)).all())
            sizes, uploads = await asyncio.to_thread(self._measure, {*map(run_folder, ids), *_FOLDERS})
            left = before = sum(size for key, size in sizes.items() if key.count("/") < 2)
            for key in await self._database.run(partial(_unused, list(uploads))):
                left -= uploads[key]
                if not request.dry_run:
                    await asyncio.to_thread(self._artifacts.delete, key)
            cleared, spared, budget = list[str](), Counter[str](), (request.budget_gb or 0) * 1e9
            ended = select(runs.c.run_id).where(
                runs.c.completed_at <= now() - timedelta(days=request.older_than_days), runs.c.files_left.is_(None)
            )
            candidates = await self._database.run(lambda sql: sql.scalars(ended.order_by(runs.c.completed_at)).all())
            for page in batched(candidates, 50):
                if left <= budget:
                    break
                needed = await call(self._service.bus, CONTROLLER, "needed", RunIds(run_ids=page))
                for run_id in (run_id for run_id in page if left > budget):
                    why, freed = ("controller", 0) if run_id in needed else await self._clear(run_id, sizes, request)
                    spared.update(filter(None, [why]))
                    cleared += [] if why else [run_id]
                    left -= freed
            if cleared and not request.dry_run:
                await garbage_collector.tidy(self._database, self._artifacts)
                log.info("The files of %d old runs are deleted", len(cleared))
            return {"runs": cleared, "spared": spared, "bytes_freed": before - left, "bytes_left": left}

    async def _clear(self, run_id: str, sizes: Counter[str], request: GcRequest) -> tuple[str | None, int]:
        """Why the run is spared, or else how many bytes it frees."""
        run, model = (
            await self._database.run(lambda sql: sql.execute(select(runs).filter_by(run_id=run_id)).one()),
            None,
        )
        if run.status == "completed" and run.config["publish"] != "none":
            state = JobState.model_validate(
                await call(self._service.bus, PUBLISHER, "last_word", RunRef(run_id=run_id))
            )
            if state.status != "published" and not (state.reason or "").startswith(NOTHING_TO_PUBLISH):
                return "unpublished", 0
            if state.status == "published" and not request.unverified:
                ref = RunRef(run_id=run_id)
                problem = await call(self._service.bus, PUBLISHER, "verify", ref, timeout=_VERIFY_SECONDS)
                if problem:
                    log.warning("Run %s is not cleared: %s", run_id, problem)
                    return "unverified", 0
            model = run.result.get("model_key") if "model_url" in (state.event or {}) else None

        def give_up(sql: Connection) -> tuple[str | None, int]:
            if why := _why_needed(sql, run, recorded=bool(self._service.settings.supabase_url)):
                return why, 0
            kept = {model, *garbage_collector.held_in(sql, run, by_others=True)}
            if not request.dry_run:
                _forget_files(sql, run, "model" if model else "none")
            return None, sizes[run_folder(run.id)] - sum(sizes[key] for key in kept if key)

        return await self._database.run(give_up)

    def _measure(self, ours: set[str]) -> tuple[Counter[str], dict[str, int]]:
        """Bytes by run, and by folder of weights; and the uploads that are old enough to go."""
        sizes, uploads = Counter[str](), {}
        for key, size, written in self._artifacts.files():
            parts = key.split("/")
            if (folder := "/".join(parts[: 2 if parts[0] == "runs" else 1])) not in ours:
                continue
            sizes[folder] += size
            if parts[0] == "runs" and len(parts) > 4:
                sizes["/".join(parts[:4])] += size
            if (
                parts[0] in ("tasks", "corpora", "imports")
                and written < time.time() - _UPLOAD_GRACE_SECONDS
                and key.endswith((".json.gz", ".jsonl.gz"))
            ):
                uploads[key] = size
        return sizes, uploads


def _unused(keys: list[str], sql: Connection) -> list[str]:
    """Corpora, which are copied into their tasks, what a killed import left, and tasks that only cleared runs had."""
    used = set(sql.scalars(select(task_sets.c.key)))
    named = set[str]()
    for run in sql.execute(select(runs.c.config, runs.c.task_sets, runs.c.files_left)).all() if keys else ():
        if run.files_left:
            named.update((run.task_sets or {}).values())
        elif run.task_sets:  # a descendant's test leaves out what its ancestors trained on
            used.update(run.task_sets.values(), lineage.task_sets_trained_on(sql, run))

    def is_unused(key: str) -> bool:
        if key.startswith("imports/"):
            listed = exists().where(trajectories.c.shard == key) | exists().where(imported_shards.c.key == key)
            return not sql.scalar(select(listed))
        return key.startswith("corpora/") or (key in named and key not in used)

    return list(filter(is_unused, keys))


def _why_needed(sql: Connection, run: Run, *, recorded: bool) -> str | None:
    own = trajectories.c.shard.in_(select(batches.c.key).filter_by(run=run.number))
    holding = select(publications.c.facts).where(
        publications.c.number.in_(select(trajectories.c.publication).where(own))
    )
    if any(facts.get("training_run_id") != run.run_id for facts in sql.scalars(holding).all()):
        return "named_dataset"
    imitated = exists().where(
        runs.c.completed_at.is_(None), runs.c.demonstrations == ((run.result or {}).get("trajectories_key") or "")
    )
    checks = {
        "imitated": imitated,
        "unlisted": exists().where(batches.c.run == run.number, ~batches.c.catalogued),
    } | ({"unrecorded": exists().where(own, trajectories.c.unrecorded)} if recorded else {})
    return next((why for why, holds in checks.items() if sql.scalar(select(holds))), None)


def _forget_files(sql: Connection, run: Run, left: str) -> None:
    """The janitor deletes what no row names, so a crash here loses nothing that is still listed."""
    sql.execute(delete(trajectories).where(trajectories.c.shard.in_(select(batches.c.key).filter_by(run=run.number))))
    owners = [run.id, *(key.split("/")[1] for key in (run.start_checkpoint, run.checkpoint) if key)]
    sql.execute(update(runs).where(runs.c.id.in_(owners)).values(untidy=True, updated_at=now()))
    gone = {"checkpoint": None, "start_checkpoint": None, "unrecorded": True}
    sql.execute(update(runs).filter_by(number=run.number).values(files_left=left, **gone))
