"""Replies that come with a thumbs-up or a thumbs-down, as in data for KTO. A bad one is no answer to learn."""

from contextlib import suppress

from evomesh.core.errors import Invalid
from evomesh.data.task_files.cells import as_text
from evomesh.data.task_files.columns import Values, cell, name_key
from evomesh.data.task_files.layout import Layout

_RATING_COLUMNS = (
    "label",
    "rating",
    "ktotag",
    "desirable",
    "thumbsup",
    "correct",
    "iscorrect",
    "success",
    "reward",
    "score",
)
_REPLY_COLUMNS = ("output", "outputs", "completion", "response", "assistant", "reply")
_GOOD = {"true", "1", "yes", "good", "up", "desirable", "correct"}
_BAD = {"false", "0", "-1", "no", "bad", "down", "undesirable", "incorrect"}


def find_rating(records: dict[str, Values], layout: Layout) -> str | None:
    """The column that says of each reply whether it is good."""
    for name in layout.unused:
        if name_key(name) not in _RATING_COLUMNS:
            continue
        given = {_rating_of(values, name) for values in records.values()} - {""}
        # Beside a gold `answer`, a column such as `correct` rates some model's attempt, and not that answer.
        rates_answer = name_key(layout.answer) == "answer" and name_key(name) == "label" and given <= {"true", "false"}
        rates_reply = layout.answer is None or name_key(layout.answer) in _REPLY_COLUMNS
        if (rates_reply or rates_answer) and given <= _GOOD | _BAD and not _is_class(records, layout.answer, name):
            return name
    return None


def drop_rated_bad(records: dict[str, Values], rating: str) -> list[str]:
    """Remove the records whose reply is rated as bad, and return a note on them."""
    bad = [place for place, values in records.items() if _rating_of(values, rating) in _BAD]
    if len(bad) == len(records):
        raise Invalid(
            f"{rating!r} rates every reply as bad, so there is no answer to learn. If it is the answer itself, "
            "name it with --answer-column."
        )
    for place in bad:
        del records[place]
    return [f"Rows whose reply {rating!r} rates as bad are left out: {len(bad):,}."] if bad else []


def _rating_of(values: Values, rating: str) -> str:
    text = as_text(cell(values, rating)).casefold()
    if name_key(rating) == "reward":  # on any scale, zero or less is a failure
        with suppress(ValueError):
            return "good" if float(text) > 0 else "bad"
    return text.removesuffix(".0")


def _is_class(records: dict[str, Values], answer: str | None, rating: str) -> bool:
    """Whether the column only numbers two classes, as `label` 0 and 1 do beside `negative` and `positive`."""
    if answer is None:
        return False
    pairs = {(as_text(cell(values, answer)), _rating_of(values, rating)) for values in records.values()}
    texts = {text for text, _ in pairs}
    ratings = {value for _, value in pairs}
    return len(pairs) == len(texts) == len(ratings) == 2 and len(records) > 2
