"""What the chaos run does to a mesh."""

import asyncio
import shutil
import signal
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from random import Random

import nats
import psutil

from benchmarks.parts.audit import Witness
from evomesh.local.mesh import LocalMesh
from tests.support.hub import Hub, reply

SERVICES = ("controller", "coordinator", "publisher")
MEAN_PAUSE_SECONDS = 2


class Faults:
    def __init__(self, mesh: LocalMesh, home: Path, hub: Hub, witness: Witness, rng: Random) -> None:
        self._mesh, self._home, self._hub, self._witness, self._rng = mesh, home, hub, witness, rng
        self.made = Counter[str]()

    @staticmethod
    def prepare(home: Path) -> None:
        """The store lies behind a link, which can be turned to a plain file in one step."""
        (home / "store").mkdir()
        (home / "no-store").touch()
        (home / "artifacts").symlink_to("store")

    async def rage(self, stop: asyncio.Event) -> None:
        """Every kind comes once in each shuffled round. They overlap, unless they have one target."""
        workers = [name for name in self._mesh.children if name.startswith("worker")]
        kinds: list[tuple[str, str, Callable[[float], Awaitable[object]]]] = [
            *((f"kill {name}", name, partial(self._kill, name)) for name in (*SERVICES, *workers, "broker")),
            *((f"freeze {name}", name, partial(self._freeze, name)) for name in (*SERVICES, *workers, "broker")),
            *((f"database of {name} out", f"{name}'s", partial(self._lock, name)) for name in SERVICES),
            ("broker's store lost", "broker", self._wipe),
            ("artifact store out", "store", self._hide_store),
            ("Hub out", "hub", partial(self._spoil_hub, acts=False)),
            ("Hub's answers lost", "hub", partial(self._spoil_hub, acts=True)),
            ("events doubled and reordered", "events", self._repeat_events),
        ]
        lasting: dict[str, asyncio.Future[object]] = {}
        while not stop.is_set():
            for kind, target, make in self._rng.sample(kinds, len(kinds)):
                seconds, pause = self._rng.uniform(0.5, 5), self._rng.uniform(0, 2 * MEAN_PAUSE_SECONDS)
                if target in lasting:
                    await lasting.pop(target)
                await self._until_up(target)
                if stop.is_set():
                    break
                lasting[target] = asyncio.ensure_future(make(seconds))
                self.made[kind.rstrip("-0123456789")] += 1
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
        (process := self._mesh.children[name].process).send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            process.send_signal(signal.SIGCONT)

    async def _wipe(self, seconds: float) -> None:
        await self._kill("broker", seconds)
        shutil.rmtree(self._home / "nats")

    async def _lock(self, name: str, seconds: float) -> None:
        file = self._home / "databases" / f"{name}.sqlite3"
        with closing(sqlite3.connect(file, timeout=60, isolation_level=None, check_same_thread=False)) as sql:
            await asyncio.to_thread(sql.execute, "BEGIN EXCLUSIVE")
            await asyncio.sleep(seconds)

    async def _hide_store(self, seconds: float) -> None:
        for target, pause in (("no-store", seconds), ("store", 0)):
            (link := self._home / "link").symlink_to(target)
            link.replace(self._home / "artifacts")
            await asyncio.sleep(pause)

    async def _spoil_hub(self, seconds: float, *, acts: bool) -> None:
        self._hub.meddle = lambda _, act: act() and None if acts else reply({"error": "down"}, 503)
        await asyncio.sleep(seconds)
        self._hub.meddle = lambda _, act: act()

    async def _repeat_events(self, _: float) -> None:
        """Old ones and the newest, without the header by which the broker would drop them."""
        heard, rng = list(self._witness.heard.values()), Random(self.made.total())
        chosen = [*rng.sample(heard, min(20, len(heard))), *heard[-20:]]
        rng.shuffle(chosen)
        with suppress(nats.errors.Error):
            for subject, body in chosen:
                await self._witness.client.publish(subject, body)
