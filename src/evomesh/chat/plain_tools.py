"""Tools for a chat template that knows none: they are listed in the system message, and called as in Python."""

import ast
import json
import keyword
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from evomesh.core.messages import SYSTEM_ROLES, Message, Tool, text_message

_INTRODUCTION = 'To use a tool, reply with a call such as name(argument="value"). The tools are:'
_WORDS = {"true": True, "false": False, "null": None}
_MOST_ENDS = 20  # closing brackets that are tried as a call's end
_TEXT_OR_BRACKET = re.compile(
    r"|".join([r'"""(?:\\.|[^\\])*?"""', r'"(?:\\.|[^"\\\n])*"', r"'(?:\\.|[^'\\\n])*'", r"\)"]), re.DOTALL
)


def without_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The same conversation, in system, user and assistant messages of text alone."""
    plain: list[Message] = []
    for message in messages:
        calls = (_written(call["function"]) for call in message.get("tool_calls") or ())
        kept = {name: value for name, value in message.items() if name in ("role", "reasoning_content")}
        kept["content"] = "\n".join(filter(None, (message.get("content"), *calls)))
        kept["role"] = "user" if kept["role"] == "tool" else kept["role"]
        if plain and plain[-1]["role"] == kept["role"] == "user":  # many templates insist that roles alternate
            kept["content"] = f"{plain.pop()['content']}\n\n{kept['content']}"
        plain.append(kept)
    if not tools:
        return plain
    own = plain.pop(0)["content"] if plain[0]["role"] in SYSTEM_ROLES else None
    listed = "\n".join([_INTRODUCTION, *(_signature(tool["function"]) for tool in tools)])
    return [text_message("system", "\n\n".join(filter(None, (own, listed)))), *plain]


def read_calls(text: str, tools: Sequence[Tool]) -> tuple[str, list[dict[str, Any]]]:
    """The text before the first call, and the calls. Each begins a line, and names one of the tools."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    opening = re.compile(rf"^[ \t`]*({'|'.join(map(re.escape, functions))})\(", re.MULTILINE)
    calls, first, at = list[dict[str, Any]](), len(text), 0
    while found := opening.search(text, at):
        at, names = found.end(), list(functions[found[1]].get("parameters", {}).get("properties", {}))
        for end in [piece.end() for piece in _TEXT_OR_BRACKET.finditer(text, at) if piece[0] == ")"][:_MOST_ENDS]:
            if (arguments := _arguments(text[found.end() : end], names)) is not None:
                calls.append({"name": found[1], "arguments": arguments})
                first, at = min(first, found.start()), end
                break
    return (re.sub(r"```\w*\s*\Z", "", text[:first]).strip() if calls else text), calls


def _arguments(source: str, names: list[str]) -> dict[str, Any] | None:
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes that Python doesn't know
        call = ast.parse(f"f({source}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and len(call.args) <= len(names):
            arguments = dict(zip(names, map(_value, call.args), strict=False))
            for given in call.keywords:
                arguments |= {given.arg: _value(given.value)} if given.arg else _value(given.value)
            checked: dict[str, Any] = json.loads(json.dumps(arguments, allow_nan=False))
            return checked
    return None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def _value(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonWords().visit(node))


def _written(function: dict[str, Any]) -> str:
    if not isinstance(arguments := function.get("arguments") or {}, dict):
        return f"{function['name']}({arguments})"
    parts = (
        f"{name}={_json(value)}" if name.isidentifier() and not keyword.iskeyword(name) else f"**{_json({name: value})}"
        for name, value in arguments.items()
    )
    return f"{function['name']}({', '.join(parts)})"


def _signature(function: dict[str, Any]) -> str:
    schema, parts = function.get("parameters") or {}, []
    for name, field in schema.get("properties", {}).items():
        kind = field["type"] if isinstance(field, dict) and field.keys() == {"type"} else _json(field)
        parts.append(f"{name}: {kind}{'' if name in schema.get('required', ()) else ' (optional)'}")
    definitions = f" Types: {_json(schema['$defs'])}" if "$defs" in schema else ""
    return f"{function['name']}({', '.join(parts)}): {function.get('description') or ''}{definitions}".rstrip(": ")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
