"""A spreadsheet's number or date as its format code shows it, such as `#,##0.00` or `d mmm yyyy`.

Padding and colours are left out, and names and separators are English.
"""

import operator
import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_DIGITS = {"0", "#", "?"}
_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_PRECISION = ".15g"  # all that a spreadsheet keeps
_EXACT = Context(prec=1000, rounding=ROUND_HALF_UP)

_Tokens = tuple[str, ...]


def format_number(value: float, code: str) -> str:
    tokens, has_minus = _section_for(value, code)
    number = Decimal(format(abs(value), _PRECISION))
    lowered = [token.lower() for token in tokens]
    if "general" in lowered or "@" in lowered:
        general = str(abs(value)) if isinstance(value, int) else _general(number)
        text = "".join(general if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    elif not _DIGITS & set(tokens):
        text = _literals(tokens)
    elif re.search(r"[0#?]/[#?\d]", "".join(token for token in tokens if len(token) == 1)):
        text = _fraction(number, tokens)
    elif "e+" in lowered or "e-" in lowered:
        text = _scientific(number, tokens, lowered.index("e+" if "e+" in lowered else "e-"))
    else:
        text, number = _decimal(number, tokens)
    return ("-" if has_minus and number and text else "") + text.strip()


def format_time(moment: datetime, days: float, code: str) -> str:
    """`days` is the same value as the cell stores it, for a duration such as `[h]:mm`."""
    tokens = _sections(code)[0]
    lowered = [token.lower() for token in tokens]
    decimals = lowered.count("0")
    if any(token.lstrip("[").startswith("s") for token in lowered):  # rounded, and not cut off as minutes are
        half = timedelta(seconds=0.5 / 10**decimals)
        moment = min(moment, datetime.max - half) + half  # noqa: DTZ901 (a sheet has no time zone)
        days += half / timedelta(days=1)
    fraction = iter(f"{moment.microsecond:06}")
    is_12_hours = "am/pm" in lowered or "a/p" in lowered

    parts = []
    for index, token in enumerate(lowered):
        elapsed = _ELAPSED.fullmatch(token)
        if elapsed:
            seconds = int(round(days * 86_400, 4))
            parts.append(f"{seconds // {'h': 3600, 'm': 60, 's': 1}[token[1]]:0{len(elapsed[1])}}")
        elif token in ("am/pm", "a/p"):
            parts.append(tokens[index].split("/")[moment.hour >= 12])
        elif token == "0":
            parts.append(next(fraction, "0"))
        elif token in ("m", "mm") and _is_minutes(lowered, index):
            parts.append(f"{moment.minute:0{len(token)}}")
        elif token[0] in "ymdhs":
            parts.append(_time_field(moment, token, is_12_hours))
        else:
            parts.append(_literal(tokens[index]))
    return "".join(parts).strip()


def _time_field(moment: datetime, token: str, is_12_hours: bool) -> str:
    letter = token[0]
    width = len(token)
    if letter == "y":
        return f"{moment.year % 100:02}" if width <= 2 else str(moment.year)
    if letter in "md" and width > 2:
        name = _MONTHS.split()[moment.month - 1] if letter == "m" else _WEEKDAYS.split()[moment.weekday()]
        return name[0] if token == "mmmmm" else name[: 3 if width == 3 else None]
    hour = (moment.hour + 11) % 12 + 1 if is_12_hours else moment.hour
    value = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}[letter]
    return f"{value:0{min(width, 2)}}"


def _is_minutes(tokens: list[str], index: int) -> bool:
    """An `m` is the month, unless it follows hours or comes before seconds."""
    fields = [token.strip("[]")[0] if re.fullmatch(r"\[?[ymdhs]+\]?", token) else "" for token in tokens]
    return "".join(fields[:index]).endswith("h") or "".join(fields[index + 1 :]).startswith("s")


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[_Tokens]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [tuple(section) for section in sections]


def _section_for(value: float, code: str) -> tuple[_Tokens, bool]:
    """The part of the code that applies, and whether a minus goes before it. One for negatives has its own sign."""
    sections = [section for section in _sections(code)[:3] if "@" not in section] or [("General",)]
    conditions = [_CONDITION.search("".join(section)) for section in sections]
    if any(conditions):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS.get(condition[1], operator.ne)(value, float(condition[2])):
                return section, value < 0 and "-" not in section[:3] and "(" not in section[:3]
        return ("General",), value < 0
    if value < 0 and len(sections) > 1:
        return sections[1], False
    if value == 0 and len(sections) > 2:
        return sections[2], False
    return sections[0], value < 0


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency's sign, and a locale
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":
        return ""
    if len(token) > 1 and token[0] == "\\":
        return token[1]
    return token[1:-1] if len(token) > 1 and token[0] == '"' else token


def _literals(tokens: _Tokens) -> str:
    return "".join(map(_literal, tokens))


def _general(number: Decimal) -> str:
    return f"{number:f}" if -9 <= number.adjusted() < 15 else format(float(number), _PRECISION).upper()


def _decimal(number: Decimal, tokens: _Tokens) -> tuple[str, Decimal]:
    """The text, and the number as it is rounded there."""
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    commas = [index for index, token in enumerate(tokens) if token == "," and index > places[0]]
    thousands = [index for index in commas if set(tokens[places[-1] + 1 : index + 1]) == {","}]
    is_grouped = any(index < places[-1] for index in commas)
    number = number.scaleb(2 * tokens.count("%") - 3 * len(thousands))
    tokens = tuple(token for index, token in enumerate(tokens) if index not in thousands)
    tokens = tuple(token for index, token in enumerate(tokens) if not (index in commas and index < places[-1]))

    point = tokens.index(".") if "." in tokens else len(tokens)
    decimals = [token for token in tokens[point:] if token in _DIGITS]
    number = _EXACT.quantize(number, Decimal(1).scaleb(-len(decimals)))
    whole, _, fraction = f"{number:f}".partition(".")
    required = "".join(decimals).rfind("0") + 1
    digits = list(fraction.rstrip("0").ljust(required, "0"))
    after = ["."] if digits else []
    for token in tokens[point + 1 :]:
        after.append(_literal(token) if token not in _DIGITS else digits.pop(0) if digits else "")
    return _whole(whole, tokens[:point], is_grouped) + "".join(after), number


def _whole(digits: str, tokens: _Tokens, is_grouped: bool = False) -> str:
    """The digits fill their places from the right, and the first place takes all that are left."""
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    required = len("".join(tokens[index] for index in places).lstrip("#?"))
    pieces = list(digits.lstrip("0").rjust(required, "0"))
    if is_grouped:
        for position in range(len(pieces) - 4, -1, -3):
            pieces[position] += ","
    parts = [_literal(token) for token in tokens]
    for index in reversed(places[1:]):
        parts[index] = pieces.pop() if pieces else ""
    if places:
        parts[places[0]] = "".join(pieces)
    return "".join(parts if places else parts + pieces)


def _scientific(number: Decimal, tokens: _Tokens, at: int) -> str:
    mantissa = tokens[:at]
    point = mantissa.index(".") if "." in mantissa else at
    step = max(sum(token in _DIGITS for token in mantissa[:point]), 1)  # `##0.0E+0` has multiples of three
    if not _DIGITS & set(mantissa):
        return _general(number)
    exponent = number.adjusted() // step * step if number else 0
    text, rounded = _decimal(number.scaleb(-exponent), mantissa)
    if rounded >= 10**step:
        exponent += step
        text, _ = _decimal(number.scaleb(-exponent), mantissa)
    sign = "-" if exponent < 0 else tokens[at][1].strip("-")
    return f"{text}{tokens[at][0]}{sign}{_whole(str(abs(exponent)), tokens[at + 1 :])}"


def _fraction(number: Decimal, tokens: _Tokens) -> str:
    code = "".join(token if len(token) == 1 else " " for token in tokens)
    match = re.search(r"([0#?,]+ +)?[0#?]+/([#?\d]+)", code)
    assert match
    whole = int(number) if match[1] else 0
    rest = Fraction(number) - whole
    if match[2].isdecimal() and int(match[2]):
        denominator = int(match[2])
        numerator = int(rest * denominator + Fraction(1, 2))
    else:
        numerator, denominator = rest.limit_denominator(10 ** len(match[2]) - 1).as_integer_ratio()
    if match[1] and numerator in (0, denominator):
        text = str(whole + numerator // denominator)
    else:
        text = f"{whole or ''} {numerator}/{denominator}".strip()
    return _literals(tokens[: match.start()]) + text + _literals(tokens[match.end() :])
