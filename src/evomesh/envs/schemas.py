"""JSON Schemas as a model is shown them."""

from typing import Any

_BY_NAME = ("properties", "$defs")
_LITERAL = ("default", "const", "enum", "examples")


def lean(schema: Any) -> Any:
    """Without what costs tokens and tells the model nothing."""
    if isinstance(schema, list):
        return [lean(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _BY_NAME:
            kept[key] = {name: lean(part) for name, part in value.items()}
        elif key != "title" and (key, value) != ("additionalProperties", False):
            kept[key] = value if key in _LITERAL else lean(value)
    return kept
