"""Telling a reply's reasoning from what it says, and both from a mere mention of the marks."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Marks:
    opens: str
    closes: str
    native: bool = True  # chat templates write these. The others are what prompts ask for


THINK = Marks("<think>", "</think>")
HARMONY = Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")  # gpt-oss
MARKS = (
    THINK,
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("<|channel>thought", "<channel|>"),  # Gemma
    HARMONY,
    Marks("<thinking>", "</thinking>", native=False),
    Marks("<reasoning>", "</reasoning>", native=False),
)
_FINAL = "<|channel|>final<|message|>"
_BY_MARK = {mark: marks for marks in MARKS for mark in (marks.opens, marks.closes)}
ANY_MARK = re.compile("|".join(map(re.escape, _BY_MARK)))
_AFTER_A_WORD = re.compile(r"[^\W\d_][,:]? \(?\Z")


@dataclass(frozen=True)
class Block:
    """One stretch of reasoning. Its range includes its marks, and the white space after it."""

    start: int
    end: int
    thought: str
    closed: bool


@dataclass(frozen=True)
class Separated:
    reasoning: str | None
    text: str
    unclosed: bool = False


def left_open(prompt: str) -> Marks | None:
    """The marks of the reasoning that a prompt ends by opening."""
    prompt = prompt.rstrip()
    return next((marks for marks in MARKS if prompt.endswith(marks.opens)), None)


def begins_with(text: str) -> Marks | None:
    """The marks of the reasoning that a reply begins by opening."""
    text = text.lstrip()
    return next((marks for marks in MARKS if text.startswith(marks.opens)), None)


def leading_block(text: str, opened: Marks | None = None) -> Block | None:
    """The reasoning that a reply begins with, or that its prompt has `opened`."""
    marks = opened or begins_with(text)
    if marks is None:
        return None
    inside = text.lstrip().removeprefix(marks.opens)
    return _block(text, 0, len(text) - len(inside), marks)


def find_blocks(text: str, opened: Marks | None = None) -> list[Block]:
    first = leading_block(text, opened)
    blocks = [first] if first else []
    said_from = first.end if first else 0
    at = said_from
    while found := ANY_MARK.search(text, at):
        marks = _BY_MARK[found[0]]
        before = text[said_from : found.start()]
        after = text[found.end() :]
        if found[0] == marks.opens and _opens_reasoning(marks, before, after):
            blocks.append(_block(text, found.start(), found.end(), marks))
        elif found[0] == marks.closes and _closes_reasoning(marks, before, after, first=not blocks):
            blocks.append(_block(text, said_from, said_from, marks, closes_at=found.start()))
        else:
            at = found.end()
            continue
        said_from = blocks[-1].end
        at = said_from
    return blocks


def ranges_outside(blocks: list[Block], text: str) -> list[tuple[int, int]]:
    starts = [0, *(block.end for block in blocks)]
    ends = [*(block.start for block in blocks), len(text)]
    return list(zip(starts, ends, strict=True))


def separate(text: str, opened: Marks | None = None) -> Separated:
    blocks = find_blocks(text, opened)
    if not blocks:
        return Separated(None, text.removeprefix(_FINAL))
    said = "".join(text[start:end] for start, end in ranges_outside(blocks, text))
    reasoning = "\n\n".join(block.thought for block in blocks if block.thought)
    return Separated(reasoning, said.removeprefix(_FINAL).strip(), unclosed=not blocks[-1].closed)


def split_reasoning(text: str) -> tuple[str | None, str]:
    """The reasoning and the rest of a text whose prompt is not known."""
    parts = separate(text)
    return parts.reasoning, parts.text


def _block(text: str, start: int, inside: int, marks: Marks, closes_at: int | None = None) -> Block:
    if closes_at is None:
        closes_at = text.find(marks.closes, inside)
    if closes_at < 0:
        return Block(start, len(text), text[inside:].strip(), closed=False)
    rest = text[closes_at + len(marks.closes) :].lstrip()
    return Block(start, len(text) - len(rest), text[inside:closes_at].strip(), closed=True)


def _opens_reasoning(marks: Marks, before: str, after: str) -> bool:
    if not before.strip():
        return True
    if _is_quoted(before, after) or _is_in_a_sentence(before):
        return False
    return marks.native or marks.closes in after or before.endswith("\n")


def _closes_reasoning(marks: Marks, before: str, after: str, *, first: bool) -> bool:
    """A closing mark without its opening. That may have stood in the prompt, which a server does not show."""
    opening_was_mentioned = marks.opens in before.rpartition("\n")[2]
    if opening_was_mentioned or _is_quoted(before, after):
        return False
    return (marks.native and first) or not _is_in_a_sentence(before)


def _is_quoted(before: str, after: str) -> bool:
    in_code_block = before.count("```") % 2 == 1 and "```" in after
    in_code_span = before.rpartition("\n")[2].replace("```", "").count("`") % 2 == 1 and "`" in after
    in_quotes = before.endswith(('"', "'")) and after.startswith(before[-1])
    return in_code_block or in_code_span or in_quotes


def _is_in_a_sentence(before: str) -> bool:
    return bool(_AFTER_A_WORD.search(before[-4:]))
