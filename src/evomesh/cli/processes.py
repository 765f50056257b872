"""`up`, `demo` and `serve`: the commands that run the mesh's processes."""

import os
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import NoReturn
from uuid import uuid4

from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.client import Client
from evomesh.cli.follow import follow, print_summary, succeeded
from evomesh.cli.output import print_json, say
from evomesh.errors import EvomeshError
from evomesh.events.payloads import TrainRequested
from evomesh.local.mesh import LocalMesh, command_for
from evomesh.messaging.bus import without_secrets
from evomesh.settings import PORTS, Settings
from evomesh.validation import validate

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def register(commands: Commands) -> None:
    demo_parser = add_command(commands, "demo", demo)
    demo_parser.add_argument("--seed", type=count, default=0, metavar="N", help="default: 0")
    up_parser = add_command(commands, "up", up, json=False)
    up_parser.add_argument("--workers", type=count, default=1, metavar="N", help="default: 1")
    for parser in (demo_parser, up_parser):
        parser.add_argument("--port-offset", type=int, default=0, metavar="N", help="shift every port, 4222 included")

    parser = add_command(commands, "serve", serve, json=False)
    parser.add_argument("role", choices=PORTS)
    parser.add_argument(
        "--port", type=count, metavar="N", help=f"default: {', '.join(map(str, PORTS.values()))} by role"
    )


def up(arguments: Namespace, settings: Settings) -> None:
    """run the broker, the three services and workers on this machine, until Ctrl-C"""
    mesh = LocalMesh(settings, arguments.workers, arguments.port_offset, say)
    _interrupt_on_signals()
    with suppress(KeyboardInterrupt), mesh.running(log_to_files=False):
        say(f"evomesh is up, with its state in {settings.home}. Ctrl-C stops it.")
        for name, url in {"NATS": without_secrets(mesh.nats_url), **mesh.urls}.items():
            say(f"  {name:<12} {url}")
        where = f"EVOMESH_URL={mesh.urls['coordinator']} " if mesh.urls["coordinator"] != settings.url else ""
        say(f"In another terminal, try: {where}evomesh train fetch")
        while True:
            mesh.revive()
            time.sleep(0.2)


def demo(arguments: Namespace, settings: Settings) -> int:
    """start a mesh, and take one real run from an event to a published model"""
    run_id = f"demo-{uuid4().hex[:8]}"
    request = validate(TrainRequested, {"environment": "fetch", "training_run_id": run_id, "seed": arguments.seed})
    mesh = LocalMesh(settings, 1, arguments.port_offset, say)
    client = Client(mesh.urls["coordinator"])
    _interrupt_on_signals()
    say(f"Starting the mesh. Its logs are in {mesh.logs}.")
    with mesh.running(log_to_files=True):
        say(f"Sending {request.subject} for run {run_id}.")
        client.post("/events/publish", {"topic": request.subject, "payload": request.as_sent(), "source": "demo"})
        try:
            _await_acceptance(client, mesh, run_id)
            status = follow(client, run_id, mesh.revive)
        except KeyboardInterrupt:
            with suppress(EvomeshError):  # or the next mesh to use this state would take it up again
                client.cancel(run_id)
            raise
    if not arguments.json:
        print_summary(status)
    elif succeeded(status):
        print_json({"completed": status["result"], "published": status["publication"]["event"]})
    else:
        say(f"evomesh: {status['error_message'] or (status['publication'] or {}).get('reason') or 'cancelled'}")
    return 0 if succeeded(status) else 1


def serve(arguments: Namespace, _: Settings) -> NoReturn:
    """run one process of the mesh, for Compose and clusters"""
    port = {} if arguments.port is None else {"EVOMESH_PORT": str(arguments.port)}
    os.execve(sys.executable, command_for(arguments.role), {**os.environ, **port})


def _await_acceptance(client: Client, mesh: LocalMesh, run_id: str) -> None:
    while True:
        with suppress(EvomeshError):
            client.status(run_id)
            return
        mesh.revive()
        time.sleep(0.1)


def _interrupt_on_signals() -> None:
    def interrupt(*_: object) -> NoReturn:
        for number in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
