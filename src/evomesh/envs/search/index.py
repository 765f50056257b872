"""Finding passages by their words, ranked by BM25. SQLite's full-text index does the work, in memory."""

import sqlite3
import textwrap
from collections.abc import Iterator, Sequence

import regex

from evomesh.data.task_files.task_set import Document

_PASSAGE_LENGTH = 600
_MAX_QUERY_WORDS = 32
_TITLE_WEIGHT = 4
# Where words have no spaces between them, each character counts as one.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w--[_\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+", regex.V1
)


class Index:
    def __init__(self, documents: Sequence[Document]) -> None:
        self._passages = [
            Document(title=document.title, text=text) for document in documents for text in _passages(document.text)
        ]
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute("CREATE VIRTUAL TABLE words USING fts5(title, text, content='', tokenize='porter')")
        rows = ((index, _spaced(passage.title), _spaced(passage.text)) for index, passage in enumerate(self._passages))
        self._database.executemany("INSERT INTO words (rowid, title, text) VALUES (?, ?, ?)", rows)

    def search(self, query: str, count: int) -> list[Document]:
        words = _WORD.findall(query)[:_MAX_QUERY_WORDS]
        if not words:
            return []
        # Quoted, so that nothing in a query is taken for the index's own syntax.
        expression = " OR ".join(f'"{word}"' for word in words)
        rows = self._database.execute(
            "SELECT rowid FROM words WHERE words MATCH ? ORDER BY bm25(words, ?, 1), rowid LIMIT ?",
            (expression, _TITLE_WEIGHT, count),
        )
        return [self._passages[index] for (index,) in rows]

    def close(self) -> None:
        self._database.close()


def _spaced(text: str) -> str:
    return " ".join(_WORD.findall(text))


def _passages(text: str) -> Iterator[str]:
    """Cut a text into passages, between sentences where possible."""
    passage = ""
    for sentence in regex.split(r"(?<=[.!?])\s+|(?<=[。])|\n\s*\n", text):
        for piece in textwrap.wrap(" ".join(sentence.split()), _PASSAGE_LENGTH):
            if passage and len(passage) + len(piece) >= _PASSAGE_LENGTH:
                yield passage
                passage = ""
            passage = f"{passage} {piece}".lstrip()
    if passage:
        yield passage
