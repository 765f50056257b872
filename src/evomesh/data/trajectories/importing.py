"""From a file's rows to trajectories: our own, Youtu-agent's, and plain OpenAI `messages`."""

import json
import math
from collections.abc import Iterator
from typing import IO, Any
from uuid import UUID

from pydantic import ValidationError

from evomesh.chat.messages import decoded, read_messages, read_tools
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES, Message, text_of
from evomesh.core.names import EnvironmentName, RunId
from evomesh.core.tasks import Split
from evomesh.core.text import shorten, storable
from evomesh.core.validation import StrictModel, validate
from evomesh.data.splits import split_named
from evomesh.data.trajectories.files import read_rows
from evomesh.data.trajectories.shards import as_line
from evomesh.data.trajectories.trajectory import Trajectory

_OURS = {"id", "split", "task_id", "prompt_length"}
# Without these a row would be trained on wrongly. Another program may mean something else by any other name.
_ESSENTIAL = {"split", "reward", "success"}


class Labels(StrictModel):
    """For the rows that don't say."""

    run_id: RunId | None = None
    environment: EnvironmentName | None = None
    split: Split | None = None


def read_trajectories(file: IO[bytes], labels: Labels, largest: float = math.inf) -> Iterator[Trajectory]:
    defaults, found = labels.model_dump(exclude_none=True), False
    for place, value in read_rows(file, largest):
        inner = _wrapped_rows(value)
        for number, row in enumerate(inner or [value], 1):
            try:
                yield _trajectory(row, defaults)
            except Invalid as error:
                raise Invalid(f"{place}{f', row {number}' if inner else ''}: {error}") from error
            except (RecursionError, ValueError) as error:
                raise Invalid(f"{place}: the row is nested too deeply") from error
            found = True
    if not found:
        raise Invalid("The file has no rows.")


def _wrapped_rows(value: Any) -> list[Any]:
    """As in {"data": [...]} or {"train": [...], "test": [...]}. A split that the wrapper names holds."""
    if isinstance(value, list):
        return value if value and _is_row(value[0]) else []
    if not isinstance(value, dict) or _is_row(value):
        return []
    return [
        {"split": _split(key) or value.get("split")} | row if isinstance(row, dict) else row
        for key, rows in value.items()
        if isinstance(rows, list) and rows and _is_row(rows[0])
        for row in rows
    ]


def _split(name: Any) -> str | None:
    """Also for `Dev` or `train_sft`."""
    return split_named(name) if isinstance(name, str) else None


def _is_row(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"messages", "query"})


def _trajectory(given: Any, defaults: dict[str, Any]) -> Trajectory:
    given = {"messages": given} if isinstance(given, list) else given
    if not isinstance(given, dict):
        raise Invalid("a row must be a JSON object")
    row = {key: value for key, value in storable(given).items() if value is not None}
    ours = row.keys() >= _OURS
    messages, tools = (
        _conversation(row, may_be_empty=ours),
        read_tools(row.pop("tools", None) or row.pop("functions", None)),
    )
    notes = decoded(row.get("metadata"))
    if split := _split(row.get("split") or (notes.get("split") if isinstance(notes, dict) else None)):
        row["split"] = split
    unsaid = [key for key in (*_ESSENTIAL, "error") if row.get(key) == ""]
    fields = {key: value for key, value in row.items() if key not in unsaid} | {"messages": messages, "tools": tools}
    fields |= {key: decoded(fields[key]) for key in ("task", "reward_parts", "metadata") if key in fields}
    if ours and isinstance(branches := fields.get("branches"), list):
        fields["branches"] = [_branch(decoded(branch)) for branch in branches]
    trajectory = _checked(fields, defaults, lenient=False) if ours else _foreign(fields, defaults)
    return Trajectory.model_validate_json(as_line(trajectory))  # what is stored must read back


def _branch(given: Any) -> Any:
    return given | {"messages": read_messages(given.get("messages"))} if isinstance(given, dict) else given


def _conversation(row: dict[str, Any], *, may_be_empty: bool) -> list[Message]:
    messages = read_messages(row.pop("messages", None))
    if isinstance(row.get("query"), str) and not any(message["role"] == "user" for message in messages):
        if not messages and isinstance(row.get("final_output"), str) and row["final_output"]:
            messages = [{"role": "assistant", "content": row["final_output"]}]
        messages.insert(
            bool(messages) and messages[0]["role"] in SYSTEM_ROLES, {"role": "user", "content": row["query"]}
        )
    if not messages and not may_be_empty:
        keys = shorten(", ".join(row), 200) or "nothing else"
        raise Invalid(f"messages: required, as a list of objects with `role` and `content` (the row has {keys})")
    if isinstance(row.get("system_prompt"), str):
        system, opening = row.pop("system_prompt"), messages[0] if messages else {}
        if system and opening.get("role") not in SYSTEM_ROLES:
            messages.insert(0, {"role": "system", "content": system})
    return messages


def _foreign(fields: dict[str, Any], defaults: dict[str, Any]) -> Trajectory:
    """Its id comes from its content, since another program's `id` may well be the task's."""
    messages = fields["messages"]
    roles, given = [message["role"] for message in messages], fields.get("prompt_length")
    # A greeting before the user's first message is part of the prompt.
    start = given if type(given) is int and given > 0 else roles.index("user") if "user" in roles else 0
    replies = [index for index in range(start, len(roles)) if roles[index] == "assistant"]
    length = replies[0] if replies else len(messages)
    derived = {
        "task_id": digest(fields["tools"], messages[:length])[:16],
        "task": {"query": fields["query"]} if "query" in fields else {},
        "final_output": text_of(messages[replies[-1]].get("content")) or None if replies else None,
        "ending": "error" if fields.get("error") else None,
    }
    said = {key: value for key, value in fields.items() if key != "id" and (key != "query" or "task" in fields)}
    if not said.get("error"):
        said.pop("error", None)
    said |= {key: _as_text(said[key]) for key in said.keys() & {"task_id", "run_id", "error"}}
    said |= {"source_id": fields["id"]} if "id" in fields else {}
    said |= {"source_branches": said.pop("branches")} if "branches" in said else {}
    trajectory = _checked(said | {"id": UUID(int=0), "prompt_length": length}, derived | defaults, lenient=True)
    # Neither labels nor columns that a later release adds may change it. The split does, or it could not be corrected.
    unsaid = {key for key in defaults if key not in said or key in trajectory.metadata} - {"split"}
    content = trajectory.model_dump(mode="json", exclude={"system_prompt", *unsaid}, exclude_defaults=True)
    trajectory.id = UUID(digest(content), version=5)
    return trajectory


def _as_text(value: Any) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value  # as pandas leaves an id
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _checked(fields: dict[str, Any], defaults: dict[str, Any], *, lenient: bool) -> Trajectory:
    """Keys that we don't know go under `metadata`. If lenient, so do those whose value doesn't fit."""
    known = {key: value for key, value in fields.items() if key in Trajectory.model_fields}
    try:
        trajectory = Trajectory.model_validate(defaults | known)
    except ValidationError as error:
        for key in {str(problem["loc"][0]) for problem in error.errors()} - _ESSENTIAL if lenient else ():
            del known[key]
        trajectory = validate(Trajectory, defaults | known)
    trajectory.metadata |= {key: value for key, value in fields.items() if key not in known}
    return trajectory
