"""How a model writes tool calls, learnt by having its chat template write some known calls.

A template writes arguments as one JSON object, as an object with bare keys and quotes of its own, as tagged pairs, or
as in Python. The text around them is the syntax.
The names and values in the probe calls begin with `qq_`, so that they can be found in what the template writes.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from evomesh.chat.messages import Call, JsonObject, parse_if_json
from evomesh.core.messages import Tool, function_tool
from evomesh.model.python_calls import PythonCalls

Parser = Callable[[str, Sequence[Tool]], tuple[str, list[Call]]]  # returns the text before the calls, and the calls
Writer = Callable[[list[Call]], str]  # returns a reply with these calls, as the template writes it

_FIRST: Call = {"name": "qq_first", "arguments": {"qq_key": "qq_value", "qq_later": "qq_last"}}
_SECOND: Call = {"name": "qq_second", "arguments": {}}
_HARD: Call = {
    "name": "qq_hard",
    "arguments": {"count": 3, "digits": "7", "flag": True, "items": [1, "b"], "text": 'a "b" {c}\né\'s \\t'},
}
_PROBE_CALLS = (_FIRST, _SECOND, _HARD)
# The ways in which a template may write the first call's arguments.
_FIRST_AS_JSON = re.compile(r'\{\s*"qq_key":\s*"qq_value",\s*"qq_later":\s*"qq_last"\s*\}')
_FIRST_WITH_OWN_QUOTES = re.compile(r"\{qq_key:(.+?)qq_value\1,qq_later:\1qq_last\1\}")
_FIRST_AS_PYTHON = re.compile(r"""\(qq_key=(["'])qq_value\1,\s*qq_later=\1qq_last\1\)""")
_FIRST_AS_TAGS = re.compile(r"(.*?)qq_key(.+?)qq_value(.+?)qq_later\2qq_last(.*)", re.DOTALL)

_CALL_ID = re.compile(r"call0000\d")
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array"}
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}


def _probe_tool(call: Call) -> Tool:
    properties = {
        name: {"type": _JSON_TYPES[type(value)], "description": "Any."} for name, value in call["arguments"].items()
    }
    return function_tool(call["name"], "A probe.", {"type": "object", "properties": properties})


PROBE_TOOLS = [_probe_tool(call) for call in _PROBE_CALLS]


def choose_parser(tokenizer_parser: Parser | None, write: Writer) -> Parser | None:
    """A parser that reads back what the template writes, if there is one.

    A tokenizer's own parser knows more of how its model writes, so it is preferred for JSON. For the other syntaxes it
    overlooks an argument that was left open, or misreads some values and names.
    """
    python_calls = _learn_python_calls(write)
    if python_calls:
        return python_calls
    syntax = _learn_syntax(write)
    if syntax and (syntax.tags or syntax.quote):
        return syntax.parse
    if tokenizer_parser and _round_trips(tokenizer_parser, write):
        strict_parser = _closed_calls_only(tokenizer_parser, write)
        if _round_trips(strict_parser, write):
            return strict_parser
    return syntax.parse if syntax else None


def _round_trips(parse: Parser, write: Writer) -> bool:
    try:
        for call in _PROBE_CALLS:
            _, calls = parse(write([call]), PROBE_TOOLS)
            if calls != [call]:
                return False
    except Exception:  # noqa: BLE001 (a template may raise anything)
        return False
    return True


def _closed_calls_only(parse: Parser, write: Writer) -> Parser:
    """A tokenizer's parser also returns a call that was cut off, with the arguments up to there."""
    _, _, after_last_value = write([_FIRST]).partition("qq_last")
    call_end = _common_suffix(after_last_value, write([_SECOND]))
    closing_tag = _loose_pattern(_first_tag(call_end.lstrip(">")))

    def parse_closed(text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        before, calls = parse(text, tools)
        closed = calls[: len(re.findall(closing_tag, text))]
        return (before, closed) if closed else (text, [])

    return parse_closed


def _learn_python_calls(write: Writer) -> Parser | None:
    try:
        before_name, _, after_name = write([_FIRST]).partition(_FIRST["name"])
    except Exception:  # noqa: BLE001 (a template may raise anything)
        return None
    opening_tag = before_name.strip().removesuffix("[")
    if not opening_tag or not _FIRST_AS_PYTHON.match(after_name):
        return None
    parse = PythonCalls(opening_tag)
    return parse if _round_trips(parse, write) else None


def _learn_syntax(write: Writer) -> "_Syntax | None":
    try:
        before_name, _, after_name = write([_FIRST]).partition(_FIRST["name"])
    except Exception:  # noqa: BLE001 (a template may raise anything)
        return None
    opener = _opener_of_any_call(write, before_name)
    if not opener:
        return None

    as_json = _FIRST_AS_JSON.search(after_name)
    with_own_quotes = _FIRST_WITH_OWN_QUOTES.match(after_name)
    as_tags = _FIRST_AS_TAGS.match(after_name)
    if as_json:
        before_json = _loose_pattern(after_name[: as_json.start()])
        syntax = _Syntax(_loose_pattern(before_name), _loose_pattern(opener), before_json=before_json)
    elif with_own_quotes:
        syntax = _Syntax(_loose_pattern(before_name), _loose_pattern(opener), r"\s*", quote=with_own_quotes[1])
    elif as_tags:
        tags = _Tags.from_probe(*as_tags.groups())
        syntax = _Syntax(_loose_pattern(before_name), _loose_pattern(opener), tags=tags)
    else:
        return None
    return syntax if _round_trips(syntax.parse, write) else None


def _opener_of_any_call(write: Writer, before_first_name: str) -> str:
    """The text that precedes the name of a reply's first call and of its second alike."""
    with suppress(Exception):  # some templates allow only one call
        _, _, after_first_call = write([_FIRST, _SECOND]).partition("qq_last")
        before_second_name, second_name, _ = after_first_call.partition(_SECOND["name"])
        shared = _common_suffix(before_first_name, before_second_name).strip()
        if second_name and shared:
            return shared
    return before_first_name.strip()


@dataclass(frozen=True)
class _Tags:
    """The syntax of arguments that are written as tagged pairs."""

    pair: re.Pattern[str]
    key: re.Pattern[str]  # a pair up to its value
    call_end: re.Pattern[str]

    @classmethod
    def from_probe(cls, before_pairs: str, before_value: str, between_pairs: str, after_pairs: str) -> Self:
        key_opener = _common_suffix(before_pairs, between_pairs)
        key_tag = key_opener[max(0, key_opener.rfind("<")) :]
        value_closer = _common_prefix(between_pairs, after_pairs)
        closing_tag = _first_tag(after_pairs.removeprefix(value_closer))

        key = rf"([\w.-]+){_newlines_optional(before_value)}"
        # A value may hold its own closing tag, so it ends only where a key or the end of the call follows.
        next_key = _loose_pattern(between_pairs.removeprefix(value_closer))
        value = rf"(.*?)(?={_newlines_optional(value_closer)}(?:{next_key}|{_loose_pattern(closing_tag)}))"
        return cls(
            pair=re.compile(_loose_pattern(key_opener) + key + value, re.DOTALL),
            key=re.compile(re.escape(key_tag) + key),
            call_end=re.compile(_loose_pattern(closing_tag)),
        )

    def read(self, body: str) -> dict[str, str] | None:
        """The arguments as text. None if one of them, or the call itself, was left open."""
        pairs = list(self.pair.finditer(body))
        call_end = self.call_end.search(body, pairs[-1].end() if pairs else 0)
        if call_end is None:
            return None
        keys = self.key.findall(body, 0, call_end.start())
        if len(keys) > len(pairs):
            return None
        return {pair[1]: pair[2] for pair in pairs}


@dataclass(frozen=True)
class _Syntax:
    """Regular expressions for the text around a call's name and arguments."""

    before_first_name: str  # in a reply's first call
    before_name: str  # in any call
    before_json: str = ""  # between the name and a JSON object of arguments
    tags: _Tags | None = None  # in place of a JSON object
    quote: str = ""  # around the strings of an object with bare keys, in place of JSON

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        first_call = re.search(self.before_first_name, text)
        if not first_call:
            return text, []
        call_start = re.compile(rf"{self.before_name}([\w.-]+){self.before_json}")
        calls: list[Call] = []
        position = first_call.start()
        while match := call_start.search(text, position):
            name = match[1]
            position = match.end()
            if self.tags:
                next_call = call_start.search(text, position)
                end = next_call.start() if next_call else len(text)
                pairs = self.tags.read(text[position:end])
                arguments = None if pairs is None else _typed_arguments(pairs, name, tools)
            elif self.quote:
                arguments, position = _read_with_own_quotes(text, position, self.quote)
            else:
                arguments, position = _read_json(text, position)
            if arguments is not None:
                calls.append({"name": name, "arguments": arguments})
        if not calls:
            return text, []
        return text[: first_call.start()].strip(), calls


def _read_json(text: str, start: int) -> tuple[JsonObject | None, int]:
    """The JSON object that begins at `start`, if any, and the position to go on from."""
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start
    value = parse_if_json(value)  # a model may encode the object a second time, as OpenAI's API does
    return (value if isinstance(value, dict) else None), end


def _read_with_own_quotes(text: str, start: int, quote: str) -> tuple[JsonObject | None, int]:
    """As `_read_json`, for Gemma 4's objects: keys are bare, and nothing between two quotes is escaped."""
    mark = re.escape(quote)
    tokens = re.compile(
        rf"{mark}(?P<string>.*?){mark}"
        r'|"(?:\\.|[^"\\])*"'  # the model sometimes falls back to JSON's strings
        r'|(?P<word>[^\s{}\[\],:"<][^{}\[\],:"<]*)(?P<colon>:)?'
        r"|\S",
        re.DOTALL,
    )
    as_json = []
    depth = 0
    for token in tokens.finditer(text, start):
        if token["string"] is not None:
            as_json.append(json.dumps(token["string"]))
        elif token["colon"]:
            as_json.append(json.dumps(token["word"].strip()) + ":")
        else:
            as_json.append(_PYTHON_TO_JSON.get(token[0].strip(), token[0]))
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            arguments, _ = _read_json("".join(as_json), 0)
            return arguments, start if arguments is None else token.end()
    return None, len(text)


def _typed_arguments(pairs: dict[str, str], tool_name: str, tools: Sequence[Tool]) -> JsonObject:
    """Tagged values are text, and only the tool's schema tells 7 from "7"."""
    schemas = (tool["function"].get("parameters", {}) for tool in tools if tool["function"]["name"] == tool_name)
    schema: JsonObject = next(schemas, {})
    arguments: JsonObject = dict(pairs)
    for key, text in pairs.items():
        types = str(_allowed_types(schema, key))  # as text, since a schema's type may itself be a list
        is_null = "null" in types and text in ("None", "null")
        if is_null or "string" not in types:
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads(_PYTHON_TO_JSON.get(text, text))
    return arguments


def _allowed_types(schema: JsonObject, key: str) -> list[object]:
    field = schema.get("properties", {}).get(key, {})
    types = []
    for option in (field, *field.get("anyOf", ()), *field.get("oneOf", ())):
        _, _, definition_name = option.get("$ref", "").rpartition("/")
        resolved = schema.get("$defs", {}).get(definition_name, option)
        types.append(resolved.get("type"))
        if any(isinstance(value, str) for value in (*resolved.get("enum", ()), resolved.get("const"))):
            types.append("string")
    return types


def _common_prefix(first: str, second: str) -> str:
    while not second.startswith(first):
        first = first[:-1]
    return first


def _common_suffix(first: str, second: str) -> str:
    return _common_prefix(first[::-1], second[::-1])[::-1]


def _first_tag(text: str) -> str:
    tag, bracket, _ = text.partition(">")
    return tag + bracket


def _newlines_optional(text: str) -> str:
    return r"\n?".join(map(re.escape, text.split("\n")))


def _loose_pattern(text: str) -> str:
    """A regular expression for this text with any spacing, and with any call's id."""
    pieces = []
    for between_ids in _CALL_ID.split(text):
        words_and_symbols = re.findall(r"\w+|\S", between_ids)
        pieces.append(r"\s*".join(map(re.escape, words_and_symbols)))
    return r"\s*" + r"\w*".join(pieces) + r"\s*"
