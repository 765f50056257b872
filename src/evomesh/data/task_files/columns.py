"""Finding the columns that hold a prompt, an answer or a document, under the names that people give them."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.text import shorten

# Each rank is a list of names with spaces between them, and likelier ranks come first.
Ranks = tuple[str, ...]
Values = dict[str, Any]  # a record's values, by the `name_key` of their columns

_MAX_DEPTH = 4

PROMPT: Ranks = (
    "messages conversation conversations",
    "prompt prompts question questions problem instruction",
    "query q stem",
    "input inputs",
    "text sentence user task",
)
ANSWER: Ranks = (
    "answer answers finalanswer correctanswer groundtruth rewardmodel.groundtruth expectedanswer goldenanswers "
    "answerkey",
    "expected expectedoutput target targets gold reference ideal",
    "output outputs completion response assistant",
    "label labeltext solution",
    "a",
)
CONTEXT: Ranks = ("context contexts passage passages paragraph article story body premise stimulus",)
MATERIAL: Ranks = ("input", "text sentence")
CHOICES: Ranks = ("choices options answerchoices answeroptions endings",)
SYSTEM: Ranks = ("system systemprompt",)
SCHEMA: Ranks = ("schema jsonschema responseschema outputschema responseformat",)
SOURCES: Ranks = ("sources supportingtitles",)
TEXT: Ranks = ("text content contents body passage document",)
TITLE: Ranks = ("title name", "id")


@lru_cache(maxsize=4096)
def name_key(name: str | None) -> str:
    """What identifies a column's name or a title, whatever its case and punctuation."""
    return re.sub(r"[\s_-]+", "", str(name).casefold().strip("\ufeff#*: \n"))


def cell(values: Values, name: str | None) -> Any:
    return None if name is None else values.get(name_key(name))


def candidates(names: Iterable[str], ranks: Ranks) -> list[str]:
    """The names that match the best rank."""
    names = list(names)
    for rank in ranks:
        found = [name for name in names if name_key(name) in rank.split()]
        if found:
            return found
    return []


def find(names: Sequence[str], ranks: Ranks, flag: str | None = None) -> str | None:
    """The column that fits best. If several do, ask the user to choose with `flag`, or take the first without it."""
    found = candidates(names, ranks)
    if len(found) > 1 and flag:
        raise Invalid(f"The columns {found[0]!r} and {found[1]!r} could both be meant. Choose one with {flag}.")
    return found[0] if found else None


def named(names: Sequence[str], wanted: str, flag: str) -> str:
    """The column that the user has named with a flag."""
    for name in names:
        if name_key(name) == name_key(wanted):
            return name
    nearest = get_close_matches(wanted, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise Invalid(f"{flag}: there is no column {wanted!r}.{hint} {describe(names)}")


def describe(names: Sequence[str]) -> str:
    return f"The columns are: {quoted(names, 300) or 'none'}."


def quoted(names: Iterable[str], limit: int = 200) -> str:
    return shorten(", ".join(map(repr, names)), limit)


def flattened(values: dict[str, Any], depth: int = _MAX_DEPTH) -> dict[str, Any]:
    """An object's values are columns too, as `outer.inner`."""
    flat = {str(name): value for name, value in values.items()}
    for name, value in values.items():
        if isinstance(value, dict) and depth > 1:
            flat |= {f"{name}.{inner}": item for inner, item in flattened(value, depth - 1).items()}
    return flat
