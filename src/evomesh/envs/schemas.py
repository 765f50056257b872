"""JSON Schemas as a model is shown them."""

from typing import Any

_KEYWORDS_WITH_NAMES = ("properties", "$defs")  # under these, `title` is a name and no keyword
_KEYWORDS_WITH_VALUES = ("default", "const", "enum", "examples")  # these hold data and no schema


def compact_schema(schema: Any) -> Any:
    """Drop the keywords that cost tokens and tell the model nothing."""
    if isinstance(schema, list):
        return [compact_schema(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key == "title" or (key == "additionalProperties" and value is False):
            continue
        if key in _KEYWORDS_WITH_NAMES:
            kept[key] = {name: compact_schema(part) for name, part in value.items()}
        elif key in _KEYWORDS_WITH_VALUES:
            kept[key] = value
        else:
            kept[key] = compact_schema(value)
    return kept
