"""Comparing results as mathematics. Plain numbers and texts are settled here, and the rest by math-verify."""

import re

from evomesh.scorers.marks import marked_result, stated_result, worked_result
from evomesh.scorers.math_process import equivalent
from evomesh.scorers.numerals import as_number, final_number, is_close
from evomesh.scorers.text import TO_ASCII, plain

_MATH_SPAN = re.compile(
    r"\$\$([^$]{1,500})\$\$|(?<!\\)\$(?!\s)((?:\\\$|[^$\n]){1,500}+)\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]",
    re.DOTALL,
)
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+")
_WORD = re.compile(
    r"(?<![^\W\d_])(?!(?:sqrt|sin|cos|tan|log|exp|and)\b)(?:[^\W\d_]{4}|is\b|[Ss]o\b|[Nn]ot\b|[Tt]he\b|get\b)"
)
# As mathematics, a date would be a difference, and "listen" the same product as "silent".
_NO_FORMULA = re.compile(
    r"""
    [^\W\d_]{3}[^\d\\^=+*/<>(){}]* | [Nn]o  # words and labels
    | v?\d+(?:[-./]\d+){2,} | v\d+\.\d+ | \d{4}-\d\d  # dates and versions
    | \d\d?:\d\d(?::\d\d)?(?:\ *[aApP]\.?[mM]\.?)?  # times
    | [A-Z]{2,}[-_]?\d[-\w.]* | [A-Z]\d[\w.]*  # codes
    """,
    re.VERBOSE,
)
_EXPLANATION = re.compile(r",? (?:because|since|as|which)\b")
_AMBIGUOUS_NUMBER = re.compile(r"%|percent|\d,(?!\d{3}(?!\d))\d")  # 25% may be 0.25, and 1,2 a list


def same_number(reply: str, answer: str) -> bool:
    right = final_number(answer)
    if right is None:
        return False
    given = final_number(reply)
    if given is not None:
        return is_close(given, right)
    marked = marked_result(reply)
    if not marked:
        return False
    return equivalent(str(right), marked, evaluated=True)


def same_math(reply: str, answer: str, prompt: str) -> bool:
    if reply.strip() == answer.strip():
        return True
    if is_prose(answer) and plain(reply) == plain(answer):
        return True
    right = _without_delimiters(worked_result(answer) or answer)
    given = _without_delimiters(_reply_result(reply))
    if not given:
        return False
    if _compact(given) == _compact(right):
        return True
    if _is_copied_from_prompt(given, right, prompt):
        return False

    right_number = None if re.search("[=:]", right) else as_number(right)
    right_text = _without_text_commands(right)
    if _NO_FORMULA.fullmatch(right_text) or (right_number is None and is_prose(right)):
        return plain(_without_text_commands(given)) == plain(right_text)
    if right_number is None:
        return equivalent(right, given)
    given_number = as_number(given)
    if given_number is not None and not _AMBIGUOUS_NUMBER.search(f"{right} {given}"):
        return is_close(given_number, right_number)
    return equivalent(right, given)


def _is_copied_from_prompt(given: str, right: str, prompt: str) -> bool:
    """Repeating the formula to simplify is no answer, unless the prompt also has the answer and so offers a choice."""
    if re.fullmatch(r"-?[\d.,]+", given):
        return False
    asked = _compact(prompt)
    is_plain_number = bool(re.fullmatch(r"-?[\d.,]+", right))
    return _compact(given) in asked and (is_plain_number or _compact(right) not in asked)


def is_prose(text: str) -> bool:
    """Whether the text has words outside LaTeX's commands."""
    without_commands = _COMMAND.sub(" ", _TEXT_COMMAND.sub(" ", text))
    return bool(_WORD.search(without_commands))


def _reply_result(reply: str) -> str:
    """The marked result. Without one, the last formula or number of the sentence that states it, or of the reply."""
    marked = marked_result(reply)
    if marked is not None:
        return marked
    stated = stated_result(reply)
    text = _EXPLANATION.split(stated, maxsplit=1)[0] if stated else reply.strip()
    if not is_prose(text) and "\n" not in text:
        return text
    spans = list(_MATH_SPAN.finditer(text))
    if spans and not re.search(r"\d", text[spans[-1].end() :]):
        return _last_formulas(text, spans)
    last_line = text.rpartition("\n")[2]
    ending = re.split(r"\b(?:is|are|equals|get)\b:?|: ", last_line)[-1]
    if not is_prose(ending) and re.search(r"\d", ending):
        return ending
    number = final_number(reply)
    return text if number is None else str(number)


def _last_formulas(text: str, spans: list[re.Match[str]]) -> str:
    """`$2$ or $3$` is one result."""
    formulas = []
    start = spans[-1].end()
    for span in reversed(spans):
        if text[span.end() : start].strip(", ") not in ("", "and", "or"):
            break
        formulas.append(span[span.lastindex or 0].strip())
        start = span.start()
    return ", ".join(reversed(formulas))


def _without_delimiters(result: str) -> str:
    """Without the signs that open and close a formula, emphasis, and a final full stop. Python's forms become LaTeX."""
    result = re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", result.translate(TO_ASCII))
    result = result.strip().removesuffix(".").strip("* \n")
    return re.sub(r"(?<![a-zA-Z\\])pi\b", r"\\pi", result).replace("**", "^")


def _compact(formula: str) -> str:
    """Without the spacing and sizing that don't change a formula."""
    formula = re.sub(r"\\[dt](?=frac|binom)", r"\\", formula)
    return re.sub(r"\\left|\\right|\\[,!]|(?<!\d) | (?!\d)", "", " ".join(formula.split()))


def _without_text_commands(result: str) -> str:
    return _TEXT_COMMAND.sub(r"\1", result).replace("\\_", "_").strip()
