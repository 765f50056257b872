"""Replies that come with a thumbs-up or a thumbs-down, as in data for KTO. A bad one is no answer to learn."""

from contextlib import suppress

from evomesh.data.task_files.cells import as_text
from evomesh.data.task_files.columns import Values, cell
from evomesh.data.task_files.layout import Layout
from evomesh.data.task_files.tables import key

_RATINGS = ("label", "rating", "ktotag", "desirable", "thumbsup", "correct", "iscorrect", "success", "reward", "score")
_REPLIES = ("output", "outputs", "completion", "response", "assistant", "reply")
_GOOD = {"true", "1", "yes", "good", "up", "desirable", "correct"}
_BAD = {"false", "0", "-1", "no", "bad", "down", "undesirable", "incorrect"}


def find_rating(found: dict[str, Values], layout: Layout) -> str | None:
    """The column that says of each reply whether it is good."""
    for name in layout.unused:
        if key(name) not in _RATINGS:
            continue
        given = {_verdict(values, name) for values in found.values()} - {""}
        # Beside a gold `answer`, a column such as `correct` rates some model's attempt, and not that answer.
        rates_answer = key(layout.answer) == "answer" and key(name) == "label" and given <= {"true", "false"}
        rates_reply = layout.answer is None or key(layout.answer) in _REPLIES
        if (rates_reply or rates_answer) and given <= _GOOD | _BAD and not _is_class(found, layout.answer, name):
            return name
    return None


def is_bad(values: Values, rating: str) -> bool:
    return _verdict(values, rating) in _BAD


def _verdict(values: Values, rating: str) -> str:
    text = as_text(cell(values, rating)).casefold()
    if key(rating) == "reward":  # on any scale, nothing or less is a failure
        with suppress(ValueError):
            return "good" if float(text) > 0 else "bad"
    return text.removesuffix(".0")


def _is_class(found: dict[str, Values], answer: str | None, rating: str) -> bool:
    """Whether it only numbers two classes, as `label` 0 and 1 do beside `negative` and `positive`."""
    if answer is None:
        return False
    pairs = {(as_text(cell(values, answer)), _verdict(values, rating)) for values in found.values()}
    texts = {text for text, _ in pairs}
    verdicts = {verdict for _, verdict in pairs}
    return len(pairs) == len(texts) == len(verdicts) == 2 and len(found) > 2
