"""One value of a file, as a text, a conversation, a list of choices or an answer."""

import ast
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

from evomesh.chat.messages import ROLES, for_template, read_messages
from evomesh.chat.reasoning import separate
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message, text_message
from evomesh.core.text import shorten, storable

_TOOL_KEYS = ("tool_calls", "tool_call_id", "name")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# NumPy prints no commas, so Python would read ['a' 'b'] as one text.
_NUMPY_ARRAY = re.compile(r"""\A\[(?:'[^']*'|"[^"]*"|\{[^{}]*\})\s+['"{]|\A[\[{].*\barray\(\[""", re.DOTALL)


def clean(text: str) -> str:
    """Normalize what editors and systems vary invisibly. A block of lines keeps its indentation."""
    text = unicodedata.normalize("NFC", text)
    text = re.sub(r"\r\n?", "\n", text)
    text = re.sub("[\xa0\u202f]", " ", text)  # no-break spaces
    text = text.replace("\ufeff", "").strip("\0\u200b").rstrip()
    is_block = "\n" in text.lstrip()
    return text.lstrip("\n") if is_block else text.lstrip()


def as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if value is None or isinstance(value, str):
        return clean(value or "")
    return json.dumps(value, ensure_ascii=False, default=str)


def parse_literal(value: Any) -> Any:
    """A list or an object that was written into a cell, as JSON or as Python prints it. Else the value itself."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not (text.startswith(("[", "{")) and text.endswith(("]", "}"))):
        return value
    if _NUMPY_ARRAY.match(text):
        raise Invalid("a cell holds a NumPy array as it is printed, which can't be read back. Save as JSON lines.")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parsed = parse(text)
            if isinstance(parsed, list | dict):
                return storable(json.loads(json.dumps(parsed)))
    return value


def _parse_list_of_objects(value: Any) -> Any:
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        return parse_literal(value)
    return value


def has_roles(value: object) -> bool:
    """Whether the value is meant as chat messages, even if they have a mistake."""
    items = _parse_list_of_objects(value)
    if not (isinstance(items, list) and items and isinstance(items[0], dict)):
        return False
    return "role" in items[0] or _is_sharegpt(items[0])


def _is_sharegpt(item: Message) -> bool:
    return "from" in item and "value" in item


def as_conversation(value: object) -> list[Message] | None:
    """The value as chat messages, or None if it is something else."""
    items = _parse_list_of_objects(value)
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        return None
    if all(_is_sharegpt(item) for item in items):
        items = [text_message(_SHAREGPT_ROLES.get(str(item["from"]), item["from"]), item["value"]) for item in items]
    elif isinstance(value, str) and not any("role" in item for item in items):
        return None

    messages = [for_template(message) for message in read_messages(items)]
    if not all(isinstance(message["content"], str) for message in messages):
        raise Invalid("a message holds more than text, such as an image")
    conversation = []
    for message in messages:
        role = message["role"]
        if role not in ROLES:
            raise Invalid(f"a message has the role {shorten(role, 40)!r}. Use system, user, assistant or tool.")
        tool_fields = {key: message[key] for key in _TOOL_KEYS if key in message}
        conversation.append(text_message(role, clean(message["content"])) | tool_fields)
    return conversation


def last_message(value: object) -> Message:
    """Of the conversation that the value holds. Empty if it holds none."""
    conversation = as_conversation(value)
    return conversation[-1] if conversation else {}


def is_chat_reply(value: object) -> bool:
    """Whether the value is the model's message, or messages that end in it. Other objects may have a `role` too."""
    last = value[-1] if isinstance(value, list) and value else value
    if not isinstance(last, dict):
        return False
    return last.get("role") == "assistant" or (_is_sharegpt(last) and last["from"] in ("gpt", "assistant"))


def as_choices(value: object) -> list[tuple[str | None, str]] | None:
    """Each choice's label, if the file gives one, and its text. None if the value is no list of choices."""
    match parse_literal(value):
        case {"text": list(texts), "label": list(labels)}:  # ARC's form
            return [(as_text(label), as_text(text)) for label, text in zip(labels, texts, strict=False)]
        case {"text": list(texts)} | {"choices": list(texts)}:
            return as_choices(texts)
        case dict(labelled):
            return [(label, as_text(text)) for label, text in labelled.items()]
        case list(texts):
            return [_as_choice(item) for item in texts]
    return None


def _as_choice(item: object) -> tuple[str | None, str]:
    if not isinstance(item, dict):
        return None, as_text(item)
    label = next((item[name] for name in ("label", "key", "letter", "id") if name in item), None)
    text = next((item[name] for name in ("text", "value", "content", "option", "choice") if name in item), None)
    if text is None:
        raise Invalid(f"the choice {shorten(as_text(item), 60)} has no `text`")
    if not isinstance(label, str):  # a label that is true or false gives the answer away
        label = None
    return label, as_text(text)


def as_answer(value: Any) -> Any:
    """A text, a list of texts of which any is right, an object, or None. Like a reply, it loses its reasoning."""
    match value:
        case {"text": list(texts)}:  # SQuAD on the Hub
            return as_answer(texts)
        case {"value": str(text), "aliases": list(aliases)}:  # TriviaQA
            return as_answer([text, *aliases])
        case dict():
            return value
        case [{"text": _, "answer_start": _}, *_] if all(isinstance(item, dict) for item in value):  # SQuAD's own file
            return as_answer([as_text(item.get("text")) for item in value])
        case [{"role": _} | {"from": _, "value": _}, *_]:
            return as_answer(last_message(value).get("content"))
        case list() if all(isinstance(item, str) for item in value):
            texts = [as_answer(item) for item in value]
            distinct = [text for text in dict.fromkeys(texts) if text]
            if len(distinct) == 1:
                return distinct[0]
            return distinct or None
    return separate(as_text(value)).text or None  # any other list is itself the answer, as JSON
