"""Messages in, token ids out, and back again, by the model's own chat template."""

import json
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from evomesh.chat.plain_tools import read_calls, without_tools
from evomesh.chat.reasoning import (
    ANY_MARK,
    HARMONY,
    MARKS,
    THINK,
    Marks,
    Separated,
    begins_with,
    find_blocks,
    leading_block,
    left_open,
    ranges_outside,
    separate,
    split_reasoning,
)
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message, Tool, number_calls, text_message, tool_call_message
from evomesh.core.text import storable
from evomesh.model import call_syntax
from evomesh.model.call_syntax import PROBE_TOOLS, Call, Parser
from evomesh.model.markers import Markers, unescape
from evomesh.model.thinking import Variables, find_switch, with_defaults, without_defaults

log = logging.getLogger(__name__)

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_MARK = "qq_mark"
_ASKED = [text_message("user", "Go.")]
_PROMPT_END = 40  # tokens that hold any opening mark, even at one byte each


@dataclass(frozen=True)
class Reply:
    message: Message
    unclosed: bool  # its reasoning never closed


class ChatRenderer:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], thinking: bool = False) -> None:
        """The tokenizer's template gets `thinking` as its default, so whoever saves it saves the trained prompt."""
        self.tokenizer = tokenizer
        self.stop_ids = frozenset(stop_ids)
        self.thinking = thinking

        template = without_defaults(tokenizer.chat_template or _PLAIN_TEMPLATE)
        tokenizer.chat_template = template
        self._source = "\n".join(template.values()) if isinstance(template, dict) else template
        self._markers = Markers(tokenizer, self._source)
        self._switch = find_switch(lambda variables: self._apply(_ASKED, (), True, variables))
        tokenizer.chat_template = with_defaults(template, self._switch[thinking])

    @property
    def knows_tools(self) -> bool:
        """Whether tools go through the template. If not, they go as plain text."""
        return self._parser is not None

    @property
    def can_reason(self) -> bool:
        """Whether its template knows of reasoning at all."""
        return self._own_marks is not None or "think" in self._source

    @cached_property
    def reasons(self) -> bool:
        """Whether the model is to be expected to reason before it replies."""
        if self.thinking or self._own_marks == HARMONY:  # gpt-oss opens its reasoning itself, and always does
            return True
        return left_open(self._render(_ASKED, (), prompt=True)) is not None

    def encode(self, messages: list[Message], tools: Sequence[Tool] = (), *, thinking: bool | None = None) -> list[int]:
        """Render the whole conversation, as someone who calls `generate()` would."""
        messages, tools = self._prepared(messages, tools)
        return self._markers.encode(self._render(messages, tools, prompt=True, thinking=thinking))

    def encode_reply(self, messages: list[Message], reply: Message, tools: Sequence[Tool] = ()) -> list[int]:
        """The tokens that the model would have to sample to give this reply, up to the one that ends its turn."""
        conversation, tools = self._prepared([*messages, self._to_imitate(reply)], tools)
        tokens = self._markers.encode(self._written(conversation[:-1], conversation[-1], tools))
        ends = [index for index, token in enumerate(tokens) if token in self.stop_ids]
        return tokens[: ends[0] + 1] if ends else [*tokens, self.tokenizer.eos_token_id]

    def watch_for(self, stops: Sequence[str], prompt: Sequence[int] = ()) -> Callable[[list[int]], bool]:
        """Tells whether the last of some tokens has completed one of the strings, outside reasoning."""
        # A token is at least a byte, and the first may lose its space.
        reach = max(len(stop.encode()) for stop in stops) + 4
        opened = self._opened_by(prompt)

        def halts(sampled: list[int]) -> bool:
            latest = self.tokenizer.decode(sampled[-reach:])
            if not any(stop in latest for stop in stops):
                return False
            return self._first_stop(self._decode(sampled), stops, opened) is not None

        return halts

    def read(self, sampled: list[int], tools: Sequence[Tool] = (), stops: Sequence[str] = ()) -> Message:
        """The message of `parse`, for tokens whose prompt is not at hand."""
        return self.parse(sampled, tools, stops).message

    def parse(
        self, sampled: list[int], tools: Sequence[Tool] = (), stops: Sequence[str] = (), prompt: Sequence[int] = ()
    ) -> Reply:
        """The reply that these tokens spell, with its reasoning and its calls apart from its text."""
        written = sampled[:-1] if sampled and sampled[-1] in self.stop_ids else sampled
        opened = self._opened_by(prompt)
        text = self._decode(written)  # with its special tokens, which may be what marks reasoning and calls
        text = text[: self._first_stop(text, stops, opened)]
        if tools:
            ending = self.tokenizer.decode(sampled[len(written) :]) if self._parser else ""
            parts, calls = self._separate_calls(text, ending, tools, opened)
        else:
            parts, calls = separate(text, opened), []

        content = self._markers.without_special(parts.text)
        message = tool_call_message(calls, content) if calls else text_message("assistant", content)
        if parts.reasoning is not None:
            message["reasoning_content"] = self._markers.without_special(parts.reasoning)
        return Reply(storable(unescape(message)), parts.unclosed)

    def _opened_by(self, prompt: Sequence[int]) -> Marks | None:
        return left_open(self._markers.decode(prompt[-_PROMPT_END:]))

    def _decode(self, sampled: list[int]) -> str:
        # A model may spell out the marks around its reasoning, as it saw them in a user's instructions.
        return self._with_live_reasoning(self._markers.decode(sampled))

    def _with_live_reasoning(self, escaped: str) -> str:
        """The marks around the reasoning that a reply begins with are marks, however they were written."""
        if begins_with(escaped):
            return escaped
        marks = begins_with(unescape(escaped))
        if marks is None:
            return escaped
        for mark in (marks.opens, marks.closes):
            escaped = escaped.replace(self._markers.escape(mark), mark, 1)
        return escaped

    def _first_stop(self, text: str, stops: Sequence[str], opened: Marks | None) -> int | None:
        if not stops or (self.reasons and text.isspace()):  # reasoning may be about to open
            return None
        spellings = {*stops, *self._markers.escape(stops)}
        for start, end in ranges_outside(find_blocks(text, opened), text):
            places = [text.find(stop, start, end) for stop in spellings]
            if max(places) >= 0:
                return min(place for place in places if place >= 0)
        return None

    def _separate_calls(
        self, text: str, ending: str, tools: Sequence[Tool], opened: Marks | None
    ) -> tuple[Separated, list[Call]]:
        """A call inside reasoning is no call, and a reasoning mark inside a call's argument is no mark."""
        parse = self._parser or read_calls
        leading = leading_block(text, opened)
        said_from = leading.end if leading else 0
        before, calls = parse(text[said_from:] + ending, tools)
        if calls:
            marks_from_first_call = len(ANY_MARK.findall(text, said_from)) - len(ANY_MARK.findall(before))
            marks_in_arguments = len(ANY_MARK.findall(json.dumps(calls)))
            parts = separate(text[:said_from] + before, opened)
            if marks_from_first_call == marks_in_arguments and not parts.unclosed:
                return parts, calls

        parts = separate(text, opened)
        before, calls = parse(parts.text + ending, tools)
        return (Separated(parts.reasoning, before, parts.unclosed) if calls else parts), calls

    @cached_property
    def _parser(self) -> Parser | None:
        parser = None
        with suppress(Exception):  # a template may raise anything
            result = text_message("tool", _MARK) | {"tool_call_id": "call00000", "name": "qq_first"}
            played = [*_ASKED, _calling([{"name": "qq_first", "arguments": {}}]), result]
            shown = self._render(played, PROBE_TOOLS, prompt=True)
            if _MARK in shown and "qq_hard" in shown:  # it shows results, and tools that were not called
                own = self._by_tokenizer if getattr(self.tokenizer, "response_template", None) else None
                parser = call_syntax.choose_parser(own, self._write_probe)
        if parser is None:
            log.info("The model's chat template has no tool calls that can be read back, so tools go as plain text.")
        return parser

    def _write_probe(self, calls: list[Call]) -> str:
        return separate(self._written(_ASKED, _calling(calls), PROBE_TOOLS)).text

    def _by_tokenizer(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        with suppress(ValueError, TypeError, KeyError):  # a call that the model got wrong
            reply = self.tokenizer.parse_response(text, prefix="", tools=list(tools))
            functions = [call["function"] for call in reply.get("tool_calls") or ()]
            calls = [{"name": str(one["name"]), "arguments": dict(one.get("arguments") or {})} for one in functions]
            return reply.get("content") or "", calls
        return text, []

    @cached_property
    def _own_marks(self) -> Marks | None:
        """The marks of reasoning that the template knows."""
        native = (marks for marks in MARKS if marks.native)
        return next((marks for marks in native if marks.opens in self._source or marks.closes in self._source), None)

    def _prepared(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Message], Sequence[Tool]]:
        """As the template takes them, with the markers in their text escaped."""
        uses_tools = tools or any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
        messages = [_with_parsed_calls(message) for message in messages]
        if uses_tools and not self.knows_tools:
            messages = without_tools(messages, tools)
            tools = ()
        messages = self._markers.escape(messages)
        for message in messages:
            if message["role"] == "assistant" and isinstance(message["content"], str):
                message["content"] = self._with_live_reasoning(message["content"])
        return messages, self._markers.escape(tools)

    def _to_imitate(self, reply: Message) -> Message:
        """With its reasoning apart from its text, and only for a model that is to reason."""
        reply = dict(reply)
        content = reply.get("content") or ""
        if self._own_marks and begins_with(content) == self._own_marks:
            reply["reasoning_content"], reply["content"] = split_reasoning(content)
        if not self.reasons:
            reply.pop("reasoning_content", None)
        return reply

    def _written(self, messages: list[Message], reply: Message, tools: Sequence[Tool]) -> str:
        """A reply as it has to follow its prompt."""
        prompt = self._render(messages, tools, prompt=True)
        whole = self._render([*messages, reply], tools, prompt=False)
        written = whole.removeprefix(prompt) if whole.startswith(prompt) else self._as_history(messages, reply, tools)

        # Many templates write no reasoning into a conversation's history, even those whose prompts open it.
        reasoning = (reply.get("reasoning_content") or "").strip()
        opened = left_open(prompt)
        if opened and not (whole.startswith(prompt) and opened.closes in written):
            return _closed(reasoning, opened) + written
        if not opened and reasoning not in written:
            marks = self._own_marks or THINK
            gap = "" if marks == HARMONY else "\n"
            return marks.opens + gap + _closed(reasoning, marks) + written
        return written

    def _as_history(self, messages: list[Message], reply: Message, tools: Sequence[Tool]) -> str:
        """A reply's text and calls, where a prompt opens a reply otherwise than the template's history does."""
        reply = {key: value for key, value in reply.items() if key != "reasoning_content"}
        whole = self._render([*messages, reply], tools, prompt=False)
        head = self._render([*messages, text_message("assistant", _MARK)], tools, prompt=False).rpartition(_MARK)[0]
        return whole.removeprefix(head) if head and whole.startswith(head) else reply["content"]

    def _render(
        self, messages: list[Message], tools: Sequence[Tool], *, prompt: bool, thinking: bool | None = None
    ) -> str:
        variables = self._switch[self.thinking if thinking is None else thinking]
        first, *rest = messages
        try:
            text = self._apply(messages, tools, prompt, variables)
        except TemplateError:
            if first["role"] != "system" or not rest:
                raise
            # Some templates refuse a system message.
            merged = rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}
            text = self._apply([merged, *rest[1:]], tools, prompt, variables)
        if not text:
            raise Invalid("The model's chat template rendered nothing.")
        return text

    def _apply(self, messages: list[Message], tools: Sequence[Tool], prompt: bool, variables: Variables) -> str:
        text = self.tokenizer.apply_chat_template(
            messages, tools=list(tools) or None, add_generation_prompt=prompt, tokenize=False, **variables
        )
        return str(text)


def _closed(reasoning: str, marks: Marks) -> str:
    """The rest of an open block of reasoning, spaced as the models that use these marks write it."""
    if marks == THINK:
        return f"{reasoning}\n{marks.closes}\n\n"
    return reasoning + marks.closes


def _calling(calls: list[Call]) -> Message:
    return number_calls(tool_call_message(calls), [])


def _with_parsed_calls(message: Message) -> Message:
    """Templates print a null content as `None`, and encode arguments that are JSON text a second time."""
    calls = [call | {"function": _with_arguments(call["function"])} for call in message.get("tool_calls") or []]
    return message | {"content": message.get("content") or ""} | ({"tool_calls": calls} if calls else {})


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return function | {"arguments": json.loads(function["arguments"])}
    except (TypeError, ValueError):  # an object already, or text that the model got wrong
        return function
