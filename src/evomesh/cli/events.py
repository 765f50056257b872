"""`events`: watching and sending events, and replaying rejected messages (dead letters)."""

import asyncio
import json
import sys
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from nats.aio.client import Client as NatsClient
from nats.aio.msg import Msg

from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.output import format_time, print_json, print_list, print_result
from evomesh.contracts.events.topics import TOPICS, any_version, find_topic
from evomesh.contracts.events.wire import unwrap
from evomesh.contracts.service import RejectionList, SentEvent
from evomesh.core.clock import now
from evomesh.core.concurrency import AsyncFunction, race
from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings, expand
from evomesh.core.text import printable, shorten
from evomesh.core.validation import parse_json
from evomesh.infra.messaging.bus import Bus, connect, disconnect
from evomesh.sdk.api import Api, Json, parse_reply, path_segment
from evomesh.sdk.output import say

_PAYLOAD_HELP = "JSON, @FILE, or - for standard input; bare or in an envelope"


def register(commands: Commands) -> None:
    description = "watch and send events; list and replay rejected ones"
    group = commands.add_parser("events", help=description, description=description)
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    parser = add_command(actions, "tail", tail)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help="default: all of evomesh's")

    parser = add_command(actions, "send", send)
    parser.add_argument("subject", help="such as agentgym.train.requested.v1")
    parser.add_argument("payload", help=_PAYLOAD_HELP)
    parser.add_argument("--id", metavar="UUID", help="the event's id, which makes sending idempotent")

    parser = add_command(actions, "rejected", rejected)
    parser.add_argument("--limit", type=count, metavar="N", help="default: 50")

    parser = add_command(actions, "replay", replay)
    parser.add_argument("id", help="as `events rejected` lists it")
    parser.add_argument("--payload", help=f"a corrected payload: {_PAYLOAD_HELP}")
    parser.add_argument("--subject", help="a corrected subject")


def tail(arguments: Namespace, settings: Settings) -> None:
    """print events as they pass, until Ctrl-C"""
    chosen = {find_topic(subject).model.subject for subject in arguments.subjects}
    with suppress(KeyboardInterrupt):
        asyncio.run(_tail(settings, list(chosen or TOPICS), as_json=arguments.json))


async def _tail(settings: Settings, subjects: list[str], *, as_json: bool) -> None:
    # A wrong address is an error now. A later outage is waited out.
    await disconnect(await connect(settings, "evomesh"))
    messages: asyncio.Queue[Msg] = asyncio.Queue()

    async def subscribe(client: NatsClient) -> list[AsyncFunction]:
        for subject in subjects:
            await client.subscribe(any_version(subject), cb=messages.put)
        await client.flush()
        say("Listening.")
        return []

    async def print_messages() -> NoReturn:
        while True:
            _print_message(await messages.get(), as_json=as_json)

    bus = Bus(settings, "evomesh")
    await race(print_messages, partial(bus.run, subscribe))


def _print_message(message: Msg, *, as_json: bool) -> None:
    try:
        envelope, payload = unwrap(message.subject, message.data)
    except Invalid:
        envelope = None
        payload = message.data.decode(errors="replace")
    if as_json:
        metadata = envelope.model_dump(mode="json", exclude={"payload"}, exclude_unset=True) if envelope else None
        print_json({"subject": message.subject, "payload": payload, "envelope": metadata})
    else:
        text = shorten(json.dumps(payload, ensure_ascii=False), 400)
        print(printable(f"{now():%H:%M:%S}  {message.subject}  {text}"), flush=True)


def send(arguments: Namespace, settings: Settings) -> None:
    """check an event and send it"""
    envelope, payload = unwrap(arguments.subject, _read_payload(arguments.payload))
    body = envelope.model_dump(mode="json") if envelope else {"topic": arguments.subject, "payload": payload}
    if arguments.id is not None:
        body["id"] = arguments.id
    _print_sent(arguments, Api(settings).post("/events/publish", body))


def rejected(arguments: Namespace, settings: Settings) -> None:
    """list rejected messages, the newest first"""
    document = Api(settings).get("/events/rejected", limit=arguments.limit)
    listing = parse_reply(RejectionList, document)
    for service in listing.unavailable:
        say(f"The {service} does not answer, so what it rejected is missing.")
    if arguments.json:
        print_json(document)
        return
    rows = [
        {
            "ID": entry.id,
            "TIME (UTC)": format_time(entry.rejected_at),
            "SUBJECT": entry.subject,
            "REPLAYED": "yes" if entry.replayed_as else "no",
            "REASON": entry.reason,
        }
        for entry in listing.rejected
    ]
    print_list(rows, if_empty="No rejected messages.")


def replay(arguments: Namespace, settings: Settings) -> None:
    """send a rejected message again, as it was or corrected"""
    payload = None if arguments.payload is None else parse_json(_read_payload(arguments.payload))
    path = f"/events/rejected/{path_segment(arguments.id)}/replay"
    _print_sent(arguments, Api(settings).post(path, {"topic": arguments.subject, "payload": payload}))


def _read_payload(argument: str) -> bytes:
    if argument == "-":
        return sys.stdin.buffer.read()
    if not argument.startswith("@"):
        return argument.encode()
    path = argument.removeprefix("@")
    try:
        return expand(Path(path)).read_bytes()
    except ValueError as error:
        raise Invalid(f"Can't read {path}: {error}") from error


def _print_sent(arguments: Namespace, document: Json) -> None:
    sent = parse_reply(SentEvent, document)
    print_result(arguments.json, document, f"Sent {sent.published} as event {sent.id}.")
