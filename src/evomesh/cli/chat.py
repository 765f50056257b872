"""`chat`: talking to a run's model, or to a champion."""

import sys
from argparse import Namespace
from collections.abc import Iterator

from evomesh.cli.arguments import Commands, add_command, count
from evomesh.cli.output import print_json, print_text
from evomesh.core.messages import Message, text_message
from evomesh.core.settings import Settings
from evomesh.sdk.api import Api
from evomesh.sdk.output import say
from evomesh.sdk.run import complete


def register(commands: Commands) -> None:
    parser = add_command(commands, "chat", chat)
    parser.add_argument("run", help="a run's id, or an environment's name for its champion")
    parser.add_argument("message", nargs="?", help="without one, each line of standard input is a message")
    parser.add_argument("--system-prompt", metavar="TEXT", help="a system message, after the run's own system_prompt")
    parser.add_argument("--temperature", type=float, default=0, metavar="N", help="default: 0")
    parser.add_argument("--max-new-tokens", type=count, metavar="N", help="default: 512, or the run's if that is more")


def chat(arguments: Namespace, settings: Settings) -> None:
    """talk to a run's model, or to a champion"""
    api = Api(settings)
    messages: list[Message] = []
    if arguments.system_prompt:
        messages.append(text_message("system", arguments.system_prompt))
    prompts = _read_prompts() if arguments.message is None else [arguments.message]

    for prompt in prompts:
        messages.append(text_message("user", prompt))
        completion = complete(api, arguments.run, messages, arguments.temperature, arguments.max_new_tokens)
        choice = completion["choices"][0]
        messages.append(choice["message"])
        if arguments.json:
            print_json(completion)
        else:
            print_text(choice["message"]["content"])
        if choice["finish_reason"] == "length":
            say("(The reply was cut off. See --max-new-tokens.)")


def _read_prompts() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        say("Type a message. Ctrl-D ends the chat. The first reply waits for the model to load.")
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line:
            yield line.encode(errors="replace").decode()  # the input may hold bytes that are not UTF-8
