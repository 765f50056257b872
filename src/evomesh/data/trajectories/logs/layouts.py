"""Where a logged row has its prompt, its reply and its rating. One row may hold several conversations."""

import re
from collections.abc import Iterator

from evomesh.chat.messages import parse_if_json
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES, Message, is_text_part, text_message, text_of
from evomesh.core.text import shorten
from evomesh.core.validation import without_none
from evomesh.data.formats import Row
from evomesh.data.trajectories.logs.dialects import looks_like_messages, read_conversation
from evomesh.data.trajectories.logs.replies import continued, error_in, opened, replies_in
from evomesh.data.trajectories.logs.spans import holds_spans, rows_of_spans
from evomesh.data.trajectories.trajectory import PREFERENCE_PAIR, Trajectory

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("prompt", "input", "question")
_REQUEST_KEYS = ("request", "responses_create_params", "input")  # may hold a request's body
_REPLY_KEYS = ("response", "completion", "output", "choices")
_PAIR_KEYS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_LABEL_KEYS = ("split", "run_id", "environment", "reward", "success", "metadata")
_MORE_PROMPT_KEYS = (*_PROMPT_KEYS, "instruction", "context")
_YOUTU_KEYS = ("messages", "final_output", "error", "trace_id")  # among other columns, `query` may as well be SQL
_RATING_KEYS = ("label", "kto_tag", "desirable", "thumbs_up", "rating")
_RATINGS = {"true": True, "good": True, "up": True, "false": False, "bad": False, "down": False}
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def is_row(value: object) -> bool:
    """Whether it is meant as one, and not as a wrapper around rows."""
    if not isinstance(value, dict):
        return False
    if "messages" in value or "query" in value or holds_spans(value) or _pair_keys(value):
        return True
    if any(looks_like_messages(value.get(key)) for key in _CONVERSATION_KEYS):
        return True
    has_prompt = any(key in value for key in (*_PROMPT_KEYS, *_REQUEST_KEYS))
    has_reply = any(key in value for key in _REPLY_KEYS)
    has_rows = any(isinstance(items, list) and items and _has_messages(items[0]) for items in value.values())
    return has_prompt and has_reply and not has_rows


def _has_messages(item: object) -> bool:
    return isinstance(item, dict) and "messages" in item


def rows_under(row: Row, field: str) -> list[Row]:
    """The objects that have messages at this dotted path, each merged into what surrounds it."""
    others = dict(row)
    if field in row:
        messages = others.pop(field)
        key = field if field in _PROMPT_KEYS and "messages" not in others else "messages"
        return [others | {key: messages}] if looks_like_messages(messages) else []
    head, _, rest = field.partition(".")
    inner = parse_if_json(others.pop(head, None))
    found = []
    for holder in inner if isinstance(inner, list) else [inner]:
        if isinstance(holder, dict):
            # The wrapper's own input and output are not those of a call inside it.
            outer = {key: value for key, value in others.items() if not isinstance(inner, list) or _is_label(key)}
            found += [_merged(outer, each) for each in rows_under(without_none(holder), rest)]
    return found


def _is_label(key: str) -> bool:
    return key not in (*_PROMPT_KEYS, *_REPLY_KEYS)


def _merged(outer: Row, inner: Row) -> Row:
    """A request's own metadata must not hide the split that the row names."""
    merged = outer | inner
    if isinstance(outer.get("metadata"), dict) and isinstance(inner.get("metadata"), dict):
        merged["metadata"] = inner["metadata"] | outer["metadata"]
    return merged


def conversations_in(given: Row) -> Iterator[Row]:
    """Rows with `messages` in OpenAI's form. The keys that went into those are gone, and all others are kept."""
    if "messages" not in given and holds_spans(given):
        labels = {key: given[key] for key in _LABEL_KEYS if key in given}
        yield from (labels | row for row in rows_of_spans(given))
        return
    row = _with_request_opened(given)
    if row.get("previous_response_id"):
        raise Invalid("previous_response_id: the conversation's start is not in this row")
    pair = _pair(dict(row))
    if pair:
        yield from pair
        return

    reply_key = next((key for key in _REPLY_KEYS if _may_hold_reply(row, key)), None)
    messages = _pop_conversation(row)
    is_whole = bool(messages) and "messages" in given  # then a column beside it may be anything
    messages = _with_query(messages or _pop_prompt(row, may_be_text=reply_key is not None), row)
    if not messages:
        raise no_messages_error(given)
    messages = _with_system_message(messages, row)
    if reply_key:
        yield from _with_reply(messages, row, reply_key, is_whole=is_whole)
    else:
        yield _rated(row) | {"messages": messages}


def _with_reply(messages: list[Message], row: Row, key: str, *, is_whole: bool) -> Iterator[Row]:
    value = opened(row[key], key)
    replies = replies_in(value, key)
    error = error_in(value)
    others = {name: item for name, item in row.items() if name != key}
    is_response = bool(replies) and not isinstance(value, str)
    if is_whole and messages[-1]["role"] != "user" and not is_response:
        yield _rated(row) | {"messages": messages}
    elif replies:
        yield from (_rated(others, key) | continued(messages, reply) for reply in replies)
    elif error:
        yield others | {"messages": messages, "prompt_length": len(messages), "error": error}
    else:
        raise Invalid(f"{key}: must be a reply, as a text, as messages or as the response of an API")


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
    others = dict(row)
    if "messages" not in row:
        for key in _REQUEST_KEYS:
            request = parse_if_json(row.get(key))
            if isinstance(request, dict) and ("messages" in request or "input" in request):
                del others[key]
                return _merged(others, without_none(request))
    return others


def _pop_conversation(row: Row) -> list[Message]:
    if row.get("messages"):
        return read_conversation(row.pop("messages"), "messages")
    key = next((key for key in _CONVERSATION_KEYS if looks_like_messages(row.get(key))), None)
    return read_conversation(row.pop(key), key) if key else []


def _pop_prompt(row: Row, *, may_be_text: bool) -> list[Message]:
    key = next((key for key in _PROMPT_KEYS if row.get(key)), None)
    if key and row.get("history"):
        raise Invalid(f"`history` and `{key}` may both belong to the prompt. Join them into `messages`")
    if key == "input" and isinstance(row.get("instructions"), str):  # as in a request to Responses
        row.setdefault("system", row.pop("instructions"))
    if key and looks_like_messages(row[key]):
        return read_conversation(row.pop(key), key)
    if not (key and may_be_text and isinstance(row[key], str)):
        return []
    more = next((other for other in _MORE_PROMPT_KEYS if other != key and row.get(other)), None)
    if more:
        raise Invalid(f"`{key}` and `{more}` may both belong to the prompt. Join them, or use the file as a task file")
    return _text_prompt(row.pop(key))


def _text_prompt(text: str, *, is_open: bool = True) -> list[Message]:
    """Anthropic's preference data has a whole conversation in one text. An open one ends by asking for a reply."""
    if not text.startswith("\n\nHuman:"):
        return [text_message("user", text)]
    _, *pieces = _SPEAKER.split(re.sub(r"\n\nAssistant: ?\Z", "", text) if is_open else text)
    turns = [text_message(speaker, said) for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)]
    return read_conversation(turns, "prompt")


def _with_query(messages: list[Message], row: Row) -> list[Message]:
    """Youtu-agent has the question under `query`, and no messages for a task that failed."""
    has_no_other_columns = row.keys() <= {"query", "system_prompt", *Trajectory.model_fields}
    has_youtu_keys = has_no_other_columns or any(key in row for key in _YOUTU_KEYS)
    is_youtu = isinstance(row.get("query"), str) and (messages or has_youtu_keys)
    if not is_youtu or any(message["role"] == "user" for message in messages):
        return messages
    output = row.get("final_output")
    if not messages and isinstance(output, str) and output:
        messages = [text_message("assistant", output)]
    position = 1 if _has_system_message(messages) else 0
    return [*messages[:position], text_message("user", row["query"]), *messages[position:]]


def _with_system_message(messages: list[Message], row: Row) -> list[Message]:
    """A second system prompt stays in the row, unless it is our own column's copy of the first."""
    for key in ("system_prompt", "system"):
        value = row.get(key)
        is_text = isinstance(value, str) or (isinstance(value, list) and all(map(is_text_part, value)))
        if is_text and (key == "system_prompt" or not _has_system_message(messages)):
            text = text_of(row.pop(key))
            if text and not _has_system_message(messages):
                messages = [text_message("system", text), *messages]
    return messages


def _has_system_message(messages: list[Message]) -> bool:
    return len(messages) > 0 and messages[0]["role"] in SYSTEM_ROLES


def _may_hold_reply(row: Row, key: str) -> bool:
    if key == "choices":  # they may as well be those of a multiple-choice question
        items = parse_if_json(row.get(key))
        return isinstance(items, list) and any(isinstance(item, dict) and "message" in item for item in items)
    if row.get(key) == "":
        return not any(row.get(other) for other in _REPLY_KEYS) and "messages" not in row
    return row.get(key) not in (None, [])


def _rated(row: Row, reply_key: str | None = None) -> Row:
    """A thumbs-up or thumbs-down becomes `success`. A `label` of 0 or 1 may be a class, except in data for KTO."""
    if row.get("success") not in (None, ""):
        return row
    for key in _RATING_KEYS:
        text = str(row.get(key)).strip().lower().removesuffix(".0")
        takes_numbers = key != "rating" and (key != "label" or reply_key == "completion")
        rating = {"1": True, "0": False}.get(text) if takes_numbers and text.isdigit() else _RATINGS.get(text)
        if rating is not None:
            return row | {"success": rating}
    return row


def _pair_keys(row: Row) -> tuple[str, str] | None:
    for keys in _PAIR_KEYS:
        sides = [row.get(key) for key in keys]
        if any(sides) and all(isinstance(side, str | list | dict) for side in sides):
            return keys
    return None


def _pair(row: Row) -> list[Row]:
    """The preferred side has a reward of 1, and the other of 0. Empty if the row is no pair."""
    keys = _pair_keys(row)
    if keys is None:
        return []
    chosen, rejected = (_side(row.pop(key), key) for key in keys)
    prompt = _pop_conversation(row)
    if chosen[0]["role"] != "assistant":  # both sides repeat the prompt, though perhaps not its system message
        given = prompt or (_pop_prompt(row, may_be_text=False))
        prompt = _shared_prompt(chosen, rejected)
        chosen = chosen[len(prompt) :]
        rejected = rejected[len(prompt) :]
        if prompt and _has_system_message(given) and not _has_system_message(prompt):
            prompt = [given[0], *prompt]
    elif not prompt:
        prompt = _pop_prompt(row, may_be_text=True)
    elif prompt[-1]["role"] == "assistant":
        repeated = next((side for side in (chosen, rejected) if prompt[-len(side) :] == side), None)
        if repeated is None:  # the columns mean something else, such as the names of two models
            return []
        prompt = prompt[: -len(repeated)]
    if not prompt:
        raise Invalid(f"`{keys[0]}` and `{keys[1]}` have no prompt that both answer")

    prompt = _with_system_message(prompt, row)
    row.pop("success", None)  # it can't hold for both sides
    row[PREFERENCE_PAIR] = digest(prompt, chosen, rejected)[:16]
    return [row | continued(prompt, chosen) | {"reward": 1.0}, row | continued(prompt, rejected) | {"reward": 0.0}]


def _shared_prompt(chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """Up to the last place where both go on with a reply to the same messages."""
    forks = (
        index
        for index in range(1, min(len(chosen), len(rejected)))
        if chosen[index]["role"] == rejected[index]["role"] == "assistant" != chosen[index - 1]["role"]
        and chosen[:index] == rejected[:index]
    )
    return chosen[: max(forks, default=0)]


def _side(value: object, field: str) -> list[Message]:
    if isinstance(value, str) and value.startswith("\n\nHuman:"):
        return _text_prompt(value, is_open=False)
    match parse_if_json(value):
        case [{"role": "system" | "user", "content": _}, *_, {"role": "assistant"}] as conversation:
            return read_conversation(conversation, field)
    replies = replies_in(opened(value, field), field)
    if not replies or not replies[0]:
        raise Invalid(f"{field}: must be a reply, as a text or as messages")
    return replies[0]
