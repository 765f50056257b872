"""Separating a reply's reasoning from its text. A mark such as `<think>` that is only mentioned stays text."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Marks:
    """The delimiters of a block of reasoning."""

    opens: str
    closes: str
    native: bool = True  # written by chat templates. The others are only asked for by prompts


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
_HARMONY_FINAL = "<|channel|>final<|message|>"
_MARKS_BY_TEXT = {mark: marks for marks in MARKS for mark in (marks.opens, marks.closes)}
ANY_MARK = re.compile("|".join(map(re.escape, _MARKS_BY_TEXT)))
_AFTER_A_WORD = re.compile(r"[^\W\d_][,:]? \(?\Z")


@dataclass(frozen=True)
class Block:
    """One block of reasoning. Its range includes its marks and the white space that follows."""

    start: int
    end: int
    reasoning: str
    closed: bool


@dataclass(frozen=True)
class Separated:
    reasoning: str | None
    text: str
    unclosed: bool = False  # the last block of reasoning has no closing mark


def left_open(prompt: str) -> Marks | None:
    """If the prompt ends with an opening mark, the pair that this mark belongs to."""
    prompt = prompt.rstrip()
    return next((marks for marks in MARKS if prompt.endswith(marks.opens)), None)


def begins_with(text: str) -> Marks | None:
    """If the reply begins with an opening mark, the pair that this mark belongs to."""
    text = text.lstrip()
    return next((marks for marks in MARKS if text.startswith(marks.opens)), None)


def leading_block(text: str, opened: Marks | None = None) -> Block | None:
    """The reasoning that a reply begins with, or that its prompt has `opened`."""
    marks = opened or begins_with(text)
    if marks is None:
        return None
    after_mark = text.lstrip().removeprefix(marks.opens)
    return _block(text, 0, len(text) - len(after_mark), marks)


def find_blocks(text: str, opened: Marks | None = None) -> list[Block]:
    leading = leading_block(text, opened)
    blocks = [leading] if leading else []
    text_start = leading.end if leading else 0  # of the text that follows the last block
    position = text_start
    while match := ANY_MARK.search(text, position):
        mark = match[0]
        marks = _MARKS_BY_TEXT[mark]
        before = text[text_start : match.start()]
        after = text[match.end() :]
        if mark == marks.opens and _opens_reasoning(marks, before, after):
            blocks.append(_block(text, match.start(), match.end(), marks))
        elif mark == marks.closes and _closes_reasoning(marks, before, after, first=not blocks):
            blocks.append(_block(text, text_start, text_start, marks, closes_at=match.start()))
        else:  # a mere mention
            position = match.end()
            continue
        text_start = blocks[-1].end
        position = text_start
    return blocks


def ranges_outside(blocks: list[Block], text: str) -> list[tuple[int, int]]:
    starts = [0, *(block.end for block in blocks)]
    ends = [*(block.start for block in blocks), len(text)]
    return list(zip(starts, ends, strict=True))


def separate(text: str, opened: Marks | None = None) -> Separated:
    blocks = find_blocks(text, opened)
    if not blocks:
        return Separated(None, text.removeprefix(_HARMONY_FINAL))
    outside = "".join(text[start:end] for start, end in ranges_outside(blocks, text))
    reasoning = "\n\n".join(block.reasoning for block in blocks if block.reasoning)
    return Separated(reasoning, outside.removeprefix(_HARMONY_FINAL).strip(), unclosed=not blocks[-1].closed)


def split_reasoning(text: str) -> tuple[str | None, str]:
    """The reasoning and the rest of a text whose prompt is not known."""
    parts = separate(text)
    return parts.reasoning, parts.text


def _block(text: str, start: int, reasoning_start: int, marks: Marks, closes_at: int | None = None) -> Block:
    if closes_at is None:
        closes_at = text.find(marks.closes, reasoning_start)
    if closes_at < 0:
        return Block(start, len(text), text[reasoning_start:].strip(), closed=False)
    rest = text[closes_at + len(marks.closes) :].lstrip()
    return Block(start, len(text) - len(rest), text[reasoning_start:closes_at].strip(), closed=True)


def _opens_reasoning(marks: Marks, before: str, after: str) -> bool:
    if not before.strip():
        return True
    if _is_quoted(before, after) or _is_in_a_sentence(before):
        return False
    return marks.native or marks.closes in after or before.endswith("\n")


def _closes_reasoning(marks: Marks, before: str, after: str, *, first: bool) -> bool:
    """For a closing mark without an opening mark, which may have been in the prompt that a server does not show."""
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
