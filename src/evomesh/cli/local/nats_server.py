"""Finding a `nats-server`: on PATH or in our cache, else from Debian's package, else from its makers' release."""

import hashlib
import io
import json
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

from evomesh.core.cache_folder import cache_folder
from evomesh.core.errors import EvomeshError, Unavailable
from evomesh.core.text import last_line

MIN_NATS_VERSION = (2, 9)
_VERSION = "v2.12.15"
_RELEASE = f"https://github.com/nats-io/nats-server/releases/download/{_VERSION}"
# The checksums that the official Docker image pins. Other platforms are checked against the release's own list.
_SHA256 = {
    "linux-amd64": "58ab8131f819263897e2fc38e503e1b755b63bcafeecc7d12582487df48ca15e",
    "linux-arm64": "b724db99fefbf8f5c808baa82819ee50350aee9734017e4a478f7e545cef3ab6",
}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def _cached_program() -> Path:
    return cache_folder() / "nats-server"


def installed_nats_server() -> Path | None:
    for program in (shutil.which("nats-server"), _cached_program()):
        if program and _is_usable(Path(program)):
            return Path(program)
    return None


def find_nats_server(say: Callable[[str], None]) -> Path:
    installed = installed_nats_server()
    if installed:
        return installed

    cached = _cached_program()
    cache = cached.parent
    cache.mkdir(parents=True, exist_ok=True)
    failures = []
    for source, fetch in (("Debian's package", from_debian), ("the makers' release", from_release)):
        say(f"Fetching nats-server from {source}")
        with TemporaryDirectory(dir=cache) as folder:
            try:
                program = fetch(Path(folder))
                if _is_usable(program):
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
            raise Unavailable(last_line(done.stderr))

    try:
        run("apt-get", "download", "nats-server")
    except Unavailable:  # the system's package lists are missing or stale, so we fetch our own
        (folder / "lists" / "partial").mkdir(parents=True)
        own_lists = ("-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}")
        run("apt-get", *own_lists, "update")
        run("apt-get", *own_lists, "download", "nats-server")
    for package in folder.glob("nats-server_*.deb"):
        run("dpkg", "-x", package.name, ".")
    return folder / "usr" / "sbin" / "nats-server"


def from_release(folder: Path, release: str = _RELEASE, pinned: Mapping[str, str] = _SHA256) -> Path:
    def download(name: str) -> bytes:
        response = httpx2.get(f"{release}/{name}", follow_redirects=True, timeout=30)
        return response.raise_for_status().content

    machine = platform.machine().lower()
    target = f"{platform.system().lower()}-{_ARCHITECTURES.get(machine, machine)}"
    archive_name = f"nats-server-{_VERSION}-{target}.tar.gz"
    archive = download(archive_name)
    digest = hashlib.sha256(archive).hexdigest()
    if target in pinned:
        genuine = digest == pinned[target]
    else:
        checksums = download("SHA256SUMS").decode().splitlines()
        genuine = any(line.split() == [digest, archive_name] for line in checksums)
    if not genuine:
        raise Unavailable(f"{archive_name} does not match its checksum")

    program = folder / "nats-server"
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in files:
            if Path(member.name).name != program.name:
                continue
            content = files.extractfile(member)
            if content:
                program.write_bytes(content.read())
                program.chmod(0o755)
    return program


def _is_usable(program: Path) -> bool:
    try:
        printed = subprocess.run([program, "-v"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return False
    version = re.search(r"(\d+)\.(\d+)", printed)
    if version is None:
        return False
    return (int(version[1]), int(version[2])) >= MIN_NATS_VERSION


def has_lost_jetstream(host: str, port: int) -> bool:
    """A server that meets a full disk turns JetStream off for good. Its greeting says so."""
    try:
        with socket.create_connection((host, port), timeout=0.2) as connection, connection.makefile("rb") as lines:
            greeting = json.loads(lines.readline().removeprefix(b"INFO"))
    except (OSError, ValueError):
        return False
    return not greeting.get("jetstream")
