"""Replies that are a series of messages, each with a header that says whether it holds reasoning, text or a call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from evomesh.chat.messages import Call
from evomesh.chat.reasoning import Separated
from evomesh.core.messages import Tool
from evomesh.model.call_syntax import Parser

Kind = Literal["reasoning", "text", "call"]


@dataclass(frozen=True)
class Segment:
    """One message of a reply."""

    kind: Kind
    body: str
    start: int  # of the body, in the reply
    closed: bool  # another message may follow
    has_header: bool
    tool_name: str | None = None  # if only the header has it

    @property
    def call_text(self) -> str:
        """The same text for all the ways in which a model may write the header."""
        return f"to={self.tool_name} {self.body}" if self.tool_name else self.body


@dataclass(frozen=True)
class Channels:
    """One format of such replies. The fields after `markers` are regular expressions."""

    markers: tuple[str, ...]  # a template that has all of these uses this format
    header: str
    end: str  # of a message, up to the header of the next
    in_reasoning_header: str
    in_call_header: str  # its group `name`, if it has one, is the tool's name

    def split(self, reply: str) -> list[Segment]:
        pieces = re.split(f"({self.end})", reply)
        segments = []
        position = 0
        for message, end in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
            segments.append(self._segment(message, position, closed=bool(end)))
            position += len(message) + len(end)
        return segments

    def read(self, reply: str, parse: Parser | None, tools: Sequence[Tool]) -> tuple[Separated, list[Call]]:
        """A message that should be a call, but can't be read as one, counts as text."""
        segments = self.split(reply)
        thoughts = []
        texts = []
        calls: list[Call] = []
        for segment in segments:
            found = parse(segment.call_text, tools)[1] if parse and segment.kind == "call" else []
            if found:
                calls += found
            elif segment.kind == "reasoning":
                thoughts.append(segment.body.strip())
            elif segment.body.strip():
                texts.append(segment.body.strip())
        reasoning = "\n\n".join(thoughts) if thoughts else None
        unclosed = segments[-1].kind == "reasoning" and not segments[-1].closed
        return Separated(reasoning, "\n\n".join(texts), unclosed), calls

    def read_start(self, reply: str) -> tuple[str, str]:
        """The reasoning and the text of a reply that goes on, up to a call or a header that is not yet whole."""
        bodies: dict[Kind, list[str]] = {"reasoning": [], "text": []}
        for segment in self.split(reply):
            if segment.kind == "call" or not segment.has_header:
                break
            bodies[segment.kind].append(segment.body.strip())
        return "\n\n".join(bodies["reasoning"]), "\n\n".join(filter(None, bodies["text"]))

    def _segment(self, message: str, position: int, *, closed: bool) -> Segment:
        match = re.match(self.header, message)
        header = match[0] if match else ""
        body = message[len(header) :]
        start = position + len(header)
        call = re.search(self.in_call_header, header)
        if call:
            return Segment("call", body, start, closed, bool(header), call.groupdict().get("name"))
        if re.search(self.in_reasoning_header, header):
            return Segment("reasoning", body, start, closed, bool(header))
        return Segment("text", body, start, closed, bool(header))


_FORMATS = (
    # gpt-oss. Its template names the tool before the channel. The model mostly names it after, and adds a type.
    Channels(
        markers=("<|start|>", "<|channel|>", "<|message|>"),
        header=r"\s*(?:to=[^<]*)?(?:<\|(?:channel|constrain)\|>[^<]*)+(?:<\|message\|>|\Z)",
        end=r"<\|(?:end|call)\|>(?:<\|start\|>assistant)?",
        in_reasoning_header=r"<\|channel\|>analysis",
        in_call_header=r"to=(?:functions\.)?(?P<name>[\w.-]+)",
    ),
    # Muse
    Channels(
        markers=("<|start|>", "<|eom|>", "to=self"),
        header=r"\s*(?:to=[^<]*)?<\|message\|>",
        end=r"<\|eo[mt]\|>(?:<\|start\|>assistant)?",
        in_reasoning_header=r"to=self(?![\w.-])",
        in_call_header=r"to=(?!(?:self|user|commentary)(?![\w.-]))",
    ),
    # Inkling
    Channels(
        markers=("<|message_model|>", "<|content_thinking|>", "<|end_message|>"),
        header=r"[\w.-]*<\|content_(?:text|thinking|invoke_tool_json)\|>",
        end=r"<\|end_message\|>(?:<\|message_model\|>)?",
        in_reasoning_header=r"<\|content_thinking\|>",
        in_call_header=r"<\|content_invoke_tool_json\|>",
    ),
)


def find_channels(template: str) -> Channels | None:
    for channels in _FORMATS:
        if all(marker in template for marker in channels.markers):
            return channels
    return None
