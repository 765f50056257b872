"""Messages in, token ids out, and back again, by the model's own chat template."""

import json
import logging
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from evomesh.environments.base import Message, Tool, calling, number_calls, said
from evomesh.errors import Invalid
from evomesh.text import storable
from evomesh.training import call_syntax
from evomesh.training.call_syntax import PROBE_TOOLS, Call, Parser
from evomesh.trajectories.plain_tools import read_calls, without_tools
from evomesh.trajectories.reasoning import left_open, opening_reasoning, split_reasoning

log = logging.getLogger(__name__)

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_MARK = "qq_mark"
_ASKED = [said("user", "Go.")]


class Chat:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], thinking: bool = False) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = frozenset(stop_ids)
        self.thinking = thinking
        if not tokenizer.chat_template:
            tokenizer.chat_template = _PLAIN_TEMPLATE

    @property
    def knows_tools(self) -> bool:
        """Whether tools go through the template. If not, they go as plain text."""
        return self._parser is not None

    @cached_property
    def reasons(self) -> bool:
        """Whether the model is to be expected to reason before it replies."""
        return self.thinking or left_open(self._render(_ASKED, (), prompt=True)) is not None

    def encode(self, messages: list[Message], tools: Sequence[Tool] = (), *, thinking: bool | None = None) -> list[int]:
        """Render the whole conversation, as someone who calls `generate()` would."""
        return self._tokens(self._render(*self._dressed(messages, tools), prompt=True, thinking=thinking))

    def watch_for(self, stops: Sequence[str]) -> Callable[[list[int]], bool]:
        """Tells whether the last of some tokens has completed one of the strings."""
        reach = (
            max(len(stop.encode()) for stop in stops) + 4
        )  # a token is at least a byte, and the first may lose its space
        return lambda sampled: _first_stop(self.tokenizer.decode(sampled[-reach:]), stops) is not None

    def encode_reply(self, messages: list[Message], reply: Message, tools: Sequence[Tool] = ()) -> list[int]:
        """The tokens that the model would have to sample to give this reply, up to the one that ends its turn."""
        (*messages, reply), tools = self._dressed([*messages, reply], tools)
        tokens = self._tokens(self._written(messages, reply, tools) or reply["content"] or "")
        ends = [index for index, token in enumerate(tokens) if token in self.stop_ids]
        return tokens[: ends[0] + 1] if ends else [*tokens, self.tokenizer.eos_token_id]

    def read(self, sampled: list[int], tools: Sequence[Tool] = (), stops: Sequence[str] = ()) -> Message:
        """The reply that these tokens spell, with its reasoning and its calls apart from its text."""
        written = sampled[:-1] if sampled and sampled[-1] in self.stop_ids else sampled
        # Special tokens may be what marks reasoning and calls.
        text = self.tokenizer.decode(written)
        opening, text = opening_reasoning(text[: _first_stop(text, stops)])
        calls: list[Call] = []
        if tools:  # before the rest of the reasoning goes, whose marks may stand inside an argument
            ending = self.tokenizer.decode(sampled[len(written) :]) if self._parser else ""
            before, calls = (self._parser or read_calls)(text + ending, tools)
            text = before if calls else text
        later, text = split_reasoning(text)
        reasoning = opening if later is None else "\n\n".join(filter(None, (opening, later)))
        text = self._special.sub("", text)
        reply = calling(calls, text) if calls else said("assistant", text)
        if reasoning is not None:
            reply["reasoning_content"] = self._special.sub("", reasoning)
        stored: Message = storable(reply)
        return stored

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)")

    @cached_property
    def _parser(self) -> Parser | None:
        parser = None
        with suppress(Exception):  # a template may raise anything
            result = said("tool", _MARK) | {"tool_call_id": "call00000", "name": "qq_first"}
            played = [*_ASKED, _calling([{"name": "qq_first", "arguments": {}}]), result]
            shown = self._render(played, PROBE_TOOLS, prompt=True)
            if _MARK in shown and "qq_hard" in shown:  # it shows results, and tools that were not called
                own = getattr(self.tokenizer, "response_template", None)
                fits = own and call_syntax.passes(self._by_tokenizer, self._write_probe)
                parser = self._by_tokenizer if fits else call_syntax.learn(self._write_probe)
        if parser is None:
            log.info("The model's chat template has no tool calls that can be read back, so tools go as plain text.")
        return parser

    def _write_probe(self, calls: list[Call]) -> str:
        return split_reasoning(self._written(_ASKED, _calling(calls), PROBE_TOOLS) or "")[1]

    def _by_tokenizer(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        with suppress(ValueError, TypeError, KeyError):  # a call that the model got wrong
            reply = self.tokenizer.parse_response(text, prefix="", tools=list(tools))
            functions = [call["function"] for call in reply.get("tool_calls") or ()]
            calls = [{"name": str(one["name"]), "arguments": dict(one.get("arguments") or {})} for one in functions]
            return reply.get("content") or "", calls
        return text, []

    def _dressed(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Message], Sequence[Tool]]:
        uses_tools = tools or any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
        messages = [_with_parsed_calls(message) for message in messages]
        return (without_tools(messages, tools), ()) if uses_tools and not self.knows_tools else (messages, tools)

    def _written(self, messages: list[Message], reply: Message, tools: Sequence[Tool]) -> str | None:
        """A reply as the template writes it. Its prompt may open a reply otherwise than its history does."""
        whole = self._render([*messages, reply], tools, prompt=False)
        head = self._render(messages, tools, prompt=True)
        if not whole.startswith(head):
            head = self._render([*messages, said("assistant", _MARK)], tools, prompt=False).rpartition(_MARK)[0]
        return whole.removeprefix(head) if head and whole.startswith(head) else None

    def _tokens(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def _render(
        self, messages: list[Message], tools: Sequence[Tool], *, prompt: bool, thinking: bool | None = None
    ) -> str:
        thinking = self.thinking if thinking is None else thinking
        options = {"tools": list(tools) or None, "add_generation_prompt": prompt, "enable_thinking": thinking}
        render = partial(self.tokenizer.apply_chat_template, tokenize=False, **options)
        first, *rest = messages
        try:
            text = render(messages)
        except TemplateError:
            if first["role"] != "system" or not rest:
                raise
            # Some templates refuse a system message.
            text = render([rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]])
        if not text:
            raise Invalid("The model's chat template rendered nothing.")
        return str(text)


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)


def _calling(calls: list[Call]) -> Message:
    return number_calls(calling(calls), [])


def _with_parsed_calls(message: Message) -> Message:
    """Templates print a null content as `None`, and encode arguments that are JSON text a second time."""
    calls = [call | {"function": _with_arguments(call["function"])} for call in message.get("tool_calls") or []]
    return message | {"content": message.get("content") or ""} | ({"tool_calls": calls} if calls else {})


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": json.loads(function["arguments"])}
    except (TypeError, ValueError):  # an object already, or text that the model got wrong
        return function
