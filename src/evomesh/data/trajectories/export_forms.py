"""Trajectories as rows to export: whole, or as TRL's trainers take them."""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal

from evomesh.chat.messages import for_template
from evomesh.core.batching import batched
from evomesh.core.messages import Message
from evomesh.data.formats import FORMATS, Row
from evomesh.data.trajectories.trajectory import Conversation, Trajectory, conversations_of, replies_in

Form = Literal["rows", "sft", "dpo"]

# The names of the formats that can be written. Pydantic and the CLI read the choices from this type.
if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[tuple(name for name, file_format in FORMATS.items() if file_format.write)]


def rows_in(form: Form, trajectories: Iterable[Trajectory]) -> Iterator[Row]:
    """For `dpo` the trajectories come in pairs, with the better one first."""
    if form == "dpo":
        for better, worse in batched(trajectories, 2):
            row = _preference_row(better, worse)
            if row:
                yield row
    elif form == "sft":
        for trajectory in trajectories:
            for conversation in conversations_of(trajectory):
                yield {"messages": _up_to_last_reply(conversation), "tools": _tools_as_json(conversation)}
    else:
        for trajectory in trajectories:
            yield trajectory.model_dump()


def encode(rows: Iterable[Row], form: Form, format: Format) -> Iterator[bytes]:
    write = FORMATS[format].write
    assert write
    return write(rows, form)


def _preference_row(better: Trajectory, worse: Trajectory) -> Row | None:
    """The prompt is all that the two share, up to a place where both go on with a reply."""
    chosen = _up_to_last_reply(better)
    rejected = _up_to_last_reply(worse)
    both_reply_at = set(better.reply_indices()) & set(worse.reply_indices())
    fork = max((index for index in both_reply_at if chosen[:index] == rejected[:index]), default=0)
    if fork == 0 or chosen == rejected:
        return None
    return {
        "prompt": chosen[:fork],
        "chosen": chosen[fork:],
        "rejected": rejected[fork:],
        "tools": _tools_as_json(better),
    }


def _up_to_last_reply(conversation: Conversation) -> list[Message]:
    last_reply = max(replies_in(conversation.messages, conversation.prompt_length), default=-1)
    return [for_template(message) for message in conversation.messages[: last_reply + 1]]


def _tools_as_json(conversation: Conversation) -> str:
    """TRL also takes tools as one string, which a reader's schema inference can't change."""
    return json.dumps(conversation.tools, ensure_ascii=False)
