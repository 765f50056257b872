"""Starting, watching and stopping the broker, the three services, the workers and the inference server."""

import asyncio
import fcntl
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from evomesh.cli.local.health import HealthMonitor
from evomesh.cli.local.nats_server import find_nats_server, has_lost_jetstream
from evomesh.contracts.runs import LIST_RUNS
from evomesh.core.errors import Conflict, EvomeshError, Invalid, Unavailable
from evomesh.core.extras import require_extra
from evomesh.core.hosts import without_secrets
from evomesh.core.settings import NATS_PORT, PORTS, Role, Settings, command_name
from evomesh.core.text import last_line
from evomesh.infra.children import Child, stop
from evomesh.infra.messaging.bus import NATS_ERRORS, connect, disconnect
from evomesh.infra.messaging.rpc import is_answer, rpc_subject
from evomesh.infra.messaging.streams import list_streams, refuse_rpc_capture
from evomesh.infra.service.ports import listen
from evomesh.infra.storage.disk import is_full

_PACKAGES: dict[Role, str] = {
    "inference": "inference_server",
    "controller": "evo_controller",
    "coordinator": "rl_coordinator",
    "publisher": "hf_publisher",
    "worker": "rl_worker",
}
# A user's environment may have a few of these for its own reasons, so one alone proves nothing.
_SERVER_MODULES = ("alembic", "fastapi", "huggingface_hub", "prometheus_client", "scipy", "sqlalchemy", "supabase")
_WORKER_MODULES = (*_SERVER_MODULES, "peft", "torch", "transformers")
_HEALTH_CHECK_SECONDS = 3
_BROKER_CHECK_SECONDS = 0.2
_LOOPBACK = "127.0.0.1"
_PORT_HINT = "Stop what uses it, or shift every port with --port-offset 100."


def command_for(role: Role) -> list[str]:
    if role == "worker":
        require_extra(*_WORKER_MODULES, extra="train", purpose="A worker")
    elif role == "inference":
        require_extra(*_WORKER_MODULES, extra="train", purpose="An inference server")
    else:
        require_extra(*_SERVER_MODULES, extra="server", purpose="Running the mesh")
    return [sys.executable, "-P", "-m", _PACKAGES[role]]  # -P: files in the current folder shadow no module


class _Process(NamedTuple):
    name: str
    role: Role
    port: int


class LocalMesh:
    def __init__(
        self, settings: Settings, workers: int, port_offset: int, say: Callable[[str], None], *, serves: bool = False
    ) -> None:
        """With `serves` it has an inference server, if the packages for one are installed."""
        has_broker_credentials = settings.nats_ca or settings.nats_cert or settings.nats_creds or settings.nats_user
        if has_broker_credentials and not settings.nats_url:
            raise Invalid(
                "NATS_USER, NATS_CA, NATS_CERT and NATS_CREDS are for a broker of yours. "
                "Set NATS_URL too, or unset them."
            )
        self._user_settings = settings
        self._workers = workers
        self._say = say
        self._nats_port = NATS_PORT + port_offset
        roles: list[Role] = ["controller", "coordinator", "publisher"]
        if serves and all(map(find_spec, _WORKER_MODULES)):
            roles.append("inference")
        self._processes = [_Process(role, role, PORTS[role] + port_offset) for role in roles]
        for index in range(workers):
            self._processes.append(_Process(f"worker-{index + 1}", "worker", PORTS["worker"] + port_offset + index))
        self._next_health_check = 0.0
        self._next_broker_check = 0.0
        self._disk_is_full = False

        self.children: dict[str, Child] = {}
        self.nats_url = settings.nats_url or f"nats://{_LOOPBACK}:{self._nats_port}"
        self.urls = {process.name: f"http://{_LOOPBACK}:{process.port}" for process in self._processes}
        self.logs = settings.home / "logs"
        # The settings with which a client reaches this mesh.
        self.settings = settings.model_copy(update={"nats_url": self.nats_url, "url": self.urls["coordinator"]})

    @contextmanager
    def running(self, *, log_to_files: bool, health_timeout: float | None = None) -> Iterator[None]:
        """Enters once all processes are healthy. This and `watch` give up on one after `health_timeout` seconds."""
        if self._workers:  # first, because this extra includes the other
            require_extra(*_WORKER_MODULES, extra="train", purpose="A mesh with workers")
        commands = {process.name: command_for(process.role) for process in self._processes}
        self._check_ports()
        if self._user_settings.nats_url:
            asyncio.run(self._check_external_broker())

        self.logs.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(self._locked_home())
            stack.callback(self._stop)
            if not self._user_settings.nats_url:
                self._start_broker(stack)
            for name, role, port in self._processes:
                log = self.logs / f"{name}.log" if log_to_files else None
                self.children[name] = Child(name, commands[name], self._environment(role, port), log)
            self._health = stack.enter_context(closing(HealthMonitor(self.urls, self._say, health_timeout)))
            self._wait_until_healthy()
            yield

    def restart_exited(self, say: Callable[[str], None] | None = None) -> None:
        """Restart the processes that have ended. Call this often."""
        if "broker" in self.children and time.monotonic() >= self._next_broker_check:
            self._next_broker_check = time.monotonic() + _BROKER_CHECK_SECONDS
            self._restart_broker_after_full_disk()
        for child in self.children.values():
            child.restart_exited(say or self._say)

    def watch(self) -> None:
        """Like `restart_exited`, while a run is awaited. It also checks health: a degraded process blocks runs."""
        self.restart_exited()
        if time.monotonic() >= self._next_health_check:
            self._health.check(allow_degraded=False)
            self._next_health_check = time.monotonic() + _HEALTH_CHECK_SECONDS

    def command(self, arguments: str) -> str:
        """A command line that reaches this mesh from another terminal, which may lack our environment variables."""
        defaults = Settings.model_construct()
        variables = []
        url = self.urls["coordinator"]
        if url != self._user_settings.url or url != defaults.url:
            variables.append(f"EVOMESH_URL={url}")
        is_usual_broker = self.nats_url == self._user_settings.broker_url == defaults.broker_url
        has_secrets = without_secrets(self.nats_url) != self.nats_url
        if not is_usual_broker and not has_secrets:
            variables.append(f"NATS_URL={shlex.quote(self.nats_url)}")
        return " ".join([*variables, command_name(), arguments])

    def _check_ports(self) -> None:
        for process in self._processes:
            listen(_LOOPBACK, process.port, f"the {process.name}", _PORT_HINT).close()
        if not self._user_settings.nats_url:
            hint = f"{_PORT_HINT} If it is a NATS server with JetStream, you can set NATS_URL to use it."
            listen(_LOOPBACK, self._nats_port, "NATS", hint).close()

    async def _check_external_broker(self) -> None:
        try:
            client = await connect(self._user_settings, "evomesh")
        except Unavailable as error:
            self._say(f"{error}. Waiting for it.")
            return
        try:
            with suppress(*NATS_ERRORS):
                refuse_rpc_capture(await list_streams(client.jetstream()))
                subject = rpc_subject(LIST_RUNS.service, LIST_RUNS.name)
                reply = await client.request(subject, b'{"limit": 1}', timeout=2)
                if is_answer(reply):
                    raise Conflict(
                        f"A mesh runs on {without_secrets(self.nats_url)} already. Use it with `{command_name()} "
                        "train`, or unset NATS_URL to start a separate one."
                    )
        finally:
            await disconnect(client)

    @contextmanager
    def _locked_home(self) -> Iterator[None]:
        home = self.settings.home
        with (home / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise Conflict(f"Another mesh uses {home}. Stop it, or set EVOMESH_HOME.") from error
            yield

    def _start_broker(self, stack: ExitStack) -> None:
        program = find_nats_server(self._say)
        store = self.settings.home / "nats"
        command = [str(program), "-a", _LOOPBACK, "-p", str(self._nats_port), "-js", "-sd", str(store)]
        token = self._user_settings.broker_token
        if token:  # it goes in a file, because every user of the machine can see arguments
            config = stack.enter_context(NamedTemporaryFile("w", suffix=".conf"))  # noqa: SIM115
            quoted = json.dumps(token.get_secret_value(), ensure_ascii=False)
            print(f"authorization {{ token: {quoted} }}", file=config, flush=True)
            command += ["-c", config.name]
        self.children["broker"] = Child("broker", command, {}, self.logs / "broker.log")

    def _environment(self, role: Role, port: int) -> dict[str, str]:
        environment = {
            "NATS_URL": self.nats_url,
            "EVOMESH_URL": self.urls["coordinator"],
            "EVOMESH_HOST": _LOOPBACK,
            "EVOMESH_PORT": str(port),
            "EVOMESH_HOME": str(self.settings.home),
            "EVOMESH_TRACKERS": json.dumps(self.settings.trackers),
            "EVOMESH_WORKER_WAIT_SECONDS": str(self.settings.worker_wait),
        }
        if self.settings.publish_to:
            environment["EVOMESH_PUBLISH_TO"] = self.settings.publish_to
        # Threads that compete for a core spin.
        if role == "worker" and self._workers > 1 and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(max(1, _core_count() // self._workers))
        return environment

    def _wait_until_healthy(self) -> None:
        while not self._health.check(allow_degraded=True):
            for child in self.children.values():
                exit_code = child.process.poll()
                if exit_code is not None and exit_code > 0:  # it gave up by itself, and would do so again
                    log = child.log.read_text(errors="replace") if child.log else "see above"
                    raise EvomeshError(f"The {child.name} did not start: {last_line(log)}")
            self.restart_exited()
            time.sleep(0.1)

    def _restart_broker_after_full_disk(self) -> None:
        """A write that fails turns JetStream off, or in version 2.9 silently locks its stream for good."""
        was_full = self._disk_is_full
        self._disk_is_full = is_full(self.settings.home)
        if not self._disk_is_full and (was_full or has_lost_jetstream(_LOOPBACK, self._nats_port)):
            stop([self.children["broker"]], timeout=2)

    def _stop(self) -> None:
        # Workers and the inference server go first, to drain while the coordinator and the broker still listen.
        children = list(self.children.values())
        draining = [child for child in children if child.name.startswith(("worker", "inference"))]
        services = [child for child in children if child.name in PORTS]
        stop(draining, timeout=5 + self.settings.drain_seconds)
        stop(services)
        stop(children)


def _core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
