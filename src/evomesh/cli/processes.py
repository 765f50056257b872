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
from evomesh.cli.local.mesh import LocalMesh, command_for
from evomesh.cli.output import print_json, say
from evomesh.cli.requests import TRAIN_FLAGS, Request, add_request
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.runs import OPEN_STATES
from evomesh.core.errors import EvomeshError, Unavailable
from evomesh.core.hosts import without_secrets
from evomesh.core.settings import PORTS, Settings, command_name
from evomesh.core.validation import validate

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def register(commands: Commands) -> None:
    demo_parser = add_command(commands, "demo", demo)
    add_request(demo_parser, [flag for flag in TRAIN_FLAGS if flag != "publish"])
    demo_parser.add_argument(
        "--health-timeout",
        type=count,
        default=120,
        metavar="SECONDS",
        help="give up when a process is unhealthy for this long; default: 120",
    )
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
        say(f"The dashboard is at {mesh.urls['coordinator']}/")
        say(f"In another terminal, try: {mesh.command('train fetch')}")
        while True:
            mesh.revive()
            time.sleep(0.2)


def demo(arguments: Namespace, settings: Settings) -> int:
    """start a mesh, and take one real run (by default in fetch) from an event to a published model"""
    run_id = f"demo-{uuid4().hex[:8]}"
    wanted = Request(arguments, None, environment="fetch", training_run_id=run_id)
    if arguments.dry_run:
        wanted.print_dry_run(settings)
        return 0
    request = validate(TrainRequested, wanted.fields)
    mesh = LocalMesh(
        settings.model_copy(update={"publish_to": "local", "worker_wait": 0}), 1, arguments.port_offset, say
    )
    client = Client(mesh.settings)
    _interrupt_on_signals()
    say(f"Starting the mesh. Its logs are in {mesh.logs}.")
    with (
        mesh.running(log_to_files=True, patience=arguments.health_timeout),
        wanted.provided_for(client),
    ):
        say(f"Sending {request.subject} for run {run_id}. Watch it at {client.page('runs', run_id)}")
        client.post("/events/publish", {"topic": request.subject, "payload": request.as_sent(), "source": "demo"})
        try:
            _await_acceptance(client, mesh, run_id, arguments.health_timeout)
            _name_runs_ahead(client, mesh, run_id)
            status = follow(client, run_id, mesh.watch)
        except (KeyboardInterrupt, EvomeshError):
            with suppress(EvomeshError):  # or the next mesh to use this state would take it up again
                client.cancel(run_id)
            raise
    if not arguments.json:
        print_summary(status)
        say(f"The mesh has stopped. To see the run's episodes, start `{command_name()} up` and open its dashboard.")
    elif succeeded(status):
        print_json({"completed": status["result"], "published": status["publication"]["event"]})
    else:
        say(f"evomesh: {status['error_message'] or (status['publication'] or {}).get('reason') or 'cancelled'}")
    return 0 if succeeded(status) else 1


def serve(arguments: Namespace, _: Settings) -> NoReturn:
    """run one process of the mesh, for Compose and clusters"""
    port = {} if arguments.port is None else {"EVOMESH_PORT": str(arguments.port)}
    os.execve(sys.executable, command_for(arguments.role), {**os.environ, **port})


def _await_acceptance(client: Client, mesh: LocalMesh, run_id: str, patience: float) -> None:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with suppress(EvomeshError):
            client.status(run_id)
            return
        mesh.watch()
        time.sleep(0.1)
    raise Unavailable(f"The coordinator did not take run {run_id} within {patience:g} s. See the logs in {mesh.logs}.")


def _name_runs_ahead(client: Client, mesh: LocalMesh, run_id: str) -> None:
    """An earlier mesh may have left runs in this home, and the one worker takes the oldest first."""
    with suppress(Unavailable):
        listings = (client.get("/agentgym/train/jobs", status=state, limit=1000) for state in OPEN_STATES)
        unfinished = {run["run_id"]: run for listing in listings for run in listing["jobs"]}
        unfinished.pop(run_id, None)
        if unfinished:
            first = min(unfinished.values(), key=lambda run: run["created_at"])
            more = f", and so are {len(unfinished) - 1} more" if len(unfinished) > 1 else ""
            step = (
                f"step {first['current_epoch']} of {first['total_epochs']}"
                if first["total_epochs"]
                else first["status"]
            )
            say(f"The earlier run {first['run_id']} ({step}) is ahead of the demo's{more}.")
            say(f"Wait, start the demo with another EVOMESH_HOME, or run: {mesh.command('cancel ' + first['run_id'])}")


def _interrupt_on_signals() -> None:
    def interrupt(*_: object) -> NoReturn:
        for number in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
