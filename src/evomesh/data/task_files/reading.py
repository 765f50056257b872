"""From a file's records to tasks. With one bad row none is read, and the error names it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from evomesh.core.errors import Invalid, located
from evomesh.core.text import storable
from evomesh.data.task_files import checks, columns, ratings
from evomesh.data.task_files.assertions import unwrap_assertions
from evomesh.data.task_files.cells import as_text, unfolded
from evomesh.data.task_files.choices import add_choices
from evomesh.data.task_files.columns import Values, cell
from evomesh.data.task_files.default_scorer import is_free_text, settle_answers
from evomesh.data.task_files.duplicates import drop_leaks, merge_repeats
from evomesh.data.task_files.layout import Layout, TaskFileOptions, is_header, lay_out, resembles_header
from evomesh.data.task_files.rows import add_system_message, read_row
from evomesh.data.task_files.sources import Source, as_sources, joined, read_each
from evomesh.data.task_files.tables import Record, Table, key, read_table
from evomesh.data.task_files.task_set import Document, TaskRow, TaskSet

TOTAL = re.compile("(grand|sub)?totals?|sum|summe|gesamt|gesamtergebnis|somme|suma|totale|totaal|итого|合計|合计|总计")


@dataclass(frozen=True)
class ParsedTasks:
    rows: list[TaskRow]  # as they stand in the file
    scorer: str
    notes: list[str]
    verbatim: bool = False
    official_test: bool = False  # the test tasks came in a file of their own
    free_text: bool = False

    def task_set(self, corpus: Sequence[Document] = ()) -> tuple[TaskSet, list[str]]:
        rows, leaks = drop_leaks(self.rows)
        rows, repeats = merge_repeats(rows, official_test=self.official_test)
        tasks = TaskSet(
            scorer=self.scorer, rows=rows, corpus=list(corpus), verbatim=self.verbatim, free_text=self.free_text
        )
        return tasks, [*self.notes, *leaks, *repeats]


def read_tasks(
    files: bytes | Sequence[Source], options: TaskFileOptions, *, searched: bool = False, every_column: bool = False
) -> ParsedTasks:
    """All files are read with one layout and one scorer."""
    sources = as_sources(files)
    tables = read_each(sources, partial(_read_file, options=options, searched=searched))
    every_column |= options.plugged_in
    whole = joined(tables)
    found = _by_key(whole.records)
    with sources[0].naming_errors():
        layout = lay_out(_names(whole.records), list(found.values()), options, searched)
    rating = None if options.plugged_in else ratings.find_rating(found, layout)

    rows: dict[str, TaskRow] = {}
    for source, table in zip(sources, tables, strict=True):
        own = {place: found[place] for place, _ in table.records}
        with source.naming_errors():
            notes = _check_columns(table, layout) if len(tables) > 1 else []
            if rating:
                notes += _drop_rated_bad(own, rating)
        whole.notes += map(source.place, notes) if len(tables) > 1 else notes
        if table.separator:
            _drop_total(own, layout, whole.notes)
            _unfold(own, layout.answer)
        for place, values in own.items():
            with located(place):
                row = read_row(values, layout, options, every_column)
                checks.refuse_templated(row)
            row.split = source.split or row.split
            rows[place] = row

    warnings = add_choices(rows, found, layout.choices, options.first_choice) if layout.choices else []
    for place, row in rows.items():
        system = as_text(cell(found[place], layout.system))
        if system:
            add_system_message(row, system)
    if not options.prompt_column:
        unseen = checks.check_unused_columns(rows, found, layout)
        warnings += [] if every_column else unseen
    if not options.plugged_in:
        asserted, notes = unwrap_assertions(rows, layout.answer, options.scorer)
        options = options.model_copy(update={"scorer": asserted})
        whole.notes += notes
        warnings += [] if layout.choices else checks.check_answers_in_prompts(list(rows.values()))

    scorer = settle_answers(rows, whole, options)
    free_text = options.scorer is None and scorer == "exact" and not searched and is_free_text(list(rows.values()))
    notes = [*whole.notes, _summary(layout, options, scorer, every_column, rating), *warnings]
    if free_text:
        notes.append("The answers are free text, so a model is judged by its held-out loss. See --scorer and --metric.")
    official_test = any(one.split == "test" for one in sources)
    return ParsedTasks(list(rows.values()), scorer, notes, official_test=official_test, free_text=free_text)


def _read_file(data: bytes, options: TaskFileOptions, searched: bool) -> Table:
    """A file that has no tasks of its own is refused here, where the message can name it."""
    fits = partial(is_header, options=options)
    table = read_table(data, options.encoding, fits, options.shape, partial(resembles_header, options=options))
    table.records = [(place, columns.flattened(storable(values))) for place, values in table.records]
    names = _names(table.records)
    if table.records and not fits(names):
        try:
            lay_out(names, list(_by_key(table.records).values()), options, searched)
        except Invalid as error:
            if table.nested_rows:
                raise Invalid(f"The tasks are in nested lists. Read them with --rows {table.nested_rows}") from error
            if table.separator and not options.header and not resembles_header(names, options):
                raise Invalid(
                    f"{error} If the first row is a task and no header, name the columns with --header, such as "
                    "--header prompt,answer or --header question,A,B,C,D,answer."
                ) from error
            raise
    return table


def _names(records: Sequence[Record]) -> list[str]:
    """Each as it is first spelt."""
    names: dict[str, str] = {}
    for _, values in records:
        for name in values:
            names.setdefault(key(name), name)
    return list(names.values())


def _by_key(records: Sequence[Record]) -> dict[str, Values]:
    return {place: {key(name): value for name, value in values.items()} for place, values in records}


def _check_columns(table: Table, layout: Layout) -> list[str]:
    """One of several files may lack a column that the others have."""
    names = _names(table.records)
    known = set(map(key, names))
    for name in (layout.question, layout.answer):
        if name and key(name) not in known:
            raise Invalid(
                f"There is no column {name!r}, which another file has. Name the columns alike in all files. "
                f"{columns.listing(names)}"
            )
    missing = [name for name in (*layout.prompt, *layout.choices[:1]) if key(name) not in known]
    return [f"Warning: the prompts lack {columns.listed(missing)}, which another file has."] if missing else []


def _drop_rated_bad(found: dict[str, Values], rating: str) -> list[str]:
    bad = [place for place, values in found.items() if ratings.is_bad(values, rating)]
    if len(bad) == len(found):
        raise Invalid(
            f"{rating!r} rates every reply as bad, so there is no answer to learn. If it is the answer itself, "
            "name it with --answer-column."
        )
    for place in bad:
        del found[place]
    return [f"Rows whose reply {rating!r} rates as bad are left out: {len(bad):,}."] if bad else []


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


def _summary(layout: Layout, options: TaskFileOptions, scorer: str, every_column: bool, rating: str | None) -> str:
    if layout.answer:
        answer = repr(layout.answer)
    else:
        answer = "its last reply, if any" if options.plugged_in else "its last reply"
    used = [*layout.prompt, *layout.choices]
    words = f"The prompt is {' + '.join(map(repr, used))}, the answer is {answer}, and the scorer is {scorer}."
    # An object is named by its values, of which some may be used.
    unused = [
        name for name in layout.unused if not any(one.startswith(f"{name}.") for one in (*used, layout.answer or ""))
    ]
    unused = [name for name in unused if name != rating and name.rpartition(".")[0] not in unused]
    if unused and not every_column:
        words += f" Not used: {columns.listed(unused)}."
    return words
