"""The entry point: it finds the command, and turns errors into one line and an exit status."""

import argparse
import os
import sys

from evomesh import __version__
from evomesh.cli import (
    agents,
    chat,
    doctor,
    download,
    environments,
    events,
    gc,
    improving,
    judge,
    populations,
    predict,
    processes,
    publishing,
    runners,
    runs,
)
from evomesh.core.errors import EvomeshError, Invalid
from evomesh.core.settings import command_name, load_settings
from evomesh.core.text import shorten
from evomesh.sdk.output import say

# Each adds its commands in `register`. `--help` lists them in this order.
_MODULES = (
    processes,
    doctor,
    runs,
    environments,
    judge,
    runners,
    chat,
    predict,
    agents,
    improving,
    populations,
    download,
    publishing,
    events,
    gc,
)


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog=command_name().replace("%", "%%"),
        description="Train an LLM agent with multi-turn RL, test it on unseen tasks, and publish it.",
    )
    root.add_argument("--version", action="version", version=f"evomesh {__version__}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _MODULES:
        module.register(commands)
    return root


def _require_utf8(words: list[str]) -> None:
    for word in words:
        try:
            word.encode()
        except UnicodeError as error:
            shown = os.fsencode(word).decode(errors="backslashreplace")
            raise Invalid(f"An argument is not UTF-8: {shorten(shown, 100)}") from error


def main() -> None:
    try:
        words = sys.argv[1:] or ["--help"]
        _require_utf8(words)
        arguments = parser().parse_args(words)
        sys.exit(arguments.command(arguments, load_settings()))
    except BrokenPipeError:  # as in `evomesh runs | head`
        # Python flushes standard output at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (EvomeshError, OSError) as error:
        say(f"evomesh: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
