"""How a model writes tool calls, learnt from how its chat template writes some known ones.

A template writes arguments either as one JSON object or as tagged pairs. What stands around them is the syntax.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from evomesh.core.messages import Tool, function_tool

Call = dict[str, Any]  # `name` and `arguments`
Parser = Callable[[str, Sequence[Tool]], tuple[str, list[Call]]]  # gives the text before the calls, and the calls
Writer = Callable[[list[Call]], str]  # gives a reply with these calls, as the template writes it

_FIRST: Call = {"name": "qq_first", "arguments": {"qq_key": "qq_value", "qq_later": "qq_last"}}
_SECOND: Call = {"name": "qq_second", "arguments": {}}
_HARD: Call = {
    "name": "qq_hard",
    "arguments": {"count": 3, "digits": "7", "flag": True, "items": [1, "b"], "text": 'a "b" {c}\né'},
}
_KINDS = {str: "string", int: "integer", bool: "boolean", list: "array"}
_ID = re.compile(r"call0000\d")

PROBE_TOOLS = [
    function_tool(
        call["name"],
        "A probe.",
        {
            "type": "object",
            "properties": {
                key: {"type": _KINDS[type(one)], "description": "Any."} for key, one in call["arguments"].items()
            },
        },
    )
    for call in (_FIRST, _SECOND, _HARD)
]


def choose_parser(own: Parser | None, write: Writer) -> Parser | None:
    """A tokenizer's `own` parser knows more of how its model writes, but passes over a tagged argument left open."""
    learnt = _learn(write)
    if learnt and learnt.tags:
        return learnt.parse
    if own and _passes(own, write):
        checked = _closed_calls_only(own, write)
        if _passes(checked, write):
            return checked
    return learnt.parse if learnt else None


def _passes(parse: Parser, write: Writer) -> bool:
    """Whether it reads back what the template writes."""
    with suppress(Exception):  # a template may raise anything
        return all(parse(write([call]), PROBE_TOOLS)[1] == [call] for call in (_FIRST, _SECOND, _HARD))
    return False


def _closed_calls_only(parse: Parser, write: Writer) -> Parser:
    """A tokenizer's parser also returns a call that was cut off, with the arguments up to there."""
    _, _, end = write([_FIRST]).partition("qq_last")
    closer = _first_tag(_common_end(end, write([_SECOND])).lstrip(">"))

    def parse_complete(text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        before, calls = parse(text, tools)
        complete = calls[: len(re.findall(_loose(closer), text))]
        return (before, complete) if complete else (text, [])

    return parse_complete


def _learn(write: Writer) -> "_Syntax | None":
    try:
        before, _, after = write([_FIRST]).partition(_FIRST["name"])
    except Exception:  # noqa: BLE001 (a template may raise anything)
        return None
    opener = before.strip()
    with suppress(Exception):  # some allow only one call
        between = write([_FIRST, _SECOND]).partition("qq_last")[2].partition(_SECOND["name"])
        if between[1] and (shared := _common_end(before, between[0]).strip()):
            opener = shared
    if whole := re.search(r'\{\s*"qq_key":\s*"qq_value",\s*"qq_later":\s*"qq_last"\s*\}', after):
        syntax = _Syntax(_loose(before), _loose(opener), _loose(after[: whole.start()]), None)
    elif pairs := re.match(r"(.*?)qq_key(.+?)qq_value(.+?)qq_later\2qq_last(.*)", after, re.DOTALL):
        syntax = _Syntax(_loose(before), _loose(opener), "", _Tags.around(*pairs.groups()))
    else:
        return None
    return syntax if opener and _passes(syntax.parse, write) else None


@dataclass(frozen=True)
class _Tags:
    """Arguments as tagged pairs."""

    pair: re.Pattern[str]
    key: re.Pattern[str]  # a pair up to its value
    closer: re.Pattern[str]  # of the call

    @classmethod
    def around(cls, lead: str, middle: str, gap: str, end: str) -> Self:
        """From what stands before the first key, before a value, between two pairs, and after the last value."""
        key_opens = _common_end(lead, gap)
        value_ends = _common_start(gap, end)
        key = rf"([\w.-]+){_newlines_optional(middle)}"
        pair = rf"{_loose(key_opens)}{key}(.*?)(?={_newlines_optional(value_ends)})"
        key_tag = key_opens[max(0, key_opens.rfind("<")) :]
        closer = _first_tag(end.removeprefix(value_ends))
        return cls(re.compile(pair, re.DOTALL), re.compile(re.escape(key_tag) + key), re.compile(_loose(closer)))

    def read(self, body: str) -> dict[str, str] | None:
        """The arguments, unless one of them or the call itself was left open."""
        pairs = list(self.pair.finditer(body))
        closer = self.closer.search(body, pairs[-1].end() if pairs else 0)
        if closer is None or len(self.key.findall(body, 0, closer.start())) > len(pairs):
            return None
        return {pair[1]: pair[2] for pair in pairs}


@dataclass(frozen=True)
class _Syntax:
    first: str  # a pattern for what stands before a reply's first call's name
    opener: str  # and before any call's name
    lead: str  # between the name and a JSON object
    tags: _Tags | None

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        if not (start := re.search(self.first, text)):
            return text, []
        heads, calls, at = re.compile(rf"{self.opener}([\w.-]+){self.lead}"), list[Call](), start.start()
        while head := heads.search(text, at):
            at = head.end()
            if self.tags:
                following = heads.search(text, at)
                pairs = self.tags.read(text[at : following.start() if following else len(text)])
                if pairs is not None:
                    typed = {key: _typed(tools, head[1], key, value) for key, value in pairs.items()}
                    calls.append({"name": head[1], "arguments": typed})
                continue
            with suppress(ValueError, RecursionError):
                arguments, at = json.JSONDecoder(strict=False).raw_decode(text, at)
                if isinstance(arguments, dict):
                    calls.append({"name": head[1], "arguments": arguments})
        return (text[: start.start()].strip(), calls) if calls else (text, [])


def _common_start(one: str, other: str) -> str:
    return "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def _common_end(one: str, other: str) -> str:
    return _common_start(one[::-1], other[::-1])[::-1]


def _first_tag(text: str) -> str:
    tag, end, _ = text.partition(">")
    return tag + end


def _newlines_optional(text: str) -> str:
    return r"\n?".join(map(re.escape, text.split("\n")))


def _loose(text: str) -> str:
    """A pattern for this text with any spacing, and with any call's id."""
    pieces = (r"\s*".join(map(re.escape, re.findall(r"\w+|\S", part))) for part in _ID.split(text))
    return r"\s*" + r"\w*".join(pieces) + r"\s*"


def _typed(tools: Sequence[Tool], name: str, key: str, text: str) -> Any:
    """A tagged value is text, and only the tool's schema tells 7 from "7"."""
    functions = (tool["function"] for tool in tools if tool["function"]["name"] == name)
    whole = next(functions, Tool()).get("parameters", {})
    schema = whole.get("properties", {}).get(key, {})
    options = (
        whole.get("$defs", {}).get(one.get("$ref", "").rpartition("/")[2], one)
        for one in (schema, *schema.get("anyOf", ()))
    )
    kinds = str([one.get("type") for one in options])
    if "string" not in kinds or ("null" in kinds and text in ("None", "null")):
        with suppress(ValueError, RecursionError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
