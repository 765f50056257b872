"""Writes the manual's reference tables, `env.example` and the client's types from the declarations in the code.

    .venv/bin/python docs/generate.py

A page marks the place of a table with `<!-- generated: NAME -->` and `<!-- end generated -->`.
"""

import argparse
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from evomesh.cli.main import parser
from evomesh.cli.predict import READING_FLAGS
from evomesh.cli.run_request import TRAIN_FLAGS
from evomesh.contracts.events import schemas
from evomesh.contracts.events.payloads import TrainRequested
from evomesh.contracts.events.topics import TOPICS
from evomesh.contracts.traffic import Improvement
from evomesh.core.run_config import ALGORITHMS, RL, USAGE, RunConfig
from evomesh.core.settings import Settings
from evomesh.core.validation import field_schemas
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.sources import SPLIT_OF_FILE
from evomesh.sdk.task_files import OPTIONS

ROOT = Path(__file__).parents[1]
Schema = Mapping[str, Any]

_GENERATED_BLOCK = re.compile(r"<!-- generated: (\S+) -->\n.*?<!-- end generated -->", re.DOTALL)
_ENV_EXAMPLE_HEADER = """\
# Copy this file to .env, and uncomment what you need. Every setting is optional, and the values shown are the defaults.
# The environment wins over .env, and an empty value counts as not set. docs/settings.md says more.
# docs/generate.py writes this file from src/evomesh/core/settings.py."""
_TYPE_NAMES = {"boolean": "`true`, `false`", "string": "text", "object": "JSON object", "array": "JSON list"}


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    rule = "|" + "---|" * len(header)
    return "\n".join([line(header), rule, *(line(row) for row in rows)])


def code(*values: object) -> str:
    return ", ".join(f"`{value}`" for value in values)


def as_written(value: object) -> str:
    """A default value, as a user would write it."""
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float():
            return f"{value:g}"
        case list():
            return ",".join(str(item) for item in value)
    return str(value)


# The run config


def allowed_values(schema: Schema) -> str:
    if "enum" in schema:
        return code(*schema["enum"])
    if schema["type"] not in ("integer", "number"):
        return _TYPE_NAMES[schema["type"]]
    bounds = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    limits = [f"{sign} {schema[key]:,}".removesuffix(".0") for key, sign in bounds.items() if key in schema]
    return f"{schema['type']} {' and '.join(limits)}"


def default_value(name: str, schema: Schema) -> str:
    if name in USAGE and "default" not in schema:
        return "derived"
    written = as_written(schema.get("default"))
    return code(written) if written else ""


def readers(name: str) -> str:
    algorithms = USAGE[name].read_by
    if set(algorithms) == set(ALGORITHMS):
        return "all"
    if set(RL) <= set(algorithms):
        return ", ".join(["RL", *(code(algorithm) for algorithm in algorithms if algorithm not in RL)])
    return code(*algorithms)


def run_config_table() -> str:
    rows = [
        (code(name), default_value(name, schema), allowed_values(schema), readers(name), schema["description"])
        for name, schema in field_schemas(TrainRequested).items()
        if name in RunConfig.model_fields
    ]
    return markdown_table(("Setting", "Default", "Values", "Algorithms", "Description"), rows)


def request_fields_table() -> str:
    rows = [
        (code(name), default_value(name, schema), allowed_values(schema), schema["description"])
        for name, schema in field_schemas(TrainRequested).items()
        if name not in RunConfig.model_fields and "description" in schema
    ]
    return markdown_table(("Field", "Default", "Values", "Description"), rows)


def improvement_table() -> str:
    rows = [
        (
            code(name),
            default_value(name, schema) if schema["type"] not in ("array", "object") else "",
            schema["description"],
        )
        for name, schema in field_schemas(Improvement).items()
    ]
    return markdown_table(("Setting", "Default", "Description"), rows)


# The operator's settings


def settings_sections() -> dict[str, list[FieldInfo]]:
    """The settings, by the title of their section."""
    sections: list[type[BaseModel]] = [base for base in Settings.__bases__ if base is not BaseSettings]
    return {str(section.__doc__): list(section.model_fields.values()) for section in sections}


def settings_tables() -> str:
    parts = []
    for title, fields in settings_sections().items():
        rows = []
        for field in fields:
            default = as_written(field.default)
            rows.append((code(field.alias), code(default) if default else "", str(field.description)))
        parts += [f"### {title}", markdown_table(("Variable", "Default", "Description"), rows)]
    return "\n\n".join(parts)


def env_example() -> str:
    parts = [_ENV_EXAMPLE_HEADER]
    for title, fields in settings_sections().items():
        parts.append(f"# --- {title} ---")
        for field in fields:
            comment = textwrap.fill(str(field.description), 120, initial_indent="# ", subsequent_indent="# ")
            parts.append(f"{comment}\n# {field.alias}={as_written(field.default)}")
    return "\n\n".join(parts) + "\n"


# Commands and events


def find_commands(parent: argparse.ArgumentParser, prefix: str = "") -> Iterator[tuple[str, argparse.ArgumentParser]]:
    """Every command and subcommand that can be run, with its full name."""
    for action in parent._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                if command.get_default("command"):
                    yield prefix + name, command
                yield from find_commands(command, f"{prefix}{name} ")


def positional_arguments(command: argparse.ArgumentParser) -> list[str]:
    forms = {"?": "[{}]", "*": "[{}…]", "+": "{}…"}
    return [
        forms.get(str(action.nargs), "{}").format(action.metavar or action.dest.upper())
        for action in command._actions
        if not action.option_strings and not isinstance(action, argparse._SubParsersAction)
    ]


def flags(command: argparse.ArgumentParser) -> str:
    """The command's own flags, and then links in place of the many flags that several commands share."""
    own = []
    shared = set()
    for action in command._actions:
        if not action.option_strings or action.dest == "help":
            continue
        setting = RunConfig.model_fields.get(action.dest)
        if setting and str(action.help).startswith(str(setting.description)):
            shared.add("[run config](run-config.md) flags")
        elif action.dest in TaskFileOptions.model_fields:
            shared.add("[task file](tasks.md#the-file) flags")
        else:
            long_forms = [flag for flag in action.option_strings if flag.startswith("--")]
            own.append(code((long_forms or action.option_strings)[0]))
    return ", ".join([*own, *sorted(shared)])


def commands_table() -> str:
    rows = []
    for name, command in find_commands(parser()):
        usage = " ".join([name, *positional_arguments(command)])
        description = " ".join(str(command.description).split()).removesuffix(".")
        rows.append((code(usage), f"{description[0].upper()}{description[1:]}.", flags(command)))
    return markdown_table(("Command", "Purpose", "Flags"), rows)


def events_table() -> str:
    rows = []
    for subject, topic in TOPICS.items():
        link = f"[`{subject}`](../contracts/schemas/{subject}.schema.json)"
        meaning = " ".join(str(topic.model.__doc__).split())
        rows.append((link, ", ".join(topic.senders), ", ".join(topic.consumers), meaning))
    return markdown_table(("Subject", "Sent by", "Consumed by", "Meaning"), rows)


# The Python client's options

_OPTIONS_HEADER = '''\
"""The keyword arguments of the client, for editors and type checkers. docs/generate.py writes this file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Table = Any  # a path, `hf:OWNER/NAME`, a list of dicts, a DataFrame or a dataset
'''
_PYTHON_TYPES = {"boolean": "bool", "integer": "int", "number": "float", "string": "str", "object": "Mapping[str, Any]"}
_SCHEMA_TYPE = "str | os.PathLike[str] | Mapping[str, Any]"


def python_type(schema: Schema) -> str:
    if "enum" in schema:
        literal = f"Literal[{', '.join(map(json.dumps, schema['enum']))}]"
        return literal if len(literal) < 80 else "str"  # a longer one would not stay on its line
    if schema["type"] == "array":
        return "str | Sequence[str]" if schema["items"].get("type") == "string" else "Sequence[Any]"
    return _PYTHON_TYPES[schema["type"]]


def typed_dict(name: str, types: Mapping[str, str]) -> str:
    fields = [f"    {field}: {kind}{'' if kind == 'Table' else ' | None'}\n" for field, kind in types.items()]
    return f"\n\nclass {name}(TypedDict, total=False):\n{''.join(fields)}"


def client_options() -> str:
    of_files = {name: python_type(field_schemas(TaskFileOptions)[name]) for name in OPTIONS}
    of_runs = {name: python_type(field_schemas(TrainRequested)[name]) for name in TRAIN_FLAGS}
    tables = dict.fromkeys([*SPLIT_OF_FILE, "corpus"], "Table")
    train = tables | {"subset": "str", "schema": _SCHEMA_TYPE, "run_id": "str"} | of_files | of_runs
    prompts = {name: of_files[name] for name in READING_FLAGS}
    prompts |= {"schema": _SCHEMA_TYPE, "max_new_tokens": "int", "concurrency": "int"}
    return _OPTIONS_HEADER + typed_dict("TrainOptions", train) + typed_dict("PromptOptions", prompts)


TABLES: dict[str, Callable[[], str]] = {
    "run-config": run_config_table,
    "request-fields": request_fields_table,
    "improvement": improvement_table,
    "settings": settings_tables,
    "commands": commands_table,
    "events": events_table,
}


def fill_block(block: re.Match[str]) -> str:
    name = block[1]
    return f"<!-- generated: {name} -->\n\n{TABLES[name]()}\n\n<!-- end generated -->"


def stale_files() -> dict[Path, str]:
    """The files that differ from the declarations, each with the text that it should have."""
    wanted = {ROOT / "env.example": env_example(), ROOT / "src/evomesh/sdk/options.py": client_options()}
    wanted |= {ROOT / "contracts" / path: text for path, text in schemas.render().items()}
    for page in ROOT.glob("docs/*.md"):
        wanted[page] = _GENERATED_BLOCK.sub(fill_block, page.read_text())
    return {path: text for path, text in wanted.items() if not path.exists() or path.read_text() != text}


def main() -> None:
    for path, text in stale_files().items():
        path.write_text(text)
        print(f"Updated {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
