"""`chat`: talking to a run's model, or to a champion."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.client import Client
from evomesh.cli.output import print_json, print_text, say
from evomesh.core.messages import text_message
from evomesh.core.settings import Settings


def register(commands: Commands) -> None:
    parser = add_command(commands, "chat", chat)
    parser.add_argument("run", help="a run's id, or an environment's name for its champion")
    parser.add_argument("message", nargs="?", help="without one, each line of standard input is a message")
    parser.add_argument("--system-prompt", metavar="TEXT", help="a system message, after the run's own system_prompt")
    parser.add_argument("--temperature", type=float, default=0, metavar="N", help="default: 0")
    parser.add_argument("--max-new-tokens", type=count, metavar="N", help="default: 512, or the run's if that is more")


def chat(arguments: Namespace, settings: Settings) -> None:
    """talk to a run's model, or to a champion"""
    client, messages = (
        Client(settings),
        [text_message("system", arguments.system_prompt)] if arguments.system_prompt else [],
    )
    options = {"model": arguments.run, "temperature": arguments.temperature, "max_tokens": arguments.max_new_tokens}
    for line in [arguments.message] if arguments.message is not None else _lines():
        messages.append(text_message("user", line))
        response = client.post("/v1/chat/completions", options | {"messages": messages}, patient=True)
        messages.append(reply := response["choices"][0]["message"])
        print_json(response) if arguments.json else print_text(reply["content"])
        if response["choices"][0]["finish_reason"] == "length":
            say("(The reply was cut off. See --max-new-tokens.)")


def _lines() -> Iterator[str]:
    if talking := sys.stdin.isatty():
        say("Type a message. Ctrl-D ends the chat. The first reply waits for the model to load.")
    with suppress(EOFError):
        while True:
            if line := input("> " if talking else "").strip().encode(errors="replace").decode():
                yield line
