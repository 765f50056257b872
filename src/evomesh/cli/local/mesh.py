"""Starting, watching and stopping the broker, the three services and the workers."""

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

from evomesh.cli.local.children import Child, stop
from evomesh.cli.local.health import HealthWatch
from evomesh.cli.local.nats_server import find_nats_server, has_lost_jetstream
from evomesh.contracts.events.topics import COORDINATOR
from evomesh.core.errors import Conflict, EvomeshError, Invalid, Unavailable
from evomesh.core.hosts import without_secrets
from evomesh.core.settings import NATS_PORT, PORTS, Role, Settings, command_name
from evomesh.infra.messaging.bus import NATS_ERRORS, connect, disconnect
from evomesh.infra.messaging.rpc import is_answer, rpc_subject
from evomesh.infra.messaging.streams import list_streams, refuse_captors
from evomesh.infra.service.ports import listen
from evomesh.infra.storage.disk import is_full

_PACKAGES: dict[Role, str] = {
    "controller": "evo_controller",
    "coordinator": "rl_coordinator",
    "publisher": "hf_publisher",
    "worker": "rl_worker",
}
_CHECK_SECONDS = 3
_LOOPBACK = "127.0.0.1"
_SHIFT = "Stop what uses it, or shift every port with --port-offset 100."


def command_for(role: Role) -> list[str]:
    if role == "worker" and not all(map(find_spec, ("torch", "transformers", "peft"))):
        raise Invalid("A worker needs the `train` extra. Install evomesh with `[train]`, or run without workers.")
    return [sys.executable, "-P", "-m", _PACKAGES[role]]  # -P: files in the current folder shadow no module


class LocalMesh:
    def __init__(self, settings: Settings, workers: int, port_offset: int, say: Callable[[str], None]) -> None:
        self._settings, self._workers, self._say = settings, workers, say
        self._nats_port = NATS_PORT + port_offset
        self._plan: dict[str, tuple[Role, int]] = {
            **{role: (role, port + port_offset) for role, port in PORTS.items() if role != "worker"},
            **{f"worker-{n + 1}": ("worker", PORTS["worker"] + port_offset + n) for n in range(workers)},
        }
        self.children: dict[str, Child] = {}
        self._next_check = 0.0
        self._next_broker_check = 0.0
        self._disk_is_full = False
        self.nats_url = settings.nats_url or f"nats://{_LOOPBACK}:{self._nats_port}"
        self.urls = {name: f"http://{_LOOPBACK}:{port}" for name, (_, port) in self._plan.items()}
        self.logs = settings.home / "logs"
        if not settings.nats_url and (
            settings.nats_ca or settings.nats_cert or settings.nats_creds or settings.nats_user
        ):
            raise Invalid(
                "NATS_USER, NATS_CA, NATS_CERT and NATS_CREDS are for a broker of yours. "
                "Set NATS_URL too, or unset them."
            )
        self.settings = settings.model_copy(
            update={"nats_url": self.nats_url, "url": self.urls["coordinator"]}
        )  # for its clients

    @contextmanager
    def running(self, *, log_to_files: bool, patience: float | None = None) -> Iterator[None]:
        """Enters once every process is healthy. It gives up on one after `patience` seconds, here and in `watch`."""
        commands = {name: command_for(role) for name, (role, _) in self._plan.items()}
        for name, (_, port) in self._plan.items():
            listen(_LOOPBACK, port, f"the {name}", _SHIFT).close()
        if self._settings.nats_url:
            asyncio.run(self._check_broker())
        else:
            cure = f"{_SHIFT} If it is a NATS server with JetStream, you can set NATS_URL to use it."
            listen(_LOOPBACK, self._nats_port, "NATS", cure).close()

        self.logs.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                fcntl.flock(
                    stack.enter_context((self._settings.home / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB
                )
            except BlockingIOError as error:
                raise Conflict(f"Another mesh uses {self._settings.home}. Stop it, or set EVOMESH_HOME.") from error
            stack.callback(self._stop)
            if not self._settings.nats_url:
                store = ["-js", "-sd", str(self._settings.home / "nats")]
                command = [str(find_nats_server(self._say)), "-a", _LOOPBACK, "-p", str(self._nats_port), *store]
                if self._settings.broker_token:
                    config = stack.enter_context(NamedTemporaryFile("w", suffix=".conf"))  # arguments are public
                    token = json.dumps(self._settings.broker_token.get_secret_value(), ensure_ascii=False)
                    print(f"authorization {{ token: {token} }}", file=config, flush=True)
                    command += ["-c", config.name]
                self.children["broker"] = Child("broker", command, {}, self.logs / "broker.log")
            for name, (_, port) in self._plan.items():
                log = self.logs / f"{name}.log" if log_to_files else None
                self.children[name] = Child(name, commands[name], self._environment(port), log)
            self._health = stack.enter_context(closing(HealthWatch(self.urls, self._say, patience)))
            self._await_health()
            yield

    def revive(self, say: Callable[[str], None] | None = None) -> None:
        if "broker" in self.children and time.monotonic() >= self._next_broker_check:
            self._next_broker_check = time.monotonic() + 0.2
            self._restart_broker_after_full_disk()
        for child in self.children.values():
            child.revive(say or self._say)

    def _restart_broker_after_full_disk(self) -> None:
        """A write that fails turns JetStream off, or in version 2.9 locks its stream for good without a sign."""
        was_full = self._disk_is_full
        self._disk_is_full = is_full(self._settings.home)
        if not self._disk_is_full and (was_full or has_lost_jetstream(_LOOPBACK, self._nats_port)):
            stop([self.children["broker"]], patience=2)

    def watch(self) -> None:
        """Like `revive`, for a caller that waits on a run. A degraded process holds that up too."""
        self.revive()
        if time.monotonic() >= self._next_check:
            self._health.check(degraded_will_do=False)
            self._next_check = time.monotonic() + _CHECK_SECONDS

    def command(self, words: str) -> str:
        """A command line that reaches this mesh from another terminal, which may lack our environment."""
        url, defaults, prefix = self.urls["coordinator"], Settings.model_construct(), []
        if {self._settings.url, defaults.url} != {url}:
            prefix.append(f"EVOMESH_URL={url}")
        printable = without_secrets(self.nats_url) == self.nats_url
        if printable and {self._settings.broker_url, defaults.broker_url} != {self.nats_url}:
            prefix.append(f"NATS_URL={shlex.quote(self.nats_url)}")
        return " ".join([*prefix, command_name(), words])

    def _environment(self, port: int) -> dict[str, str]:
        environment = {"NATS_URL": self.nats_url, "EVOMESH_HOST": _LOOPBACK, "EVOMESH_PORT": str(port)}
        environment["EVOMESH_HOME"] = str(self._settings.home)
        if self._settings.publish_to:
            environment["EVOMESH_PUBLISH_TO"] = self._settings.publish_to
        environment["EVOMESH_WORKER_WAIT_SECONDS"] = str(self._settings.worker_wait)
        if self._workers > 1 and "OMP_NUM_THREADS" not in os.environ:  # threads that fight for a core spin
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            environment["OMP_NUM_THREADS"] = str(max(1, cores // self._workers))
        return environment

    async def _check_broker(self) -> None:
        try:
            client = await connect(self._settings, "evomesh")
        except Unavailable as error:
            return self._say(f"{error}. Waiting for it.")
        try:
            with suppress(*NATS_ERRORS):
                refuse_captors(await list_streams(client.jetstream()))
                if is_answer(await client.request(rpc_subject(COORDINATOR, "jobs"), b'{"limit": 1}', timeout=2)):
                    raise Conflict(
                        f"A mesh runs on {without_secrets(self.nats_url)} already. Use it with `{command_name()} "
                        "train`, or unset NATS_URL to start a separate one."
                    )
        finally:
            await disconnect(client)

    def _await_health(self) -> None:
        while not self._health.check(degraded_will_do=True):
            for child in self.children.values():
                if (child.process.poll() or 0) > 0:  # it gave up, and would again
                    log = child.log.read_text(errors="replace") if child.log else "see above"
                    cause = log.strip().rpartition("\n")[2]
                    raise EvomeshError(f"The {child.name} did not start: {cause}")
            self.revive()
            time.sleep(0.1)

    def _stop(self) -> None:
        # Workers go first, to hand their runs back while the coordinator and the broker still listen.
        workers = [child for child in self.children.values() if child.name.startswith("worker")]
        stop(workers, 5 + self._settings.drain_seconds)
        stop([child for child in self.children.values() if child.name in PORTS])
        stop(list(self.children.values()))
