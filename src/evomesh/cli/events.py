"""`evomesh events`: watching, sending, and mending what was rejected."""

import asyncio
import json
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from nats.aio.client import Client as NatsClient
from nats.aio.msg import Msg

from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.client import Client
from evomesh.cli.output import moment, print_json, print_table, say
from evomesh.contracts.events.topics import TOPICS, any_version, find_topic
from evomesh.contracts.events.wire import unwrap
from evomesh.core.clock import now
from evomesh.core.concurrency import Job, race
from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings, expand
from evomesh.core.text import printable, shorten
from evomesh.core.validation import parse_json
from evomesh.infra.messaging.bus import Bus, connect, disconnect

_PAYLOAD_HELP = "JSON, @FILE, or - for standard input; bare or in an envelope"


def register(commands: Commands) -> None:
    group = commands.add_parser("events", help="watch and send events; list and replay rejected ones")
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)

    parser = add_command(actions, "tail", tail)
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help="default: all of evomesh's")

    parser = add_command(actions, "send", send)
    parser.add_argument("subject", help="such as agentgym.train.requested.v1")
    parser.add_argument("payload", help=_PAYLOAD_HELP)
    parser.add_argument("--id", metavar="UUID", help="choose one, and sending twice is harmless")

    add_command(actions, "rejected", rejected).add_argument("--limit", type=count, metavar="N", help="default: 50")

    parser = add_command(actions, "replay", replay)
    parser.add_argument("id", help="as `events rejected` lists it")
    parser.add_argument("--payload", help=f"a mended payload: {_PAYLOAD_HELP}")
    parser.add_argument("--subject", help="a mended subject")


def tail(arguments: Namespace, settings: Settings) -> None:
    """print events as they pass, until Ctrl-C"""
    subjects = {find_topic(subject).model.subject for subject in arguments.subjects} or TOPICS.keys()
    with suppress(KeyboardInterrupt):
        asyncio.run(_tail(settings, list(subjects), as_json=arguments.json))


async def _tail(settings: Settings, subjects: list[str], *, as_json: bool) -> None:
    await disconnect(await connect(settings, "evomesh"))  # a wrong address is an error now; a later outage is sat out
    messages: asyncio.Queue[Msg] = asyncio.Queue()

    async def subscribe(client: NatsClient) -> list[Job]:
        for subject in subjects:
            await client.subscribe(any_version(subject), cb=messages.put)
        await client.flush()
        say("Listening.")
        return []

    async def show() -> NoReturn:
        while True:
            _print_message(await messages.get(), as_json=as_json)

    await race(show, lambda: Bus(settings, "evomesh").run(subscribe))


def _print_message(message: Msg, *, as_json: bool) -> None:
    try:
        envelope, payload = unwrap(message.subject, message.data)
    except Invalid:
        envelope, payload = None, message.data.decode(errors="replace")
    if as_json:
        head = envelope and envelope.model_dump(mode="json", exclude={"payload"}, exclude_unset=True)
        print_json({"subject": message.subject, "payload": payload, "envelope": head})
    else:
        text = shorten(json.dumps(payload, ensure_ascii=False), 400)
        print(printable(f"{now():%H:%M:%S}  {message.subject}  {text}"), flush=True)


def send(arguments: Namespace, settings: Settings) -> None:
    """check an event and send it"""
    envelope, payload = unwrap(arguments.subject, _read(arguments.payload))
    body = envelope.model_dump(mode="json") if envelope else {"topic": arguments.subject, "payload": payload}
    if arguments.id is not None:
        body["id"] = arguments.id
    _print_sent(arguments, Client(settings).post("/events/publish", body))


def rejected(arguments: Namespace, settings: Settings) -> None:
    """list rejected messages, the newest first"""
    listing = Client(settings).get("/events/rejected", limit=arguments.limit)
    for service in listing["unavailable"]:
        say(f"The {service} does not answer, so what it rejected is missing.")
    if arguments.json:
        return print_json(listing)
    if not listing["rejected"]:
        return say("No rejected messages.")
    rows = (
        (row["id"], moment(row["rejected_at"]), row["subject"], "yes" if row["replayed_as"] else "no", row["reason"])
        for row in listing["rejected"]
    )
    return print_table([("ID", "TIME (UTC)", "SUBJECT", "REPLAYED", "REASON"), *rows])


def replay(arguments: Namespace, settings: Settings) -> None:
    """send a rejected message again, as it was or mended"""
    payload = None if arguments.payload is None else parse_json(_read(arguments.payload))
    body = {"topic": arguments.subject, "payload": payload}
    _print_sent(arguments, Client(settings).post(f"/events/rejected/{quote(arguments.id, safe='')}/replay", body))


def _read(argument: str) -> bytes:
    if argument == "-":
        return sys.stdin.buffer.read()
    if not argument.startswith("@"):
        return argument.encode()
    try:
        return expand(Path(argument[1:])).read_bytes()
    except ValueError as error:
        raise Invalid(f"Can't read {argument[1:]}: {error}") from error


def _print_sent(arguments: Namespace, answer: dict[str, str]) -> None:
    print_json(answer) if arguments.json else print(f"Sent {answer['published']} as event {answer['id']}.")
