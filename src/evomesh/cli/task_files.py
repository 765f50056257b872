"""The flags that say which tasks there are."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from functools import partial

from evomesh.cli.arguments import add_fields, flag_name, given
from evomesh.cli.output import print_json_lines
from evomesh.core.errors import Invalid
from evomesh.data.task_files.layout import TaskFileOptions
from evomesh.sdk.output import say
from evomesh.sdk.task_files import OPTIONS, TASK_SETTINGS, TaskFiles, format_sizes

METAVARS = {
    "answer_column": "NAME",
    "schema_column": "NAME",
    "header": "NAMES",
    "rows": "PATH",
    "sheet": "NAME",
    "encoding": "NAME",
    "decimal_mark": "MARK",
}


def add_flags(parser: ArgumentParser, *, corpus: bool = True) -> None:
    group = parser.add_argument_group("a file of tasks")
    add_file = partial(group.add_argument, metavar="FILE", action="append")
    add_file(
        "--tasks",
        help="CSV, TSV, .xlsx, JSON, JSON lines or Parquet; hf:OWNER/NAME for a dataset on the Hub; "
        "- for standard input; may be repeated",
    )
    add_file("--test-file", help="the test tasks; by default 20%% of --tasks")
    add_file("--validation-file", help="the validation tasks; by default 10%% of --tasks")
    group.add_argument("--subset", metavar="NAME", help="of a dataset on the Hub that has several")
    group.add_argument("--schema", metavar="FILE", help="a JSON Schema that every reply must fit")
    group.add_argument("--dry-run", action="store_true", help="print the tasks as read; needs no mesh")
    add_fields(group, TaskFileOptions, OPTIONS, METAVARS)
    parser.set_defaults(corpus=None)
    if corpus:
        group.add_argument("--corpus", metavar="PATH", help="documents to search for the answers: a table, or a folder")


def refuse_stray_flags(arguments: Namespace, allowed: Collection[str] = ()) -> None:
    """For a command that was given no --tasks."""
    for name, value in given(arguments, TASK_SETTINGS).items():
        if value and name not in allowed:
            raise Invalid(f"{flag_name(name)} goes with --tasks FILE.")


def read_files(arguments: Namespace, *, for_agent: bool = False) -> TaskFiles:
    name = getattr(arguments, "environment", None)
    has_judge = bool(getattr(arguments, "judge", None))
    return TaskFiles(given(arguments, TASK_SETTINGS), name, for_agent=for_agent, has_judge=has_judge)


def print_tasks(files: TaskFiles) -> None:
    if files.tasks.verbatim:
        print_json_lines(row.more["task"] for row in files.parsed.rows)
    else:
        print_json_lines(row.model_dump(include={"prompt", "answer", "json_schema"}) for row in files.parsed.rows)
    for note in files.notes:
        say(note)
    try:
        say(format_sizes(files.tasks.splits().sizes()))
    except Invalid as error:
        say(f"Warning: {error}")
