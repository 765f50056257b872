"""From a file's records to tasks. With one bad row none is read, and the error names it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evomesh.environments.base import Message, said
from evomesh.environments.pool import marked_split
from evomesh.environments.task_files import choices, columns
from evomesh.environments.task_files.cells import as_answer, as_choices, as_conversation, as_text, unfolded
from evomesh.environments.task_files.default_scorer import settle_answers
from evomesh.environments.task_files.duplicates import drop_leaks, merge_repeats
from evomesh.environments.task_files.layout import Layout, Options, Values, is_header, lay_out, no_answer
from evomesh.environments.task_files.sources import Source, as_sources, joined, read_each
from evomesh.environments.task_files.stored import Document, Row, TaskSet
from evomesh.environments.task_files.tables import key, read_table
from evomesh.errors import Invalid, located
from evomesh.text import shorten, storable
from evomesh.trajectories.messages import SYSTEM_ROLES
from evomesh.trajectories.record import digest

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!|ERROR!|SPILL!|#{4,})")
TOTAL = re.compile("(grand|sub)?totals?|sum|summe|gesamt|gesamtergebnis|somme|suma|totale|totaal|итого|合計|合计|总计")


@dataclass(frozen=True)
class Reading:
    rows: list[Row]  # as they stand in the file
    scorer: str
    notes: list[str]
    verbatim: bool = False
    official_test: bool = False  # the test tasks came in a file of their own

    def task_set(self, corpus: Sequence[Document] = ()) -> tuple[TaskSet, list[str]]:
        rows, leaks = drop_leaks(self.rows)
        rows, repeats = merge_repeats(rows, official_test=self.official_test)
        tasks = TaskSet(scorer=self.scorer, rows=rows, corpus=list(corpus), verbatim=self.verbatim)
        return tasks, [*self.notes, *leaks, *repeats]


def read_tasks(
    files: bytes | Sequence[Source], options: Options, *, searched: bool = False, every_column: bool = False
) -> Reading:
    """All files are read with one layout and one scorer."""
    sources = as_sources(files)
    tables = read_each(sources, lambda data: read_table(data, options.encoding, lambda row: is_header(row, options)))
    every_column |= options.plugged_in
    for table in tables:
        table.records = [(place, columns.flattened(storable(values))) for place, values in table.records]
    whole = joined(tables)
    names = {key(name): name for _, values in reversed(whole.records) for name in values}
    found = {place: {key(name): value for name, value in values.items()} for place, values in whole.records}
    with sources[0].naming_errors():
        layout = lay_out(list(names.values()), list(found.values()), options, searched)

    rows: dict[str, Row] = {}
    for source, table in zip(sources, tables, strict=True):
        own = {place: found[place] for place, _ in table.records}
        if table.separator:
            _drop_total(own, layout, whole.notes)
            _unfold(own, layout.answer)
        for place, values in own.items():
            with located(place):
                rows[place] = _row(values, layout, options, every_column)
            rows[place].split = source.split or rows[place].split
    if layout.choices:
        _add_choices(rows, found, layout)
    for place, row in rows.items():
        if (system := as_text(found[place].get(key(layout.system)))) and row.messages[0]["role"] not in SYSTEM_ROLES:
            row.prompt = [said("system", system), *row.messages]
    _refuse_collapse(list(rows.values()), layout, options)
    scorer = settle_answers(rows, whole, options)
    notes = [*whole.notes, _summary(layout, options, scorer, every_column)]
    return Reading(list(rows.values()), scorer, notes, official_test=any(one.split == "test" for one in sources))


def _drop_total(found: dict[str, Values], layout: Layout, notes: list[str]) -> None:
    place, last = next(reversed(found.items()))
    asked = as_text(last.get(key(layout.prompt[0])))
    if len(found) > 1 and TOTAL.fullmatch(key(asked)) and re.search(r"\d", as_text(last.get(key(layout.answer)))):
        notes.append(f"The last row ({place}, {asked!r}) is a spreadsheet's total, and is left out.")
        del found[place]


def _unfold(found: dict[str, Values], name: str | None) -> None:
    """Only if the whole column is lists or objects. Among texts, one in brackets is a text too."""
    inner = {}
    for place, values in found.items():
        with located(place):
            inner[place] = unfolded(values.get(key(name)))
    if all(isinstance(value, list | dict) for value in inner.values()):
        for place, value in inner.items():
            found[place][key(name)] = value


def _row(values: Values, layout: Layout, options: Options, every_column: bool) -> Row:
    def value(name: str | None) -> Any:
        cell = values.get(key(name)) if name else None
        if isinstance(cell, str) and _SPREADSHEET_ERROR.fullmatch(cell.strip()):
            raise Invalid(f"{name!r} holds the spreadsheet error {cell.strip()}. Mend that cell.")
        return cell

    answer = as_answer(value(layout.answer))
    prompt: str | list[Message]
    if len(layout.prompt) == 1 and (messages := as_conversation(value(layout.prompt[0]))):
        last = messages.pop() if messages[-1]["role"] == "assistant" else {}
        prompt, answer = messages, as_answer(last.get("content")) if answer is None else answer
        if not messages or messages[-1]["role"] in (*SYSTEM_ROLES, "assistant"):
            raise Invalid("the conversation has no question before its answer")
    elif layout.answer is None and not options.plugged_in:
        raise no_answer([*layout.prompt, *layout.unused])
    else:
        parts = (cell if isinstance(cell := value(name), list) else [cell] for name in layout.prompt)
        if not (prompt := "\n\n".join(filter(None, ("\n".join(map(as_text, part)) for part in parts)))):
            raise Invalid(f"the prompt ({layout.prompt[0]!r}) is empty. Fill it in, or delete the row.")
    if answer is None and (layout.answer or not options.plugged_in):
        raise Invalid(
            f"the answer{f' ({layout.answer!r})' * bool(layout.answer)} is empty. Fill it in, or delete the row."
        )
    split = marked_split(as_text(value(layout.split)))
    sources = unfolded(value(layout.sources)) or []
    titles = filter(None, map(as_text, sources if isinstance(sources, list) else as_text(sources).split("|")))
    more = {name: values.get(key(name)) for name in layout.unused if "." not in name} if every_column else {}
    return Row(
        prompt=prompt, answer=answer, split=split, sources=list(titles), more=json.loads(json.dumps(more, default=str))
    )


def _add_choices(rows: dict[str, Row], found: dict[str, Values], layout: Layout) -> None:
    offered: list[tuple[choices.Choices, Any]] = []
    for place, row in rows.items():
        cells = [found[place].get(key(name)) for name in layout.choices]
        listed: choices.Choices | None
        with located(place):
            listed = as_choices(cells[0]) if len(cells) == 1 else [(None, text) for text in map(as_text, cells) if text]
        if listed is None and (text := as_text(cells[0])):  # written out already
            row.prompt = f"{row.prompt}\n\n{text}"
        offered.append((listed or [], row.answer))
    for row, (lines, answer) in zip(rows.values(), choices.label(offered), strict=True):
        row.prompt, row.answer = f"{row.prompt}\n\n{lines}" if lines else row.prompt, answer


def _refuse_collapse(rows: list[Row], layout: Layout, options: Options) -> None:
    if layout.unused and not options.prompt_column:
        prompts, pairs = {digest(row.prompt) for row in rows}, {digest(row.prompt, row.answer) for row in rows}
        if 2 * len(prompts) <= len(pairs):
            raise Invalid(
                f"Most prompts have several answers, so a part of them may be in {_listed(layout.unused)}. Name each "
                "column of the prompt with --prompt-column."
            )


def _summary(layout: Layout, options: Options, scorer: str, every_column: bool) -> str:
    answer = (
        repr(layout.answer) if layout.answer else "its last reply, if any" if options.plugged_in else "its last reply"
    )
    words = f"The prompt is {' + '.join(map(repr, layout.prompt + layout.choices))}, the answer is {answer}, "
    unused = f" Not used: {_listed(layout.unused)}." if layout.unused and not every_column else ""
    return f"{words}and the scorer is {scorer}.{unused}"


def _listed(names: Sequence[str]) -> str:
    return shorten(", ".join(map(repr, names)), 200)
