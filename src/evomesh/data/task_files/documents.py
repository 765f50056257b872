"""Reading a corpus: a table of titles and texts, or a folder of text files."""

from collections.abc import Sequence
from pathlib import Path

from evomesh.core.errors import Invalid, located
from evomesh.core.text import shorten, storable
from evomesh.data.task_files import columns
from evomesh.data.task_files.cells import clean
from evomesh.data.task_files.columns import name_key
from evomesh.data.task_files.tables import decode, read_table
from evomesh.data.task_files.task_set import Document, TaskRow

_EXTENSIONS = (".txt", ".md", ".rst")


def read_corpus(path: Path, encoding: str | None) -> tuple[list[Document], list[str]]:
    """The documents, and notes on how they were read."""
    if path.is_dir():
        return _read_text_files(path, sorted(path.rglob("*")), encoding)
    if path.suffix.lower() in _EXTENSIONS:
        return _read_text_files(path.parent, [path], encoding)
    return read_documents(path.read_bytes(), encoding)


def _read_text_files(folder: Path, files: list[Path], encoding: str | None) -> tuple[list[Document], list[str]]:
    documents = []
    notes = []
    for file in files:
        relative = file.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in relative.parts)
        if is_hidden or not file.is_file() or file.suffix.lower() not in _EXTENSIONS:
            continue
        with located(relative):
            text, file_notes = decode(file.read_bytes(), encoding)
        notes += [f"{relative}: {note}" for note in file_notes]
        title = storable(relative.with_suffix("").as_posix())
        document = Document(title=clean(title), text=clean(text))
        if document.text:
            documents.append(document)
    if not documents:
        raise Invalid(f"There is no text in files that end in {', '.join(_EXTENSIONS)}.")
    return documents, notes


def read_documents(data: bytes, encoding: str | None) -> tuple[list[Document], list[str]]:
    """The documents in a table, and notes on how they were read."""
    table = read_table(data, lambda names: bool(columns.find(names, columns.TEXT)), encoding)
    documents = []
    for place, values in table.records.items():
        names = list(values)
        text_column = columns.find(names, columns.TEXT)
        if not text_column:
            raise Invalid(f"{place}: no column holds the text. Call one `text`. {columns.describe(names)}")
        if not isinstance(values[text_column], str | None):
            raise Invalid(f"{place}: {text_column!r} must be a text")
        text = clean(storable(values[text_column] or ""))
        title = values.get(columns.find(names, columns.TITLE) or "")
        title = "" if title is None else clean(storable(str(title)))
        if text:
            documents.append(Document(title=title, text=text))
    if not documents:
        raise Invalid("The corpus has no documents.")
    return documents, table.notes


def check_sources(rows: Sequence[TaskRow], documents: Sequence[Document]) -> None:
    titles = {name_key(document.title) for document in documents}
    for row in rows:
        for source in row.sources:
            if name_key(source) not in titles:
                raise Invalid(
                    f"The task {shorten(str(row.prompt), 60)!r} has the source {source!r}, but no document has that "
                    "title. Put | between several sources."
                )
