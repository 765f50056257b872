"""Checks the broker, the API token, and the mesh that may be running."""

import asyncio

from evomesh.cli.checks.finding import Finding, sentence
from evomesh.cli.local.nats_server import MIN_NATS_VERSION, installed_nats_server
from evomesh.contracts.dashboard import MeshOverview
from evomesh.core.errors import EvomeshError, Invalid, Unavailable
from evomesh.core.hosts import without_secrets
from evomesh.core.settings import Settings, command_name
from evomesh.infra.messaging.bus import NATS_ERRORS, connect, disconnect
from evomesh.infra.messaging.streams import list_streams, refuse_rpc_capture
from evomesh.infra.service.access import require_token_off_loopback
from evomesh.sdk.api import Api, parse_reply


def broker(settings: Settings) -> Finding:
    return asyncio.run(_check_broker(settings))


async def _check_broker(settings: Settings) -> Finding:
    try:
        client = await connect(settings, "evomesh-doctor")
    except EvomeshError as error:
        return _connection_failure(settings, error)
    try:
        version = client.connected_server_version
        if (version.major, version.minor) < MIN_NATS_VERSION:
            return Finding("failed", f"It is NATS {version.major}.{version.minor}.", "Upgrade it to 2.9 or later.")
        refuse_rpc_capture(await list_streams(client.jetstream(timeout=5)))
        url = without_secrets(settings.broker_url)
        return Finding("ok", f"NATS {version.major}.{version.minor} at {url} has JetStream.")
    except Unavailable as error:
        return _failure_with_fix(error)
    except NATS_ERRORS as error:
        return Finding("failed", f"JetStream does not answer ({error!r}).", "Let this user publish to $JS.API.>.")
    finally:
        await disconnect(client)


def _connection_failure(settings: Settings, error: EvomeshError) -> Finding:
    message = str(error).lower()
    if "authoriz" in message:
        fix = "Set NATS_TOKEN, NATS_USER and NATS_PASSWORD, or NATS_CREDS to what it asks for."
    elif any(word in message for word in ("ssl", "tls", "certificate")):
        fix = "Set NATS_CA to its authority, and NATS_CERT and NATS_KEY if it asks for a certificate."
    elif settings.nats_url:
        fix = "Start it, fix NATS_URL, or unset that to have evomesh start its own."
    else:
        action = "starts one" if installed_nats_server() else "fetches nats-server and starts it"
        return Finding("skipped", f"None runs at {settings.broker_url}. `{command_name()} up` {action}.")
    return Finding("failed", sentence(error), fix)


def _failure_with_fix(error: EvomeshError) -> Finding:
    """For an error whose first sentence is the cause, and whose others say what to do."""
    cause, _, fix = sentence(error).partition(". ")
    return Finding("failed", sentence(cause), fix)


def api_token(settings: Settings) -> Finding:
    try:
        require_token_off_loopback(settings)
    except Invalid as error:
        return _failure_with_fix(error)
    try:
        Api(settings).get("/agentgym/train/jobs", limit=1)
    except Unavailable:
        return Finding("skipped", "No coordinator answers, so there is nothing to try it on.")
    except EvomeshError as error:
        setting = "EVOMESH_API_TOKEN" if "EVOMESH_API_TOKEN" in str(error) else "EVOMESH_URL"
        return Finding("failed", sentence(error), f"Set {setting} here to what the coordinator expects.")
    return Finding("ok", "The coordinator lets us in." if settings.api_token else "The coordinator asks for none.")


def processes(settings: Settings) -> Finding:
    client = Api(settings)
    try:
        document = client.get("/internal/dashboard/mesh")
    except Unavailable:
        fix = f"Start a mesh with `{command_name()} up`, or point EVOMESH_URL at yours."
        return Finding("warning", f"No coordinator answers at {without_secrets(client.url)}.", fix)
    except EvomeshError:
        return Finding("skipped", "The coordinator does not let us in.")

    mesh = parse_reply(MeshOverview, document)
    problems = [health for health in mesh.services if health.status != "ok"]
    if problems:
        reasons = [f"The {health.service} is {health.status}: {sentence(health.reason)}" for health in problems]
        only_degraded = all(health.status == "degraded" for health in problems)
        fix = f"Wait if it is starting. Else read its logs; `{command_name()} serve` starts a missing process."
        return Finding("warning" if only_degraded else "failed", " ".join(reasons), fix)
    workers = mesh.workers or []
    devices = ", ".join(worker.device or "busy" for worker in workers)
    dashboard = client.dashboard_url()
    return Finding("ok", f"The three services are well. Workers: {devices}. The dashboard is at {dashboard}")
