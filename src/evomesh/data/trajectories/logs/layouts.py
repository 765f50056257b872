"""Where a logged row has its prompt, its reply and its rating. One row may hold several conversations."""

import re
from collections.abc import Iterator
from itertools import takewhile

from evomesh.chat.messages import parse_if_json, read_objects
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES, Message, text_message, text_of
from evomesh.core.text import shorten
from evomesh.core.validation import without_none
from evomesh.data.formats import Row
from evomesh.data.trajectories.logs.dialects import looks_like_messages, read_conversation
from evomesh.data.trajectories.logs.spans import holds_spans, rows_of_spans
from evomesh.data.trajectories.trajectory import PREFERENCE_PAIR

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("prompt", "input", "question")
_REQUEST_KEYS = ("request", "responses_create_params", "input")  # may hold a request's body
_REPLY_KEYS = ("response", "completion", "output", "choices")
_PAIR_KEYS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_SYSTEM_KEYS = ("system_prompt", "system", "instructions")
_MORE_PROMPT_KEYS = (*_PROMPT_KEYS, "instruction", "context", "history")
_YOUTU_KEYS = ("messages", "final_output", "error", "trace_id")  # without any, `query` may as well be SQL
_RATING_KEYS = ("label", "kto_tag", "desirable", "thumbs_up", "rating")
_RATINGS = {"true": True, "good": True, "up": True, "false": False, "bad": False, "down": False}
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def is_row(value: object) -> bool:
    """Whether it is meant as one, and not as a wrapper around rows."""
    if not isinstance(value, dict):
        return False
    if "messages" in value or "query" in value or holds_spans(value) or _pair_keys(value):
        return True
    has_prompt = any(key in value for key in (*_PROMPT_KEYS, *_REQUEST_KEYS))
    has_reply = any(key in value for key in _REPLY_KEYS)
    return (has_prompt and has_reply) or any(looks_like_messages(value.get(key)) for key in _CONVERSATION_KEYS)


def rows_under(row: Row, field: str) -> list[Row]:
    """The objects that have messages at this dotted path, each merged into what surrounds it."""
    others = dict(row)
    if field in row:
        messages = others.pop(field)
        return [others | {"messages": messages}] if looks_like_messages(messages) else []
    head, _, rest = field.partition(".")
    inner = parse_if_json(others.pop(head, None))
    found = []
    for holder in inner if isinstance(inner, list) else [inner]:
        if isinstance(holder, dict):
            # The wrapper's own input and output are not those of a call inside it.
            outer = {key: value for key, value in others.items() if not isinstance(inner, list) or _is_label(key)}
            found += [outer | each for each in rows_under(without_none(holder), rest)]
    return found


def _is_label(key: str) -> bool:
    return key not in (*_PROMPT_KEYS, *_REPLY_KEYS)


def conversations_in(given: Row) -> Iterator[Row]:
    """Rows with `messages` in OpenAI's form. The keys that went into those are gone, and all others are kept."""
    if "messages" not in given and holds_spans(given):
        yield from rows_of_spans(given)
        return
    row = _with_request_opened(given)
    pair_keys = _pair_keys(row)
    if pair_keys:
        yield from _pair(row, *pair_keys)
        return

    reply_key = next((key for key in _REPLY_KEYS if _may_hold_reply(row, key)), None)
    messages = _pop_conversation(row) or _pop_prompt(row, may_be_text=reply_key is not None)
    messages = _with_query(messages, row)
    if not messages:
        raise no_messages_error(given)
    messages = _with_system_message(messages, row)
    if reply_key is None or messages[-1]["role"] == "assistant":
        yield _rated(row, is_completion=False) | {"messages": messages}
        return
    replies = _replies_in(row.pop(reply_key), reply_key)
    if not replies:
        raise Invalid(f"{reply_key}: must be a reply, as a text, as messages or as the response of an API")
    for reply in replies:
        yield _rated(row, is_completion=True) | _continued(messages, reply)


def no_messages_error(row: Row, field: str | None = None) -> Invalid:
    found = next(_fields_with_messages(row), None)
    keys = shorten(", ".join(row), 200) or "nothing else"
    advice = f"Try --messages-field {shorten(found, 100)}" if found else "It holds no conversation"
    return Invalid(
        f"{field or 'messages'}: required, as a list of objects with `role` and `content` (the row has {keys}). "
        f"{advice}."
    )


def _fields_with_messages(row: Row) -> Iterator[str]:
    for key, value in row.items():
        if looks_like_messages(value):
            yield key
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield from (f"{key}.{field}" for field in _fields_with_messages(item))


def _with_request_opened(row: Row) -> Row:
    opened = dict(row)
    if "messages" not in row:
        for key in _REQUEST_KEYS:
            request = parse_if_json(row.get(key))
            if isinstance(request, dict) and ("messages" in request or "input" in request):
                del opened[key]
                return opened | without_none(request)
    return opened


def _pop_conversation(row: Row) -> list[Message]:
    if row.get("messages"):
        return read_conversation(row.pop("messages"), "messages")
    key = next((key for key in _CONVERSATION_KEYS if looks_like_messages(row.get(key))), None)
    return read_conversation(row.pop(key), key) if key else []


def _pop_prompt(row: Row, *, may_be_text: bool) -> list[Message]:
    key = next((key for key in _PROMPT_KEYS if row.get(key)), None)
    if key and looks_like_messages(row[key]):
        return read_conversation(row.pop(key), key)
    if not (key and may_be_text and isinstance(row[key], str)):
        return []
    more = next((other for other in _MORE_PROMPT_KEYS if other != key and row.get(other)), None)
    if more:
        raise Invalid(f"`{key}` and `{more}` may both belong to the prompt. Join them, or use the file as a task file")
    return _text_prompt(row.pop(key))


def _text_prompt(text: str) -> list[Message]:
    """Anthropic's preference data has a whole conversation in one text."""
    if not text.startswith("\n\nHuman:"):
        return [text_message("user", text)]
    _, *pieces = _SPEAKER.split(text.removesuffix("\n\nAssistant:"))
    turns = [text_message(speaker, said) for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)]
    return read_conversation(turns, "prompt")


def _with_query(messages: list[Message], row: Row) -> list[Message]:
    """Youtu-agent has the question under `query`, and no messages for a task that failed."""
    is_youtu = isinstance(row.get("query"), str) and (messages or any(key in row for key in _YOUTU_KEYS))
    if not is_youtu or any(message["role"] == "user" for message in messages):
        return messages
    output = row.get("final_output")
    if not messages and isinstance(output, str) and output:
        messages = [text_message("assistant", output)]
    position = 1 if _has_system_message(messages) else 0
    return [*messages[:position], text_message("user", row["query"]), *messages[position:]]


def _with_system_message(messages: list[Message], row: Row) -> list[Message]:
    """A second system prompt stays in the row, unless it is our own column's copy of the first."""
    for key in _SYSTEM_KEYS:
        if isinstance(row.get(key), str | list) and (key == "system_prompt" or not _has_system_message(messages)):
            text = text_of(row.pop(key))
            if text and not _has_system_message(messages):
                messages = [text_message("system", text), *messages]
    return messages


def _has_system_message(messages: list[Message]) -> bool:
    return len(messages) > 0 and messages[0]["role"] in SYSTEM_ROLES


def _may_hold_reply(row: Row, key: str) -> bool:
    value = parse_if_json(row.get(key))
    if key == "choices":  # they may as well be those of a multiple-choice question
        return isinstance(value, list) and any(isinstance(item, dict) and "message" in item for item in value)
    return value not in (None, [])


def _replies_in(value: object, field: str) -> list[list[Message]] | None:
    """The messages of each choice, or None if the value is no reply."""
    match parse_if_json(value):
        case {"body": {"choices": _} | {"output": _} as body}:  # a batch's result
            return _replies_in(body, f"{field}.body")
        case {"choices": [{"message": _}, *_] as choices} | ([{"message": _}, *_] as choices):
            messages = [choice.get("message") for choice in read_objects(choices, field)]
            return [read_conversation([message], field) for message in messages]
        case {"output": list(items)} if looks_like_messages(items):
            return [read_conversation(items, f"{field}.output")]
        case ({"role": "assistant"} | {"from": _, "value": _}) as message:
            return [read_conversation([message], field)]
        case list(items) if looks_like_messages(items):
            return [read_conversation(items, field)]
    if isinstance(value, str):  # also one that is JSON
        return [[text_message("assistant", value)]]
    return None


def _continued(prompt: list[Message], reply: list[Message]) -> Row:
    """Earlier replies in the prompt may be another's, and a rating is not about them."""
    return {"messages": [*prompt, *reply], "prompt_length": len(prompt)}


def _rated(row: Row, *, is_completion: bool) -> Row:
    """A thumbs-up or thumbs-down becomes `success`. Beside a whole conversation, a `label` of 0 or 1 may be a class."""
    if row.get("success") not in (None, ""):
        return row
    for key in _RATING_KEYS:
        text = str(row.get(key)).strip().lower().removesuffix(".0")
        takes_numbers = key != "rating" and (key != "label" or is_completion)
        rating = {"1": True, "0": False}.get(text) if takes_numbers and text.isdigit() else _RATINGS.get(text)
        if rating is not None:
            return row | {"success": rating}
    return row


def _pair_keys(row: Row) -> tuple[str, str] | None:
    return next((keys for keys in _PAIR_KEYS if all(isinstance(row.get(key), str | list | dict) for key in keys)), None)


def _pair(row: Row, chosen_key: str, rejected_key: str) -> Iterator[Row]:
    """The preferred side has a reward of 1, and the other of 0. Each side may repeat the prompt."""
    chosen, rejected = (_side(row.pop(key), key) for key in (chosen_key, rejected_key))
    prompt = _pop_conversation(row)
    if chosen[0]["role"] != "assistant":
        shared = takewhile(lambda both: both[0] == both[1], zip(chosen[:-1], rejected[:-1], strict=False))
        prompt = [message for message, _ in shared]
        while prompt and {chosen[len(prompt)]["role"], rejected[len(prompt)]["role"]} != {"assistant"}:
            prompt.pop()
        chosen = chosen[len(prompt) :]
        rejected = rejected[len(prompt) :]
    elif not prompt:
        prompt = _pop_prompt(row, may_be_text=True)
    elif prompt[-len(chosen) :] == chosen:  # a copy of the preferred conversation
        prompt = prompt[: -len(chosen)]
    if not prompt:
        raise Invalid(f"`{chosen_key}` and `{rejected_key}` have no prompt that both answer")
    prompt = _with_system_message(prompt, row)
    pair = {PREFERENCE_PAIR: digest(prompt, chosen, rejected)[:16]}
    yield row | pair | _continued(prompt, chosen) | {"reward": 1.0}
    yield row | pair | _continued(prompt, rejected) | {"reward": 0.0}


def _side(value: object, field: str) -> list[Message]:
    if isinstance(value, str) and value.startswith("\n\nHuman:"):
        return _text_prompt(f"{value} " if value.endswith("Assistant:") else value)
    replies = _replies_in(value, field)
    if not replies or not replies[0]:
        raise Invalid(f"{field}: must be a reply, as a text or as messages")
    return replies[0]
