"""Finding a `nats-server`: on PATH or in our cache, else from Debian's package, else from its makers' release."""

import hashlib
import io
import json
import os
import platform
import re
import shutil
import socket
import subprocess
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2

from evomesh.core.errors import EvomeshError, Unavailable

_OLDEST = (2, 9)
_VERSION = "v2.12.15"
_RELEASE = f"https://github.com/nats-io/nats-server/releases/download/{_VERSION}"
# As the official Docker image pins them. Other platforms go by the release's own list.
_SHA256 = {
    "linux-amd64": "58ab8131f819263897e2fc38e503e1b755b63bcafeecc7d12582487df48ca15e",
    "linux-arm64": "b724db99fefbf8f5c808baa82819ee50350aee9734017e4a478f7e545cef3ab6",
}


def _cached() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evomesh" / "nats-server"


def installed_nats_server() -> Path | None:
    return next((Path(one) for one in (shutil.which("nats-server"), _cached()) if one and _usable(Path(one))), None)


def find_nats_server(say: Callable[[str], None]) -> Path:
    if found := installed_nats_server():
        return found
    cached = _cached()
    cache = cached.parent
    cache.mkdir(parents=True, exist_ok=True)
    failures = []
    for source, fetch in (("Debian's package", from_debian), ("the makers' release", from_release)):
        say(f"Fetching nats-server from {source}")
        with TemporaryDirectory(dir=cache) as folder:
            try:
                if _usable(program := fetch(Path(folder))):
                    return program.replace(cached)
                failures.append(f"{source}: too old, or it does not run here")
            except (EvomeshError, OSError, subprocess.SubprocessError, httpx2.HTTPError, tarfile.TarError) as error:
                failures.append(f"{source}: {error}")
    raise Unavailable(
        f"There is no nats-server, and fetching one failed ({'; '.join(failures)}). Install version 2.9 or later on "
        "PATH (`brew install nats-server`, or see https://nats.io/download), or set NATS_URL to one with JetStream."
    )


def from_debian(folder: Path) -> Path:
    """Unpacked, not installed: that needs no root, and starts no service on our port."""

    def run(*command: str) -> None:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        if done.returncode:
            raise Unavailable(done.stderr.strip().rpartition("\n")[2])

    try:
        run("apt-get", "download", "nats-server")
    except Unavailable:  # the system's package lists are missing or stale, so we fetch our own
        (folder / "lists" / "partial").mkdir(parents=True)
        private = ("-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}")
        run("apt-get", *private, "update")
        run("apt-get", *private, "download", "nats-server")
    for package in folder.glob("nats-server_*.deb"):
        run("dpkg", "-x", package.name, ".")
    return folder / "usr" / "sbin" / "nats-server"


def from_release(folder: Path, release: str = _RELEASE, pinned: Mapping[str, str] = _SHA256) -> Path:
    def download(name: str) -> bytes:
        return httpx2.get(f"{release}/{name}", follow_redirects=True, timeout=30).raise_for_status().content

    machine = platform.machine().lower()
    target = f"{platform.system().lower()}-{ {'x86_64': 'amd64', 'aarch64': 'arm64'}.get(machine, machine) }"
    name = f"nats-server-{_VERSION}-{target}"
    archive = download(f"{name}.tar.gz")
    digest = hashlib.sha256(archive).hexdigest()
    if target in pinned:
        genuine = digest == pinned[target]
    else:
        genuine = [digest, f"{name}.tar.gz"] in map(str.split, download("SHA256SUMS").decode().splitlines())
    if not genuine:
        raise Unavailable(f"{name}.tar.gz does not match its checksum")

    program = folder / "nats-server"
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in files:
            if Path(member.name).name == program.name and (content := files.extractfile(member)):
                program.write_bytes(content.read())
                program.chmod(0o755)
    return program


def _usable(program: Path) -> bool:
    try:
        printed = subprocess.run([program, "-v"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return False
    version = re.search(r"(\d+)\.(\d+)", printed)
    return version is not None and (int(version[1]), int(version[2])) >= _OLDEST


def has_lost_jetstream(host: str, port: int) -> bool:
    """A server that meets a full disk turns JetStream off for good. Its greeting says so."""
    try:
        with socket.create_connection((host, port), timeout=0.2) as connection, connection.makefile("rb") as lines:
            return not json.loads(lines.readline().removeprefix(b"INFO")).get("jetstream")
    except (OSError, ValueError):
        return False
