"""Whether a reply gives a task's answer. A scorer takes the reply and the task, and gives 0 to 1."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from fractions import Fraction
from typing import Any

import regex

from evomesh.environments.base import Fault
from evomesh.environments.hosted import settled
from evomesh.text import shorten

Scorer = Callable[[str, Mapping[str, Any]], Any]

NO_SCORER = "none"  # for an agent that gives its own rewards

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-[$€£]?)?"
    r"(?P<digits>(?<![\d,])\d+,(?:\d\d?|\d{4,})(?!,?\d)|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)"
    r"(?P<power>[eE][-+]?\d{1,3}(?!\d))?(?:/(?P<below>[1-9]\d*))?",
    re.ASCII,
)
_BOXED = regex.compile(r"\\boxed(\{((?:[^{}]++|(?1))*)\})")
_LATEX = (
    (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\{,\}", ","),
    (r"\^\{?\\circ\}?|\\text\{[^{}]*\}(\^\d)?|\\[!,$%]", ""),
)
# Not NFKC, which would make 102 of 10².
_ALIKE = (
    {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
    | dict.fromkeys((0x2212, 0x2013), ord("-"))
    | {0x2019: ord("'")}
)
_LONGEST_NUMBER = 1000
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Hangul}"
_MATCH_SECONDS = 1


def answers(answer: Any) -> list[Any]:
    return answer if isinstance(answer, list) else [answer]


def as_reply(answer: Any) -> str:
    first = answers(answer)[0]
    return first if isinstance(first, str) else json.dumps(first, ensure_ascii=False)


def plain(text: str) -> str:
    """Without case, extra spaces, a final full stop, and quotes or emphasis around it all."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_ALIKE).casefold().split())
    bare = text.removesuffix(".").removesuffix("。")
    if wrapped := re.fullmatch(r"([\"'`*“]+)(.+?)\.?[\"'`*”]+", bare):
        bare = wrapped[2]
    return bare.strip() or text


def last_number(text: str) -> Fraction | None:
    """None for a formula in a box, of which a number is only a part."""
    boxed = _BOXED.findall(text)
    text = (boxed[-1][1] if boxed else text).translate(_ALIKE)
    for pattern, replacement in _LATEX:
        text = re.sub(pattern, replacement, text)
    found = list(_NUMBER.finditer(text))
    if (
        not found
        or len(found[-1][0]) > _LONGEST_NUMBER
        or re.search(r"(\\sqrt|\\frac|\^)[\s{}\d-]*$", text[: found[-1].start()])
    ):
        return None
    last = found[-1]
    digits = re.sub(r",(?=\d{3}(?!\d))", "", last["digits"]).replace(",", ".")  # any other comma is a decimal one
    value = Fraction(digits + (last["power"] or "")) / int(last["below"] or 1)
    return None if boxed and re.search(r"\\[a-z]", text) else -value if last["sign"] else value


def is_worked_out(answer: str) -> bool:
    """A solution that marks the number it arrives at, as GSM8K's and MATH's do."""
    return bool(re.search(r"\n#### *-?\d|\\boxed\{", answer)) and last_number(answer) is not None


def mentions(text: str, words: str) -> bool:
    """As whole words, so that 4 is not found in 42, -4 or 4.5. Some scripts have no spaces to go by."""
    letter, needle = rf"[\w--[{_UNSPACED}]]", plain(words)
    before = rf"(?<!{letter}|(?:\d[.,/]|(?<!\w)-)(?=\d))" if regex.match(letter, needle, regex.V1) else ""
    after = rf"(?!{letter}|(?<=\d)[.,/]\d)" if regex.match(letter, needle[-1:], regex.V1) else ""
    return bool(regex.search(before + regex.escape(needle) + after, plain(text), regex.V1))


def _exact(reply: str, answer: Any) -> bool:
    if isinstance(answer, str):
        return plain(reply) == plain(answer)
    with suppress(ValueError, RecursionError):
        return bool(json.loads(re.sub(r"\A\s*```\w*|```\s*\Z", "", reply)) == answer)
    return False


def _number(reply: str, answer: str) -> bool:
    given, right = last_number(reply), last_number(answer)
    if given is None or right is None:
        return False
    whole = right.denominator == 1
    return abs(given - right) <= (0 if whole else abs(right) / 10**6)


def _regex(reply: str, pattern: str) -> bool:
    try:
        return bool(regex.search(pattern, reply.strip(), timeout=_MATCH_SECONDS))
    except TimeoutError as error:
        raise Fault(f"the pattern {pattern!r} took over {_MATCH_SECONDS} s on a reply") from error


def _any_answer(fits: Callable[[str, Any], bool]) -> Scorer:
    return lambda reply, task: any(fits(reply, answer) for answer in answers(task["answer"]))


SCORERS: Mapping[str, Scorer] = {
    "exact": _any_answer(_exact),
    "contains": _any_answer(mentions),
    "number": _any_answer(_number),
    "regex": _any_answer(_regex),
}


async def scored(scorer: Scorer, name: str, reply: str, task: dict[str, Any]) -> float:
    score = await settled(scorer(reply, deepcopy(task)))
    if not hasattr(score, "__float__"):
        raise Fault(f"the scorer {name} must return a number, not {shorten(repr(score), 80)}")
    return float(score)


def misfit(scorer: str, answer: Any) -> str | None:
    """Why a built-in scorer can't use this answer."""
    for one in answers(answer) if scorer in ("contains", "number", "regex") else ():
        if not isinstance(one, str):
            return "is no text"
        if scorer == "number" and last_number(one) is None:
            return "holds no number"
        if scorer == "regex":
            try:
                regex.compile(one)
            except (regex.error, RecursionError) as error:
                return f"is no regular expression ({error})"
    return None
