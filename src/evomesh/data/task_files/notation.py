"""A column of numbers as a spreadsheet wrote it, in whichever locale, turned into plain notation."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from evomesh.core.errors import Invalid
from evomesh.scorers.text import FULL_WIDTH_TO_ASCII

Mark = Literal[".", ","]  # the decimal mark

# Accountants write a negative number in brackets, or with the minus last.
_SIGNED_NUMBER = re.compile(
    r"(?P<open>\(?)(?P<sign>[-+\u2212]?)[$€£¥]? ?(?P<inner_minus>[-\u2212]?)"
    r"(?P<digits>.*?\d)"
    r"(?P<unit> ?[$€£¥%]?)(?P<last_minus>-?)(?P<close>\)?)"
)


def plain_numbers(cells: Sequence[tuple[str, str]], separator: str, given: Mark | None) -> list[str] | None:
    """The cells' numbers, or None unless all are numbers. Each cell is its place and its text."""
    texts = [text for _, text in cells]
    if all(text.startswith("(") or (separator == "," and re.search(r"\d \d", text)) for text in texts):
        return None  # labels such as (1), or lists
    if given:
        return _complete([_parse(text, given) for text in texts])

    with_point = [_parse(text, ".") for text in texts]
    with_comma = [_parse(text, ",") for text in texts]
    readings = list(zip(with_point, with_comma, strict=True))
    if (None, None) in readings:
        return None
    point_numbers = _complete(with_point)
    comma_numbers = _complete(with_comma)
    if point_numbers is None and comma_numbers is None:
        place, text = cells[with_point.index(None)]
        other_place, other_text = cells[with_comma.index(None)]
        raise Invalid(
            f"{place} has the answer {text!r} and {other_place} has {other_text!r}, which don't share a decimal mark. "
            "Write them alike, or give --scorer exact if they are no numbers."
        )
    if comma_numbers is None or point_numbers == comma_numbers:
        return point_numbers

    # A spreadsheet separates with commas only where the point is its decimal mark.
    if point_numbers is not None and separator == ",":
        return point_numbers
    if point_numbers is None and separator != ",":
        return comma_numbers
    place, text = next(cell for cell, (point, comma) in zip(cells, readings, strict=True) if point != comma)
    raise Invalid(
        f"{place}: the answer {text!r} can be read in more than one way. Give --decimal-mark ',' or '.' if the answers "
        "are numbers, and --scorer exact if they are not."
    )


def is_number(text: str) -> bool:
    return _parse(text, ".") is not None


def _complete(numbers: list[str | None]) -> list[str] | None:
    present = [number for number in numbers if number is not None]
    return present if len(present) == len(numbers) else None


def _parse(text: str, mark: Mark) -> str | None:
    """The number in plain notation, if the text is one with this decimal mark."""
    parts = _SIGNED_NUMBER.fullmatch(text.translate(FULL_WIDTH_TO_ASCII))
    if not parts or bool(parts["open"]) != bool(parts["close"]):
        return None
    group_mark = "[, '\u2019]" if mark == "." else "[. '\u2019]"
    thousands = rf"[1-9]\d{{0,2}}(?:{group_mark}\d{{3}})+"
    lakhs = rf"[1-9]\d?(?:{group_mark}\d\d)+{group_mark}\d{{3}}"  # as in India
    pattern = rf"(0|[1-9]\d*|{thousands}|{lakhs}|)(?:[{mark}](\d+))?([eE][-+]?\d{{1,3}})?"
    digits = re.fullmatch(pattern, parts["digits"], re.ASCII)
    if not digits:
        return None
    whole, fraction, exponent = digits.groups(default="")
    if not (whole or fraction):
        return None

    whole = re.sub(group_mark, "", whole)
    value = Decimal(f"{whole or 0}.{fraction or 0}{exponent}")
    number = f"{value:f}"
    if "." in number:
        number = number.rstrip("0").rstrip(".")
    is_negative = parts["open"] or parts["sign"].strip("+") or parts["inner_minus"] or parts["last_minus"]
    if is_negative and value != 0:
        number = f"-{number}"
    if "%" in parts["unit"]:
        number += "%"
    return number
