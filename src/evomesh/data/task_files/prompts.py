"""The prompts of a file that is to be answered, made as those of a run's tasks were."""

from dataclasses import dataclass

from evomesh.contracts.environments import PromptForm, TaskForm
from evomesh.core.errors import Invalid, located
from evomesh.data.task_files import columns, schemas
from evomesh.data.task_files.cells import as_text
from evomesh.data.task_files.choices import add_choices_as_trained
from evomesh.data.task_files.columns import cell, name_key
from evomesh.data.task_files.layout import TaskFileOptions, find_layout
from evomesh.data.task_files.reading import by_key, column_names, read_file
from evomesh.data.task_files.rows import add_system_message, read_row
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import NO_SCORER

_NO_CHOICES = ["none"]


@dataclass(frozen=True)
class Prompts:
    rows: dict[str, TaskRow | None]  # for every record, by its place. None if it has no prompt
    options: TaskFileOptions  # with which the file was read
    notes: list[str]


def read_prompts(data: bytes, given: TaskFileOptions, trained: TaskForm | None) -> Prompts:
    """`trained` is None for a run without uploaded tasks."""
    form = (trained and trained.prompt_form) or PromptForm()
    defaults = {
        "prompt_column": form.prompt_column,
        "choices_column": form.choices_column or (_NO_CHOICES if trained else None),
        "schema_column": None if given.json_schema else form.schema_column,
        "json_schema": trained.json_schema if trained and not given.schema_column else None,
    }
    left_out = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    options = given.model_copy(update=left_out | {"prompts_only": True, "scorer": NO_SCORER})

    table = read_file(data, options, searched=False)
    if not table.records:
        raise Invalid("The file has no rows.")
    records = by_key(table.records)
    names = column_names(table.records)
    layout = find_layout(names, list(records.values()), options, searched=False)
    if options.schema_column:
        layout = schemas.with_schema_column(layout, names, list(records.values()), options)

    rows = {}
    for place, values in records.items():
        if any(as_text(cell(values, name)) not in ("", "[]") for name in layout.prompt):
            with located(place):
                rows[place] = read_row(values, layout, options, every_column=False)
    if layout.choices:
        add_choices_as_trained(rows, records, layout.choices, labelled=form.labels_choices)
    for place, row in rows.items():
        system = as_text(cell(records[place], layout.system))
        if system:
            add_system_message(row, system)
        row.json_schema = options.json_schema
    if layout.schema:
        schemas.add_schemas(rows, records, layout.schema, options)

    notes = [*table.notes, f"The prompt is {' + '.join(map(repr, [*layout.prompt, *layout.choices]))}."]
    missing = [name for name in form.other_columns if name_key(name) not in map(name_key, names)]
    if missing and not given.prompt_column:
        raise Invalid(
            f"The run's prompts also had {columns.quoted(missing)}, which this file lacks. Add that, or name the "
            "prompt's columns with --prompt-column."
        )
    return Prompts({place: rows.get(place) for place in records}, options, notes)
