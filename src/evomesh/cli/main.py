"""The entry point: it finds the command, and turns errors into one line and an exit status."""

import argparse
import os
import sys

from evomesh import __version__
from evomesh.cli import events, processes, runs
from evomesh.cli.output import say
from evomesh.errors import EvomeshError
from evomesh.settings import load_settings


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="evomesh", description="Train an LLM agent with multi-turn RL, test it on unseen tasks, and publish it."
    )
    root.add_argument("--version", action="version", version=f"evomesh {__version__}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (processes, runs, events):
        module.register(commands)
    return root


def main() -> None:
    arguments = parser().parse_args(sys.argv[1:] or ["--help"])
    try:
        sys.exit(arguments.command(arguments, load_settings()))
    except BrokenPipeError:  # as in `evomesh runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (EvomeshError, OSError) as error:
        say(f"evomesh: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
