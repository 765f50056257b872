"""A mesh on this machine for a benchmark, apart from the user's settings and state."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from evomesh.cli.local.mesh import LocalMesh
from evomesh.core.settings import Settings
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.episodes import batches_in, episodes_in


def forget_settings() -> None:
    for field in Settings.model_fields.values():
        os.environ.pop(str(field.alias), None)


@contextmanager
def own_home(**variables: str) -> Iterator[Path]:
    """Under the environment's folder, since the system's temporary one may be in memory."""
    forget_settings()
    with TemporaryDirectory(dir=sys.prefix) as home, chdir(home):  # away from any .env
        os.environ |= {"EVOMESH_HOME": home, "EVOMESH_PUBLISH_TO": "local"} | variables
        yield Path(home)


@contextmanager
def running(port_offset: int, workers: int = 0, *, serves: bool = False) -> Iterator[LocalMesh]:
    mesh = LocalMesh(Settings(), workers, port_offset, lambda line: print(line, file=sys.stderr), serves=serves)
    with mesh.running(log_to_files=True, health_timeout=120):
        yield mesh


def evomesh(url: str, *words: str) -> dict[str, Any]:
    """A command's result. A request with the id of an earlier run only follows that run."""
    command = [sys.executable, "-m", "evomesh", *words, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"EVOMESH_URL": url}, check=False)
    if done.returncode:
        sys.exit(f"`evomesh {words[0]}` failed.")
    return json.loads(done.stdout)


def episodes_by_kind(home: Path, status: dict[str, Any]) -> dict[str, list[Trajectory]]:
    artifacts = Artifacts(home)
    episodes = defaultdict(list)
    for batch in batches_in(artifacts, status["result"]["trajectories_key"]):
        episodes[batch.kind] += episodes_in(artifacts, batch.key)
    return episodes


def peak_mb(process: psutil.Process) -> float:
    """Linux keeps the true peak. Elsewhere we sample."""
    if sys.platform != "linux":
        return process.memory_info().rss / 1e6
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
