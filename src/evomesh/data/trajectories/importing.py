"""From a file's rows to trajectories: our own, and other programs' logs."""

import math
from collections.abc import Iterator
from typing import IO
from uuid import UUID

from pydantic import Field, ValidationError

from evomesh.chat.messages import parse_if_json, read_messages, read_tools, text_or_json
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import text_of
from evomesh.core.names import EnvironmentName, RunId
from evomesh.core.tasks import Split
from evomesh.core.text import storable
from evomesh.core.validation import StrictModel, validate, without_none
from evomesh.data.formats import Row, read_rows
from evomesh.data.splits import split_named
from evomesh.data.trajectories.logs.layouts import conversations_in, is_row, no_messages_error, rows_under
from evomesh.data.trajectories.shards import as_line
from evomesh.data.trajectories.trajectory import PREFERENCE_PAIR, Trajectory, replies_in

_OWN_KEYS = {"id", "split", "task_id", "prompt_length"}  # a row with all of these is evomesh's own
# Without these a row would be trained on wrongly. Another program may mean something else by any other name.
_ESSENTIAL_KEYS = {"split", "reward", "success"}


class ImportOptions(StrictModel):
    """Defaults for the rows that lack these fields, and where the rows have their messages."""

    run_id: RunId | None = None
    environment: EnvironmentName | None = None
    split: Split | None = None
    messages_field: str | None = Field(default=None, min_length=1, max_length=200)


def read_trajectories(file: IO[bytes], options: ImportOptions, largest: float = math.inf) -> Iterator[Trajectory]:
    """`largest` is the limit on the file's unpacked size, in bytes."""
    has_rows = False
    has_conversations = False
    for place, value in read_rows(file, largest):
        has_rows = True
        wrapped = _wrapped_rows(value, options.messages_field)
        for number, row in enumerate(wrapped or [value], 1):
            try:
                trajectories = _read_row(row, options)
            except Invalid as error:
                where = f"{place}, row {number}" if wrapped else place
                raise Invalid(f"{where}: {error}") from error
            except (RecursionError, ValueError) as error:
                raise Invalid(f"{place}: the row is nested too deeply") from error
            has_conversations = has_conversations or bool(trajectories)
            yield from trajectories
    if not has_rows:
        raise Invalid("The file has no rows.")
    if not has_conversations:
        raise Invalid("No span has `gen_ai.input.messages` and a reply. Have the program record the messages' content.")


def _wrapped_rows(value: object, messages_field: str | None) -> list[object]:
    """The rows in {"data": [...]} or {"train": [...], "test": [...]}. They inherit a split that the wrapper names."""

    def is_one_row(item: object) -> bool:
        if messages_field and isinstance(item, dict):
            return messages_field in item or messages_field.partition(".")[0] in item
        return is_row(item)

    def is_list_of_rows(items: object) -> bool:
        return isinstance(items, list) and len(items) > 0 and is_one_row(items[0])

    if isinstance(value, list):
        return value if is_list_of_rows(value) else []
    if not isinstance(value, dict) or is_one_row(value):
        return []
    rows: list[object] = []
    for key, items in value.items():
        if is_list_of_rows(items):
            inherited = {"split": _as_split(key) or value.get("split")}
            rows += [inherited | item if isinstance(item, dict) else item for item in items]
    return rows


def _as_split(name: object) -> Split | None:
    """Also for `Dev` or `train_sft`."""
    return split_named(name) if isinstance(name, str) else None


def _read_row(value: object, options: ImportOptions) -> list[Trajectory]:
    if isinstance(value, list):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise Invalid("a row must be a JSON object")
    row = without_none(storable(value))
    defaults = options.model_dump(exclude_none=True, exclude={"messages_field"})
    if row.keys() >= _OWN_KEYS:
        row.pop("system_prompt", None)  # a copy of the first message
        row["messages"] = read_messages(row.get("messages"))
        return [_as_trajectory(row, defaults, is_own=True)]

    rows = rows_under(row, options.messages_field) if options.messages_field else [row]
    if not rows:
        raise no_messages_error(row, options.messages_field)
    return [_as_trajectory(each, defaults, is_own=False) for found in rows for each in conversations_in(found)]


def _as_trajectory(row: Row, defaults: Row, *, is_own: bool) -> Trajectory:
    row["tools"] = read_tools(row.pop("tools", None) or row.pop("functions", None))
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
    is_blank = bool(replies) and not (last_reply.strip() or messages[replies[-1]].get("tool_calls"))
    if is_blank and PREFERENCE_PAIR not in row and not row.get("error"):  # or it would be imitated
        row = row | {"error": "The last reply is empty."}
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
