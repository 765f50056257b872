"""Finding the columns that hold a prompt, an answer or a document, under the names that people give them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.text import shorten
from evomesh.data.task_files.tables import key

# Likelier names come first. Two of one rank are a question for the user.
Ranks = tuple[str, ...]
Values = dict[str, Any]  # a row, by the keys of its columns

_DEEPEST_COLUMN = 4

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
SOURCES: Ranks = ("sources supportingtitles",)
TEXT: Ranks = ("text content contents body passage document",)
TITLE: Ranks = ("title name", "id")


def cell(values: Values, name: str | None) -> Any:
    return None if name is None else values.get(key(name))


def candidates(names: Iterable[str], ranks: Ranks) -> list[str]:
    """The names of the first rank that has any."""
    names = list(names)
    for rank in ranks:
        found = [name for name in names if key(name) in rank.split()]
        if found:
            return found
    return []


def find(names: Sequence[str], ranks: Ranks, flag: str | None = None) -> str | None:
    """Where several fit, `flag` is how the user chooses. Without one the first is taken."""
    found = candidates(names, ranks)
    if len(found) > 1 and flag:
        raise Invalid(f"The columns {found[0]!r} and {found[1]!r} could both be meant. Choose one with {flag}.")
    return found[0] if found else None


def named(names: Sequence[str], wanted: str, flag: str) -> str:
    for name in names:
        if key(name) == key(wanted):
            return name
    near = "".join(f" Did you mean {name!r}?" for name in get_close_matches(wanted, names, n=1))
    raise Invalid(f"{flag}: there is no column {wanted!r}.{near} {listing(names)}")


def listing(names: Sequence[str]) -> str:
    return f"The columns are: {shorten(', '.join(map(repr, names)), 300) or 'none'}."


def listed(names: Sequence[str]) -> str:
    return shorten(", ".join(map(repr, names)), 200)


def flattened(values: dict[str, Any], depth: int = _DEEPEST_COLUMN) -> dict[str, Any]:
    """An object's values are columns too, as `outer.inner`."""
    flat = {str(name): value for name, value in values.items()}
    for name, value in values.items():
        if isinstance(value, dict) and depth > 1:
            flat |= {f"{name}.{inner}": item for inner, item in flattened(value, depth - 1).items()}
    return flat
