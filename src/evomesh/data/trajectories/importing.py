"""From a file's rows to trajectories: our own, Youtu-agent's, and plain OpenAI `messages`."""

import math
from collections.abc import Iterator
from typing import IO
from uuid import UUID

from pydantic import ValidationError

from evomesh.chat.messages import parse_if_json, read_messages, read_tools, text_or_json
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES, Message, text_message, text_of
from evomesh.core.names import EnvironmentName, RunId
from evomesh.core.tasks import Split
from evomesh.core.text import shorten, storable
from evomesh.core.validation import StrictModel, validate, without_none
from evomesh.data.formats import Row, read_rows
from evomesh.data.splits import split_named
from evomesh.data.trajectories.shards import as_line
from evomesh.data.trajectories.trajectory import Trajectory, replies_in

_OWN_KEYS = {"id", "split", "task_id", "prompt_length"}  # a row with all of these is evomesh's own
# Without these a row would be trained on wrongly. Another program may mean something else by any other name.
_ESSENTIAL_KEYS = {"split", "reward", "success"}


class ImportDefaults(StrictModel):
    """Defaults for the rows that lack these fields."""

    run_id: RunId | None = None
    environment: EnvironmentName | None = None
    split: Split | None = None


def read_trajectories(file: IO[bytes], labels: ImportDefaults, largest: float = math.inf) -> Iterator[Trajectory]:
    """`largest` is the limit on the file's unpacked size, in bytes."""
    defaults = labels.model_dump(exclude_none=True)
    is_empty = True
    for place, value in read_rows(file, largest):
        wrapped = _wrapped_rows(value)
        for number, row in enumerate(wrapped or [value], 1):
            try:
                trajectory = _read_trajectory(row, defaults)
            except Invalid as error:
                where = f"{place}, row {number}" if wrapped else place
                raise Invalid(f"{where}: {error}") from error
            except (RecursionError, ValueError) as error:
                raise Invalid(f"{place}: the row is nested too deeply") from error
            is_empty = False
            yield trajectory
    if is_empty:
        raise Invalid("The file has no rows.")


def _wrapped_rows(value: object) -> list[object]:
    """The rows in {"data": [...]} or {"train": [...], "test": [...]}. They inherit a split that the wrapper names."""
    if isinstance(value, list):
        return value if _is_list_of_rows(value) else []
    if not isinstance(value, dict) or _is_row(value):
        return []
    rows: list[object] = []
    for key, items in value.items():
        if _is_list_of_rows(items):
            inherited = {"split": _as_split(key) or value.get("split")}
            rows += [inherited | item if isinstance(item, dict) else item for item in items]
    return rows


def _is_row(value: object) -> bool:
    return isinstance(value, dict) and ("messages" in value or "query" in value)


def _is_list_of_rows(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and _is_row(value[0])


def _as_split(name: object) -> Split | None:
    """Also for `Dev` or `train_sft`."""
    return split_named(name) if isinstance(name, str) else None


def _read_trajectory(value: object, defaults: Row) -> Trajectory:
    if isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise Invalid("a row must be a JSON object")
    row = without_none(storable(value))
    is_own = row.keys() >= _OWN_KEYS

    messages = _pop_messages(row, may_be_empty=is_own)
    tools = read_tools(row.pop("tools", None) or row.pop("functions", None))
    row["messages"] = messages
    row["tools"] = tools
    for key in ("task", "reward_parts", "metadata"):  # Parquet holds them as JSON strings
        if key in row:
            row[key] = parse_if_json(row[key])
    split_name = row.get("split")
    if not split_name and isinstance(row.get("metadata"), dict):
        split_name = row["metadata"].get("split")
    split = _as_split(split_name)
    if split:
        row["split"] = split
    for key in (*_ESSENTIAL_KEYS, "error"):
        if row.get(key) == "":
            del row[key]

    trajectory = _from_own_row(row, defaults) if is_own else _from_foreign_row(row, defaults)
    return Trajectory.model_validate_json(as_line(trajectory))  # what is stored must read back


def _pop_messages(row: Row, *, may_be_empty: bool) -> list[Message]:
    """The row's messages, with its `query` and `system_prompt` where the messages lack them."""
    messages = read_messages(row.pop("messages", None))
    has_question = any(message["role"] == "user" for message in messages)
    if isinstance(row.get("query"), str) and not has_question:
        output = row.get("final_output")
        if not messages and isinstance(output, str) and output:
            messages = [text_message("assistant", output)]
        position = 1 if _has_system_message(messages) else 0
        messages.insert(position, text_message("user", row["query"]))
    if not messages and not may_be_empty:
        keys = shorten(", ".join(row), 200) or "nothing else"
        raise Invalid(f"messages: required, as a list of objects with `role` and `content` (the row has {keys})")
    if isinstance(row.get("system_prompt"), str):
        system_prompt = row.pop("system_prompt")
        if system_prompt and not _has_system_message(messages):
            messages.insert(0, text_message("system", system_prompt))
    return messages


def _has_system_message(messages: list[Message]) -> bool:
    return len(messages) > 0 and messages[0]["role"] in SYSTEM_ROLES


def _from_own_row(row: Row, defaults: Row) -> Trajectory:
    if isinstance(row.get("branches"), list):
        row["branches"] = [_read_branch(parse_if_json(branch)) for branch in row["branches"]]
    return _validated(row, defaults, lenient=False)


def _read_branch(branch: object) -> object:
    if not isinstance(branch, dict):
        return branch  # validation says what is wrong
    return branch | {"messages": read_messages(branch.get("messages"))}


def _from_foreign_row(row: Row, defaults: Row) -> Trajectory:
    """Another program's row. The id comes from its content, since that program's `id` may well be the task's."""
    messages = row["messages"]
    replies = replies_in(messages, _earliest_reply_index(row))
    prompt_length = replies[0] if replies else len(messages)
    last_reply = text_of(messages[replies[-1]].get("content")) if replies else ""
    derived = {
        "task_id": digest(row["tools"], messages[:prompt_length])[:16],
        "task": {"query": row["query"]} if "query" in row else {},
        "final_output": last_reply or None,
        "ending": "error" if row.get("error") else None,
    }

    fields = dict(row)
    if "task" not in fields:
        fields.pop("query", None)  # it has become the task
    if not fields.get("error"):
        fields.pop("error", None)
    for key in fields.keys() & {"task_id", "run_id", "error"}:
        fields[key] = _as_text(fields[key])
    for key in ("id", "branches"):
        if key in fields:
            fields[f"source_{key}"] = fields.pop(key)
    fields["id"] = UUID(int=0)
    fields["prompt_length"] = prompt_length
    trajectory = _validated(fields, derived | defaults, lenient=True)

    # Neither labels nor fields of a later release may change the id. The split does, or it could not be corrected.
    from_labels = {key for key in defaults if key not in fields or key in trajectory.metadata} - {"split"}
    content = trajectory.model_dump(mode="json", exclude={"system_prompt", *from_labels}, exclude_defaults=True)
    trajectory.id = UUID(digest(content), version=5)
    return trajectory


def _earliest_reply_index(row: Row) -> int:
    """A greeting before the user's first message is part of the prompt."""
    prompt_length = row.get("prompt_length")
    if type(prompt_length) is int and prompt_length > 0:
        return prompt_length
    roles = [message["role"] for message in row["messages"]]
    return roles.index("user") if "user" in roles else 0


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # as pandas leaves an id
        value = int(value)
    return text_or_json(value)


def _validated(fields: Row, defaults: Row, *, lenient: bool) -> Trajectory:
    """Unknown keys go under `metadata`. If `lenient`, so do the keys whose value doesn't fit."""
    known = {key: value for key, value in fields.items() if key in Trajectory.model_fields}
    try:
        trajectory = Trajectory.model_validate(defaults | known)
    except ValidationError as error:
        if lenient:
            invalid_keys = {str(problem["loc"][0]) for problem in error.errors()}
            for key in invalid_keys - _ESSENTIAL_KEYS:
                del known[key]
        trajectory = validate(Trajectory, defaults | known)
    trajectory.metadata |= {key: value for key, value in fields.items() if key not in known}
    return trajectory
