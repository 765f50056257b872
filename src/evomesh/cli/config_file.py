"""`--config FILE`: a command's settings from a YAML file. Its keys are the command's flags, and a flag wins."""

import argparse
from collections.abc import Sequence
from io import StringIO
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, JsonValue, create_model
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from evomesh.cli.arguments import json_value
from evomesh.core.errors import Invalid, located
from evomesh.core.validation import StrictModel, validate, without_none
from evomesh.data.task_files import hub_datasets

_PATHS = ("tasks", "test_file", "validation_file", "schema", "corpus", "agent")
_OTHER_NAMES = {"run_id": "training_run_id"}
_VERSION_OF = {"base_revision": "base_model", "task_versions": "environment"}
_OF_ONE_MODEL = ("base_model", "base_revision", "from_run", "training_run_id")
_TYPES: dict[object, Any] = {int: int, float: float, json_value: JsonValue}


def add_config_flag(parser: argparse.ArgumentParser, without_flags: Sequence[str] = ()) -> None:
    """`without_flags` are fields of the request that only a file can set."""
    parser.add_argument("--config", type=Path, metavar="FILE", help="these settings as YAML; a flag wins over it")
    parser.set_defaults(parser=parser, without_flags=without_flags)


def apply_config(arguments: argparse.Namespace) -> None:
    """Fills in what the flags have left out."""
    path: Path | None = arguments.config
    if path is None:
        return
    with located(path):
        settings = _flattened(_read(path))
        actions = {action.dest: action for action in arguments.parser._actions if _is_setting(action)}
        for name, value in settings.items():
            if isinstance(actions.get(name), argparse._AppendAction) and isinstance(value, str):
                settings[name] = [value]
        types = {name: _type_of(action) for name, action in actions.items()}
        checked = validate(_model_of(types | dict.fromkeys(arguments.without_flags, JsonValue)), settings)
    values = without_none(checked.model_dump(by_alias=True))
    for version, owner in _VERSION_OF.items():  # a flag that names another leaves no use for this one's version
        if getattr(arguments, owner, None) not in (None, values.get(owner)):
            values.pop(version, None)
    if getattr(arguments, "compare", None):  # it names the models
        values = {name: value for name, value in values.items() if name not in _OF_ONE_MODEL}
    for name, value in values.items():
        if getattr(arguments, name, None) is None:
            setattr(arguments, name, _from_folder(path.parent, value) if name in _PATHS else value)


def as_yaml(settings: dict[str, Any]) -> str:
    """In the form that `apply_config` reads."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    text = StringIO()
    yaml.dump(settings, text)
    return text.getvalue()


def _read(path: Path) -> object:
    """By YAML 1.2, where 3e-4 is a number and `no` is text."""
    try:
        return YAML(typ="safe", pure=True).load(path)
    except OSError as error:
        raise Invalid(error.strerror) from error
    except (YAMLError, ValueError) as error:
        raise Invalid(f"not YAML: {' '.join(str(error).split())}") from error


def _flattened(document: object) -> dict[str, Any]:
    """A request for a population or an agent has its runs' settings under `training`."""
    if not isinstance(document, dict):
        raise Invalid("it must hold settings, in lines such as `learning_rate: 3e-4`")
    pairs = list(document.items())
    if isinstance(document.get("training"), dict):
        pairs = [pair for pair in pairs if pair[0] != "training"] + list(document["training"].items())
    settings = {}
    for key, value in pairs:
        name = str(key).replace("-", "_")
        name = _OTHER_NAMES.get(name, name)
        if name in settings:
            raise Invalid(f"{key}: it is set twice")
        settings[name] = value
    return settings


def _is_setting(action: argparse.Action) -> bool:
    """Switches such as --detach and --stop say what the command does this time."""
    is_switch = action.nargs == 0 and not isinstance(action, argparse.BooleanOptionalAction)
    return not is_switch and action.dest not in ("config", "limit", "save_schedule")


def _type_of(action: argparse.Action) -> Any:
    if isinstance(action, argparse.BooleanOptionalAction):
        return bool
    if isinstance(action, argparse._AppendAction):
        return list[str]
    if action.choices:
        return Literal[*action.choices]
    return _TYPES.get(action.type, str)


def _model_of(types: dict[str, Any]) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, kind in types.items():
        is_reserved = hasattr(BaseModel, name)  # such as `schema`
        fields[f"{name}_" if is_reserved else name] = (kind | None, Field(None, alias=name))
    return create_model("ConfigFile", __base__=StrictModel, **fields)


def _from_folder(folder: Path, paths: str | list[str]) -> object:
    """So that the file works from anywhere. No shell has expanded its `~`."""
    if isinstance(paths, list):
        return [_from_folder(folder, path) for path in paths]
    return paths if paths == "-" or paths.startswith(hub_datasets.PREFIX) else str(folder / Path(paths).expanduser())
