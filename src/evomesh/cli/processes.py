"""`up`, `demo` and `serve`: the commands that run the mesh's processes."""

import os
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import NoReturn
from uuid import uuid4

from tenacity import RetryError, Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from evomesh.cli.arguments import Commands, add_command, count, list_first
from evomesh.cli.local.mesh import LocalMesh, command_for
from evomesh.cli.output import print_json
from evomesh.cli.run_request import TRAIN_FLAGS, RunRequest, add_request_flags
from evomesh.cli.summary import print_summary
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.runs import OPEN_STATES, RunList, RunStatus, RunSummary
from evomesh.core.errors import EvomeshError, Unavailable
from evomesh.core.hosts import without_secrets
from evomesh.core.settings import PORTS, Settings, command_name
from evomesh.core.validation import validate
from evomesh.sdk.api import Api, parse_reply
from evomesh.sdk.client import Client
from evomesh.sdk.local_mesh import IS_UP
from evomesh.sdk.output import say
from evomesh.sdk.progress import succeeded
from evomesh.sdk.run import Run

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def register(commands: Commands) -> None:
    demo_parser = add_command(commands, "demo", demo)
    add_request_flags(demo_parser, [flag for flag in TRAIN_FLAGS if flag != "publish"])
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
    usual = "tasks test_file prompt_column answer_column agent base_model steps dry_run port_offset json"
    list_first(demo_parser, usual.split())

    parser = add_command(commands, "serve", serve, json=False)
    parser.add_argument("role", choices=PORTS)
    default_ports = ", ".join(map(str, PORTS.values()))
    parser.add_argument("--port", type=count, metavar="N", help=f"default: {default_ports} by role")


def up(arguments: Namespace, settings: Settings) -> None:
    """run the broker, the three services, workers and an inference server on this machine, until Ctrl-C"""
    mesh = LocalMesh(settings, arguments.workers, arguments.port_offset, say, serves=True)
    _interrupt_on_signals()
    with suppress(KeyboardInterrupt), mesh.running(log_to_files=False):
        say(f"{IS_UP}, with its state in {settings.home}. Ctrl-C stops it.")
        urls = {"NATS": without_secrets(mesh.nats_url), **mesh.urls}
        for name, url in urls.items():
            say(f"  {name:<12} {url}")
        say(f"The dashboard is at {mesh.urls['coordinator']}/")
        say(f"In another terminal, try: {mesh.command('train fetch')}")
        while True:
            mesh.restart_exited()
            time.sleep(0.2)


def serve(arguments: Namespace, _: Settings) -> NoReturn:
    """run one process of the mesh, for Compose and clusters"""
    environment = dict(os.environ)
    if arguments.port is not None:
        environment["EVOMESH_PORT"] = str(arguments.port)
    os.execve(sys.executable, command_for(arguments.role), environment)


def demo(arguments: Namespace, settings: Settings) -> int:
    """start a mesh, and take one real run (by default in fetch) from an event to a published model"""
    run_id = f"demo-{uuid4().hex[:8]}"
    request = RunRequest(arguments, None, environment="fetch", training_run_id=run_id)
    if arguments.dry_run:
        request.print_dry_run(settings)
        return 0
    validate(TrainRequested, request.fields)

    demo_settings = settings.model_copy(update={"publish_to": "local", "worker_wait": 0, "trackers": []})
    mesh = LocalMesh(demo_settings, workers=1, port_offset=arguments.port_offset, say=say)
    client = Client(mesh.settings.url)
    api = client.api
    demo_run = Run(api, run_id)
    _interrupt_on_signals()
    say(f"Starting the mesh. Its logs are in {mesh.logs}.")
    with mesh.running(log_to_files=True, health_timeout=arguments.health_timeout), request.prepared(client) as fields:
        event = validate(TrainRequested, fields)
        say(f"Sending {event.subject} for run {run_id}. Watch it at {demo_run.url}")
        api.post("/events/publish", {"topic": event.subject, "payload": event.as_sent(), "source": "demo"})
        try:
            _wait_until_accepted(demo_run, mesh, arguments.health_timeout)
            _warn_of_earlier_runs(api, mesh, run_id)
            document = demo_run.follow(on_poll=mesh.watch)
        except (KeyboardInterrupt, EvomeshError):
            with suppress(EvomeshError):
                demo_run.cancel()  # or the next mesh with this state folder would resume the run
            raise

    run = parse_reply(RunStatus, document)
    if not arguments.json:
        print_summary(run)
        say(f"The mesh has stopped. To see the run's episodes, start `{command_name()} up` and open its dashboard.")
    elif succeeded(run):
        print_json({"completed": document["result"], "published": document["publication"]["event"]})
    else:
        publication_failure = run.publication.reason if run.publication else None
        say(f"evomesh: {run.error_message or publication_failure or 'cancelled'}")
    return 0 if succeeded(run) else 1


def _wait_until_accepted(run: Run, mesh: LocalMesh, timeout: float) -> None:
    retrying = Retrying(
        retry=retry_if_exception_type(EvomeshError),
        wait=wait_fixed(0.1),
        stop=stop_after_delay(timeout),
        before_sleep=lambda _: mesh.watch(),
    )
    try:
        retrying(run.status_document)
    except RetryError as error:
        raise Unavailable(
            f"The coordinator did not take run {run.id} within {timeout:g} s. See the logs in {mesh.logs}."
        ) from error


def _warn_of_earlier_runs(api: Api, mesh: LocalMesh, run_id: str) -> None:
    """An earlier mesh may have left runs in this state folder, and the only worker takes the oldest first."""
    earlier: dict[str, RunSummary] = {}  # by id, since a run may change its state between two requests
    for state in OPEN_STATES:
        try:
            document = api.get("/agentgym/train/jobs", status=state, limit=1000)
        except Unavailable:
            return
        earlier |= {run.run_id: run for run in parse_reply(RunList, document).jobs if run.run_id != run_id}
    if not earlier:
        return
    oldest = min(earlier.values(), key=lambda run: run.created_at)
    progress = f"step {oldest.current_epoch} of {oldest.total_epochs}" if oldest.total_epochs else oldest.status
    others = f", and so are {len(earlier) - 1} more" if len(earlier) > 1 else ""
    say(f"The earlier run {oldest.run_id} ({progress}) is ahead of the demo's{others}.")
    say(f"Wait, start the demo with another EVOMESH_HOME, or run: {mesh.command('cancel ' + oldest.run_id)}")


def _interrupt_on_signals() -> None:
    """Make each stop signal act like Ctrl-C."""

    def interrupt(*_: object) -> NoReturn:
        for number in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
        signal.signal(signal.SIGHUP, interrupt)
