"""What the chaos run's mesh stands on: a small disk, a clock that can jump, and the servers of a cluster."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from evomesh.cli.local.nats_server import find_nats_server
from evomesh.infra.children import Child, stop
from tests.support.cluster import S3, quiet_ports, seaweed
from tests.support.postgres import Postgres, postgres

_IN_NAMESPACE = "CHAOS_IN_NAMESPACE"


def enter_mount_namespace() -> None:
    """Starts this program again where it may mount a file system, and nothing else sees it."""
    if _IN_NAMESPACE not in os.environ:
        os.execvpe("unshare", ["unshare", "-rm", sys.executable, *sys.orig_argv[1:]], os.environ | {_IN_NAMESPACE: "1"})


@contextmanager
def small_disk(home: Path) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "tmpfs", home], check=True)
    os.chdir(home)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)


@contextmanager
def movable_clock() -> Iterator[Path]:
    """Processes that start from now on add the offset in this file to their wall clock. The broker does not."""
    library = next(Path("/usr/lib").glob("**/faketime/libfaketimeMT.so.1"), None)
    if library is None:
        sys.exit("Clock jumps need libfaketime. Install it, or give --without clock.")
    with TemporaryDirectory() as folder:
        offset = Path(folder, "offset")
        offset.write_text("+0")
        os.environ |= {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(offset),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # with it, threads that wait for the GIL spin
            "FAKETIME_DISABLE_SHM": "1",
            "NO_FAKE_STAT": "1",
        }
        try:
            yield offset
        finally:
            del os.environ["LD_PRELOAD"]


@dataclass
class Cluster:
    database: Postgres
    store: S3
    brokers: dict[str, Child]


@contextmanager
def cluster(home: Path) -> Iterator[Cluster]:
    """PostgreSQL, S3 and three brokers, which the environment's settings then name."""
    ports = quiet_ports(6)
    routes = [f"nats://127.0.0.1:{port}" for port in ports[3:]]
    (home / "logs").mkdir()
    with ExitStack() as stack:
        servers = Cluster(stack.enter_context(postgres()), stack.enter_context(seaweed()), {})
        stack.callback(lambda: stop(list(servers.brokers.values())))
        for index, route in enumerate(routes):
            name = f"broker-{index + 1}"
            command = [str(find_nats_server(print)), "-a", "127.0.0.1", "-p", str(ports[index]), "--name", name]
            command += ["-js", "-sd", str(home / name)]
            command += ["--cluster_name", "chaos", "--cluster", route, "--routes", ",".join(routes)]
            servers.brokers[name] = Child(name, command, {}, home / "logs" / f"{name}.log")
        os.environ |= servers.store.settings() | {
            "DATABASE_URL": servers.database.fresh(),
            "NATS_URL": ",".join(f"nats://127.0.0.1:{port}" for port in ports[:3]),
            "EVOMESH_REPLICAS": "3",
        }
        yield servers
