"""Reading numbers that are written out in digits. This is quick, and needs no sympy."""

import re
from fractions import Fraction

from evomesh.scorers.marks import marked_result, stated_result
from evomesh.scorers.text import TO_ASCII

_NUMBER = re.compile(
    r"""
    (?P<sign>(?<![\w)])-[$€£]?)?
    (?:
        (?<![\d.,])(?P<whole>\d{1,9})\ +(?P<part>\d{1,9}/[1-9]\d{0,8})(?!\d)  # 3 1/4
    |
        (?P<digits>
            (?<![\d,])\d+,(?:\d\d?|\d{4,})(?!,?\d)  # a decimal comma
            | (?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?
            | (?<!\w)\.\d+
        )
        (?P<exponent>[eE][-+]?\d{1,3}(?!\d))?
        (?:/(?P<denominator>[1-9]\d*))?
    )
    """,
    re.ASCII | re.VERBOSE,
)
_MAX_NUMBER_LENGTH = 1000
_LENGTH_UNIT = r"(?:[mcdk]?m|in|ft|yd|mi|units?|inch(?:es)?|feet|(?:centi|kilo)?met(?:er|re)s?|m/s)"
_TEXT_COMMAND = r"\\(?:text(?:bf|rm|it)?|math(?:rm|bf)|mbox)\s*"
_LATEX_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,(?=\d{3}(?!\d)))", ","),
        (r"\\[,;: ]|\\left|\\right|~", " "),
        (r"\^\{?\\circ\}?|\\!|\\[()\[\]]", ""),
        (r"\\([$%])", r"\1"),
        (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2"),
        (r"(?<![\w)])- (?=\d+/)", "-"),
        (rf"{_TEXT_COMMAND}\{{([^{{}}]*)\}}", r" \1"),
        (rf"(?<![a-zA-Z])({_LENGTH_UNIT})(?:[²³]|\^[23]|\^\{{[23]\}})", r"\1"),
    )
]
# Letters that stand after a number are its unit, unless they may be a factor or a function.
_NO_UNIT = r"(?:sqrt|sin|cos|tan|log|exp|factorial|squared|cubed)\b"
_UNIT = rf"(?:(?!{_NO_UNIT})[^\W\d_]{{3,}}+|(?:{_LENGTH_UNIT}|[km]?g|m[lL]|[LCFsh]|sq|lb|oz|hr|of|[^\x00-\u2e7f]+)\b)"
_AFTER_NUMBER = re.compile(rf"[$€£%°*]*+(?:[ /]++{_UNIT}\.?|[^\x00-\u2e7f]++)*+[ .$€£%*]*+")
_BEFORE_NUMBER = re.compile(r"(?:(?:(?!\bor\b|\band\b)[^,;<>!])*(?:=|:|\bis\b))?[ $€£¥*+]*+")
_INSIDE_FORMULA = re.compile(r"(?:\\sqrt|\\[dt]?frac|\^)[\s{}\d-]*$")
_DENIAL = re.compile(r"(?:\bnot|n['\u2019]t)(?: be)?[ *$€£]+$", re.IGNORECASE)
_OR = re.compile(r"[$*]*,? or [$*]*")
_CLAUSE_END = re.compile(r", | \(| (?:because|since|as)\b")
_ANOTHER_NUMBER = re.compile(r", (?:(?:or|and) )?(?:maybe )?\$?-?\d| \(or \$?-?[\d.]+\)")
_MAX_RESULT_LENGTH = 1200


def final_number(text: str) -> Fraction | None:
    """The marked result, else the number that is stated to be the answer, else the last number."""
    marked = marked_result(text)
    if marked is not None:
        return as_number(marked)
    stated = stated_result(text)
    if stated:
        clause = _CLAUSE_END.split(stated, maxsplit=1)[0]
        number = as_number(clause)
        if number is not None:
            return None if _ANOTHER_NUMBER.match(stated, len(clause)) else number
    return last_number(text)


def as_number(result: str) -> Fraction | None:
    """The value of a result such as `$1,200`, `x = 5` or `36 kg`. None for a formula or a list."""
    if len(result) > _MAX_RESULT_LENGTH:
        return None
    text = _without_latex(result).strip()
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[-1]
    if _BEFORE_NUMBER.fullmatch(text, 0, number.start()) and _AFTER_NUMBER.fullmatch(text, number.end()):
        return _value(number)
    return None


def last_number(text: str) -> Fraction | None:
    """The last that is not denied. None if it is a part of a formula, or one of two guesses."""
    text = _without_latex(text)
    numbers = [number for number in _NUMBER.finditer(text) if not _is_denied(number)]
    if not numbers:
        return None
    last = numbers[-1]
    if _INSIDE_FORMULA.search(text, max(last.start() - 100, 0), last.start()):
        return None
    if len(numbers) > 1:
        previous = numbers[-2]
        if _OR.fullmatch(text, previous.end(), last.start()) and _value(previous) != _value(last):
            return None
    return _value(last)


def is_close(given: Fraction, right: Fraction) -> bool:
    """A whole number must be met exactly, and any other to a millionth."""
    if right.denominator == 1:
        return given == right
    return abs(given - right) <= abs(right) / 10**6


def _is_denied(number: re.Match[str]) -> bool:
    return bool(_DENIAL.search(number.string, max(number.start() - 20, 0), number.start()))


def _without_latex(text: str) -> str:
    text = text.translate(TO_ASCII)
    for pattern, replacement in _LATEX_REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_NUMBER_LENGTH:
        return None
    if number["whole"]:
        value = int(number["whole"]) + Fraction(number["part"])
    else:
        digits = re.sub(r",(?=\d{3}(?!\d))", "", number["digits"])
        digits = digits.replace(",", ".")  # any other comma is a decimal one
        value = Fraction(digits + (number["exponent"] or "")) / int(number["denominator"] or 1)
    return -value if number["sign"] else value
