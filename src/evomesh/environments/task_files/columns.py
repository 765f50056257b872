"""Finding the columns that hold a prompt, an answer or a document, under the names that people give them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from evomesh.environments.task_files.tables import key
from evomesh.errors import Invalid
from evomesh.text import shorten

# Likelier names come first. Two of one rank are a question for the user.
Ranks = tuple[str, ...]

PROMPT: Ranks = (
    "messages conversation conversations",
    "prompt prompts question questions problem instruction",
    "query q",
    "input inputs",
    "text sentence user task",
)
ANSWER: Ranks = (
    "answer answers finalanswer correctanswer groundtruth rewardmodel.groundtruth expectedanswer goldenanswers",
    "expected expectedoutput target targets gold reference ideal",
    "output outputs completion response assistant",
    "label labeltext solution",
    "a",
)
CONTEXT: Ranks = ("context passage article",)
MATERIAL: Ranks = ("input", "text sentence")
CHOICES: Ranks = ("choices options",)
SYSTEM: Ranks = ("system systemprompt",)
SOURCES: Ranks = ("sources supportingtitles",)
TEXT: Ranks = ("text content contents body passage document",)
TITLE: Ranks = ("title name", "id")


def candidates(names: Iterable[str], ranks: Ranks) -> list[str]:
    names = list(names)
    return next(filter(None, ([name for name in names if key(name) in rank.split()] for rank in ranks)), [])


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


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """An object's values are columns too, as `outer.inner`."""
    nested = {
        f"{name}.{inner}": item
        for name, value in values.items()
        if isinstance(value, dict)
        for inner, item in value.items()
    }
    return {str(name): value for name, value in (values | nested).items()}
