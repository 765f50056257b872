"""`evomesh up` as a child of this process, for a notebook or a script."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import ClassVar, Self

from evomesh.core.errors import EvomeshError, Unavailable
from evomesh.core.settings import NATS_PORT, PORTS, expand, load_settings
from evomesh.core.text import last_line
from evomesh.infra.children import Child, stop
from evomesh.infra.service.ports import listen

IS_UP = "evomesh is up"  # what `up` says once all is healthy

_OFFSETS = range(0, 2000, 100)
_STOP_SECONDS = 60


class OwnMesh:
    _by_home: ClassVar[dict[Path, Self]] = {}

    @classmethod
    def running_in(cls, home: str | os.PathLike[str] | None) -> Self:
        """A notebook's cell that is run again gets the mesh that it has started."""
        folder = expand(Path(home)) if home else load_settings().home
        mesh = cls._by_home.get(folder)
        if mesh is None or mesh._child.process.poll() is not None:
            mesh = cls._by_home[folder] = cls(folder)
        return mesh

    def __init__(self, home: Path) -> None:
        offset = _free_offset()
        self.url = f"http://127.0.0.1:{PORTS['coordinator'] + offset}"
        log = home / "logs" / "up.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        command = [sys.executable, "-P", "-m", "evomesh", "up", "--port-offset", str(offset)]
        with log.open(errors="replace") as lines:
            lines.seek(0, os.SEEK_END)
            self._child = _start_in_thread(lambda: Child("mesh", command, {"EVOMESH_HOME": str(home)}, log))
            atexit.register(self.stop)
            try:
                said = ""
                while IS_UP not in said:
                    has_ended = self._child.process.poll() is not None
                    said += lines.read()
                    if has_ended:
                        cause = last_line(said).removeprefix("evomesh: ")
                        raise EvomeshError(f"The mesh did not start. {cause} Its log is {log}.")
                    time.sleep(0.1)
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        stop([self._child], _STOP_SECONDS)


def _start_in_thread(start: Callable[[], Child]) -> Child:
    """Linux ends a `Child` with the thread that started it, and the caller's may be a short-lived one."""
    started: Future[Child] = Future()

    def keep() -> None:
        try:
            started.set_result(start())
        except OSError as error:
            started.set_exception(error)
        else:
            while started.result().process.poll() is None:  # `wait` would hold the lock that `poll` needs
                time.sleep(1)

    threading.Thread(target=keep, daemon=True).start()
    return started.result()


def _free_offset() -> int:
    for offset in _OFFSETS:
        try:
            for port in (NATS_PORT, *PORTS.values()):
                listen("127.0.0.1", port + offset, "the mesh", "").close()
        except Unavailable:
            continue
        return offset
    raise Unavailable("No ports are free for a mesh.")
