"""Declaring a command and its flags."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from pydantic import BaseModel

from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings
from evomesh.core.validation import field_schemas, parse_json, without_none

# A command returns its exit status, or None for success.
Command = Callable[[argparse.Namespace, Settings], int | None]
if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction


def add_command(commands: Commands, name: str, command: Command, *, json: bool = True) -> argparse.ArgumentParser:
    """The function's docstring is the help text. Flags can't be abbreviated, or a new flag could break a script."""
    parser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
    parser.set_defaults(command=command)
    if json:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def add_fields(
    parser: argparse._ActionsContainer,
    model: type[BaseModel],
    names: Iterable[str],
    metavars: Mapping[str, str] | None = None,
) -> None:
    """Add a flag for each of these fields. A flag that is not given stays None, so the receiver's default applies."""
    for name in names:
        options = _flag_options(field_schemas(model)[name])
        if metavars and name in metavars:
            options["metavar"] = metavars[name]
        parser.add_argument(flag_name(name), **options)


def list_first(parser: argparse.ArgumentParser, usual: Sequence[str]) -> None:
    """For a command with many flags: `--help` opens with these, and not with a list of all."""
    actions = {action.dest: action for action in parser._actions}
    group = parser.add_argument_group("the usual flags")
    for other in parser._action_groups:
        other._group_actions = [action for action in other._group_actions if action.dest not in usual]
    group._group_actions = [actions[name] for name in usual]
    parser._action_groups.insert(1, parser._action_groups.pop())
    parser._optionals.title = "more flags"
    parser.usage = "%(prog)s [ENVIRONMENT] [FLAGS]"


def _flag_options(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `add_argument` for a field with this JSON schema."""
    description = schema["description"].replace("%", "%%")
    if schema["type"] != "boolean" and schema.get("default") not in (None, {}):
        description += f" Default: {schema['default']}."
    match schema:
        case {"type": "boolean"}:
            return {"help": description, "action": argparse.BooleanOptionalAction}
        case {"type": "integer"}:
            return {"help": description, "type": int, "metavar": "N"}
        case {"type": "number"}:
            return {"help": description, "type": float, "metavar": "N"}
        case {"type": "string", "enum": choices}:
            return {"help": description, "choices": choices}
        case {"type": "string"}:
            return {"help": description, "metavar": "NAME" if "pattern" in schema else "TEXT"}
        case {"type": "array", "items": {"type": "string"}}:
            return {"help": description, "action": "append", "metavar": "NAME"}
    return {"help": description, "type": json_value, "metavar": "JSON"}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def json_value(text: str) -> Any:
    try:
        return parse_json(text.encode(errors="surrogateescape"))
    except Invalid as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those of these flags that the user gave."""
    values = {name: getattr(arguments, name, None) for name in names}
    return without_none(values)
