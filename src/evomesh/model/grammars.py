"""Writing a grammar, in llguidance's Lark, for the replies that a request allows.

The chat template writes some probe replies, and the probes' values are then replaced by rules. So the model is held to
its own way of reasoning and of calling a tool. The grammar captures the reasoning, the JSON and the call.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from evomesh.chat.json_schemas import for_sampling, schemas_of_properties
from evomesh.chat.messages import Call, JsonObject
from evomesh.core.messages import Message, Tool, number_calls, text_message, tool_call_message

_REASONING = "qq_reasoning"
_TEXT = "qq_text"
_NAME = "qq_first"
_KEYS = ("qq_key", "qq_later")
_VALUES = ("70001", "70002")  # numbers, around which no syntax puts quotes
_ARGUMENTS = dict(zip(_KEYS, map(int, _VALUES), strict=True))
_ARGUMENTS_AS_JSON = re.compile(r'\{\s*"qq_key":\s*70001,\s*"qq_later":\s*70002\s*\}')
_ARGUMENTS_ONE_BY_ONE = re.compile(r"(.*)qq_key(.*)70001(.*)qq_later\2(?:70002)(.*)", re.DOTALL)
_JSON_PIECES = re.compile(r'"[^"]*"|[:,] ?|[^":,]+|"')
_ANY_TEXT = "/(?s:.*)/"
# As `json.dumps` writes it. With free white space, a model can go on writing nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class _Rule:
    name: str


_Sequence = list[str | _Rule]  # a string is literal text


@dataclass
class Grammar:
    """`write_reply` gives a reply's text, up to and with the token that ends the turn."""

    write_reply: Callable[[Message], str]
    special_tokens: Mapping[str, int]
    reasons: bool
    _rules: list[str] = field(default_factory=list)
    _named: dict[str, _Rule] = field(default_factory=dict)  # by their definitions
    _replies: list[str] = field(default_factory=list)
    _tools: dict[str, str] = field(default_factory=dict)  # a tool's name, by its capture
    _arguments: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # by capture: the tool's, and the key

    @property
    def source(self) -> str:
        return "\n".join([f"start: {' | '.join(self._replies)}", *self._rules])

    def allow_json(self, schema: JsonObject) -> None:
        content = self._json(for_sampling(schema), "content")
        for text in self._probe(text_message("assistant", _TEXT)):
            before, _, after = text.partition(_TEXT)
            self._replies.append(self._lark([before, content, after]))

    def allow_call(self, tool: Tool) -> None:
        name = tool["function"]["name"]
        parameters = tool["function"].get("parameters") or {"properties": {}}
        schema = for_sampling({"type": "object"} | parameters)
        capture = f"call_{len(self._tools)}"
        self._tools[capture] = name

        forms = self._calls_in_own_syntax(capture, schema)
        if not forms:
            arguments = self._argument(capture, None, schema)
            for text in self._probe(text_message("assistant", _TEXT)):
                before, _, after = text.partition(_TEXT)
                forms.append([f'{before}{{"name": {json.dumps(name)}, "arguments": ', arguments, "}" + after])
        self._rules.append(f"{capture}[capture]: {' | '.join(map(self._lark, forms))}")
        self._replies.append(capture)

    def read(self, captures: Mapping[str, str]) -> Message:
        """The reply, from what a whole match has captured."""
        called = next((capture for capture in self._tools if capture in captures), None)
        if called:
            message = tool_call_message([self._read_call(called, captures)])
        else:
            message = text_message("assistant", captures["content"])
        if "reasoning" in captures:
            message["reasoning_content"] = captures["reasoning"].strip()
        return message

    def _read_call(self, called: str, captures: Mapping[str, str]) -> Call:
        arguments: JsonObject = {}
        for capture, (call, key) in self._arguments.items():
            if call == called and capture in captures:
                value = json.loads(captures[capture])
                arguments |= value if key is None else {key: value}
        return {"name": self._tools[called], "arguments": arguments}

    def _calls_in_own_syntax(self, capture: str, schema: JsonObject) -> list[_Sequence]:
        """Each value is JSON, whatever the syntax around it. There are none if the syntax can't hold the schema."""
        name = self._tools[capture]
        probes = self._probe(_calling(_ARGUMENTS))
        as_json = [_ARGUMENTS_AS_JSON.split(text) for text in probes]
        if all(len(parts) == 2 for parts in as_json):
            arguments = self._argument(capture, None, schema)
            return [[before.replace(_NAME, name), arguments, after] for before, after in as_json]

        properties = schemas_of_properties(schema)
        matches = [match for match in map(_ARGUMENTS_ONE_BY_ONE.fullmatch, probes) if match]
        if properties is None or len(matches) < len(probes):
            return []
        required = schema.get("required", ())
        values = {key: self._argument(capture, key, value) for key, value in properties.items()}
        forms: list[_Sequence] = []
        if not required:
            forms += [[text.replace(_NAME, name)] for text in self._probe(_calling({}))]
        for match in matches:
            opening, before_value, between, closing = (part.replace(_NAME, name) for part in match.groups())
            endings: list[_Sequence] = [[closing]]  # the ways to go on after the argument at hand
            starts: list[_Sequence] = []  # the ways to begin, with it or with a later one
            for key in reversed(properties):
                rest = self._rule("rest", " | ".join(map(self._lark, endings)))
                start: _Sequence = [opening + key + before_value, values[key], rest]
                ending: _Sequence = [between + key + before_value, values[key], rest]
                starts = [start] if key in required else [start, *starts]
                endings = [ending] if key in required else [ending, [rest]]
            forms += starts
        return forms

    def _probe(self, reply: Message) -> list[str]:
        """The reply's text, and its text after reasoning if the model may reason."""
        replies = [reply, reply | {"reasoning_content": _REASONING}] if self.reasons else [reply]
        return [self.write_reply(each) for each in replies]

    def _argument(self, call: str, key: str | None, schema: JsonObject) -> _Rule:
        """A key of None stands for the object of all arguments."""
        capture = f"argument_{len(self._arguments)}"
        self._arguments[capture] = (call, key)
        return self._json(schema, capture)

    def _json(self, schema: JsonObject, capture: str) -> _Rule:
        self._rules.append(f"{capture}[capture]: %json {json.dumps(schema | {'x-guidance': _JSON_LAYOUT})}")
        return _Rule(capture)

    def _rule(self, kind: str, body: str, attributes: str = "") -> _Rule:
        """Equal rules are one. Of two lazy lexemes that match, the lexer would take only the first."""
        definition = f"{attributes}: {body}"
        if definition not in self._named:
            self._named[definition] = _Rule(f"{kind}_{len(self._named)}")
            self._rules.append(self._named[definition].name + definition)
        return self._named[definition]

    def _lark(self, sequence: _Sequence) -> str:
        return " ".join(part.name if isinstance(part, _Rule) else self._with_reasoning(part) for part in sequence)

    def _with_reasoning(self, text: str) -> str:
        before, placeholder, after = text.partition(_REASONING)
        if not placeholder:
            return self._literal(text)
        after = after.lstrip()
        if after.startswith(tuple(self.special_tokens)):
            reasoning = self._rule("reasoning", _ANY_TEXT, '[capture="reasoning"]')
        else:
            closer = re.split(r"(?<=[>\]])", after, maxsplit=1)[0]
            after = after.removeprefix(closer)
            reasoning = self._rule("reasoning", _ANY_TEXT, f'[capture="reasoning", suffix={json.dumps(closer)}]')
        return f"{self._literal(before)} {reasoning.name} {self._literal(after)}"

    def _literal(self, text: str) -> str:
        specials = sorted((token for token in self.special_tokens if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, specials))})", text) if specials else [text]
        symbols = []
        for piece in filter(None, pieces):
            if piece in self.special_tokens:
                symbols.append(f"<[{self.special_tokens[piece]}]>")
            else:
                symbols += [json.dumps(lexeme, ensure_ascii=False) for lexeme in _lexemes(piece)]
        return " ".join(symbols)


def _lexemes(text: str) -> list[str]:
    """The lexer takes the longest match. So a call in bare JSON is cut as a JSON reply is, or it would always win."""
    before, bracket, rest = text.partition("{")
    pieces = [before, bracket, *_JSON_PIECES.findall(rest)] if bracket and not before.strip() else [text]
    return list(filter(None, pieces))


def _calling(arguments: JsonObject) -> Message:
    return number_calls(tool_call_message([{"name": _NAME, "arguments": arguments}]), [])
