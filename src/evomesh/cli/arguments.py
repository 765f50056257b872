"""Declaring a command."""

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from pydantic import BaseModel

from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings
from evomesh.core.validation import parse_json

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


def add_fields(parser: argparse._ActionsContainer, model: type[BaseModel], names: Sequence[str]) -> None:
    """A flag for each field. One that is not given stays None, and the receiver's default applies."""
    kinds: dict[str, tuple[Callable[[str], Any], str]] = {
        "integer": (int, "N"),
        "number": (float, "N"),
        "string": (str, "NAME"),
    }
    schemas = model.model_json_schema()["properties"]
    for name in names:
        schema = schemas[name].get("anyOf", [{}])[0] | schemas[name]
        flag, description = f"--{name.replace('_', '-')}", schema["description"].replace("%", "%%")
        if schema["type"] == "boolean":
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=description)
            continue
        read, metavar = kinds.get(schema["type"], (json_value, "JSON"))
        metavar = "TEXT" if metavar == "NAME" and "pattern" not in schema else metavar
        default = "" if schema.get("default") in (None, {}) else f" Default: {schema['default']}."
        parser.add_argument(
            flag,
            type=read,
            choices=schema.get("enum"),
            metavar=None if "enum" in schema else metavar,
            help=description + default,
        )


def json_value(text: str) -> Any:
    try:
        return parse_json(text.encode(errors="surrogateescape"))
    except Invalid as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def given(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}
