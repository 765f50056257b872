"""A column of numbers as a spreadsheet wrote it, in whichever language, turned into plain notation."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from evomesh.core.errors import Invalid

Mark = Literal[".", ","]

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_AROUND = re.compile(r"(\(?)([-+\u2212]?)([$€£¥]?) ?([-\u2212]?)(.*?\d)( ?[$€£¥%]?)(-?)(\)?)")


def plain_numbers(cells: Sequence[tuple[str, str]], separator: str, given: Mark | None) -> list[str] | None:
    """Each cell comes after its place. None unless all are numbers."""
    readings = {mark: [_read(text, mark) for _, text in cells] for mark in ([given] if given else ".,")}
    if all(text.startswith("(") or (separator == "," and re.search(r"\d \d", text)) for _, text in cells):
        return None  # labels such as (1), or lists
    if any(not any(column[n] for column in readings.values()) for n in range(len(cells))):
        return None
    whole = {mark: [str(one) for one in column] for mark, column in readings.items() if all(column)}
    if not whole:
        (place, one), (other_place, other) = (cells[column.index(None)] for column in readings.values())
        raise Invalid(
            f"{place} has the answer {one!r} and {other_place} has {other!r}, which don't share a decimal mark. Write "
            "them alike, or give --scorer exact if they are no numbers."
        )
    if given or (len(whole) == 2 and whole["."] == whole[","]):
        return next(iter(whole.values()))
    # A spreadsheet separates with semicolons where the comma is its decimal mark.
    if "." in whole and (len(whole) == 1 or separator == "," or (separator != ";" and not _has_comma(cells))):
        return whole["."]
    if len(whole) == 1 and separator != ",":
        return whole[","]
    place, text = next(cell for cell, one, other in zip(cells, *readings.values(), strict=True) if one != other)
    raise Invalid(
        f"{place}: the answer {text!r} can be read in more than one way. Give --decimal-mark ',' or '.' if the answers "
        "are numbers, and --scorer exact if they are not."
    )


def is_number(text: str) -> bool:
    return _read(text, ".") is not None


def _has_comma(cells: Sequence[tuple[str, str]]) -> bool:
    return any("," in text for _, text in cells)


def _read(text: str, mark: str) -> str | None:
    if not (around := _AROUND.fullmatch(text.translate(_FULL_WIDTH))) or bool(around[1]) != bool(around[8]):
        return None
    group = rf"[{',' if mark == '.' else '.'} '\u2019]"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # the second is India's
    digits = re.fullmatch(rf"(0|[1-9]\d*|{grouped}|)(?:[{mark}](\d+))?([eE][-+]?\d{{1,3}})?", around[5], re.ASCII)
    if not digits or not (digits[1] or digits[2]):
        return None
    value = Decimal(f"{re.sub(group, '', digits[1]) or 0}.{digits[2] or 0}{digits[3] or ''}")
    negative = value and (around[1] or around[2].strip("+") or around[4] or around[7])
    number = f"{value:f}".rstrip("0").rstrip(".") if "." in f"{value:f}" else f"{value:f}"
    return f"{'-' if negative else ''}{number}{'%' if '%' in around[6] else ''}"
