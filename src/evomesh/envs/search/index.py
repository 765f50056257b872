"""Finding passages by their words, ranked by BM25. SQLite's full-text index does the work, in memory."""

import sqlite3
import textwrap
from collections.abc import Iterator, Sequence

import regex

from evomesh.data.task_files.task_set import Document

_PASSAGE_LENGTH = 600
_MOST_WORDS = 32
_TITLE_WEIGHT = 4
# Where words have no spaces between them, each character counts as one.
_WORD = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w--[_\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+", regex.V1
)


class Index:
    def __init__(self, documents: Sequence[Document]) -> None:
        self._passages = [Document(title=one.title, text=text) for one in documents for text in _passages(one.text)]
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute("CREATE VIRTUAL TABLE words USING fts5(title, text, content='', tokenize='porter')")
        rows = (
            (n, *(" ".join(_WORD.findall(t)) for t in (one.title, one.text))) for n, one in enumerate(self._passages)
        )
        self._database.executemany("INSERT INTO words (rowid, title, text) VALUES (?, ?, ?)", rows)

    def search(self, query: str, count: int) -> list[Document]:
        # Quoted, so that nothing in a query is taken for the index's own syntax.
        if not (words := " OR ".join(f'"{word}"' for word in _WORD.findall(query)[:_MOST_WORDS])):
            return []
        ranked = "SELECT rowid FROM words WHERE words MATCH ? ORDER BY bm25(words, ?, 1), rowid LIMIT ?"
        return [self._passages[number] for (number,) in self._database.execute(ranked, (words, _TITLE_WEIGHT, count))]

    def close(self) -> None:
        self._database.close()


def _passages(text: str) -> Iterator[str]:
    """Whole sentences where they fit."""
    passage = ""
    for sentence in regex.split(r"(?<=[.!?])\s+|(?<=[。])|\n\s*\n", text):
        for piece in textwrap.wrap(" ".join(sentence.split()), _PASSAGE_LENGTH):
            if passage and len(passage) + len(piece) >= _PASSAGE_LENGTH:
                yield passage
                passage = ""
            passage = f"{passage} {piece}".lstrip()
    if passage:
        yield passage
