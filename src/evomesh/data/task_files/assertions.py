"""Answers that are written as promptfoo's assertions, such as `icontains:Paris`."""

import re

from evomesh.core.errors import Invalid
from evomesh.core.text import shorten
from evomesh.data.task_files.task_set import TaskRow

_SCORER_OF = {"equals": "exact", "contains": "contains", "icontains": "contains", "regex": "regex"}
_OTHER_KINDS = (
    r"i?contains-[a-z]+|is-[a-z-]+|starts-with|javascript|fn|eval|python|file|grade|llm-rubric|model-graded-[a-z]+|"
    r"g-eval|factuality|answer-relevance|context-[a-z]+|similar|levenshtein|rouge-n|bleu|latency|cost|webhook"
)
_ASSERTION = re.compile(
    rf"(?P<kind>(?:not-)?(?:{_OTHER_KINDS}|{'|'.join(_SCORER_OF)}))(?:\([\d.]+\))?(?::\s*(?P<value>.*))?", re.DOTALL
)


def unwrap_assertions(rows: dict[str, TaskRow], column: str | None, scorer: str | None) -> tuple[str | None, list[str]]:
    """Leave only the value of each assertion as the answer. Return the scorer to use, and notes."""
    matches = {place: _ASSERTION.fullmatch(row.answer) for place, row in rows.items() if isinstance(row.answer, str)}
    assertions = {place: match for place, match in matches.items() if match}
    # In any column but promptfoo's own, `contains: nuts` may well be the answer.
    is_promptfoo_column = (column or "").startswith("__expected")
    unmistakable = any(match["kind"] in ("icontains", "llm-rubric") and match["value"] for match in assertions.values())
    if not (assertions and (is_promptfoo_column or unmistakable)):
        return scorer, []

    needed = {"exact"} if len(assertions) < len(rows) else set()  # a plain value is an `equals`
    for place, match in assertions.items():
        if match["kind"] not in _SCORER_OF or not match["value"]:
            raise Invalid(
                f"{place}: {shorten(match[0], 60)!r} is an assertion that no built-in scorer checks. "
                "Write the answer itself, or give a plug-in with --scorer."
            )
        needed.add(_SCORER_OF[match["kind"]])
        rows[place].answer = match["value"]
    if scorer is None and len(needed) > 1:
        raise Invalid(
            f"The answers are assertions that take different scorers ({', '.join(sorted(needed))}), "
            "and a file has one. Choose it with --scorer."
        )
    example = next(iter(assertions.values()))
    note = f"Answers are read as assertions, {shorten(example[0], 40)!r} as {shorten(example['value'], 40)!r}."
    return scorer or needed.pop(), [note]
