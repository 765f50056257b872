"""Which scorer suits a file's answers."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median

import regex

from evomesh.chat.messages import parse_if_json
from evomesh.core.errors import Invalid
from evomesh.core.text import shorten
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.data.task_files.notation import is_number, plain_numbers
from evomesh.data.task_files.records import Table
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import MATCH_CASE, answer_problem, answers, as_reply, is_worked_out, plain
from evomesh.scorers.choice import offered_choices, right_letter
from evomesh.scorers.formulas import is_prose
from evomesh.scorers.marks import asks_for_mark, worked_result
from evomesh.scorers.numerals import as_number
from evomesh.scorers.text import prompt_text

_LONG_ANSWER_LENGTH = 200
_MIN_SENTENCE_WORDS = 5
# Scripts without spaces have about two letters a word.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,2}|\p{L}[^\s\p{Han}\p{Hiragana}\p{Katakana}]+")
_MAJORITY_SHARE = 0.9  # public files have a few rows that are unlike the others
_LATEX = re.compile(r"\\(?:[dt]?frac|sqrt|pi|infty|circ|cdot|times|binom|left|le|ge|leq|geq|begin)(?![a-zA-Z])|\^\{")
_FRACTION = re.compile(r"-?(?:[1-9]\d* )?[1-9]\d*/[1-9]\d*")
_POWER = re.compile(r"[a-z\d)]\^\d")


def choose_scorer(rows: dict[str, TaskRow], table: Table, options: TaskFileOptions) -> str:
    """Choose the scorer, and check the answers against it. Numbers are rewritten in plain notation."""
    tasks = list(rows.values())
    if options.scorer is None and _are_versions(tasks):
        scorer = "exact"
    else:
        if options.scorer in (None, "number"):
            _write_numbers_plainly(rows, table, options)
        scorer = options.scorer or default_scorer(tasks)
    for place, row in rows.items():
        problem = answer_problem(scorer, row.answer)
        if problem:
            answer = shorten(repr(row.answer), 60)
            raise Invalid(f"{place}: the answer {answer} {problem}, so `{scorer}` can't score it.")
    if scorer == "exact":
        _keep_symbols_apart(tasks, table.notes)
        if options.scorer is None and all(_is_json_object(row.answer) for row in tasks):
            table.notes.append(
                "The answers are JSON. --scorer json gives credit for each field, and --schema FILE enforces a form."
            )
        are_long = median(len(as_reply(row.answer)) for row in tasks) > _LONG_ANSWER_LENGTH
        if are_long and (options.scorer or not is_free_text(tasks)):
            table.notes.append("The answers are long, and a model will hardly match one exactly. See --scorer.")
    return scorer


def is_free_text(rows: Sequence[TaskRow]) -> bool:
    """Whether the answers are sentences, which a right reply would word otherwise."""
    sample = rows[:: max(1, len(rows) // 1000)]
    texts = [answers(row.answer)[0] for row in sample]
    if not all(isinstance(text, str) for text in texts):
        return False
    are_labels = 3 * len(set(texts)) <= len(texts)
    are_json = 2 * sum(text.lstrip().startswith(("{", "[")) for text in texts) > len(texts)
    if are_labels or are_json:
        return False
    return median(len(_WORD.findall(text)) for text in texts) >= _MIN_SENTENCE_WORDS


def default_scorer(rows: Sequence[TaskRow]) -> str:
    all_answers = [answer for row in rows for answer in answers(row.answer)]
    if not all(isinstance(answer, str) for answer in all_answers):
        return "exact"
    if all(is_number(answer) or _ends_in_number(answer) for answer in all_answers):
        return "number"
    if _holds_for_most(rows, _is_multiple_choice):
        return "choice"
    if _holds_for_most(rows, _marks_result) or _are_formulas(all_answers):
        return "math"
    return "exact"


def _write_numbers_plainly(rows: dict[str, TaskRow], table: Table, options: TaskFileOptions) -> None:
    if not all(isinstance(row.answer, str) for row in rows.values()):
        return
    cells = [(place, row.answer) for place, row in rows.items()]
    marked = {text for _, text in cells if "." in text or "," in text}
    are_number_cells = bool(marked) and marked <= table.number_texts
    numbers = plain_numbers(cells, table.separator or ",", "." if are_number_cells else options.decimal_mark)
    if numbers is None:
        return
    changed = [(text, number) for (_, text), number in zip(cells, numbers, strict=True) if text != number]
    if changed:
        text, number = max(changed, key=lambda pair: len(pair[0]) - len(pair[1]))
        table.notes.append(f"Answers are read as numbers, {text!r} as {number}. If they are none, give --scorer exact.")
    for row, number in zip(rows.values(), numbers, strict=True):
        row.answer = number


def _holds_for_most(rows: Sequence[TaskRow], fits: Callable[[TaskRow], bool]) -> bool:
    """Stops early, since a file may have a million rows."""
    exceptions_left = len(rows) - round(_MAJORITY_SHARE * len(rows))
    for row in rows:
        if not fits(row):
            exceptions_left -= 1
        if exceptions_left < 0:
            return False
    return True


def _are_versions(rows: Sequence[TaskRow]) -> bool:
    """As a number, 3.10 would be 3.1."""
    if not all(isinstance(row.answer, str) and re.fullmatch(r"\d+\.\d+", row.answer) for row in rows):
        return False
    about_versions = sum(bool(re.search(r"(?i)\b(?:version|release)s?\b", prompt_text(row.prompt))) for row in rows)
    return 2 * about_versions >= len(rows)


def _is_json_object(answer: object) -> bool:
    return all(isinstance(parse_if_json(alternative), dict) for alternative in answers(answer))


def _ends_in_number(answer: str) -> bool:
    result = worked_result(answer)
    return result is not None and as_number(result) is not None and answer_problem("number", answer) is None


def _is_multiple_choice(row: TaskRow) -> bool:
    choices = offered_choices(prompt_text(row.prompt))
    return bool(choices) and all(right_letter(answer, choices) for answer in answers(row.answer))


def _marks_result(row: TaskRow) -> bool:
    return asks_for_mark(prompt_text(row.prompt)) or all(map(is_worked_out, answers(row.answer)))


def _are_formulas(all_answers: Sequence[str]) -> bool:
    """Fractions alone could be dates, so they count only among numbers."""
    if any(_LATEX.search(answer) or _POWER.search(answer) for answer in all_answers):
        formulas = [answer for answer in all_answers if re.search(r"[\d\\]", answer) and not is_prose(answer)]
        return 2 * len(formulas) > len(all_answers)
    return any(map(is_number, all_answers)) and all(
        is_number(answer) or _FRACTION.fullmatch(answer) for answer in all_answers
    )


def _keep_symbols_apart(rows: Sequence[TaskRow], notes: list[str]) -> None:
    """`Co` and `CO`, or `mW` and `MW`, are two answers. `Yes` and `yes` are one that was typed in two ways."""
    spellings: defaultdict[str, set[str]] = defaultdict(set)
    for row in rows:
        if isinstance(row.answer, str):
            spellings[plain(row.answer)].add(plain(row.answer, match_case=True))
    symbols = {name for name, variants in spellings.items() if len(variants) > 1 and len(name) <= 2} - {"no", "ok"}
    if not symbols:
        return
    for row in rows:
        if isinstance(row.answer, str) and plain(row.answer) in symbols:
            row.more = row.more | {MATCH_CASE: True}
    example = " and ".join(map(repr, sorted(spellings[min(symbols)])))
    notes.append(f"Case counts in short answers that differ by nothing else, such as {example}.")
