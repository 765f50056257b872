"""Multiple choice: finding the choices, writing them into the prompt, and turning the answer into a letter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase

from evomesh.core.errors import Invalid, located
from evomesh.core.text import shorten
from evomesh.data.task_files import columns
from evomesh.data.task_files.cells import as_choices, as_text
from evomesh.data.task_files.columns import Values, cell, name_key
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import answers

# What the names of one column for each choice begin with, as in `option_a` or `ending0`.
_SURE_PREFIXES = ("option", "choice")
_POSSIBLE_PREFIXES = ("answer", "ans", "opt", "op", "ending", "sol", "solution", "alternative", "")
_LABELLED = re.compile(r"\(?([A-Za-z])\s*[.):]\s*(\S.*)", re.DOTALL)
_BARE_LABEL = re.compile(r"(?:(?:option|choice|answer)[ _]?)?[(\[]?([a-z]|\d{1,3})[.)\]]?")
_WHOLE_NUMBER = re.compile(r"\d{1,3}([.,]0+|(\.0+)?[eE]\+?0+)")
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:[ ,;]*[A-Z]){1,7}")


@dataclass(frozen=True)
class Choice:
    label: str  # as the prompt shows it
    text: str  # empty for a column that this row leaves blank
    file_label: str | None  # as the file has it
    file_text: str


def find_columns(names: dict[str, str], rows: Sequence[Values], answer: str | None) -> list[str]:
    """One column with all the choices, or one for each. `names` has each column under its short name."""
    single = columns.find(list(names), columns.CHOICES, "--choices-column")
    if single:
        return [names[single]]
    by_key = {name_key(short): name for short, name in names.items()}
    for prefix in (*_SURE_PREFIXES, *_POSSIBLE_PREFIXES):
        for suffixes in (ascii_lowercase, range(100), range(1, 100)):
            keys = (f"{prefix}{suffix}" for suffix in suffixes)
            series = [by_key[key] for key in takewhile(lambda key: key in by_key, keys)]
            if len(series) < 2:
                continue
            # Three lettered columns are choices whatever the answers say, unless they hold only numbers.
            is_lettered = suffixes is ascii_lowercase and len(series) > 2
            has_words = any(re.search(r"[^\W\d]", as_text(cell(row, series[0]))) for row in rows)
            if prefix in _SURE_PREFIXES or (is_lettered and has_words) or _answers_point_at(series, rows, answer):
                return series
    return []


def add_choices(
    rows: dict[str, TaskRow], records: dict[str, Values], names: Sequence[str], first_choice: str | None
) -> tuple[bool, list[str]]:
    """Change the rows in place. Returns whether the choices got labels, and warnings."""
    choices_by_place = _choices_by_place(rows, records, names)

    answers_are_texts = all(_answer_is_a_text(rows[place], choices) for place, choices in choices_by_place.items())
    if first_choice is None and answers_are_texts:
        for place, choices in choices_by_place.items():
            _add_to_prompt(rows[place], choices, labelled=False)
        return False, []

    start = int(first_choice) if first_choice else _first_number(rows, choices_by_place)
    unmatched = []
    for place, choices in choices_by_place.items():
        row = rows[place]
        _add_to_prompt(row, choices, labelled=True)
        with located(place):
            labels = [_label_of(answer, choices, start) for answer in answers(row.answer) if isinstance(answer, str)]
        if labels and all(labels):
            row.answer = labels if isinstance(row.answer, list) else labels[0]
        elif row.answer is not None:
            unmatched.append(place)
    if not unmatched:
        return True, []
    example = f"{shorten(repr(rows[unmatched[0]].answer), 40)} ({unmatched[0]})"
    return True, [f"Warning: answers that are not one of their choices: {len(unmatched):,}, such as {example}."]


def add_choices_as_trained(
    rows: dict[str, TaskRow], records: dict[str, Values], names: Sequence[str], *, labelled: bool
) -> None:
    for place, choices in _choices_by_place(rows, records, names).items():
        _add_to_prompt(rows[place], choices, labelled=labelled)


def _choices_by_place(
    rows: dict[str, TaskRow], records: dict[str, Values], names: Sequence[str]
) -> dict[str, list[Choice]]:
    """Choices that are written out in one text go straight into their prompt."""
    choices_by_place: dict[str, list[Choice]] = {}
    for place, row in rows.items():
        with located(place):
            choices = _read_choices(records[place], names)
        if choices is None:
            text = as_text(cell(records[place], names[0]))
            if text not in _question(row):
                _append(row, text)
        elif any(choice.text for choice in choices):
            choices_by_place[place] = choices
    return choices_by_place


def _answer_is_a_text(row: TaskRow, choices: Sequence[Choice]) -> bool:
    """Whether the row's answer is the text of a choice, and not its label or number."""
    return any(row.answer == choice.text for choice in choices)


def _answers_point_at(names: Sequence[str], rows: Sequence[Values], answer: str | None) -> bool:
    """Columns named `a` and `b` may be anything. They are choices if most answers name one of them."""
    labels = {*ascii_lowercase[: len(names)], *map(str, range(len(names) + 1))}
    pointing = 0
    for row in rows:
        given = as_text(cell(row, answer))
        texts = [as_text(cell(row, name)).casefold() for name in names]
        labelled = _LABELLED.fullmatch(given)
        by_text = (labelled[2] if labelled else given).casefold() in texts
        by_letters = _SEVERAL_LETTERS.fullmatch(given) and set(re.findall("[a-z]", given.lower())) <= labels
        if given and (by_text or by_letters or _bare_label(given) in labels):
            pointing += 1
    return 2 * pointing > len(rows)


def _read_choices(values: Values, names: Sequence[str]) -> list[Choice] | None:
    pairs: list[tuple[str | None, str]] | None
    if len(names) == 1:
        pairs = as_choices(cell(values, names[0]))
    else:
        pairs = [(None, as_text(cell(values, name))) for name in names]
    if pairs is None:
        return None
    texts = _without_letters([text for _, text in pairs])
    choices = []
    for index, (file_label, file_text) in enumerate(pairs):
        if not file_label or file_label.isdecimal():
            label = _letter(index)
        else:
            label = file_label.upper() if len(file_label) == 1 else file_label
        choices.append(Choice(label, texts[index], file_label, file_text))
    return choices


def _without_letters(texts: list[str]) -> list[str]:
    """`A) up` and `B) down` would otherwise get a second letter each."""
    bare = []
    for index, text in enumerate(texts):
        labelled = _LABELLED.fullmatch(text)
        if labelled and labelled[1].upper() == _letter(index):
            bare.append(labelled[2])
        elif text:
            return texts
        else:
            bare.append("")
    return bare


def _add_to_prompt(row: TaskRow, choices: Sequence[Choice], *, labelled: bool) -> None:
    """Add the choices to the prompt, unless it lists them already."""
    shown = [choice for choice in choices if choice.text]
    question = _question(row)
    if all(_is_listed(choice, question, labelled) for choice in shown):
        return
    lines = [f"{choice.label}. {choice.text}" if labelled else choice.text for choice in shown]
    _append(row, "\n".join(lines))


def _is_listed(choice: Choice, question: str, needs_label: bool) -> bool:
    if choice.text not in question:
        return False
    if re.search(rf"(?<!\w){re.escape(choice.label)}[.):]\s*{re.escape(choice.text)}", question, re.IGNORECASE):
        return True
    return not needs_label and choice.text in (line.strip("-* ") for line in question.splitlines())


def _question(row: TaskRow) -> str:
    return str(row.messages[-1]["content"])


def _append(row: TaskRow, lines: str) -> None:
    text = f"{_question(row)}\n\n{lines}"
    if isinstance(row.prompt, str):
        row.prompt = text
    else:
        *earlier, last = row.prompt
        row.prompt = [*earlier, last | {"content": text}]


def _first_number(rows: dict[str, TaskRow], choices_by_place: dict[str, list[Choice]]) -> int | None:
    """Whether answers that are numbers of choices count from 0 or from 1. None for other answers."""
    numbers: dict[str, int] = {}
    text_count = 0
    for place, choices in choices_by_place.items():
        answer = rows[place].answer
        bare = _bare_label(answer) if isinstance(answer, str) else ""
        if bare.isdecimal() and bare not in [choice.file_label for choice in choices]:
            numbers[place] = int(bare)
        if _answer_is_a_text(rows[place], choices):
            text_count += 1
    if 2 * len(numbers) <= len(choices_by_place) or text_count > 0.9 * len(choices_by_place):
        return None
    lowest = min(numbers, key=lambda place: numbers[place])
    highest = max(numbers, key=lambda place: numbers[place] - len(choices_by_place[place]))
    from_zero = numbers[lowest] == 0
    from_one = numbers[highest] >= len(choices_by_place[highest])
    if from_zero and from_one:
        raise Invalid(
            f"The answers are numbers of choices, but {lowest} has 0, and {highest} has {numbers[highest]} with "
            f"{len(choices_by_place[highest])} choices. Correct one of them."
        )
    if not (from_zero or from_one):
        raise Invalid(
            "The answers are numbers of choices, but don't show if these count from 0 or from 1. "
            "Give --first-choice 0 or --first-choice 1."
        )
    return 0 if from_zero else 1


def _label_of(answer: str, choices: Sequence[Choice], start: int | None) -> str | None:
    bare = _bare_label(answer)
    if start is not None and bare.isdecimal():
        index = int(bare) - start
        if not (0 <= index < len(choices) and choices[index].text):
            raise Invalid(f"there is no choice number {bare}, counting from {start}. Correct that answer.")
        return choices[index].label
    shown = [choice for choice in choices if choice.text]
    for choice in shown:
        if bare == (choice.file_label or choice.label).casefold():
            return choice.label
    labelled = _LABELLED.fullmatch(answer)
    for choice in shown:
        if answer.casefold() in (choice.text.casefold(), choice.file_text.casefold()):
            return choice.label
        if labelled and (labelled[1].upper(), labelled[2]) == (choice.label, choice.text):
            return choice.label
    return None


def _bare_label(answer: str) -> str:
    """`b` for `(B)` or `option_b`, and `2` for `2.0`."""
    if _WHOLE_NUMBER.fullmatch(answer):
        return re.split("[.,eE]", answer)[0]
    label = _BARE_LABEL.fullmatch(answer.casefold())
    return label[1] if label else answer.casefold()


def _letter(index: int) -> str:
    """A to Z, then AA, BB and so on."""
    return ascii_uppercase[index % 26] * (index // 26 + 1)
