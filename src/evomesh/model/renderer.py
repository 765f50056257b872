"""Rendering messages as token ids with the model's own chat template, and parsing sampled tokens into a reply."""

import json
import logging
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from evomesh.chat.messages import Call
from evomesh.chat.plain_tools import read_calls, without_tools
from evomesh.chat.reasoning import (
    ANY_MARK,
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
from evomesh.core.text import before_any, storable
from evomesh.model import call_syntax
from evomesh.model.call_syntax import PROBE_TOOLS, Parser
from evomesh.model.channels import find_channels
from evomesh.model.history import HistoryAdapter, without_later_system
from evomesh.model.markers import Markers, unescape
from evomesh.model.python_calls import LFM2_CALLS_IN_TEXT, LFM2_TAGS, with_lfm2_calls_in_text
from evomesh.model.thinking import Variables, find_switch, with_defaults, without_defaults

log = logging.getLogger(__name__)

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Rendered to find out how a template behaves.
_PLACEHOLDER = "qq_mark"
_PROBE_MESSAGES = [text_message("user", "Go.")]
_PROMPT_TAIL_TOKENS = 40  # enough for any opening mark, even at one byte a token
# gpt-oss and Gemma 4 end a turn with these to wait for a tool. Not every checkpoint lists them as stop tokens.
_WAITS_FOR_TOOL = ("<|call|>", "<|tool_response>")
_ALL_MARKS = [mark for marks in MARKS for mark in (marks.opens, marks.closes)]


@dataclass(frozen=True)
class Reply:
    message: Message
    unclosed: bool  # its reasoning never closed


class ChatRenderer:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], thinking: bool = False) -> None:
        """`thinking` becomes the default of the tokenizer's template, so a saved tokenizer gives the trained prompt."""
        self.tokenizer = tokenizer
        self.thinking = thinking

        template = without_defaults(tokenizer.chat_template or _PLAIN_TEMPLATE)
        tokenizer.chat_template = template
        self._source = "\n".join(template.values()) if isinstance(template, dict) else template
        added = tokenizer.get_added_vocab()
        waiting_ids = [added[token] for token in _WAITS_FOR_TOOL if token in added and token in self._source]
        self.stop_ids = frozenset([*stop_ids, *waiting_ids])
        self._has_lfm2_tags = all(tag in added for tag in LFM2_TAGS)
        self._markers = Markers(
            tokenizer, "\n".join([self._source, *LFM2_TAGS]) if self._has_lfm2_tags else self._source
        )
        self._channels = find_channels(self._source)
        self._history = HistoryAdapter(lambda messages: self._apply_template(messages, (), {}, prompt=False))
        self._thinking_switch = find_switch(
            lambda variables: self._apply_template(_PROBE_MESSAGES, (), variables, prompt=True)
        )
        tokenizer.chat_template = with_defaults(template, self._thinking_switch[thinking])

    @property
    def knows_tools(self) -> bool:
        """Whether tools go through the template. If not, they go as plain text."""
        return self._parser is not None

    @property
    def can_reason(self) -> bool:
        """Whether the template supports reasoning at all."""
        return self._channels is not None or self._template_marks is not None or "think" in self._source

    @cached_property
    def reasons(self) -> bool:
        """Whether the model is expected to reason before it replies."""
        return self.may_reason(self.thinking)

    def may_reason(self, thinking: bool | None) -> bool:
        """The same for a call that may set `thinking` itself."""
        if thinking is None:
            return self.reasons
        if thinking or self._channels:  # a model with channels opens its reasoning itself, and always does
            return True
        return left_open(self._render(_PROBE_MESSAGES, (), prompt=True, thinking=False)) is not None

    def encode(self, messages: list[Message], tools: Sequence[Tool] = (), *, thinking: bool | None = None) -> list[int]:
        """Render the whole conversation, as someone who calls `generate()` would."""
        messages, tools = self._prepared(messages, tools)
        return self._markers.encode(self._render(messages, tools, prompt=True, thinking=thinking))

    def encode_reply(
        self, messages: list[Message], reply: Message, tools: Sequence[Tool] = (), *, thinking: bool | None = None
    ) -> list[int]:
        """The tokens that the model would have to sample to give this reply, up to the one that ends its turn."""
        conversation, tools = self._prepared([*messages, self._as_training_target(reply, thinking)], tools)
        text = self._reply_text(conversation[:-1], conversation[-1], tools, thinking)
        tokens = self._markers.encode(text)
        for index, token in enumerate(tokens):
            if token in self.stop_ids:
                return tokens[: index + 1]
        return [*tokens, self.tokenizer.eos_token_id]

    def write_probe_reply(self, reply: Message, *, thinking: bool | None) -> str:
        """The text that the model would have to sample to give this reply to any prompt, with its stop token."""
        tools: Sequence[Tool] = PROBE_TOOLS if reply.get("tool_calls") else ()
        conversation, tools = self._prepared([*_PROBE_MESSAGES, reply], tools)
        text = self._reply_text(conversation[:-1], conversation[-1], tools, thinking)
        stop_texts = [self.tokenizer.decode([token]) for token in self.stop_ids]
        ends = [text.index(stop) + len(stop) for stop in stop_texts if stop and stop in text]
        return text[: min(ends)] if ends else text + self.tokenizer.eos_token

    def stop_string_check(self, stops: Sequence[str], prompt: Sequence[int] = ()) -> Callable[[list[int]], bool]:
        """A function that tells whether the last sampled token has completed a stop string, outside reasoning."""
        # A token is at least a byte, and the first may lose its space.
        window = max(len(stop.encode()) for stop in stops) + 4
        opened = self._opened_by(prompt)

        def has_stopped(sampled: list[int]) -> bool:
            tail = self.tokenizer.decode(sampled[-window:])
            if not any(stop in tail for stop in stops):
                return False
            return self._first_stop(self._decode(sampled), stops, opened) is not None

        return has_stopped

    def parse(
        self, sampled: list[int], tools: Sequence[Tool] = (), stops: Sequence[str] = (), prompt: Sequence[int] = ()
    ) -> Reply:
        """The reply that these tokens spell, with its reasoning and its calls apart from its text."""
        has_stop_token = bool(sampled) and sampled[-1] in self.stop_ids
        body = sampled[:-1] if has_stop_token else sampled
        opened = self._opened_by(prompt)
        text = self._decode(body)  # with special tokens, which may mark reasoning and calls
        text = text[: self._first_stop(text, stops, opened)]
        if self._channels:
            parts, calls = self._channels.read(text, self._parser if tools else None, tools)
            if tools and not self.knows_tools:
                before, calls = read_calls(parts.text, tools)
                parts = Separated(parts.reasoning, before, parts.unclosed)
        elif tools:
            # In some templates the stop token is what closes a call.
            ending = self.tokenizer.decode(sampled[len(body) :]) if self._parser else ""
            parts, calls = self._separate_calls(text, ending, tools, opened)
        else:
            parts = separate(text, opened)
            calls = []

        content = self._markers.without_special(parts.text)
        message = tool_call_message(calls, content) if calls else text_message("assistant", content)
        if parts.reasoning is not None:
            message["reasoning_content"] = self._markers.without_special(parts.reasoning)
        return Reply(storable(unescape(message)), parts.unclosed)

    def parse_start(
        self, sampled: list[int], tools: Sequence[Tool], stops: Sequence[str], prompt: Sequence[int]
    ) -> tuple[str, str]:
        """The reasoning and the text that a reply begins with, however it goes on.

        What may become a mark, a call, a stop string, white space at the end or a whole character is left out.
        """
        body = sampled[:-1] if sampled[-1] in self.stop_ids else sampled
        text = self._decode(body).rstrip("\N{REPLACEMENT CHARACTER}")
        if self._channels:
            reasoning, content = self._channels.read_start(text)
        else:
            leading = leading_block(text, self._opened_by(prompt))
            reasoning = leading.reasoning if leading else ""
            content = text[leading.end :] if leading else text

        def visible(escaped: str, ends: Sequence[str]) -> str:
            plain = unescape(self._markers.without_special(before_any(escaped, ends)))
            return str(storable(before_any(plain, ends).rstrip()))

        return visible(reasoning, _ALL_MARKS), visible(content, [*_ALL_MARKS, *stops, *self._call_openers(tools)])

    def _call_openers(self, tools: Sequence[Tool]) -> list[str]:
        if not tools:
            return []
        as_json = '{"name"'  # as in a forced call that the model's own syntax can't hold
        if self.knows_tools and self._channels:  # a call has a channel of its own
            return [as_json]
        if self.knows_tools:
            return [as_json, self._own_call_opener]
        return [as_json, "`", *(f"{tool['function']['name']}(" for tool in tools)]

    @cached_property
    def _own_call_opener(self) -> str:
        """The first tag, or else the first character: a parser allows any spacing after that."""
        if self._parser is LFM2_CALLS_IN_TEXT:
            return LFM2_TAGS[0]
        text = self._write_probe([{"name": "qq_first", "arguments": {}}]).lstrip()
        tag = re.match(r"<[^>\s]+|\[[^\]\s]+", text.partition("qq_first")[0])
        return tag[0] if tag else text[:1]

    def _opened_by(self, prompt: Sequence[int]) -> Marks | None:
        return left_open(self._markers.decode(prompt[-_PROMPT_TAIL_TOKENS:]))

    def _decode(self, sampled: list[int]) -> str:
        # A model may spell out the marks around its reasoning, as it saw them in a user's instructions.
        return self._unescape_reasoning_marks(self._markers.decode(sampled))

    def _unescape_reasoning_marks(self, escaped: str) -> str:
        """Unescape the marks around a reply's leading reasoning: they count as marks, however they were tokenized."""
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
        for start, end in self._outside_reasoning(text, opened):
            positions = [text.find(stop, start, end) for stop in spellings]
            found = [position for position in positions if position >= 0]
            if found:
                return min(found)
        return None

    def _outside_reasoning(self, text: str, opened: Marks | None) -> list[tuple[int, int]]:
        if self._channels is None:
            return ranges_outside(find_blocks(text, opened), text)
        segments = [segment for segment in self._channels.split(text) if segment.kind != "reasoning"]
        return [(segment.start, segment.start + len(segment.body)) for segment in segments]

    def _separate_calls(
        self, text: str, ending: str, tools: Sequence[Tool], opened: Marks | None
    ) -> tuple[Separated, list[Call]]:
        """A call inside reasoning is no call, and a reasoning mark inside a call's argument is no mark."""
        parse = self._parser or read_calls
        leading = leading_block(text, opened)
        text_start = leading.end if leading else 0
        before, calls = parse(text[text_start:] + ending, tools)
        if calls:
            marks_from_first_call = len(ANY_MARK.findall(text, text_start)) - len(ANY_MARK.findall(before))
            marks_in_arguments = len(ANY_MARK.findall(json.dumps(calls)))
            parts = separate(text[:text_start] + before, opened)
            if marks_from_first_call == marks_in_arguments and not parts.unclosed:
                return parts, calls

        parts = separate(text, opened)
        before, calls = parse(parts.text + ending, tools)
        if calls:
            parts = Separated(parts.reasoning, before, parts.unclosed)
        return parts, calls

    @cached_property
    def _parser(self) -> Parser | None:
        """The parser of tool calls in the template's own syntax, if it has one."""
        parser = None
        with suppress(Exception):  # a template may raise anything
            if self._renders_tools():
                # A tokenizer's own parser takes a whole reply, and not one of its channels.
                has_own_parser = getattr(self.tokenizer, "response_template", None) and not self._channels
                tokenizer_parser = self._parse_with_tokenizer if has_own_parser else None
                parser = call_syntax.choose_parser(tokenizer_parser, self._write_probe)
                if parser is None and self._has_lfm2_tags:
                    parser = LFM2_CALLS_IN_TEXT
        if parser is None:
            log.info("The model's chat template has no tool calls that can be read back, so tools go as plain text.")
        return parser

    def _renders_tools(self) -> bool:
        """Whether a prompt shows a tool's result, and also the tools that were not called."""
        call = _reply_with_calls([{"name": "qq_first", "arguments": {}}])
        result = text_message("tool", _PLACEHOLDER) | {"tool_call_id": "call00000", "name": "qq_first"}
        prompt = self._render([*_PROBE_MESSAGES, call, result], PROBE_TOOLS, prompt=True)
        return _PLACEHOLDER in prompt and "qq_hard" in prompt

    def _write_probe(self, calls: list[Call]) -> str:
        text = self._reply_text(_PROBE_MESSAGES, _reply_with_calls(calls), PROBE_TOOLS)
        if self._channels:
            return "".join(segment.call_text for segment in self._channels.split(text) if segment.kind == "call")
        return separate(text).text

    def _parse_with_tokenizer(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        with suppress(ValueError, TypeError, KeyError):  # a call that the model got wrong
            reply = self.tokenizer.parse_response(text, prefix="", tools=list(tools))
            functions = [call["function"] for call in reply.get("tool_calls") or ()]
            calls = [
                {"name": str(function["name"]), "arguments": dict(function.get("arguments") or {})}
                for function in functions
            ]
            return reply.get("content") or "", calls
        return text, []

    @cached_property
    def _template_marks(self) -> Marks | None:
        """The marks of reasoning that the template knows."""
        for marks in MARKS:
            if marks.native and (marks.opens in self._source or marks.closes in self._source):
                return marks
        return None

    def _prepared(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Message], Sequence[Tool]]:
        """The messages and tools as the template takes them, with the markers in their text escaped."""
        uses_tools = tools or any(message.get("tool_calls") or message["role"] == "tool" for message in messages)
        messages = [_with_parsed_calls(message) for message in messages]
        if uses_tools and not self.knows_tools:
            messages = without_tools(messages, tools)
            tools = ()
        messages = self._markers.escape(messages)
        for message in messages:
            if message["role"] == "assistant" and isinstance(message["content"], str):
                message["content"] = self._unescape_reasoning_marks(message["content"])
        if uses_tools and self._parser is LFM2_CALLS_IN_TEXT:
            messages = [with_lfm2_calls_in_text(message) for message in messages]
        return messages, self._markers.escape(tools)

    def _as_training_target(self, reply: Message, thinking: bool | None) -> Message:
        """The reply with its reasoning in a field of its own, or dropped if the model is not to reason."""
        reply = dict(reply)
        content = reply.get("content") or ""
        if self._template_marks and begins_with(content) == self._template_marks:
            reply["reasoning_content"], reply["content"] = split_reasoning(content)
        if not self.may_reason(thinking):
            reply.pop("reasoning_content", None)
        return reply

    def _reply_text(
        self, messages: list[Message], reply: Message, tools: Sequence[Tool], thinking: bool | None = None
    ) -> str:
        """The text of a reply, as the model would have to write it after its prompt."""
        prompt = self._render(messages, tools, prompt=True, thinking=thinking)
        whole = self._render([*messages, reply], tools, prompt=False, thinking=thinking)
        extends_prompt = whole.startswith(prompt)
        text = whole.removeprefix(prompt) if extends_prompt else self._reply_as_in_history(messages, reply, tools)

        # Many templates write no reasoning into a conversation's history, even those whose prompts open it.
        reasoning = (reply.get("reasoning_content") or "").strip()
        opened = left_open(prompt)
        if opened and not (extends_prompt and opened.closes in text):
            return _close_reasoning(reasoning, opened) + text
        if not opened and not self._channels and reasoning not in text:
            marks = self._template_marks or THINK
            return marks.opens + "\n" + _close_reasoning(reasoning, marks) + text
        return text

    def _reply_as_in_history(self, messages: list[Message], reply: Message, tools: Sequence[Tool]) -> str:
        """A reply's text and calls, for a template whose prompt opens a reply differently from its history."""
        reply = {key: value for key, value in reply.items() if key != "reasoning_content"}
        whole = self._render([*messages, reply], tools, prompt=False)
        with_placeholder = self._render([*messages, text_message("assistant", _PLACEHOLDER)], tools, prompt=False)
        before_reply, _, _ = with_placeholder.rpartition(_PLACEHOLDER)
        if before_reply and whole.startswith(before_reply):
            return whole.removeprefix(before_reply)
        return str(reply["content"])

    def _render(
        self, messages: list[Message], tools: Sequence[Tool], *, prompt: bool, thinking: bool | None = None
    ) -> str:
        variables = self._thinking_switch[self.thinking if thinking is None else thinking]
        messages = self._history.adapt(messages)
        first, *rest = messages
        try:
            text = self._apply_template(messages, tools, variables, prompt=prompt)
        except TemplateError:
            if any(message["role"] == "system" for message in rest):  # some take one only after certain roles
                return self._render(without_later_system(messages), tools, prompt=prompt, thinking=thinking)
            if first["role"] != "system" or not rest:
                raise
            # Some templates refuse a system message.
            merged = rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}
            text = self._apply_template([merged, *rest[1:]], tools, variables, prompt=prompt)
        if not text:
            raise Invalid("The model's chat template rendered nothing.")
        return text

    def _apply_template(
        self, messages: list[Message], tools: Sequence[Tool], variables: Variables, *, prompt: bool
    ) -> str:
        text = self.tokenizer.apply_chat_template(
            messages, tools=list(tools) or None, add_generation_prompt=prompt, tokenize=False, **variables
        )
        return str(text)


def _close_reasoning(reasoning: str, marks: Marks) -> str:
    """The rest of an open block of reasoning, spaced as the models that use these marks write it."""
    if marks == THINK:
        return f"{reasoning}\n{marks.closes}\n\n"
    return reasoning + marks.closes


def _reply_with_calls(calls: list[Call]) -> Message:
    return number_calls(tool_call_message(calls), [])


def _with_parsed_calls(message: Message) -> Message:
    """Templates print a null content as `None`, and encode arguments that are JSON text a second time."""
    message = message | {"content": message.get("content") or ""}
    if message.get("tool_calls"):
        message["tool_calls"] = [
            call | {"function": _with_parsed_arguments(call["function"])} for call in message["tool_calls"]
        ]
    return message


def _with_parsed_arguments(function: Call) -> Call:
    try:
        return function | {"arguments": json.loads(function["arguments"])}
    except (TypeError, ValueError):  # an object already, or text that the model got wrong
        return function
