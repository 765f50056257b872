"""Which of a file's columns make up its tasks."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, model_validator

from evomesh.core.errors import Invalid
from evomesh.core.names import Name
from evomesh.core.validation import StrictModel
from evomesh.data.task_files import choices, columns
from evomesh.data.task_files.cells import as_conversation, as_text, has_roles
from evomesh.data.task_files.columns import Values, cell, name_key
from evomesh.data.task_files.notation import Mark
from evomesh.data.task_files.records import HeaderTest, Table
from evomesh.data.task_files.tables import read_table
from evomesh.data.task_files.task_set import JsonSchema
from evomesh.scorers import NO_SCORER, SCORERS
from evomesh.scorers.marks import worked_result

_CONVERSATION = columns.PROMPT[:1]
NO_CHOICES = ["none"]


class TaskFileOptions(StrictModel):
    scorer: Name | None = Field(
        default=None,
        description=f"{', '.join(SCORERS)}, a plug-in, or none for an agent that gives its own rewards. "
        "By default the one that suits the answers.",
    )
    prompts_only: bool | None = Field(
        default=None,
        strict=False,  # a query has it as text
        description="Read only the prompts, for a judge to score. --judge needs it only to ignore answers.",
    )
    prompt_column: list[str] | None = Field(default=None, description="Give it again to join several columns.")
    answer_column: str | None = Field(default=None, description="In JSON, `a.b` names a value inside an object.")
    choices_column: list[str] | None = Field(
        default=None, description="One column with all choices, or give it again for each. `none` leaves them out."
    )
    schema_column: str | None = Field(
        default=None, description="The column with the JSON Schema that a row's reply must fit. `none` leaves it out."
    )
    json_schema: JsonSchema | None = Field(default=None, description="The content of --schema, for all rows.")
    first_choice: Literal["0", "1"] | None = Field(
        default=None, description="For answers that are numbers of choices: the number of the first."
    )
    empty_answer: str | None = Field(default=None, description="The answer for rows that have none.")
    header: str | None = Field(
        default=None, description="For a file with no header row: its columns, such as question,A,B,C,D,answer."
    )
    rows: str | None = Field(
        default=None, description="For nested JSON: where the rows are, such as data.paragraphs.qas."
    )
    sheet: str | None = Field(default=None, description="For a workbook: the name of the sheet that has the tasks.")
    encoding: str | None = Field(default=None, description="For a file that is not UTF-8 or UTF-16, such as cp1251.")
    decimal_mark: Mark | None = Field(default=None, description="For answers such as 1,234 that can be read both ways.")

    @model_validator(mode="after")
    def _check_prompts_only(self) -> Self:
        if self.prompts_only and (self.scorer not in (None, NO_SCORER) or self.answer_column or self.empty_answer):
            raise ValueError("prompts_only: not with a scorer, an answer column or an empty answer")
        return self

    @property
    def has_plugin_scorer(self) -> bool:
        """Whether a plug-in or a judge scores the tasks, which keep every column, and may need no answer."""
        return bool(self.prompts_only) or (self.scorer is not None and self.scorer not in SCORERS)

    def read_table(
        self, data: bytes, is_header: HeaderTest, resembles: HeaderTest | None = None, *, prompts_only: bool = False
    ) -> Table:
        return read_table(
            data,
            is_header,
            self.encoding,
            self.header,
            self.rows,
            resembles,
            sheet=self.sheet,
            prompts_only=prompts_only,
        )


@dataclass(frozen=True)
class Layout:
    """The names of the columns, by what they hold."""

    prompt: list[str]
    question: str  # the column of `prompt` that every file must have
    is_conversation: bool
    choices: list[str]  # one column with all of them, or one for each
    answer: str | None  # None: a conversation's last reply
    system: str | None
    sources: str | None
    split: str | None
    unused: list[str]
    schema: str | None = None


def is_header(names: list[str], options: TaskFileOptions) -> bool:
    if not _has_prompt(names, options):
        return False
    is_conversation = bool(columns.find(names, _CONVERSATION))
    return _has_answer(names, options) or options.has_plugin_scorer or is_conversation


def resembles_header(names: list[str], options: TaskFileOptions) -> bool:
    """A lone `A` is likelier the answer in a row of data than the name of a column."""
    words = [name for name in names if len(name.strip()) > 1]
    return len(names) > 1 and (_has_prompt(words, options) or _has_answer(words, options))


def find_layout(names: list[str], rows: Sequence[Values], options: TaskFileOptions, searched: bool) -> Layout:
    """Tasks that are `searched` for in a corpus may name their sources, and are not given their context."""
    filled_keys = {key for row in rows for key, value in row.items() if value not in (None, "", [])}
    filled = [name for name in names if name_key(name) in filled_keys]
    answer = None if options.prompts_only else _find_answer(names, filled, options)
    if not (options.answer_column or options.scorer or options.prompt_column or searched):
        answer = _find_working(filled, rows, answer) or answer
    filled = [name for name in filled if not is_within(name, answer)]

    if options.prompt_column:
        prompt = [columns.named(names, wanted, "--prompt-column") for wanted in options.prompt_column]
        prompt = [_question_within(name, filled, ("messages stem",)) or name for name in prompt]
        question = prompt[0]
    else:
        question = _find_question(names, filled, rows, answer)
        prompt = [question]
    is_conversation = has_roles(_first_value(rows, question))
    nearby = _by_short_name(prompt, filled)
    if not (options.prompt_column or is_conversation):
        prompt = _with_material(question, nearby, rows, searched)
    if name_key(answer) == "label" and not options.answer_column and _ends_in_reply(_first_value(rows, question)):
        answer = None  # the label rates that reply
        filled += columns.candidates(names, ("label",))
    if answer is None and not (options.has_plugin_scorer or is_conversation or columns.find(prompt, _CONVERSATION)):
        raise no_answer_error(names)

    choice_columns = _find_choices(names, nearby, rows, answer, options)
    if set(prompt) <= set(choice_columns):  # such as the columns `a` and `b`, named as the prompt
        choice_columns = []
    prompt = [name for name in prompt if name not in choice_columns]
    if question not in prompt:
        question = prompt[0]

    others = {short: name for short, name in nearby.items() if name not in prompt}
    system_name = columns.find(list(others), columns.SYSTEM)
    system = others[system_name] if system_name else None
    split = columns.find(filled, ("split",))
    sources = columns.find(filled, columns.SOURCES) if searched else None
    used = [*prompt, *choice_columns, answer, system, split, sources]
    unused = [name for name in filled if not any(is_within(name, outer) for outer in used)]
    return Layout(prompt, question, is_conversation, choice_columns, answer, system, sources, split, unused)


def no_answer_error(names: Sequence[str]) -> Invalid:
    hint = "Call one `answer`, or name it with --answer-column. Without answers, train with --judge."
    return Invalid(f"No column holds the answer. {hint} {columns.describe(names)}")


def _has_prompt(names: list[str], options: TaskFileOptions) -> bool:
    if options.prompt_column:
        return set(map(name_key, options.prompt_column)) <= set(map(name_key, names))
    return bool(columns.find(names, columns.PROMPT))


def _has_answer(names: list[str], options: TaskFileOptions) -> bool:
    if options.answer_column:
        return name_key(options.answer_column) in map(name_key, names)
    return bool(columns.find(names, columns.ANSWER))


def is_within(name: str, outer: str | None) -> bool:
    return outer is not None and (name == outer or name.startswith(f"{outer}."))


def _first_value(rows: Sequence[Values], name: str) -> object:
    return next((cell(row, name) for row in rows if cell(row, name)), None)


def _find_answer(names: list[str], filled: list[str], options: TaskFileOptions) -> str | None:
    if options.answer_column:
        return columns.named(names, options.answer_column, "--answer-column")
    taken = [name_key(name) for name in (*(options.prompt_column or ()), *(options.choices_column or ()))]
    free = [name for name in names if name_key(name) not in taken]
    free_and_filled = [name for name in free if name in filled]
    answer = columns.find(free_and_filled, columns.ANSWER, "--answer-column") or columns.find(free, columns.ANSWER)
    if name_key(answer) == "reference":
        # It may be the right answer, or a citation. Beside a column such as `response`, this asks the user to choose.
        columns.find(free_and_filled, (f"reference {columns.ANSWER[2]}",), "--answer-column")
    if name_key(answer) == "a" and columns.find(names, ("b",)):  # the first of several choices
        return None
    return answer


def _find_working(filled: list[str], rows: Sequence[Values], answer: str | None) -> str | None:
    """The column of worked solutions, if each ends in its row's answer. Bare answers would teach a model to guess."""
    solution = columns.find(filled, ("solution",))
    if not (solution and answer):
        return None
    for row in rows:
        result = worked_result(as_text(cell(row, solution)))
        if result is None or result.split() != as_text(cell(row, answer)).split():
            return None
    return solution


def _find_question(names: list[str], filled: list[str], rows: Sequence[Values], answer: str | None) -> str:
    question = columns.find(filled, columns.PROMPT, "--prompt-column")
    question = question or columns.find([name for name in names if name != answer], columns.PROMPT)
    if not question:
        hint = "Call one `prompt`, or name it with --prompt-column."
        raise Invalid(f"No column holds the prompt. {hint} {columns.describe(names)}")
    while isinstance(_first_value(rows, question), dict):
        inner = _question_within(question, filled, columns.PROMPT)
        if not inner:
            parts = [name for name in filled if name.startswith(f"{question}.")]
            raise Invalid(
                f"{question!r} is an object, and none of its values is named as a prompt: {columns.quoted(parts)}. "
                f"Name them with --prompt-column, or give --prompt-column {shlex.quote(question)} for its JSON."
            )
        question = inner
    return question


def _question_within(outer: str, filled: list[str], ranks: columns.Ranks) -> str | None:
    inner = [name.removeprefix(f"{outer}.") for name in filled if name.startswith(f"{outer}.")]
    found = columns.find(inner, ranks, "--prompt-column")
    return f"{outer}.{found}" if found else None


def _by_short_name(prompt: list[str], filled: list[str]) -> dict[str, str]:
    """The columns by their short names. Beside `question.stem`, `question.choices` is `choices`."""
    outers = {name.rpartition(".")[0] for name in prompt} - {""}
    nearby = {name: name for name in filled if not any(part.startswith(f"{name}.") for part in prompt)}
    for name in filled:
        outer, _, inner = name.rpartition(".")
        if outer in outers:
            nearby.pop(name, None)
            nearby[inner] = name
    return nearby


def _ends_in_reply(value: object) -> bool:
    try:
        messages = as_conversation(value) if has_roles(value) else None
    except Invalid:
        return False  # reading the row will say what is wrong with it, and where
    return bool(messages and messages[-1]["role"] == "assistant")


def _with_material(question: str, nearby: dict[str, str], rows: Sequence[Values], searched: bool) -> list[str]:
    """The prompt's columns in order: the question, and the context or input that it is about."""

    def columns_named(ranks: columns.Ranks) -> list[str]:
        found = [nearby[short] for rank in ranks for short in columns.candidates(nearby, (rank,))]
        return [name for name in found if name != question and not _is_in_question(name, question, rows)]

    context = [] if searched else columns_named(columns.CONTEXT)
    material = [name for name in columns_named(columns.MATERIAL) if not _repeats_row(name, question, rows)]
    if name_key(question).rpartition(".")[2].startswith(("q", "stem")):
        return [*context, *material, question]
    return [*context, question, *material]


def _is_in_question(name: str, question: str, rows: Sequence[Values]) -> bool:
    return all(as_text(cell(row, name)) in as_text(cell(row, question)) for row in rows)


def _repeats_row(name: str, question: str, rows: Sequence[Values]) -> bool:
    """Alpaca's `text` has the question again, and then its answer."""
    filled = [row for row in rows if cell(row, name)]
    repeats = 0
    for row in filled:
        text = as_text(cell(row, name))
        question_text = as_text(cell(row, question))
        if question_text and question_text in text and not text.endswith(question_text):
            repeats += 1
    return 2 * repeats > len(filled)


def _find_choices(
    names: list[str], nearby: dict[str, str], rows: Sequence[Values], answer: str | None, options: TaskFileOptions
) -> list[str]:
    if options.choices_column == NO_CHOICES:
        return []
    if options.choices_column:
        return [columns.named(names, wanted, "--choices-column") for wanted in options.choices_column]
    # A column that is blank throughout still has its place among `A`, `B` and `C`.
    blank = [name for name in names if name != answer and "." not in name and not _first_value(rows, name)]
    blank = [name for name in blank if not columns.find([name], columns.CHOICES)]
    return choices.find_columns({name: name for name in blank} | nearby, rows, answer)
