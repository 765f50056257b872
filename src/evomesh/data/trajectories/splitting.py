"""Splitting logs, so that each conversation is on one side.

A log often has a row for each call, which repeats the conversation so far, or several replies to one prompt.
"""

import re
import unicodedata
from collections import defaultdict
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
_MAX_CONTINUATIONS = 20  # a first message that goes on in more ways is a greeting, and identifies nothing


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
    """Episodes that share their opening or an id are joined. A thread's key is the least of its openings."""
    from scipy.cluster.hierarchy import DisjointSet  # scipy is slow to import, and the base install lacks it

    openings = _openings(episodes)
    joined = DisjointSet(openings)
    opening_of_id: dict[str, str] = {}
    for episode, opening in zip(episodes, openings, strict=True):
        for name in _ID_FIELDS:
            if episode.metadata.get(name) not in (None, ""):
                joined.merge(opening, opening_of_id.setdefault(digest(name, episode.metadata[name]), opening))
    key_of = {opening: key for subset in joined.subsets() for key in [min(subset)] for opening in subset}
    threads: dict[str, Thread] = defaultdict(list)
    for episode, opening in zip(episodes, openings, strict=True):
        threads[key_of[opening]].append(episode)
    return threads


def _openings(episodes: Sequence[Trajectory]) -> list[str]:
    """For each, a digest of its first message from the user, and of further ones as long as those are greetings."""
    texts = [_identifying_texts(episode) for episode in episodes]
    continuations: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for own in texts:
        for length in range(1, min(len(own), _MAX_CONTINUATIONS)):
            continuations[own[:length]].add(own[length])
    openings = []
    for own in texts:
        length = 1
        while length < len(own) and len(continuations[own[:length]]) > _MAX_CONTINUATIONS:
            length += 1
        openings.append(digest(own[:length]))
    return openings


def _identifying_texts(episode: Trajectory) -> tuple[str, ...]:
    """An agent that always sends the same message has its task in the system message."""
    return (*questions_in(episode.messages), episode.system_prompt or "")
