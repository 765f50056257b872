"""Strict models for data from outside, and their errors as sentences that name the field."""

import codecs
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from evomesh.core.errors import Invalid, TooLarge
from evomesh.core.names import PATTERN_DESCRIPTIONS
from evomesh.core.text import shorten

M = TypeVar("M", bound=BaseModel)

_MAX_PROBLEMS = 10


class StrictModel(BaseModel):
    """Accepts what its JSON Schema accepts: no unknown key, no "5" for 5."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _whole_numbers(cls, data: Any) -> Any:
        """To JSON, 5.0 is an integer."""
        if not isinstance(data, dict):
            return data
        whole = (key for key in cls.model_fields if isinstance(data.get(key), float) and data[key].is_integer())
        return data | {key: int(data[key]) for key in whole}


def validate(model: type[M], data: object, within: str = "") -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        causes = [problem for problem in error.errors() if problem["type"] != "default_factory_not_called"]
        problems = [_describe(model, problem, within) for problem in causes[:_MAX_PROBLEMS]]
        raise Invalid("; ".join(problems)) from error


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise Invalid(f"{name}: {_unknown_key(name, known)}")


def _unknown_key(name: str, known: Collection[str]) -> str:
    nearest = get_close_matches(name[:60], known, n=1, cutoff=0.4)
    return f"unknown key; the nearest known one is {nearest[0]}" if nearest else "unknown key"


def parse_json(data: bytes) -> Any:
    try:
        return from_json(data.decode(sniff_encoding(data)))
    except ValueError as error:
        raise Invalid(f"not JSON: {error}") from error


def sniff_encoding(data: bytes) -> str:
    """UTF-8, unless a byte order mark says that Windows saved the text as UTF-16."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def check_file_size(limit: float, size: int) -> None:
    if size > limit:
        raise TooLarge(f"The file is over the limit of {limit / 1e6:,.0f} MB, unpacked. Take a part of it at a time.")


@cache
def field_schemas(model: type[BaseModel]) -> Mapping[str, Mapping[str, Any]]:
    """The JSON Schema of each field. An optional field has the schema of its value."""
    properties = model.model_json_schema()["properties"]
    return {name: schema.get("anyOf", [{}])[0] | schema for name, schema in properties.items()}


def inline_refs(schema: dict[str, Any]) -> dict[str, Any]:
    """A JSON Schema with each `$ref` replaced by its definition. The schema must not be recursive."""
    definitions = schema.get("$defs") or schema.get("definitions", {})

    def inline(part: Any) -> Any:
        if isinstance(part, list):
            return [inline(item) for item in part]
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            part = definitions[part["$ref"].rpartition("/")[2]] | part
        return {key: inline(value) for key, value in part.items() if key not in ("$ref", "$defs", "definitions")}

    inlined: dict[str, Any] = inline(schema)
    return inlined


def _describe(model: type[BaseModel], problem: Mapping[str, Any], within: str) -> str:
    field = ".".join(shorten(str(part), 60) for part in (within, *problem["loc"]) if part != "")
    message = problem["msg"].removeprefix("Value error, ")
    pattern = problem.get("ctx", {}).get("pattern")
    if pattern in PATTERN_DESCRIPTIONS:
        message = f"must be {PATTERN_DESCRIPTIONS[pattern]}"
    match problem["type"]:
        case "missing":
            message = "required"
        case "extra_forbidden":
            known = [field.alias or name for name, field in model.model_fields.items()]
            message = _unknown_key(str(problem["loc"][-1]), known)
        case "model_type":
            message = "must be a JSON object"
        case _ if not isinstance(problem["input"], dict | list):
            message = f"{message[0].lower()}{message[1:]} (got {shorten(repr(problem['input']), 60)})"
    return f"{field}: {message}" if field else message


def without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
