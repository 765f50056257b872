"""The broker, and the mesh that may be running on it."""

import asyncio
from typing import Any

from evomesh.cli.checks.finding import Finding, sentence
from evomesh.cli.client import Client
from evomesh.cli.local.nats_server import installed_nats_server
from evomesh.core.errors import EvomeshError, Invalid, Unavailable
from evomesh.core.hosts import without_secrets
from evomesh.core.settings import Settings, command_name
from evomesh.infra.messaging.bus import NATS_ERRORS, connect, disconnect
from evomesh.infra.messaging.streams import list_streams, refuse_captors
from evomesh.infra.service.access import refuse_open_door


def broker(settings: Settings) -> Finding:
    return asyncio.run(_broker(settings))


async def _broker(settings: Settings) -> Finding:
    try:
        client = await connect(settings, "evomesh-doctor")
    except EvomeshError as error:
        cure = "Start it, mend NATS_URL, or unset that to have evomesh start its own."
        if "authoriz" in str(error).lower():
            cure = "Set NATS_TOKEN, NATS_USER and NATS_PASSWORD, or NATS_CREDS to what it asks for."
        elif any(word in str(error).lower() for word in ("ssl", "tls", "certificate")):
            cure = "Set NATS_CA to its authority, and NATS_CERT and NATS_KEY if it asks for a certificate."
        elif not settings.nats_url:
            how = "starts one" if installed_nats_server() else "fetches nats-server and starts it"
            return Finding("skipped", f"None runs at {settings.broker_url}. `{command_name()} up` {how}.")
        return Finding("failed", sentence(error), cure)
    try:
        version = client.connected_server_version
        if (version.major, version.minor) < (2, 9):
            return Finding("failed", f"It is NATS {version.major}.{version.minor}.", "Upgrade it to 2.9 or later.")
        refuse_captors(await list_streams(client.jetstream(timeout=5)))
        where = without_secrets(settings.broker_url)
        return Finding("ok", f"NATS {version.major}.{version.minor} at {where} has JetStream.")
    except Unavailable as error:
        cause, _, cure = sentence(error).partition(". ")
        return Finding("failed", sentence(cause), cure)
    except NATS_ERRORS as error:
        return Finding("failed", f"JetStream does not answer ({error!r}).", "Let this user publish to $JS.API.>.")
    finally:
        await disconnect(client)


def api_token(settings: Settings) -> Finding:
    try:
        refuse_open_door(settings)
    except Invalid as error:
        cause, _, cure = str(error).partition(". ")
        return Finding("failed", sentence(cause), cure)
    try:
        Client(settings).get("/agentgym/train/jobs", limit=1)
    except Unavailable:
        return Finding("skipped", "No coordinator answers, so there is nothing to try it on.")
    except EvomeshError as error:
        setting = "EVOMESH_API_TOKEN" if "EVOMESH_API_TOKEN" in str(error) else "EVOMESH_URL"
        return Finding("failed", sentence(error), f"Set {setting} here to what the coordinator expects.")
    return Finding("ok", "The coordinator lets us in." if settings.api_token else "The coordinator asks for none.")


def processes(settings: Settings) -> Finding:
    client = Client(settings)
    try:
        mesh: dict[str, Any] = client.get("/internal/dashboard/mesh")
    except Unavailable:
        cure = f"Start a mesh with `{command_name()} up`, or point EVOMESH_URL at yours."
        return Finding("warning", f"No coordinator answers at {without_secrets(client.url)}.", cure)
    except EvomeshError:
        return Finding("skipped", "The coordinator does not let us in.")
    if unwell := [one for one in mesh["services"] if one["status"] != "ok"]:
        reasons = " ".join(f"The {one['service']} is {one['status']}: {sentence(one['reason'])}" for one in unwell)
        cure = f"Wait if it is starting. Else read its logs; `{command_name()} serve` starts a missing process."
        return Finding("warning" if all(one["status"] == "degraded" for one in unwell) else "failed", reasons, cure)
    devices = ", ".join(worker["device"] or "busy" for worker in mesh["workers"])
    return Finding("ok", f"The three services are well. Workers: {devices}. The dashboard is at {client.page()}")
