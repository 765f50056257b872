"""Which of a file's columns make up its tasks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from evomesh.environments.task_files import columns
from evomesh.environments.task_files.cells import as_text
from evomesh.environments.task_files.notation import Mark
from evomesh.environments.task_files.scorers import SCORERS
from evomesh.environments.task_files.tables import key
from evomesh.errors import Invalid
from evomesh.names import Name
from evomesh.validation import Strict

Values = dict[str, Any]  # a row, by the keys of its columns


class Options(Strict):
    scorer: Name | None = Field(
        default=None,
        description="exact, contains, number, regex, a plug-in, or none for an agent that gives its own rewards. "
        "By default number if all answers are, else exact.",
    )
    prompt_column: list[str] | None = Field(default=None, description="Give it again to join several columns.")
    answer_column: str | None = Field(default=None, description="In JSON, `a.b` names a value inside an object.")
    encoding: str | None = Field(default=None, description="For a file that is not UTF-8 or UTF-16, such as cp1251.")
    decimal_mark: Mark | None = Field(default=None, description="For answers such as 1,234 that can be read both ways.")

    @property
    def plugged_in(self) -> bool:
        """Such a scorer gets every column, and may need no answer."""
        return self.scorer is not None and self.scorer not in SCORERS


@dataclass(frozen=True)
class Layout:
    prompt: list[str]
    choices: list[str]  # one column with all of them, or one for each
    answer: str | None  # None: a conversation's last reply
    system: str | None
    sources: str | None
    split: str | None
    unused: list[str]


def is_header(names: list[str], options: Options) -> bool:
    keys, wanted = set(map(key, names)), options.prompt_column
    prompt = keys >= set(map(key, wanted)) if wanted else columns.find(names, columns.PROMPT)
    answer = key(options.answer_column) in keys if options.answer_column else columns.find(names, columns.ANSWER)
    return bool(prompt and (answer or options.plugged_in or columns.find(names, columns.PROMPT[:1])))


def lay_out(names: list[str], rows: Sequence[Values], options: Options, searched: bool) -> Layout:
    """Tasks that are `searched` for in a corpus may name their sources, and are not given their context."""
    full = {known for row in rows for known, value in row.items() if value not in (None, "")}
    filled = [name for name in names if key(name) in full]
    answer = _answer(names, filled, options)
    filled = [name for name in filled if name != answer]
    choices: list[str]
    if options.prompt_column:
        prompt, choices = [columns.named(names, wanted, "--prompt-column") for wanted in options.prompt_column], []
    else:
        main = columns.find(filled, columns.PROMPT, "--prompt-column")
        if not (main := main or columns.find([name for name in names if name != answer], columns.PROMPT)):
            hint = "The first row must name the columns. Call one `prompt`, or name it with --prompt-column."
            raise Invalid(f"No column holds the prompt. {hint} {columns.listing(names)}")
        if columns.find([main], columns.PROMPT[:1]):  # a conversation is whole, and `label` beside it is a rating
            prompt, choices = [main], []
            answer = (
                None
                if key(answer) == "label" and not options.answer_column and _ends_in_reply(rows[0], main)
                else answer
            )
        else:
            prompt, choices = _with_material(main, filled, rows[0], searched), _choices(filled, rows, answer)
    if answer is None and not (options.plugged_in or columns.find(prompt, (*columns.PROMPT[:1], "prompt"))):
        raise no_answer(names)
    system, split = columns.find(filled, columns.SYSTEM), columns.find(filled, ("split",))
    sources = columns.find(filled, columns.SOURCES) if searched else None
    used = [*prompt, *choices, *filter(None, (answer, system, split, sources))]
    unused = [name for name in filled if not any(name == one or name.startswith(f"{one}.") for one in used)]
    return Layout(prompt, choices, answer, system, sources, split, unused)


def no_answer(names: Sequence[str]) -> Invalid:
    hint = "Call one `answer`, or name it with --answer-column."
    return Invalid(f"No column holds the answer. {hint} {columns.listing(names)}")


def _answer(names: list[str], filled: list[str], options: Options) -> str | None:
    if options.answer_column:
        return columns.named(names, options.answer_column, "--answer-column")
    free = [name for name in names if key(name) not in map(key, options.prompt_column or ())]
    answer = columns.find([name for name in free if name in filled], columns.ANSWER, "--answer-column")
    answer = answer or columns.find(free, columns.ANSWER)
    if key(answer) == "reference":  # which may be the right answer, or where it was found
        columns.find([name for name in free if name in filled], (f"reference {columns.ANSWER[2]}",), "--answer-column")
    return None if key(answer) == "a" and columns.find(names, ("b",)) else answer


def _ends_in_reply(row: Values, name: str) -> bool:
    return bool(re.findall("assistant|user", as_text(row.get(key(name))))[-1:] == ["assistant"])


def _with_material(main: str, filled: list[str], first: Values, searched: bool) -> list[str]:
    """Without these the question would be another one. Alpaca's `text` only repeats the row, answer and all."""
    asked = as_text(first.get(key(main)))
    others = [name for name in filled if name != main and not (asked and asked in as_text(first.get(key(name))))]
    context = None if searched else columns.find(others, columns.CONTEXT)
    material = columns.find(others, columns.MATERIAL)
    question = key(main).startswith("q")
    return list(filter(None, (context, *((material, main) if question else (main, material)))))


def _choices(filled: list[str], rows: Sequence[Values], answer: str | None) -> list[str]:
    if listed := columns.find(filled, columns.CHOICES):
        return [listed]
    for pattern in ("(option|choice|answer)[a-h]", r"(option|choice)\d", "[a-h]"):
        found = sorted((name for name in filled if re.fullmatch(pattern, key(name))), key=key)
        # Columns that are just named a and b may be anything, so the answers must be among them.
        among = all(
            any(
                as_text(row.get(key(answer))).lower() in (key(name), as_text(row.get(key(name))).lower())
                for name in found
            )
            for row in rows
        )
        if len(found) > 1 and (among or pattern != "[a-h]"):
            return found
    return []
