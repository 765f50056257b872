"""The prompts of a file that is to be answered, made as those of a run's tasks were."""

from contextlib import suppress
from dataclasses import dataclass, replace

from evomesh.contracts.environments import PromptForm, TaskForm
from evomesh.core.errors import Invalid, located
from evomesh.core.messages import SYSTEM_ROLES
from evomesh.data.task_files import columns, schemas
from evomesh.data.task_files.cells import as_text
from evomesh.data.task_files.choices import add_choices_as_trained
from evomesh.data.task_files.columns import Values, cell, name_key
from evomesh.data.task_files.layout import NO_CHOICES, Layout, TaskFileOptions, find_layout
from evomesh.data.task_files.reading import by_key, column_names, read_file
from evomesh.data.task_files.records import Table
from evomesh.data.task_files.rows import add_system_message, read_row
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import NO_SCORER


@dataclass(frozen=True)
class Prompts:
    rows: dict[str, TaskRow | None]  # for every record, by its place. None if it has no prompt
    options: TaskFileOptions  # with which the file was read
    notes: list[str]


def read_prompts(data: bytes, given: TaskFileOptions, trained: TaskForm) -> Prompts:
    form = trained.prompt_form
    table, options = _read_table(data, _with_defaults(given, trained), form)
    if not table.records:
        raise Invalid("The file has no rows.")
    records = by_key(table.records)
    names = column_names(table.records)
    layout = replace(find_layout(names, list(records.values()), options, searched=False), split=None)
    if options.schema_column:
        layout = schemas.with_schema_column(layout, names, list(records.values()), options)

    row_options = options
    if form and not given.prompt_column:
        layout = _as_trained(layout, names, form, has_its_columns=bool(options.prompt_column))
        row_options = options.model_copy(update={"prompt_column": form.columns if form.are_named else None})
    rows = _read_rows(records, layout, row_options, form)
    notes = [*table.notes, f"The prompt is {' + '.join(map(repr, [*layout.prompt, *layout.choices]))}."]
    return Prompts({place: rows.get(place) for place in records}, options, notes)


def _with_defaults(given: TaskFileOptions, trained: TaskForm) -> TaskFileOptions:
    form = trained.prompt_form
    defaults: dict[str, object] = {"prompts_only": True, "scorer": NO_SCORER}
    if not (given.json_schema or given.schema_column):
        defaults |= {"json_schema": trained.json_schema, "schema_column": form and form.schema_column}
    if form and not given.choices_column:
        defaults["choices_column"] = form.choices_column or NO_CHOICES
    return given.model_copy(update=defaults)


def _read_table(data: bytes, options: TaskFileOptions, form: PromptForm | None) -> tuple[Table, TaskFileOptions]:
    """By the run's columns. If it had only one, the file may have another name for it."""
    if form and not options.prompt_column:
        named = options.model_copy(update={"prompt_column": form.columns})
        if len(form.columns) > 1:
            with located(f"The run's prompts are made of {columns.quoted(form.columns)}"):
                return read_file(data, named, searched=False), named
        with suppress(Invalid):
            return read_file(data, named, searched=False), named
    return read_file(data, options, searched=False), options


def _as_trained(layout: Layout, names: list[str], form: PromptForm, *, has_its_columns: bool) -> Layout:
    """Other columns stay out of the prompt, whatever their names."""
    system = form.system_column if name_key(form.system_column) in map(name_key, names) else None
    if form.system_column and not (system or form.system_message):
        raise Invalid(
            f"The run's prompts also had {form.system_column!r}, which this file lacks. Add that, or name the "
            "prompt's columns with --prompt-column."
        )
    if has_its_columns:
        return replace(layout, prompt=form.columns, question=form.question, system=system)
    return replace(layout, prompt=[layout.question], system=system)


def _read_rows(
    records: dict[str, Values], layout: Layout, options: TaskFileOptions, form: PromptForm | None
) -> dict[str, TaskRow]:
    rows = {}
    for place, values in records.items():
        if any(as_text(cell(values, name)) not in ("", "[]") for name in layout.prompt):
            with located(place):
                rows[place] = read_row(values, layout, options, every_column=False)
    if layout.choices:
        add_choices_as_trained(rows, records, layout.choices, labelled=form.labels_choices if form else True)
    for place, row in rows.items():
        system = as_text(cell(records[place], layout.system))
        if form and not system and row.messages[0]["role"] not in SYSTEM_ROLES:
            system = form.system_message or ""
        if system:
            add_system_message(row, system)
        row.json_schema = options.json_schema
    if layout.schema:
        schemas.add_schemas(rows, records, layout.schema, options)
    return rows
