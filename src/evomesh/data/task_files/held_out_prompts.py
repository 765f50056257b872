"""Finding the held-out tasks of task files in conversations that come from elsewhere."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from random import Random

from evomesh.chat.messages import parse_if_json
from evomesh.core.messages import text_of
from evomesh.data.task_files.task_set import TaskSet
from evomesh.data.trajectories.trajectory import Trajectory, conversations_of

_MIN_QUOTED_WORDS = 4  # a shorter question stands in other texts by chance, so only a whole message counts
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # in Thai, Lao, Japanese and Chinese, each character is a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+|\d+|[-+*/=<>]")

_Words = tuple[str, ...]


class HeldOutPrompts:
    """A user's message asks a task if it holds the words of the task's last message. Either may have a template."""

    def __init__(self, task_sets: Iterable[TaskSet]) -> None:
        self._by_ending: dict[_Words, list[tuple[_Words, str]]] = defaultdict(list)  # questions, with their tasks' ids
        for tasks in task_sets:
            if not tasks.rows or tasks.verbatim:
                continue
            questions = [_words(row.texts()[-1]) for row in tasks.rows]
            opening = _shared_length(questions)
            closing = _shared_length([question[::-1] for question in questions])
            splits = tasks.splits()
            for split in ("validation", "test"):
                for index in splits.draw(split, len(tasks.rows), Random(0)):
                    whole = questions[index]
                    for question in {whole, whole[opening : len(whole) - closing] or whole}:
                        self._by_ending[question[-_MIN_QUOTED_WORDS:]].append((question, tasks.rows[index].id))

    def asked_in(self, episode: Trajectory) -> set[str]:
        """The ids of those tasks."""
        messages = (message for conversation in conversations_of(episode) for message in conversation.messages)
        contents = (text_of(message.get("content")) for message in messages if message["role"] == "user")
        return {task for content in contents for text in _texts_in(content) for task in self._asked(_words(text))}

    def _asked(self, words: _Words) -> Iterator[str]:
        yield from (task for question, task in self._by_ending.get(words, ()) if question == words)
        for end in range(_MIN_QUOTED_WORDS, len(words) + 1):
            for question, task in self._by_ending.get(words[end - _MIN_QUOTED_WORDS : end], ()):
                if words[max(0, end - len(question)) : end] == question:
                    yield task


def _shared_length(questions: Sequence[_Words]) -> int:
    """The number of words that they all begin with."""
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*questions, strict=False))))


def _texts_in(value: object) -> Iterator[str]:
    """A text, and if it is JSON, the texts in that."""
    if isinstance(value, str):
        yield value
        value = parse_if_json(value)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _words(text: str) -> _Words:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
