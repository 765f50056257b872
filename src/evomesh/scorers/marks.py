r"""Where a text gives its result: in `\boxed{}`, after `####`, or after "The answer is"."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")  # with escapes, so that `\{` is passed over
_UNBRACED = re.compile(r"[^\s$]*")
# What stands between two boxes that are one result, such as both roots of an equation or two guesses.
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\] ,;]|\\q?quad|\\text\{|\}|and|or|\b\w ?=)*+")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+([^\n]*)")
_HEADING = re.compile(r"\**(?:\d+[.):]\**\s+\D|[^\W\d_]{2})")
_STATEMENT = re.compile(
    r"(?:\banswer\**(?: to (?:the|this|your) \w+)?(?: is\b| would be\b| should be\b| must be\b| ?:)|^#+ answer$)"
    r"[\s:]*+(?:\*+(?=\s)\s*+)?",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(r"\.\s|\.$|\n")
_ASKS_FOR_MARK = re.compile(r"\\boxed\b|(?<!#)####(?![ \t]*(?:[A-Z#]|\d+\. ))")  # but no Markdown heading
_MAX_STATED_RESULT_LENGTH = 60


def marked_result(text: str) -> str | None:
    """What is in the last box or after the last `####`. It is empty if that box was never closed."""
    marks = [mark for mark in (_last_box(text), _last_hashes(text)) if mark]
    if not marks:
        return None
    _, result = max(marks)
    return result.strip()


def after_statement(text: str) -> str | None:
    """All that follows the last "The answer is" or "Answer:"."""
    statements = list(_STATEMENT.finditer(text))
    return text[statements[-1].end() :] if statements else None


def stated_result(text: str) -> str | None:
    """The rest of the last sentence that states the answer."""
    rest = after_statement(text)
    if not rest:
        return None
    return _SENTENCE_END.split(rest, maxsplit=1)[0].strip()


def worked_result(answer: str) -> str | None:
    """The result of a worked solution, or None if the answer does not mark one."""
    marked = marked_result(answer)
    if marked is not None:
        return marked or None
    rest = (after_statement(answer) or "").strip().removesuffix(".")
    if rest and len(rest) <= _MAX_STATED_RESULT_LENGTH and not _SENTENCE_END.search(rest):
        return rest
    return None


def is_worked_out(answer: str) -> bool:
    """A solution that marks the result it arrives at, as GSM8K's and MATH's do."""
    return worked_result(answer) is not None


def asks_for_mark(prompt: str) -> bool:
    return bool(_ASKS_FOR_MARK.search(prompt))


def _last_box(text: str) -> tuple[int, str] | None:
    """The last box's position and content. Boxes side by side give a list."""
    contents: list[str] = []
    start = 0
    end = 0
    for box in _BOX.finditer(text):
        if box.start() < end:  # a box in a box
            continue
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            contents = []
        start = box.start()
        content, end = _latex_argument(text, box.end())
        contents.append(content.strip())
    if not contents:
        return None
    if not contents[-1]:
        return start, ""
    return start, ", ".join(dict.fromkeys(contents))


def _latex_argument(text: str, start: int) -> tuple[str, int]:
    """A LaTeX command's argument, and where it ends."""
    if not text.startswith("{", start):
        word = _UNBRACED.match(text, start)
        assert word
        return word[0], word.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return text[start + 1 : brace.start()], brace.end()
    return "", len(text)


def _last_hashes(text: str) -> tuple[int, str] | None:
    """The position of the last `####` that is no Markdown heading, and the rest of its line."""
    text = text.rstrip()
    for line in reversed(list(_HASHES.finditer(text))):
        is_heading = line.end() < len(text) and _HEADING.match(line[1])
        if line[1].strip() and not is_heading:
            return line.start(), line[1]
    return None
