"""One value of a file, as a text, a conversation, a list of choices or an answer."""

import ast
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

from evomesh.chat.messages import for_template, read_messages
from evomesh.chat.reasoning import split_reasoning
from evomesh.core.errors import Invalid
from evomesh.core.messages import SYSTEM_ROLES, Message, text_message
from evomesh.core.text import shorten, storable

_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_TOOL_KEYS = ("tool_calls", "tool_call_id", "name")
_SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's
# It leaves out the commas, so Python would read ['a' 'b'] as one text.
_NUMPY = re.compile(r"""\A\[(?:'[^']*'|"[^"]*"|\{[^{}]*\})\s+['"{]|\A[\[{].*\barray\(\[""", re.DOTALL)


def clean(text: str) -> str:
    """What editors and systems vary unseen is made alike. The indentation of a block of lines is kept."""
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text))
    text = re.sub("[\xa0\u202f]", " ", text).replace("\ufeff", "").strip("\0\u200b").rstrip()
    return text.lstrip("\n") if "\n" in text.lstrip() else text.lstrip()


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if value is None or isinstance(value, str):
        return clean(value or "")
    return json.dumps(value, ensure_ascii=False, default=str)


def unfolded(value: Any) -> Any:
    """A list or an object that was written into a cell, as JSON or as Python prints it. Else the value itself."""
    if not (isinstance(value, str) and (text := value.strip()).startswith(("[", "{")) and text.endswith(("]", "}"))):
        return value
    if _NUMPY.match(text):
        raise Invalid("a cell holds a NumPy array as it is printed, which can't be read back. Save as JSON lines.")
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if isinstance(inner := read(text), list | dict):
                return storable(json.loads(json.dumps(inner)))
    return value


def has_roles(value: Any) -> bool:
    """Whether it is meant as chat messages, even if they have a mistake."""
    items = unfolded(value) if isinstance(value, str) and re.match(r"\s*\[\s*\{", value) else value
    if not (isinstance(items, list) and items and isinstance(items[0], dict)):
        return False
    return "role" in items[0] or {"from", "value"} <= items[0].keys()


def as_conversation(given: Any) -> list[Message] | None:
    items = unfolded(given) if isinstance(given, str) and re.match(r"\s*\[\s*\{", given) else given
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        return None
    if all({"from", "value"} <= item.keys() for item in items):
        items = [{"role": _SPEAKERS.get(str(item["from"]), item["from"]), "content": item["value"]} for item in items]
    elif isinstance(given, str) and not any("role" in item for item in items):
        return None
    messages = [for_template(message) for message in read_messages(items)]
    if not all(isinstance(message["content"], str) for message in messages):
        raise Invalid("a message holds more than text, such as an image")
    if strange := [message["role"] for message in messages if message["role"] not in _ROLES]:
        raise Invalid(f"a message has the role {shorten(strange[0], 40)!r}. Use system, user, assistant or tool.")
    return [
        text_message(message["role"], clean(message["content"]))
        | {key: message[key] for key in _TOOL_KEYS if key in message}
        for message in messages
    ]


def as_choices(value: Any) -> list[tuple[str | None, str]] | None:
    """Each with its own label, if it has one."""
    match unfolded(value):
        case {"text": list(texts), "label": list(labels)}:  # ARC's form
            return list(zip(map(as_text, labels), map(as_text, texts), strict=False))
        case {"text": list(texts)} | {"choices": list(texts)}:
            return as_choices(texts)
        case dict(labelled):
            return [(label, as_text(text)) for label, text in labelled.items()]
        case list(texts):
            return [_as_choice(item) for item in texts]
    return None


def _as_choice(item: Any) -> tuple[str | None, str]:
    if not isinstance(item, dict):
        return None, as_text(item)
    label = next((item[name] for name in ("label", "key", "letter", "id") if name in item), None)
    text = next((item[name] for name in ("text", "value", "content", "option", "choice") if name in item), None)
    if text is None:
        raise Invalid(f"the choice {shorten(as_text(item), 60)} has no `text`")
    # A label that is true or false tells the answer, and must not be shown.
    return label if isinstance(label, str) else None, as_text(text)


def as_answer(value: Any) -> Any:
    """A text, several of which any is right, or an object. Like a reply, it loses its reasoning."""
    match value:
        case {"text": list(texts)}:  # SQuAD's form
            return as_answer(texts)
        case {"value": str(text), "aliases": list(others)}:  # TriviaQA's
            return as_answer([text, *others])
        case dict():
            return value
        case [{"text": _, "answer_start": _}, *_] if all(isinstance(item, dict) for item in value):  # SQuAD's own
            return as_answer([as_text(item.get("text")) for item in value])
        case [{"role": _} | {"from": _, "value": _}, *_]:
            return as_answer((as_conversation(value) or [{}])[-1].get("content"))
        case list() if all(isinstance(item, str) for item in value):
            found = list(dict.fromkeys(filter(None, map(as_answer, value))))
            return found[0] if len(found) == 1 else found or None
    return split_reasoning(as_text(value))[1] or None  # any other list is itself the answer
