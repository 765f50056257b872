"""Tools for a chat template that supports none: the system message lists them, and calls are written as in Python."""

import ast
import json
import keyword
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

from evomesh.chat.messages import Call, JsonObject
from evomesh.core.messages import SYSTEM_ROLES, Message, Tool, text_message

_INTRODUCTION = 'To use a tool, reply with a call such as name(argument="value"). The tools are:'
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_MAX_CLOSING_BRACKETS = 20  # that are tried as the end of one call
_STRING = r"|".join([r'"""(?:\\.|[^\\])*?"""', r'"(?:\\.|[^"\\\n])*"', r"'(?:\\.|[^'\\\n])*'"])
_STRING_OR_CLOSING_BRACKET = re.compile(rf"{_STRING}|\)", re.DOTALL)
_STRING_OR_KEY = re.compile(rf"{_STRING}|(?<![\w.$@-])(?P<key>[\w.$@-]+)(?=\s*=)", re.DOTALL)
_TRAILING_CODE_FENCE = re.compile(r"```\w*\s*\Z")


def without_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The same conversation in system, user and assistant messages of plain text."""
    conversation: list[Message] = []
    for message in map(_as_plain_message, messages):
        if conversation and conversation[-1]["role"] == message["role"] == "user":
            previous = conversation.pop()  # many templates insist that roles alternate
            message["content"] = f"{previous['content']}\n\n{message['content']}"
        conversation.append(message)
    if not tools:
        return conversation

    signatures = [_signature(tool["function"]) for tool in tools]
    system_prompt = "\n".join([_INTRODUCTION, *signatures])
    if conversation[0]["role"] in SYSTEM_ROLES:
        instructions = conversation.pop(0)["content"]
        if instructions:
            system_prompt = f"{instructions}\n\n{system_prompt}"
    return [text_message("system", system_prompt), *conversation]


def read_calls(text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
    """The text before the first call, and the calls. A call begins a line, and names one of the tools."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    any_name = "|".join(map(re.escape, functions))
    call_start = re.compile(rf"^[ \t`]*({any_name})\(", re.MULTILINE)

    calls: list[Call] = []
    first_call_at = len(text)
    position = 0
    while match := call_start.search(text, position):
        name = match[1]
        parameter_names = list(functions[name].get("parameters", {}).get("properties", {}))
        position = match.end()
        for end in _possible_call_ends(text, match.end()):
            arguments = parse_arguments(text[match.end() : end], parameter_names)
            if arguments is not None:
                calls.append({"name": name, "arguments": arguments})
                first_call_at = min(first_call_at, match.start())
                position = end
                break
    if not calls:
        return text, []
    return _TRAILING_CODE_FENCE.sub("", text[:first_call_at]).strip(), calls


def _as_plain_message(message: Message) -> Message:
    lines = [message["content"]] if message.get("content") else []
    lines += [format_call(call["function"]) for call in message.get("tool_calls") or ()]
    plain = {key: value for key, value in message.items() if key in ("role", "reasoning_content")}
    plain["content"] = "\n".join(lines)
    if plain["role"] == "tool":
        plain["role"] = "user"
    return plain


def _possible_call_ends(text: str, start: int) -> list[int]:
    """The positions after the next closing brackets that are outside strings."""
    ends = [match.end() for match in _STRING_OR_CLOSING_BRACKET.finditer(text, start) if match[0] == ")"]
    return ends[:_MAX_CLOSING_BRACKETS]


def parse_arguments(source: str, parameter_names: list[str]) -> JsonObject | None:
    """`source` is a call after its opening bracket. None unless it is whole, and all its arguments are JSON values."""
    source, keys_by_alias = _with_key_aliases(source, parameter_names)
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes that Python doesn't know
            call = ast.parse(f"f({source}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            return None
        if len(call.args) > len(parameter_names):
            return None
        arguments = dict(zip(parameter_names, map(_literal, call.args), strict=False))
        for argument in call.keywords:
            if argument.arg:
                arguments[keys_by_alias.get(argument.arg, argument.arg)] = _literal(argument.value)
            else:  # written as **{...}
                arguments.update(_literal(argument.value))
        as_json: JsonObject = json.loads(json.dumps(arguments, allow_nan=False))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return as_json


def _with_key_aliases(source: str, parameter_names: list[str]) -> tuple[str, dict[str, str]]:
    """Replace the tool's parameters that Python can't read as keyword arguments, such as `from` and `max-age`."""
    aliases = {
        name: f"_parameter_{index}" for index, name in enumerate(parameter_names) if not _is_keyword_argument(name)
    }
    source = _STRING_OR_KEY.sub(lambda match: aliases.get(match["key"], match[0]), source)
    return source, {alias: name for name, alias in aliases.items()}


class _JsonConstants(ast.NodeTransformer):
    """Accepts JSON's `true`, `false` and `null` in Python code."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonConstants().visit(node))


def format_call(call: Call) -> str:
    arguments = call.get("arguments") or {}
    if not isinstance(arguments, dict):
        return f"{call['name']}({arguments})"
    parts = []
    for name, value in arguments.items():
        if _is_keyword_argument(name):
            parts.append(f"{name}={_json(value)}")
        else:
            parts.append(f"**{_json({name: value})}")
    return f"{call['name']}({', '.join(parts)})"


def _is_keyword_argument(name: str) -> bool:
    """Whether Python reads `name=` back as this name. It normalizes identifiers, which changes the micro sign."""
    return name.isidentifier() and not keyword.iskeyword(name) and unicodedata.is_normalized("NFKC", name)


def _signature(function: JsonObject) -> str:
    schema = function.get("parameters") or {}
    parameters = []
    for name, field in schema.get("properties", {}).items():
        has_only_a_type = isinstance(field, dict) and field.keys() == {"type"}
        annotation = field["type"] if has_only_a_type else _json(field)
        optional = "" if name in schema.get("required", ()) else " (optional)"
        parameters.append(f"{name}: {annotation}{optional}")
    description = function.get("description") or ""
    definitions = f" Types: {_json(schema['$defs'])}" if "$defs" in schema else ""
    return f"{function['name']}({', '.join(parameters)}): {description}{definitions}".rstrip(": ")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
