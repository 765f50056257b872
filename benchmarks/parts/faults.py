"""What the chaos run does to a mesh."""

import asyncio
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryFile

import nats
import psutil

from benchmarks.parts.audit import Witness
from benchmarks.parts.backends import Cluster
from benchmarks.parts.damage import Damage
from evomesh.cli.local.mesh import LocalMesh, command_for
from evomesh.core.settings import Role
from evomesh.infra.children import Child, stop
from tests.support.broker import free_port
from tests.support.hub import Hub, reply

SERVICES: tuple[Role, ...] = ("controller", "coordinator", "publisher")
MEAN_PAUSE_SECONDS = 2
LEASE_SECONDS = 3

# A name, a target, and what makes it last for so many seconds. One that returns False has found nothing to harm.
Fault = tuple[str, str, Callable[[float], Awaitable[object]]]


@dataclass
class Surroundings:
    home: Path
    hub: Hub
    has_small_disk: bool
    clock_offset: Path | None
    cluster: Cluster | None


class Faults:
    def __init__(self, mesh: LocalMesh, around: Surroundings, witness: Witness, damage: Damage, rng: Random) -> None:
        self._mesh = mesh
        self._around = around
        self._home = around.home
        self._hub = around.hub
        self._witness = witness
        self._damage = damage
        self._rng = rng
        self.made = Counter[str]()

    @staticmethod
    def prepare(home: Path) -> None:
        """The store lies behind a link, which can be turned to a plain file in one step."""
        (home / "store").mkdir()
        (home / "no-store").touch()
        (home / "artifacts").symlink_to("store")

    def _kinds(self) -> list[Fault]:
        around = self._around
        kinds: list[Fault] = [
            *((f"kill {name}", name, partial(self._kill, name)) for name in self._mesh.children),
            *((f"freeze {name}", name, partial(self._freeze, name)) for name in self._mesh.children),
            *((f"second {name}", name, partial(self._double, name)) for name in SERVICES),
            ("Hub out", "hub", partial(self._spoil_hub, acts=False)),
            ("Hub's answers lost", "hub", partial(self._spoil_hub, acts=True)),
            ("events doubled and reordered", "events", self._repeat_events),
            ("checkpoint damaged", "checkpoint", self._damage_checkpoint),
            ("final weights damaged", "weights", lambda _: self._damage.final_weights()),
        ]
        if around.cluster:
            kinds.append(("database connections cut", "database", partial(self._cut_connections, around.cluster)))
            kinds.append(("artifact store out", "store", partial(_freeze, around.cluster.store.process)))
        else:
            kinds += [(f"database of {name} out", f"{name}'s", partial(self._lock, name)) for name in SERVICES]
            kinds.append(("broker's store lost", "broker", self._wipe))
            kinds.append(("artifact store out", "store", self._hide_store))
        if around.has_small_disk:
            kinds.append(("disk full", "disk", self._fill_disk))
        if around.clock_offset:
            kinds.append(("clock a day back", "clock", partial(_move_clock, around.clock_offset, "-1d")))
            kinds.append(("clock a day ahead", "clock", partial(_move_clock, around.clock_offset, "+1d")))
        return kinds

    async def rage(self, over: asyncio.Event) -> None:
        """Every kind comes once in each shuffled round. They overlap, unless they have one target."""

        async def counted(kind: str, fault: Awaitable[object]) -> None:
            if await fault is not False:
                self.made[kind.rstrip("-0123456789")] += 1

        kinds = self._kinds()
        lasting: dict[str, asyncio.Task[None]] = {}
        while not over.is_set():
            for kind, target, make in self._rng.sample(kinds, len(kinds)):
                seconds = self._rng.uniform(0.5, 5)
                pause = self._rng.uniform(0, 2 * MEAN_PAUSE_SECONDS)
                if target in lasting:
                    await lasting.pop(target)
                await self._until_up(target)
                if over.is_set():
                    break
                lasting[target] = asyncio.create_task(counted(kind, make(seconds)))
                await asyncio.sleep(pause)
        await asyncio.gather(*lasting.values())

    async def _until_up(self, name: str) -> None:
        """A process that has not come up yet has nothing to lose."""
        while child := self._mesh.children.get(name):
            with suppress(psutil.Error):
                if child.process.poll() is None and any(
                    one.status == "ESTABLISHED" for one in psutil.Process(child.process.pid).net_connections()
                ):
                    return
            await asyncio.sleep(0.1)

    async def _kill(self, name: str, _: float) -> None:
        self._mesh.children[name].process.kill()
        self._mesh.children[name].process.wait()

    async def _freeze(self, name: str, seconds: float) -> None:
        await _freeze(self._mesh.children[name].process, seconds)

    async def _double(self, role: Role, seconds: float) -> None:
        """The first copy stands still until the second has taken over, and then wakes up beside it."""
        settings = {"NATS_URL": self._mesh.nats_url, "EVOMESH_PORT": str(free_port())}
        second = Child(role, command_for(role), settings, self._mesh.logs / f"second-{role}.log")
        try:
            await asyncio.sleep(3)
            await self._freeze(role, LEASE_SECONDS + 2)
            await asyncio.sleep(seconds)
        finally:
            await asyncio.to_thread(stop, [second])

    async def _damage_checkpoint(self, seconds: float) -> bool:
        """A checkpoint is read only by the next attempt."""
        if not await self._damage.checkpoint():
            return False
        for name in self._mesh.children:
            if name.startswith("worker"):
                await self._kill(name, seconds)
        return True

    async def _fill_disk(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with TemporaryFile(dir=self._home, buffering=0) as filler:
            while time.monotonic() < deadline:  # what is freed meanwhile is taken too
                size = os.fstat(filler.fileno()).st_size
                with suppress(OSError):
                    os.posix_fallocate(filler.fileno(), size, shutil.disk_usage(self._home).free)
                await asyncio.sleep(0.02)

    async def _cut_connections(self, cluster: Cluster, seconds: float) -> None:
        cut = "select pg_terminate_backend(pid) from pg_stat_activity where datname like 'test%'"
        for _ in range(round(2 * seconds)):
            await asyncio.to_thread(cluster.database.run, cut)
            await asyncio.sleep(0.4)

    async def _wipe(self, seconds: float) -> None:
        await self._kill("broker", seconds)
        shutil.rmtree(self._home / "nats")

    async def _lock(self, name: str, seconds: float) -> bool:
        file = self._home / "databases" / f"{name}.sqlite3"
        with closing(sqlite3.connect(file, timeout=60, isolation_level=None, check_same_thread=False)) as sql:
            try:
                await asyncio.to_thread(sql.execute, "BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:  # the disk is full
                return False
            await asyncio.sleep(seconds)
        return True

    async def _hide_store(self, seconds: float) -> None:
        for target, pause in (("no-store", seconds), ("store", 0)):
            link = self._home / "link"
            link.symlink_to(target)
            link.replace(self._home / "artifacts")
            await asyncio.sleep(pause)

    async def _spoil_hub(self, seconds: float, *, acts: bool) -> None:
        self._hub.meddle = lambda _, act: act() and None if acts else reply({"error": "down"}, 503)
        await asyncio.sleep(seconds)
        self._hub.meddle = lambda _, act: act()

    async def _repeat_events(self, _: float) -> None:
        """Old ones and the newest, without the header by which the broker would drop them."""
        heard = list(self._witness.heard.values())
        rng = Random(self.made.total())
        chosen = [*rng.sample(heard, min(20, len(heard))), *heard[-20:]]
        rng.shuffle(chosen)
        with suppress(nats.errors.Error):
            for subject, body in chosen:
                await self._witness.client.publish(subject, body)


async def _freeze(process: subprocess.Popen[bytes], seconds: float) -> None:
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        process.send_signal(signal.SIGCONT)


async def _move_clock(file: Path, offset: str, seconds: float) -> None:
    """There and back, so each is two jumps."""
    for text, pause in ((offset, 2 + seconds), ("+0", 0)):
        file.with_name("new").write_text(text)
        file.with_name("new").replace(file)
        await asyncio.sleep(pause)
