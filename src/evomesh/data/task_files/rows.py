"""From one record of a file to one task."""

import json
import re
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.messages import SYSTEM_ROLES, Message, text_message
from evomesh.data.splits import marked_split
from evomesh.data.task_files.cells import (
    as_answer,
    as_conversation,
    as_text,
    has_roles,
    is_chat_reply,
    last_message,
    parse_literal,
)
from evomesh.data.task_files.columns import Values, cell, describe
from evomesh.data.task_files.layout import Layout, TaskFileOptions, no_answer_error
from evomesh.data.task_files.records import NOT_COMPUTED, NOT_TEXT
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import NO_SCORER

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!|ERROR!|SPILL!|#{4,})")
_MIN_COPIED_LENGTH = 30  # a text of this length is in another only if it was copied there


def read_row(values: Values, layout: Layout, options: TaskFileOptions, every_column: bool) -> TaskRow:
    reply = None
    prompt: str | list[Message]
    messages = _read_conversation(values, layout)
    if messages:
        if messages[-1]["role"] == "assistant":
            reply = messages.pop()
        if not messages or messages[-1]["role"] in (*SYSTEM_ROLES, "assistant"):
            raise Invalid("the conversation has no question before its answer")
        prompt = messages
    elif layout.answer is None and not options.has_plugin_scorer:
        raise no_answer_error([*layout.prompt, *layout.unused])
    else:
        prompt = _joined_prompt(values, layout, options)

    sources = parse_literal(_checked_cell(values, layout.sources)) or []
    titles = sources if isinstance(sources, list) else as_text(sources).split("|")
    kept = [*layout.prompt, *layout.choices, *layout.unused] if every_column else []
    if every_column and layout.schema:
        kept.append(layout.schema)
    more = {name: cell(values, name) for name in kept if name != layout.question and "." not in name}
    return TaskRow(
        prompt=prompt,
        answer=None if options.prompts_only else _read_answer(values, reply, layout, options),
        split=marked_split(as_text(_checked_cell(values, layout.split))),
        sources=[title for title in map(as_text, titles) if title],
        more=json.loads(json.dumps(more, default=str)),
    )


def add_system_message(row: TaskRow, system: str) -> None:
    first, *rest = row.messages
    if first["role"] not in SYSTEM_ROLES:
        row.prompt = [text_message("system", system), first, *rest]
    elif system not in first["content"]:
        row.prompt = [first | {"content": f"{system}\n\n{first['content']}"}, *rest]


def _checked_cell(values: Values, name: str | None) -> Any:
    value = cell(values, name)
    if value == NOT_TEXT or (isinstance(value, list | dict) and NOT_TEXT in str(value)):
        raise Invalid(f"{name!r} holds something other than text, such as an image or bytes.")
    if value == NOT_COMPUTED:
        raise Invalid(f"{name!r} is a formula that was never computed. Open the file in a spreadsheet, and save it.")
    if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value.strip()):
        raise Invalid(f"{name!r} holds the spreadsheet error {value.strip()}. Correct that cell.")
    return value


def _read_conversation(values: Values, layout: Layout) -> list[Message] | None:
    if len(layout.prompt) == 1:
        return as_conversation(_checked_cell(values, layout.prompt[0]))
    for name in layout.prompt:
        if has_roles(cell(values, name)):
            raise Invalid(
                f"{name!r} is a conversation, which can't be joined with other columns. "
                "Name it alone with --prompt-column."
            )
    return None


def _joined_prompt(values: Values, layout: Layout, options: TaskFileOptions) -> str:
    parts = {}
    for name in layout.prompt:
        value = _checked_cell(values, name)
        parts[name] = "\n".join(map(as_text, value)) if isinstance(value, list) else as_text(value)
    if not options.prompt_column:  # leave out a part that another one repeats
        for name, text in list(parts.items()):
            others = [other for other_name, other in parts.items() if other_name != name]
            copied = len(text) >= _MIN_COPIED_LENGTH and any(text in other for other in others)
            ends_another = name == layout.question and any(other.endswith(f" {text}") for other in others)
            if (copied and name != layout.question) or ends_another:
                del parts[name]
    prompt = "\n\n".join(text for text in parts.values() if text)
    if not prompt:
        raise Invalid(f"the prompt ({layout.question!r}) is empty. Fill it in, or delete the row.")
    return prompt


def _read_answer(values: Values, reply: Message | None, layout: Layout, options: TaskFileOptions) -> Any:
    given = _checked_cell(values, layout.answer)
    if given in (None, "", []) and reply:
        given = [reply]
    if options.scorer == "json" or options.json_schema or layout.schema:
        value = parse_literal(given)
        if isinstance(value, list | dict) and not is_chat_reply(value):
            # It is kept whole: `["a", "b"]` and `{"text": ["a"]}` are not lists of right answers here.
            return value if isinstance(value, dict) else as_text(value)
    if isinstance(given, dict) and given.get("role") == "assistant":
        given = [given]
    answer = as_answer(given)
    if options.scorer == NO_SCORER or (options.has_plugin_scorer and layout.answer is None):
        return answer

    last_reply = last_message(given) if has_roles(given) else {}
    if last_reply.get("tool_calls"):
        raise Invalid(
            "the reply is a tool call, and a task's answer is a text. To imitate calls, store the file with "
            "`import` and train with --trajectories-from. If a column holds the answer, give --answer-column."
        )
    if answer is not None:
        return answer
    if options.empty_answer:
        return options.empty_answer
    if given is None and layout.answer is None:
        raise Invalid(
            "the conversation ends without a reply, and no column holds the answer. Name one with --answer-column. "
            f"{describe(layout.unused)}"
        )
    what = f"the answer ({layout.answer!r})" if layout.answer else "the answer"
    text = last_reply.get("content", given)
    if isinstance(text, str) and as_text(text):
        raise Invalid(f"{what} is only reasoning. Add what follows it, or delete the row.")
    raise Invalid(f"{what} is empty. Fill it in, delete the row, or give such rows one with --empty-answer TEXT.")
