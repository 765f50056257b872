"""Closed sets of labels: whether a file's answers are one, and which label a reply gives."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from evomesh.core.errors import Fault
from evomesh.scorers import SCORERS, plain

MAX_LABELS = 500
MAX_LABEL_LENGTH = 100
_MIN_TASKS_PER_LABEL = 3  # on average
# The share of answers that occur once estimates how often a new task has a new answer (Good-Turing).
_MAX_SINGLETON_SHARE = 0.05


def accepts(scorer: str, reply: str, task: Mapping[str, Any]) -> bool:
    """Whether a built-in scorer takes the reply as right."""
    try:
        return float(SCORERS[scorer](reply, task)) >= 1
    except Fault:
        return False


class Labels:
    def __init__(self, names: Iterable[str], scorer: str) -> None:
        self.names = list(names)
        self._scorer = scorer
        self._by_spelling: dict[str, list[str]] = {}
        for name in self.names:
            self._by_spelling.setdefault(plain(name), []).append(name)

    @classmethod
    def find(cls, answers: Sequence[Any], scorer: str, match_case: bool = False) -> Self | None:
        """The labels of a file with these answers, or None if they are no closed set.

        Spellings that the scorer takes as equal are one label, named by the commonest of them.
        """
        if not all(isinstance(answer, str) and len(answer) <= MAX_LABEL_LENGTH for answer in answers):
            return None
        names: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for spelling, count in Counter(answers).most_common():
            normalized = spelling if match_case else plain(spelling)
            name = names.setdefault(normalized, spelling)
            counts[name] += count

        max_labels = min(MAX_LABELS, len(answers) / _MIN_TASKS_PER_LABEL)
        if not 2 <= len(counts) <= max_labels:
            return None
        singletons = sum(count == 1 for count in counts.values())
        if singletons > _MAX_SINGLETON_SHARE * len(answers):
            return None
        return cls(counts, scorer)

    def named(self, text: str) -> str | None:
        """The label that this text spells, if any."""
        matches = self._by_spelling.get(plain(text), [])
        if len(matches) > 1:  # they differ only by case
            matches = [name for name in matches if name.rstrip(".") == text.strip().rstrip(".")]
        return matches[0] if matches else None

    def predicted(self, reply: str, task: Mapping[str, Any]) -> str | None:
        """The one label for which the scorer would have accepted the reply."""
        exact = self.named(reply)
        if exact is not None:
            return exact
        # Scoring every reply against every label would be slow. Only a choice can be given without its label.
        text = plain(reply)
        candidates = self.names
        if self._scorer != "choice":
            candidates = [name for spelling, names in self._by_spelling.items() if spelling in text for name in names]
        accepted = [name for name in candidates if accepts(self._scorer, reply, {**task, "answer": name})]
        return accepted[0] if len(accepted) == 1 else None
