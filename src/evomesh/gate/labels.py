"""Closed sets of labels: whether a file's answers are one, and which label a reply gives."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from evomesh.environments.base import Fault
from evomesh.environments.task_files.scorers import SCORERS, plain

MOST_LABELS = 500
LONGEST_LABEL = 100
_FEWEST_TASKS_A_LABEL = 3  # on average
# The share of answers that occur once estimates how often a new task has a new answer (Good-Turing).
_MOST_SINGLETONS = 0.05
_FEW_LABELS = 26


def accepts(scorer: str, reply: str, task: Mapping[str, Any]) -> bool:
    """Whether a built-in scorer takes the reply as right."""
    try:
        return float(SCORERS[scorer](reply, task)) >= 1
    except Fault:
        return False


class Labels:
    """Spellings that differ only in case, spacing or a final full stop are one label."""

    def __init__(self, names: Iterable[str], scorer: str) -> None:
        self._scorer = scorer
        self._names: dict[str, str] = {}
        for name in names:
            self._names.setdefault(plain(name), name)

    @classmethod
    def find(cls, answers: Sequence[Any], scorer: str) -> Self | None:
        """The labels of a file with these answers, or None if they are no closed set."""
        if not all(isinstance(answer, str) and len(answer) <= LONGEST_LABEL for answer in answers):
            return None
        counts = Counter(map(plain, answers))
        singletons = sum(count == 1 for count in counts.values())
        if not 2 <= len(counts) <= min(MOST_LABELS, len(answers) / _FEWEST_TASKS_A_LABEL):
            return None
        if singletons > _MOST_SINGLETONS * len(answers):
            return None
        return cls((spelling for spelling, _ in Counter(answers).most_common()), scorer)

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def named(self, text: str) -> str | None:
        return self._names.get(plain(text))

    def predicted(self, reply: str, task: Mapping[str, Any]) -> str | None:
        """The one label for which the scorer would have accepted the reply."""
        exact = self.named(reply)
        if exact is not None or self._scorer == "exact":
            return exact
        candidates = self.names
        if len(candidates) > _FEW_LABELS:  # scoring every reply against every label would be slow
            text = plain(reply)
            candidates = [name for spelling, name in self._names.items() if spelling in text]
        accepted = [name for name in candidates if accepts(self._scorer, reply, {**task, "answer": name})]
        return accepted[0] if len(accepted) == 1 else None
