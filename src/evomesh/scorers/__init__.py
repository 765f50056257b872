"""Scorers take a reply and its task, and give a score from 0 to 1. `SCORERS` is the one list of built-in ones."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import regex

from evomesh.chat.messages import text_or_json
from evomesh.core.concurrency import maybe_await
from evomesh.core.errors import Fault
from evomesh.core.text import shorten
from evomesh.scorers.choice import same_choice
from evomesh.scorers.fields import read_json, share_of_right_fields
from evomesh.scorers.formulas import same_math, same_number
from evomesh.scorers.marks import is_worked_out
from evomesh.scorers.numerals import final_number
from evomesh.scorers.text import mentions, plain, prompt_text, same_text

__all__ = [
    "MATCH_CASE",
    "NO_SCORER",
    "SCORERS",
    "Scorer",
    "answer_problem",
    "answers",
    "as_reply",
    "is_worked_out",
    "mentions",
    "plain",
    "run_scorer",
]

Scorer = Callable[[str, Mapping[str, Any]], Any]

NO_SCORER = "none"  # for an agent that gives its own rewards
MATCH_CASE = "match_case"  # is true in a task whose answer differs from another task's only by case

_REGEX_TIMEOUT_SECONDS = 1


@dataclass(frozen=True)
class BuiltInScorer:
    score: Scorer
    description: str  # one sentence, which a run's plan shows
    # Takes each of a file's answers, and says why the scorer can't use it, as in "holds no number". None if it can.
    check_answer: Callable[[object], str | None] | None = None
    is_instant: bool = True  # False if it may wait, such as for another process
    is_graded: bool = False  # True if it gives partial credit
    answer_is_reply: bool = True  # whether an answer is itself a right reply, which a model can imitate

    def __call__(self, reply: str, task: Mapping[str, Any]) -> Any:
        return self.score(reply, task)


def answers(answer: Any) -> list[Any]:
    """A task has one answer, or a list of answers of which any is right."""
    return answer if isinstance(answer, list) else [answer]


def as_reply(answer: Any) -> str:
    """A task's first answer, as a model would write it."""
    return text_or_json(answers(answer)[0])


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
            if regex.search(pattern, reply.strip(), timeout=_REGEX_TIMEOUT_SECONDS):
                return True
        except TimeoutError as error:
            raise Fault(f"the pattern {pattern!r} took over {_REGEX_TIMEOUT_SECONDS} s on a reply") from error
    return False


def _json(reply: str, task: Mapping[str, Any]) -> float:
    return max(share_of_right_fields(reply, answer) for answer in answers(task["answer"]))


def _check_text(answer: object) -> str | None:
    return None if isinstance(answer, str) else "is no text"


def _check_number(answer: object) -> str | None:
    if not isinstance(answer, str):
        return "is no text"
    return "holds no number" if final_number(answer) is None else None


def _check_pattern(answer: object) -> str | None:
    if not isinstance(answer, str):
        return "is no text"
    try:
        regex.compile(answer)
    except (regex.error, RecursionError) as error:
        return f"is no regular expression ({error})"
    return None


def _check_json(answer: object) -> str | None:
    if isinstance(answer, str):
        try:
            read_json(answer)
        except ValueError as error:
            return f"is no JSON ({error})"
    return None


# By the value of `--scorer`.
SCORERS: Mapping[str, BuiltInScorer] = {
    "exact": BuiltInScorer(_exact, "A reply must be the answer, apart from case and spacing."),
    "contains": BuiltInScorer(_contains, "A reply must hold the answer.", _check_text),
    "number": BuiltInScorer(
        _number, "A reply's result must equal the answer's number.", _check_number, is_instant=False
    ),
    "regex": BuiltInScorer(_regex, "A reply must match the answer's pattern.", _check_pattern, answer_is_reply=False),
    "math": BuiltInScorer(
        _math, "A reply's result must equal the answer as mathematics.", _check_text, is_instant=False
    ),
    "choice": BuiltInScorer(_choice, "A reply must name the right choice.", _check_text),
    "json": BuiltInScorer(
        _json, "A reply scores the share of JSON fields that are right.", _check_json, is_graded=True
    ),
}


async def run_scorer(scorer: Scorer, name: str, reply: str, task: dict[str, Any]) -> float:
    """Call a scorer. A plug-in may be async, and gets a copy of the task so that it can't change it."""
    score = await maybe_await(scorer(reply, deepcopy(task)))
    if not hasattr(score, "__float__"):
        raise Fault(f"the scorer {name} must return a number, not {shorten(repr(score), 80)}")
    return float(score)


def answer_problem(scorer_name: str, answer: Any) -> str | None:
    """Why a built-in scorer can't use a task's answer. None if it can, or if the scorer is a plug-in."""
    scorer = SCORERS.get(scorer_name)
    if scorer is None or scorer.check_answer is None:
        return None
    for alternative in answers(answer):
        problem = scorer.check_answer(alternative)
        if problem:
            return problem
    return None
