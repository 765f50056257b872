"""A made-up world of people, firms and towns, with questions that take two documents to answer.

Every name is invented, so no model knows an answer by heart. The splits share no name.
"""

from collections.abc import Iterator
from itertools import product
from random import Random

from evomesh.core.tasks import Split
from evomesh.data.task_files.task_set import Document, TaskRow, TaskSet

_SIZES: dict[Split, int] = {"train": 300, "validation": 60, "test": 150}
_STARTS = (
    "Bal Bren Cal Cor Dal Dor El Fal Fen Gar Hal Jor Kel Kor Lan Lor Mar Mor Nor Or Pel Ral Ros Sal Tal Tor Val Vor"
)
_MIDDLES = "a e i o u"
_ENDS = "ban bur dal den dor gan lin lon mar min mon nar rin ron sel tan tor van vik"


def generate() -> TaskSet:
    rng = Random("search")
    names = ["".join(parts) for parts in product(_STARTS.split(), _MIDDLES.split(), _ENDS.split())]
    rng.shuffle(names)
    rows, documents, unused = list[TaskRow](), list[Document](), iter(names)
    for split, size in _SIZES.items():
        people, firms, towns, rivers = ([next(unused) for _ in range(size)] for _ in range(4))
        for facts, questions in _region(rng, people, firms, towns, rivers):
            documents += [Document(title=title, text=text) for title, text in facts.items()]
            rows += [
                TaskRow(prompt=prompt, answer=answer, sources=[*sources], split=split)
                for prompt, answer, *sources in questions
            ]
    return TaskSet(scorer="exact", rows=rows, corpus=documents)


def _region(
    rng: Random, people: list[str], firms: list[str], towns: list[str], rivers: list[str]
) -> Iterator[tuple[dict[str, str], list[tuple[str, ...]]]]:
    def linked(sources: list[str], targets: list[str]) -> dict[str, str]:
        return dict(zip(sources, rng.sample(targets, len(targets)), strict=True))

    employer, home = linked(people, firms), linked(people, towns)
    owner, seat, river = linked(firms, people), linked(firms, towns), linked(towns, rivers)
    for person, firm, town in zip(people, firms, towns, strict=True):
        facts = {
            person: f"Works for {employer[person]} and lives in {home[person]}.",
            firm: f"A firm in {seat[firm]}, owned by {owner[firm]}.",
            town: f"A town on the river {river[town]}.",
        }
        # A question, its answer, and the two documents that lead there.
        questions: list[tuple[str, ...]] = [
            (f"In which town is the employer of {person}?", seat[employer[person]], person, employer[person]),
            (f"Which river flows by the home of {person}?", river[home[person]], person, home[person]),
            (f"In which town does the owner of {firm} live?", home[owner[firm]], firm, owner[firm]),
            (f"Which river flows by the seat of {firm}?", river[seat[firm]], firm, seat[firm]),
        ]
        yield facts, questions
