"""Finding the held-out tasks of task files in conversations that come from elsewhere."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from random import Random

from evomesh.core.messages import text_of
from evomesh.data.task_files.task_set import TaskSet
from evomesh.data.trajectories.trajectory import Trajectory, conversations_of

_MIN_QUOTED_WORDS = 4  # a shorter question stands in other texts by chance, so only a whole message counts

_Words = tuple[str, ...]


class HeldOutPrompts:
    """A user's message asks a task if it holds the words of the task's last message, also within a template."""

    def __init__(self, task_sets: Iterable[TaskSet]) -> None:
        self._by_ending: dict[_Words, set[_Words]] = defaultdict(set)
        for tasks in task_sets:
            splits = tasks.splits()
            for split in ("validation", "test"):
                for index in splits.draw(split, len(tasks.rows), Random(0)):
                    question = _words(tasks.rows[index].texts()[-1])
                    self._by_ending[question[-_MIN_QUOTED_WORDS:]].add(question)

    def are_asked_in(self, episode: Trajectory) -> bool:
        messages = (message for conversation in conversations_of(episode) for message in conversation.messages)
        return any(self._asks(text_of(message.get("content"))) for message in messages if message["role"] == "user")

    def _asks(self, text: str) -> bool:
        words = _words(text)
        if words in self._by_ending.get(words[-_MIN_QUOTED_WORDS:], ()):
            return True
        return any(
            words[:end][-len(question) :] == question
            for end in range(_MIN_QUOTED_WORDS, len(words) + 1)
            for question in self._by_ending.get(words[end - _MIN_QUOTED_WORDS : end], ())
        )


def _words(text: str) -> _Words:
    """Without case and punctuation. In scripts that have no spaces, each character counts as a word."""
    return tuple(re.findall(r"[a-z]+|\d+|[^\W_]|[-+*/=<>]", unicodedata.normalize("NFKC", text).casefold()))
