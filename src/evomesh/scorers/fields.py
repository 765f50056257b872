"""Comparing JSON field by field."""

import json
import re
import unicodedata
from typing import Any, NoReturn

_FENCE = "```"


def read_json(text: str) -> Any:
    """The value of a text that is JSON, or that has one code block of JSON. Raises ValueError for any other text."""
    try:
        return _parse(text)
    except ValueError:
        # From the first fence to the last, so that a text with two blocks does not parse.
        _, _, after_opening = text.partition(_FENCE)
        block, closing, _ = after_opening.rpartition(_FENCE)
        if not closing:
            raise
    return _parse(re.sub(r"(?i)\Ajson[c5]?", "", block))


def share_of_right_fields(reply: str, answer: Any) -> float:
    """The right fields, as a share of the answer's fields and the reply's extra ones. A text `answer` holds JSON."""
    expected = read_json(answer) if isinstance(answer, str) else answer
    try:
        right, total = _compare(read_json(reply), expected)
    except (ValueError, RecursionError):
        return 0.0
    return right / total


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeated_keys, parse_constant=_refuse_constant)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of the two values counts."""
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("an object has a key twice")
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")


def _compare(given: Any, expected: Any) -> tuple[int, int]:
    """How many fields are right, and how many count."""
    expected_parts = _parts(expected)
    if not expected_parts:
        return int(_same_value(given, expected)), 1
    if type(given) is not type(expected):
        return 0, _count_fields(expected)

    given_parts = _parts(given)
    right = 0
    total = sum(_count_fields(part) for key, part in given_parts.items() if key not in expected_parts)
    for key, part in expected_parts.items():
        if key in given_parts:
            part_right, part_total = _compare(given_parts[key], part)
            right += part_right
            total += part_total
        else:
            total += _count_fields(part)
    return right, total


def _parts(value: Any) -> dict[Any, Any]:
    """A list's items go by position. If they were searched for, listing every candidate would earn credit."""
    if isinstance(value, list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _count_fields(value: Any) -> int:
    """A field is a value without parts, which includes an empty list or object."""
    return sum(map(_count_fields, _parts(value).values())) or 1


def _same_value(given: Any, expected: Any) -> bool:
    if isinstance(given, str) and isinstance(expected, str):
        return unicodedata.normalize("NFC", given) == unicodedata.normalize("NFC", expected)
    if isinstance(given, bool) != isinstance(expected, bool):  # to Python, True is 1
        return False
    return bool(given == expected)
