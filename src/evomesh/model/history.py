"""Rewriting a conversation for a chat template that would refuse, drop or misplace a part of it.

Probe conversations show what the template does. One that writes a conversation faithfully gets it unchanged.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise, takewhile

from evomesh.core.messages import Message, number_calls, text_message, tool_call_message

_TEXT = "qq_text"
_RESULT = "qq_result"
_USER = text_message("user", "Go.")
_REPLY = text_message("assistant", "Done.")


class HistoryAdapter:
    def __init__(self, render: Callable[[list[Message]], str]) -> None:
        self._render = render

    def adapt(self, messages: list[Message]) -> list[Message]:
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        if has_later_system and not self._knows_later_system:
            messages = without_later_system(messages)
        has_several_calls = any(len(message.get("tool_calls") or ()) > 1 for message in messages)
        if has_several_calls and not self._keeps_several_calls:
            messages = _one_call_a_message(messages)
        placed = [part for message in messages for part in self._with_text_before_calls(message)]
        return [self._with_text_in_reasoning(message) for message in placed]

    def _with_text_before_calls(self, message: Message) -> list[Message]:
        """Gemma 4's templates put a reply's text after its calls' results, and then open no turn for the model."""
        if not (message.get("tool_calls") and message.get("content") and self._puts_text_after_results):
            return [message]
        if self._joins_replies:
            return _text_then_calls(message)
        return [message | {"content": ""}]

    def _with_text_in_reasoning(self, message: Message) -> Message:
        """gpt-oss's template writes the text before a call as reasoning, and refuses a call that has both."""
        has_both = message.get("tool_calls") and message.get("content") and message.get("reasoning_content")
        if not has_both or self._takes_text_with_reasoning:
            return message
        return message | {"reasoning_content": f"{message['reasoning_content']}\n\n{message['content']}", "content": ""}

    @cached_property
    def _knows_later_system(self) -> bool:
        system = text_message("system", _TEXT)
        after_reply = self._probe([_USER, _REPLY, system, _USER])
        after_user = self._probe([_USER, system, _REPLY, _USER])
        return _TEXT in after_reply or _TEXT in after_user

    @cached_property
    def _keeps_several_calls(self) -> bool:
        return _TEXT in self._probe([_USER, _calling("qq_first", _TEXT)])

    @cached_property
    def _puts_text_after_results(self) -> bool:
        text = self._probe([_USER, _calling("qq_first") | {"content": _TEXT}, _result()])
        return _TEXT in text.partition(_RESULT)[2]

    @cached_property
    def _joins_replies(self) -> bool:
        """Whether two replies in a row are written as one turn."""
        call = _calling("qq_first")
        with_text = self._probe([_USER, *_text_then_calls(call | {"content": _TEXT}), _result()])
        return with_text.replace(_TEXT, "") == self._probe([_USER, call, _result()])

    @cached_property
    def _takes_text_with_reasoning(self) -> bool:
        return bool(self._probe([_USER, _calling("qq_first") | {"content": _TEXT, "reasoning_content": "So."}]))

    def _probe(self, messages: list[Message]) -> str:
        try:
            return self._render(messages)
        except Exception:  # noqa: BLE001 (a template may raise anything)
            return ""


def without_later_system(messages: list[Message]) -> list[Message]:
    """The leading system messages become one. A later one becomes the user's, so that the text before it stays."""
    conversation = [messages[0]]
    for previous, message in pairwise(messages):
        last = conversation[-1]
        is_system = message["role"] == "system"
        if is_system:
            joins_last = last["role"] in ("system", "user")  # many templates insist that roles alternate
        else:
            joins_last = previous["role"] == "system" and message["role"] == last["role"] == "user"
        if joins_last:
            conversation[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
        elif is_system:
            conversation.append(text_message("user", message["content"]))
        else:
            conversation.append(message)
    return conversation


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call of a reply gets its own message, followed by its result. Calls that lack a result stay together."""
    conversation = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        calls = message.get("tool_calls") or []
        results = list(takewhile(lambda later: later["role"] == "tool", messages[index : index + len(calls)]))
        if len(calls) < 2 or len(results) < len(calls):
            conversation.append(message)
            continue
        index += len(results)
        order = {call.get("id"): position for position, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), 0))
        for call, result in zip(calls, results, strict=True):
            conversation += [message | {"tool_calls": [call]}, result]
            message = text_message("assistant", "")  # text and reasoning go with the first call
    return conversation


def _text_then_calls(message: Message) -> list[Message]:
    text = {key: value for key, value in message.items() if key != "tool_calls"}
    return [text, text_message("assistant", "") | {"tool_calls": message["tool_calls"]}]


def _calling(*names: str) -> Message:
    return number_calls(tool_call_message([{"name": name, "arguments": {}} for name in names]), [])


def _result() -> Message:
    return text_message("tool", _RESULT) | {"tool_call_id": "call00000", "name": "qq_first"}
