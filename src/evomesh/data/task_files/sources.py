"""The files that make up one set of tasks: training files, and perhaps official validation and test files."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from evomesh.core.errors import Invalid, TooLarge, located
from evomesh.core.tasks import MAX_TASKS, Split
from evomesh.data.task_files.records import MAX_TOTAL_BYTES, TOO_MANY_ROWS, Table

# The split of a file's rows, by the name of the file's flag or of its part in an upload.
SPLIT_OF_FILE: dict[str, Split | None] = {"tasks": None, "validation_file": "validation", "test_file": "test"}

TOTAL_TOO_LARGE = f"The files together are over the limit of {MAX_TOTAL_BYTES // 10**6} MB. Take a part of them."


@dataclass(frozen=True)
class Source:
    data: bytes
    name: str = ""  # for messages
    split: Split | None = None  # of all its rows; None leaves it to a `split` column, or to the hash

    def naming_errors(self) -> AbstractContextManager[None]:
        return located(self.name) if self.name else nullcontext()

    def place(self, within: str) -> str:
        return f"{self.name}: {within}" if self.name else within


def as_sources(given: bytes | Sequence[Source]) -> list[Source]:
    """Make the names distinct, because rows are told apart by their file's name and their line."""
    if isinstance(given, bytes):
        return [Source(given)]
    seen: Counter[str] = Counter()
    sources = []
    for source in given:
        seen[source.name] += 1
        count = seen[source.name]
        sources.append(source if count == 1 else replace(source, name=f"{source.name} ({count})"))
    return sources


def read_each(sources: Sequence[Source], read: Callable[[bytes], Table]) -> list[Table]:
    """A table for each file. The place of each record names its file."""
    tables: list[Table] = []
    for source in sources:
        with source.naming_errors():
            table = read(source.data)
            if not table.records:
                raise Invalid("The file has no tasks.")
            tables.append(table)
            if sum(len(table.records) for table in tables) > MAX_TASKS:
                raise TooLarge(TOO_MANY_ROWS)
        if len(tables) > 1 and sum(table.size for table in tables) > MAX_TOTAL_BYTES:
            raise TooLarge(TOTAL_TOO_LARGE)
        table.records = {source.place(place): values for place, values in table.records.items()}
        if len(sources) > 1:
            table.notes = [source.place(note) for note in table.notes]
    return tables


def joined(tables: Sequence[Table]) -> Table:
    separators = [table.separator for table in tables]
    return Table(
        records={place: values for table in tables for place, values in table.records.items()},
        # Any separator but the comma allows decimal commas, so with it an ambiguous number is asked about.
        separator=next((separator for separator in separators if separator not in (",", None)), separators[0]),
        notes=[note for table in tables for note in table.notes],
        number_texts={text for table in tables for text in table.number_texts},
    )
