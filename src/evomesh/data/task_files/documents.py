"""Reading a corpus: a table of titles and texts, or a folder of text files."""

from collections.abc import Sequence
from pathlib import Path

from evomesh.core.errors import Invalid, located
from evomesh.core.text import shorten, storable
from evomesh.data.task_files import columns
from evomesh.data.task_files.cells import clean
from evomesh.data.task_files.tables import decode, key, read_table
from evomesh.data.task_files.task_set import Document, TaskRow

_ENDINGS = (".txt", ".md", ".rst")


def read_corpus(path: Path, encoding: str | None) -> tuple[list[Document], list[str]]:
    """The documents, and notes on how they were read."""
    if not path.is_dir() and path.suffix.lower() not in _ENDINGS:
        return read_documents(path.read_bytes(), encoding)
    documents, notes = [], []
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        relative = file.relative_to(path if path.is_dir() else path.parent)
        if file.is_file() and file.suffix.lower() in _ENDINGS and not any(p.startswith(".") for p in relative.parts):
            with located(relative):
                text, guesses = decode(file.read_bytes(), encoding)
            documents.append(Document(title=clean(storable(relative.with_suffix("").as_posix())), text=clean(text)))
            notes += [f"{relative}: {guess}" for guess in guesses]
    if not (documents := [document for document in documents if document.text]):
        raise Invalid(f"There is no text in files that end in {', '.join(_ENDINGS)}.")
    return documents, notes


def read_documents(data: bytes, encoding: str | None) -> tuple[list[Document], list[str]]:
    table, documents = read_table(data, encoding, lambda names: bool(columns.find(names, columns.TEXT))), []
    for place, values in table.records:
        if not (text := columns.find(list(values), columns.TEXT)):
            raise Invalid(f"{place}: no column holds the text. Call one `text`. {columns.listing(list(values))}")
        if not isinstance(values[text], str | None):
            raise Invalid(f"{place}: {text!r} must be a text")
        title = values.get(columns.find(list(values), columns.TITLE) or "")
        if body := clean(storable(values[text] or "")):
            documents.append(Document(title=clean(storable("" if title is None else str(title))), text=body))
    if not documents:
        raise Invalid("The corpus has no documents.")
    return documents, table.notes


def check_sources(rows: Sequence[TaskRow], documents: Sequence[Document]) -> None:
    titles = {key(document.title) for document in documents}
    for row in rows:
        for source in row.sources:
            if key(source) not in titles:
                raise Invalid(
                    f"The task {shorten(str(row.prompt), 60)!r} has the source {source!r}, but no document has that "
                    "title. Put | between several sources."
                )
