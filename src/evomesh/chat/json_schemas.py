"""Preparing a caller's JSON schema for constrained sampling. Whatever fits the result also fits the original."""

from typing import Any

from evomesh.chat.messages import JsonObject
from evomesh.core.errors import Invalid

_MAX_NESTING = 1200  # llguidance follows references by recursion, and crashes at about twice this
_DEFINITIONS = ("$defs", "definitions")
_ALTERNATIVES = ("anyOf", "oneOf")
_OTHER_SOURCES_OF_KEYS = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", *_ALTERNATIVES}
ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description", "$schema"}


def for_sampling(schema: JsonObject) -> JsonObject:
    """An object that lists its properties gets no others, or a model could make up keys without end.

    A `format` is only an annotation in JSON Schema, so one that can't be enforced is dropped.
    """
    _require_shallow(schema)
    prepared: JsonObject = _prepared(schema, can_close=not _has_intersection(schema))
    if "//json-schema.org/" not in str(prepared.get("$schema")):  # an unknown dialect is read as the newest
        prepared.pop("$schema", None)
    return prepared


def schemas_of_properties(schema: JsonObject) -> dict[str, JsonObject] | None:
    """A schema that stands by itself for each property. None if the object is more than the sum of its properties."""
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    is_plain = schema.get("additionalProperties") is False and schema.keys() <= {*_PLAIN_OBJECT, *definitions}
    properties = schema.get("properties", {})
    if not (is_plain and all(isinstance(value, dict) for value in properties.values())):
        return None
    if not set(schema.get("required", ())) <= properties.keys():
        return None
    references = [part["$ref"] for part in _objects_in(schema) if isinstance(part.get("$ref"), str)]
    if not all(reference.startswith(tuple(f"#/{key}/" for key in definitions)) for reference in references):
        return None
    return {name: definitions | value for name, value in properties.items()}


def _require_shallow(schema: JsonObject) -> None:
    """At worst, each distinct reference leads down through all levels again."""
    references = {str(part["$ref"]) for part in _objects_in(schema) if "$ref" in part}
    levels = _levels(schema)
    if levels * (1 + len(references)) > _MAX_NESTING:
        raise Invalid(f"the schema is too deep to enforce: it has {levels} levels, and {len(references):,} references")


def _levels(value: Any) -> int:
    if isinstance(value, dict):
        return _levels(list(value.values()))
    return 1 + max(map(_levels, value), default=0) if isinstance(value, list) else 0


def _prepared(schema: Any, *, can_close: bool) -> Any:
    if isinstance(schema, list):
        return [_prepared(part, can_close=can_close) for part in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    if result.get("format") not in ENFORCED_FORMATS:
        result.pop("format", None)
    for key in ("items", "prefixItems", "additionalProperties", "allOf", *_ALTERNATIVES):
        if key in schema:
            result[key] = _prepared(schema[key], can_close=can_close)
    for key in ("properties", "patternProperties", *_DEFINITIONS):
        if isinstance(schema.get(key), dict):
            result[key] = {name: _prepared(part, can_close=can_close) for name, part in schema[key].items()}
    if can_close and _lists_all_keys(schema):
        result["additionalProperties"] = False
        result.setdefault("type", "object")  # or any number or string would fit
    return result


def _lists_all_keys(schema: JsonObject) -> bool:
    properties = schema.get("properties")
    required = schema.get("required") or []
    if not (isinstance(properties, dict) and isinstance(required, list)) or schema.keys() & _OTHER_SOURCES_OF_KEYS:
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _has_intersection(schema: JsonObject) -> bool:
    """Whether one object may get its keys from several schemas, none of which may then forbid the others'."""
    for part in _objects_in(schema):
        has_own_keys = "properties" in part or "required" in part
        if "allOf" in part or (has_own_keys and part.keys() & {"$ref", *_ALTERNATIVES}):
            return True
    return False


def _objects_in(value: Any) -> list[JsonObject]:
    if isinstance(value, list):
        return [found for item in value for found in _objects_in(item)]
    if isinstance(value, dict):
        return [value, *_objects_in(list(value.values()))]
    return []
