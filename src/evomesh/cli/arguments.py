"""Declaring a command."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from evomesh.settings import Settings

Command = Callable[[argparse.Namespace, Settings], int | None]
if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction


def add_command(commands: Commands, name: str, command: Command, *, json: bool = True) -> argparse.ArgumentParser:
    """The function's docstring is its help. Flags can't be shortened, or a new one could break a script."""
    parser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
    parser.set_defaults(command=command)
    if json:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)
