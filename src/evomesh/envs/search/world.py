"""A made-up world of people, firms and towns, with questions that take two documents to answer.

Every name is invented, so no model knows an answer by heart. The splits share no name.
"""

from itertools import islice, product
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
    unused_names = iter(names)
    rows: list[TaskRow] = []
    documents: list[Document] = []
    for split, size in _SIZES.items():
        people = list(islice(unused_names, size))
        firms = list(islice(unused_names, size))
        towns = list(islice(unused_names, size))
        rivers = list(islice(unused_names, size))
        employer = _pair_up(people, firms, rng)
        home = _pair_up(people, towns, rng)
        owner = _pair_up(firms, people, rng)
        location = _pair_up(firms, towns, rng)
        river = _pair_up(towns, rivers, rng)

        for person, firm, town in zip(people, firms, towns, strict=True):
            documents += [
                Document(title=person, text=f"Works for {employer[person]} and lives in {home[person]}."),
                Document(title=firm, text=f"A firm in {location[firm]}, owned by {owner[firm]}."),
                Document(title=town, text=f"A town on the river {river[town]}."),
            ]
            # A question, the name that it starts from, and the two hops to its answer.
            questions = [
                (f"In which town is the employer of {person}?", person, employer, location),
                (f"Which river flows by the home of {person}?", person, home, river),
                (f"In which town does the owner of {firm} live?", firm, owner, home),
                (f"Which river flows by the seat of {firm}?", firm, location, river),
            ]
            for prompt, start, first_hop, second_hop in questions:
                middle = first_hop[start]
                rows.append(TaskRow(prompt=prompt, answer=second_hop[middle], sources=[start, middle], split=split))
    return TaskSet(scorer="exact", rows=rows, corpus=documents)


def _pair_up(keys: list[str], values: list[str], rng: Random) -> dict[str, str]:
    return dict(zip(keys, rng.sample(values, len(values)), strict=True))
