"""Trajectories as rows to export: whole, or as TRL's trainers take them."""

import json
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, Literal

from pydantic_core import to_json

from evomesh.chat.messages import for_template
from evomesh.core.batching import batched
from evomesh.core.messages import Message
from evomesh.data.trajectories.trajectory import Conversation, Trajectory, conversations_of, replies_in

Form = Literal["rows", "sft", "dpo"]
Format = Literal["jsonl", "parquet"]
Row = dict[str, Any]


def rows_in(form: Form, trajectories: Iterable[Trajectory]) -> Iterator[Row]:
    """For `dpo` they come in twos, the better one first."""
    if form == "dpo":
        return filter(None, (_preference(*pair) for pair in batched(trajectories, 2)))
    if form == "sft":
        return (
            {"messages": _to_last_reply(thread), "tools": _tools(thread)}
            for one in trajectories
            for thread in conversations_of(one)
        )
    return (one.model_dump() for one in trajectories)


def encode(rows: Iterable[Row], form: Form, format: Format) -> Iterator[bytes]:
    if format == "parquet":
        from evomesh.data.trajectories import parquet  # pyarrow takes memory that most processes can do without

        return parquet.write(rows, form)
    return map(b"".join, batched((to_json(row) + b"\n" for row in rows), 1000, len, 2**20))


def _preference(better: Trajectory, worse: Trajectory) -> Row | None:
    """All that the two share is the prompt, up to a place where both go on with a reply."""
    chosen, rejected = _to_last_reply(better), _to_last_reply(worse)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False))))
    forks = set(better.reply_indices()) & set(worse.reply_indices())
    fork = max((index for index in forks if index <= shared), default=0)
    if not fork or chosen == rejected:
        return None
    return {"prompt": chosen[:fork], "chosen": chosen[fork:], "rejected": rejected[fork:], "tools": _tools(better)}


def _to_last_reply(thread: Conversation) -> list[Message]:
    last = max(replies_in(thread.messages, thread.prompt_length), default=-1)
    return [for_template(message) for message in thread.messages[: last + 1]]


def _tools(thread: Conversation) -> str:
    """TRL takes them as one string too, which no reader's guess at a schema can change."""
    return json.dumps(thread.tools, ensure_ascii=False)
