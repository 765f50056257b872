"""Splitting logs, so that each conversation is on one side.

A log often has a row for each call, which repeats the conversation so far, or several replies to one prompt.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from random import Random
from typing import get_args

from evomesh.core.hashing import digest
from evomesh.core.messages import Message, text_of
from evomesh.core.tasks import Split
from evomesh.data.splits import TaskSplits, more_held_out
from evomesh.data.trajectories.trajectory import Trajectory

Thread = list[Trajectory]  # the episodes of one conversation, and of all others that begin with the same question

_ID_FIELDS = ("conversation_id", "session_id", "thread_id", "trace_id")
_MANY = 20  # a first message that goes on in more ways is a greeting, and identifies nothing
_MAX_GREETINGS = 8  # in a row

_Texts = tuple[str, ...]


def split_threads(episodes: Sequence[Trajectory]) -> dict[Split, list[Thread]]:
    """By a hash of the content, as for tasks. A split that the rows name holds."""
    threads = _threads(episodes)
    marked = []
    for key, thread in threads.items():
        split = reduce(more_held_out, (episode.split for episode in thread))
        marked.append((key, key, None if split == "train" else split))
    splits = TaskSplits(marked)
    keys = {split: splits.draw(split, len(threads), Random(0)) for split in get_args(Split)}
    keys["train"].sort()
    return {split: [threads[key] for key in keys[split]] for split in keys}


def questions_in(messages: Iterable[Message]) -> tuple[str, ...]:
    """The user's messages, whatever their case and spacing."""
    texts = (text_of(message.get("content")) for message in messages if message["role"] == "user")
    return tuple(re.sub(r"\s+", "", unicodedata.normalize("NFKC", text).casefold()).rstrip(".?!:。") for text in texts)


def _threads(episodes: Sequence[Trajectory]) -> dict[str, Thread]:
    """Episodes that share a link are joined. A thread's key is the least of its episodes' first links."""
    from scipy.cluster.hierarchy import DisjointSet  # scipy is slow to import, and the base install lacks it

    links = _links(episodes)
    joined = DisjointSet(link for own in links for link in own)
    for first, *others in links:
        for other in others:
            joined.merge(first, other)
    key_of: dict[str, str] = {}
    for first, *_ in links:
        key_of[joined[first]] = min(first, key_of.get(joined[first], first))
    threads: dict[str, Thread] = defaultdict(list)
    for episode, (first, *_) in zip(episodes, links, strict=True):
        threads[key_of[joined[first]]].append(episode)
    return threads


def _links(episodes: Sequence[Trajectory]) -> list[list[str]]:
    """For each episode, digests of what it shares with the other rows of its conversation."""
    questions = [questions_in(episode.messages) for episode in episodes]
    continuations: dict[_Texts, set[str]] = defaultdict(set)
    for own in questions:
        for length in range(1, min(len(own), _MAX_GREETINGS + 1)):
            continuations[own[:length]].add(own[length])
    greetings = {texts for texts, following in continuations.items() if len(following) > _MANY}
    openings = [_opening(own, greetings) for own in questions]

    systems = [episode.system_prompt for episode in episodes]
    systems_of: dict[_Texts, set[str | None]] = defaultdict(set)
    for opening, system in zip(openings, systems, strict=True):
        systems_of[opening].add(system)
        systems_of[opening[:1]].add(system)
    rows_of_system = Counter(systems)
    rows_of_first = Counter(opening[:1] for opening in openings)

    links = []
    for episode, opening, system in zip(episodes, openings, systems, strict=True):
        ids = [
            digest(name, episode.metadata[name]) for name in _ID_FIELDS if episode.metadata.get(name) not in (None, "")
        ]
        # An agent that always opens with the same message has its task in the system message.
        is_fixed = 2 * rows_of_first[opening[:1]] > len(episodes) and len(systems_of[opening[:1]]) > _MANY
        if is_fixed and 10 * rows_of_system[system] <= len(episodes):
            own_links = [digest(opening[:1], system)]
            if len(systems_of[opening]) <= _MANY:  # the system message may change within a conversation
                own_links.append(digest(opening))
        elif opening in greetings and ids:  # it would join every conversation that begins with it
            own_links = []
        else:
            own_links = [digest(opening)]
        links.append(own_links + ids)
    return links


def _opening(questions: _Texts, greetings: set[_Texts]) -> _Texts:
    """Up to the first message that is no greeting."""
    length = 1
    while length < len(questions) and questions[:length] in greetings:
        length += 1
    return questions[:length]
