"""Tool calls in Python's syntax between two tags, as LFM2 and Olmo 3 write them. Nothing in them is evaluated."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from evomesh.chat.messages import Call
from evomesh.chat.plain_tools import format_call, parse_arguments
from evomesh.core.messages import Message, Tool

_CALL_START = re.compile(r"[\s,\[]*([\w.-]+)\(")
_QUOTED = "|".join(rf"{quote}(?:\\.|[^\\])*?{quote}" for quote in ('"""', "'''", '"', "'"))
_STRING = re.compile(_QUOTED, re.DOTALL)
_STRING_OR_SYMBOL = re.compile(rf"""{_QUOTED}|[()"']""", re.DOTALL)
_ESCAPE_OR_LINE_BREAK = re.compile(r"\\.|[\n\r]", re.DOTALL)
_ESCAPED_LINE_BREAKS = {"\n": r"\n", "\r": r"\r"}

LFM2_TAGS = ("<|tool_call_start|>", "<|tool_call_end|>")


@dataclass(frozen=True)
class PythonCalls:
    opening_tag: str

    def __call__(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        """The text before the calls, and the whole calls. They may stand in a list, or each on its own line."""
        before, tag, rest = text.partition(self.opening_tag)
        calls: list[Call] = []
        while tag:
            found, end = _read_calls(rest, tools)
            calls += found
            _, tag, rest = rest[end:].partition(self.opening_tag)
        return (before.strip(), calls) if calls else (text, [])


# The first templates of LFM2 leave calls to a message's text, and some of LFM2.5 don't escape a string's quotes.
LFM2_CALLS_IN_TEXT = PythonCalls(LFM2_TAGS[0])


def with_lfm2_calls_in_text(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    opening_tag, closing_tag = LFM2_TAGS
    calls = ", ".join(format_call(call["function"]) for call in message["tool_calls"])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}{opening_tag}[{calls}]{closing_tag}"}


def _read_calls(text: str, tools: Sequence[Tool]) -> tuple[list[Call], int]:
    """The calls that the text begins with, and the position after them."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    calls: list[Call] = []
    position = 0
    while True:
        start = _CALL_START.match(text, position)
        if start is None:
            return calls, position
        end = _call_end(text, start.end())
        if end is None:
            return calls, len(text)
        name = start[1]
        source = _STRING.sub(_on_one_line, text[start.end() : end])
        arguments = parse_arguments(source, list(schemas.get(name, {}).get("properties", {})))
        if arguments is not None:
            calls.append({"name": name, "arguments": arguments})
        position = end


def _call_end(text: str, start: int) -> int | None:
    """The position after the bracket that closes a call. None if the call or one of its strings is left open."""
    depth = 1
    for match in _STRING_OR_SYMBOL.finditer(text, start):
        if match[0] in ('"', "'"):
            return None
        if match[0] == "(":
            depth += 1
        elif match[0] == ")":
            depth -= 1
        if depth == 0:
            return match.end()
    return None


def _on_one_line(string: re.Match[str]) -> str:
    """Models break lines inside any kind of quotes, which Python doesn't allow."""
    return _ESCAPE_OR_LINE_BREAK.sub(lambda match: _ESCAPED_LINE_BREAKS.get(match[0], match[0]), string[0])
