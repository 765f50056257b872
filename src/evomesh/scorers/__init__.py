"""Whether a reply gives a task's answer. A scorer takes the reply and the task, and gives 0 to 1."""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import regex

from evomesh.core.concurrency import maybe_await
from evomesh.core.errors import Fault
from evomesh.core.text import shorten
from evomesh.scorers.choice import same_choice
from evomesh.scorers.formulas import same_math, same_number
from evomesh.scorers.marks import is_worked_out
from evomesh.scorers.numerals import final_number
from evomesh.scorers.text import mentions, plain, prompt_text, same_text

__all__ = [
    "MATCH_CASE",
    "NO_SCORER",
    "SCORERS",
    "Scorer",
    "answers",
    "as_reply",
    "is_worked_out",
    "mentions",
    "misfit",
    "plain",
    "scored",
]

Scorer = Callable[[str, Mapping[str, Any]], Any]

NO_SCORER = "none"  # for an agent that gives its own rewards
MATCH_CASE = "match_case"  # is true in a task whose answer differs from another task's only by case

_MATCH_SECONDS = 1


def answers(answer: Any) -> list[Any]:
    return answer if isinstance(answer, list) else [answer]


def as_reply(answer: Any) -> str:
    first = answers(answer)[0]
    return first if isinstance(first, str) else json.dumps(first, ensure_ascii=False)


def _exact(reply: str, task: Mapping[str, Any]) -> bool:
    match_case = task.get(MATCH_CASE) is True
    return any(same_text(reply, answer, match_case) for answer in answers(task["answer"]))


def _contains(reply: str, task: Mapping[str, Any]) -> bool:
    return any(mentions(reply, answer) for answer in answers(task["answer"]))


def _number(reply: str, task: Mapping[str, Any]) -> bool:
    return any(same_number(reply, answer) for answer in answers(task["answer"]))


def _math(reply: str, task: Mapping[str, Any]) -> bool:
    prompt = prompt_text(task.get("prompt"))
    return any(same_math(reply, answer, prompt) for answer in answers(task["answer"]))


def _choice(reply: str, task: Mapping[str, Any]) -> bool:
    prompt = prompt_text(task.get("prompt"))
    return any(same_choice(reply, answer, prompt) for answer in answers(task["answer"]))


def _regex(reply: str, task: Mapping[str, Any]) -> bool:
    for pattern in answers(task["answer"]):
        try:
            if regex.search(pattern, reply.strip(), timeout=_MATCH_SECONDS):
                return True
        except TimeoutError as error:
            raise Fault(f"the pattern {pattern!r} took over {_MATCH_SECONDS} s on a reply") from error
    return False


SCORERS: Mapping[str, Scorer] = {
    "exact": _exact,
    "contains": _contains,
    "number": _number,
    "regex": _regex,
    "math": _math,
    "choice": _choice,
}


async def scored(scorer: Scorer, name: str, reply: str, task: dict[str, Any]) -> float:
    score = await maybe_await(scorer(reply, deepcopy(task)))
    if not hasattr(score, "__float__"):
        raise Fault(f"the scorer {name} must return a number, not {shorten(repr(score), 80)}")
    return float(score)


def misfit(scorer: str, answer: Any) -> str | None:
    """Why a built-in scorer can't use this answer."""
    if scorer == "exact" or scorer not in SCORERS:
        return None
    for one in answers(answer):
        if not isinstance(one, str):
            return "is no text"
        if scorer == "number" and final_number(one) is None:
            return "holds no number"
        if scorer == "regex":
            try:
                regex.compile(one)
            except (regex.error, RecursionError) as error:
                return f"is no regular expression ({error})"
    return None
