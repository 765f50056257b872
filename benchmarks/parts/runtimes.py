"""llama-server and Ollama, on loopback, with their data in a temporary folder and no use of the network."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2
import psutil

PROGRAMS = ("llama-server", "ollama")

_START_SECONDS = 120
_REPLY_SECONDS = 600


@dataclass
class Server:
    http: httpx2.Client
    variables: dict[str, str]  # of its environment

    def post(self, path: str, **body: Any) -> Any:
        response = self.http.post(path, json=body)
        if not response.is_success:
            raise RuntimeError(f"{path} answered with HTTP {response.status_code}: {response.text}")
        return response.json()

    def run(self, *command: str, folder: Path) -> None:
        """Run a client of this server."""
        done = subprocess.run(command, cwd=folder, env=self.variables, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed: {done.stderr[-1000:]}")


@contextmanager
def llama_server(model: Path, *flags: str) -> Iterator[Server]:
    port = _free_port()
    command = ["llama-server", "--model", str(model), "--jinja", "--offline", *flags]
    with _serving([*command, "--host", "127.0.0.1", "--port", str(port)], port, "/health", {}) as server:
        yield server


@contextmanager
def ollama() -> Iterator[Server]:
    port = _free_port()
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    with _serving(["ollama", "serve"], port, "/api/version", variables) as server:
        yield server


@contextmanager
def _serving(command: list[str], port: int, health_path: str, variables: dict[str, str]) -> Iterator[Server]:
    with (
        TemporaryDirectory() as home,
        Path(home, "log").open("w") as log,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=_REPLY_SECONDS) as http,
    ):
        variables = {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home} | variables
        process = psutil.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(http, health_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start: {Path(log.name).read_text()[-2000:]}")
                time.sleep(0.05)
            yield Server(http, variables)
        finally:
            with suppress(psutil.NoSuchProcess):
                for own in (*process.children(recursive=True), process):  # Ollama has a process for each model
                    own.kill()
            process.wait()


def _is_healthy(http: httpx2.Client, path: str) -> bool:
    with suppress(httpx2.TransportError):
        return http.get(path).is_success
    return False


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
