"""From a file's records to tasks. One bad row refuses the whole file, and the error names that row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from evomesh.contracts.environments import PromptForm
from evomesh.core.errors import Invalid, located
from evomesh.core.messages import SYSTEM_ROLES
from evomesh.core.text import storable
from evomesh.data.task_files import checks, columns, ratings, schemas
from evomesh.data.task_files.assertions import unwrap_assertions
from evomesh.data.task_files.cells import as_text, parse_literal
from evomesh.data.task_files.choices import add_choices
from evomesh.data.task_files.columns import Values, cell, name_key
from evomesh.data.task_files.default_scorer import choose_scorer, is_free_text
from evomesh.data.task_files.duplicates import drop_leaks, merge_repeats
from evomesh.data.task_files.layout import Layout, TaskFileOptions, find_layout, is_header, resembles_header
from evomesh.data.task_files.records import Records, Table, drop_if_total
from evomesh.data.task_files.rows import add_system_message, read_row
from evomesh.data.task_files.sources import Source, as_sources, joined, read_each
from evomesh.data.task_files.task_set import Document, JsonSchema, TaskRow, TaskSet
from evomesh.scorers import NO_SCORER


@dataclass(frozen=True)
class ParsedTasks:
    rows: list[TaskRow]  # as they stand in the file
    scorer: str
    notes: list[str]
    verbatim: bool = False  # see TaskSet
    official_test: bool = False  # the test tasks came in a file of their own
    free_text: bool = False
    json_schema: JsonSchema | None = None
    prompt_form: PromptForm | None = None

    def task_set(self, corpus: Sequence[Document] = ()) -> tuple[TaskSet, list[str]]:
        """The tasks to store, without duplicates, and all notes for the user."""
        rows, leaks = drop_leaks(self.rows)
        rows, repeats = merge_repeats(rows, official_test=self.official_test)
        tasks = TaskSet(
            scorer=self.scorer,
            rows=rows,
            corpus=list(corpus),
            verbatim=self.verbatim,
            free_text=self.free_text,
            json_schema=self.json_schema,
            prompt_form=self.prompt_form,
        )
        return tasks, [*self.notes, *leaks, *repeats]


def read_tasks(
    files: bytes | Sequence[Source], options: TaskFileOptions, *, searched: bool = False, every_column: bool = False
) -> ParsedTasks:
    """Read all files with one layout and one scorer.

    `searched` tasks come with a corpus. With `every_column`, a task also keeps the columns that it does not use.
    """
    if options.prompts_only:
        options = options.model_copy(update={"scorer": NO_SCORER})
    every_column = every_column or options.has_plugin_scorer
    sources = as_sources(files)
    tables = read_each(sources, partial(read_file, options=options, searched=searched))
    combined = joined(tables)

    # Decide what each column holds.
    records = by_key(combined.records)
    names = column_names(combined.records)
    with sources[0].naming_errors():
        layout = find_layout(names, list(records.values()), options, searched)
        # A plug-in or an agent may have its own use for a column of schemas.
        if options.schema_column or not (searched or every_column):
            layout = schemas.with_schema_column(layout, names, list(records.values()), options)
    if options.prompts_only and searched:
        raise Invalid("Tasks with --corpus need their answers.")
    has_schemas = bool(layout.schema or options.json_schema)
    if has_schemas and searched:
        raise Invalid("A schema can't go with --corpus: a reply that must fit it could not call the search tool.")
    rating = None if options.has_plugin_scorer else ratings.find_rating(records, layout)

    # Make a task of each record. Both are kept by their place, such as "train.csv: line 7".
    rows: dict[str, TaskRow] = {}
    has_several_files = len(tables) > 1
    for source, table in zip(sources, tables, strict=True):
        file_records = {place: records[place] for place in table.records}
        with source.naming_errors():
            file_notes = _check_columns(table, layout) if has_several_files else []
            if rating:
                file_notes += ratings.drop_rated_bad(file_records, rating)
        if has_several_files:
            file_notes = [source.place(note) for note in file_notes]
        combined.notes += file_notes
        if table.separator:
            combined.notes += _drop_total_row(file_records, layout)
            _parse_structured_answers(file_records, layout.answer)
        for place, values in file_records.items():
            with located(place):
                row = read_row(values, layout, options, every_column)
                checks.refuse_templated(row)
            row.split = source.split or row.split
            rows[place] = row

    # Complete the prompts, and look for signs of a wrong layout.
    warnings: list[str] = []
    labels_choices = True
    if layout.choices:
        labels_choices, warnings = add_choices(rows, records, layout.choices, options.first_choice)
    for place, row in rows.items():
        system = as_text(cell(records[place], layout.system))
        if system:
            add_system_message(row, system)
    if has_schemas:
        combined.notes += schemas.add_schemas(rows, records, layout.schema, options)
        options = options.model_copy(update={"scorer": options.scorer or "json"})
    if not options.prompt_column:
        unused_warnings = checks.check_unused_columns(rows, records, layout)
        if not every_column:
            warnings += unused_warnings

    # Choose the scorer.
    tasks = list(rows.values())
    if not options.has_plugin_scorer:
        asserted_scorer, assertion_notes = unwrap_assertions(rows, layout.answer, options.scorer)
        options = options.model_copy(update={"scorer": asserted_scorer})
        combined.notes += assertion_notes
        if not layout.choices:
            warnings += checks.check_answers_in_prompts(tasks)
    scorer = choose_scorer(rows, combined, options)
    free_text = options.scorer is None and scorer == "exact" and not searched and is_free_text(tasks)

    notes = [*combined.notes, _summary(layout, options, scorer, every_column, rating), *warnings]
    if free_text:
        notes.append("The answers are free text, so a model is judged by its held-out loss. See --scorer and --metric.")
    official_test = any(source.split == "test" for source in sources)
    openings = {row.messages[0]["content"] if row.messages[0]["role"] in SYSTEM_ROLES else None for row in tasks}
    form = PromptForm(
        columns=layout.prompt,
        question=layout.question,
        are_named=bool(options.prompt_column),
        choices_column=layout.choices,
        labels_choices=labels_choices,
        schema_column=layout.schema,
        system_column=layout.system,
        system_message=openings.pop() if len(openings) == 1 else None,
    )
    return ParsedTasks(
        tasks,
        scorer,
        notes,
        official_test=official_test,
        free_text=free_text,
        json_schema=options.json_schema,
        prompt_form=form,
    )


def lacks_answers(files: Sequence[Source], options: TaskFileOptions) -> bool:
    """Whether the files are tasks, of which none has an answer."""
    try:
        parsed = read_tasks(files, options.model_copy(update={"scorer": NO_SCORER}))
    except Invalid:  # reading them as usual says why
        return False
    return all(row.answer is None for row in parsed.rows)


def read_file(data: bytes, options: TaskFileOptions, searched: bool) -> Table:
    """A file that has no tasks of its own is refused here, where the message can name it."""
    is_task_header = partial(is_header, options=options)
    resembles = partial(resembles_header, options=options)
    prompts_only = options.scorer == NO_SCORER
    table = options.read_table(data, is_task_header, resembles, prompts_only=prompts_only)
    table.records = {place: columns.flattened(storable(values)) for place, values in table.records.items()}
    names = column_names(table.records)
    if table.records and not is_task_header(names):
        try:
            find_layout(names, list(by_key(table.records).values()), options, searched)
        except Invalid as error:
            if table.nested_rows:
                raise Invalid(f"The tasks are in nested lists. Read them with --rows {table.nested_rows}") from error
            if table.separator and not options.header and not resembles(names):
                raise Invalid(
                    f"{error} If the first row is a task and no header, name the columns with --header, such as "
                    "--header prompt,answer or --header question,A,B,C,D,answer. For a judge, --header prompt "
                    "reads a prompt from each line."
                ) from error
            raise
    return table


def column_names(records: Records) -> list[str]:
    """Each name as it is first spelt."""
    names: dict[str, str] = {}
    for values in records.values():
        for name in values:
            names.setdefault(name_key(name), name)
    return list(names.values())


def by_key(records: Records) -> dict[str, Values]:
    return {place: {name_key(name): value for name, value in values.items()} for place, values in records.items()}


def _check_columns(table: Table, layout: Layout) -> list[str]:
    """One of several files may lack a column that the others have."""
    names = column_names(table.records)
    known = set(map(name_key, names))
    for name in (layout.question, layout.answer):
        if name and name_key(name) not in known:
            raise Invalid(
                f"There is no column {name!r}, which another file has. Name the columns alike in all files. "
                f"{columns.describe(names)}"
            )
    missing = [name for name in (*layout.prompt, *layout.choices[:1]) if name_key(name) not in known]
    return [f"Warning: the prompts lack {columns.quoted(missing)}, which another file has."] if missing else []


def _drop_total_row(records: dict[str, Values], layout: Layout) -> list[str]:
    if layout.answer is None:
        return []
    place = next(reversed(records))
    label = as_text(cell(records[place], layout.prompt[0]))
    answer = as_text(records[place].get(name_key(layout.answer)))
    return drop_if_total(records, place, label) if re.search(r"\d", answer) else []


def _parse_structured_answers(records: dict[str, Values], name: str | None) -> None:
    """Parse the column only if all of it is lists or objects. Among texts, one in brackets is a text too."""
    parsed = {}
    for place, values in records.items():
        with located(place):
            parsed[place] = parse_literal(values.get(name_key(name)))
    if all(isinstance(value, list | dict) for value in parsed.values()):
        for place, value in parsed.items():
            records[place][name_key(name)] = value


def _summary(layout: Layout, options: TaskFileOptions, scorer: str, every_column: bool, rating: str | None) -> str:
    if layout.answer:
        answer = repr(layout.answer)
    else:
        answer = "its last reply, if any" if options.has_plugin_scorer else "its last reply"
    used = [*layout.prompt, *layout.choices]
    summary = f"The prompt is {' + '.join(map(repr, used))}, the answer is {answer}, and the scorer is {scorer}."
    if options.prompts_only:
        summary = f"The prompt is {' + '.join(map(repr, used))}. There are no answers, so a run needs a judge."
    # An object is named by its values, of which some may be used.
    read = [*used, layout.answer or "", layout.schema or ""]
    unused = [name for name in layout.unused if not any(column.startswith(f"{name}.") for column in read)]
    # An unused object is named without its values.
    unused_objects = tuple(f"{name}." for name in unused)
    unused = [name for name in unused if name != rating and not name.startswith(unused_objects)]
    if unused and not every_column:
        summary += f" Not used: {columns.quoted(unused)}."
    return summary
