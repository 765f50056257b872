"""The search environment, over its generated corpus and over a user's."""

import re
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.data.task_files.documents import check_sources, read_corpus
from evomesh.data.task_files.task_set import Document, TaskRow
from evomesh.envs.search.environment import Search
from evomesh.envs.search.index import Index
from evomesh.envs.search.world import generate
from evomesh.rollout.mixture import EnvironmentMixture
from tests.support.environments import heard, play, uploaded

CORPUS = [
    Document(title="Kettles", text="The K2 kettle is made by Brenner."),
    Document(title="Brenner", text="Brenner is a firm in Graz."),
    Document(title="Teapots", text="Nobody makes teapots any more."),
]


@pytest.fixture(scope="module")
def mixture():
    with closing(EnvironmentMixture({"search": Search.generated()}, RunConfig())) as mixture:
        yield mixture


def search(query):
    return "search", {"query": query}


def test_the_splits_share_no_name():
    rows = generate().rows
    names = [
        {name for row in rows if row.split == split for name in (row.answer, *row.sources)}
        for split in ("train", "validation", "test")
    ]
    assert sum(map(len, names)) == len(set().union(*names))


def test_every_question_takes_two_searches_and_its_solution_earns_all_there_is(mixture):
    played = mixture.solve(mixture.draw("test", 600, ""))
    assert {episode.success for episode in played} == {True}
    assert {tuple(episode.reward_parts.items()) for episode in played} == {
        (("retrieval_quality", 1), ("efficiency", 0), ("task_success", 1))
    }
    early = [episode for episode in played if re.search(rf"\b{episode.task.data['answer']}\b", heard(episode)[0])]
    assert len(early) < 0.03 * len(played)  # only where a neighbour happens to name it


def test_a_search_that_finds_nothing_new_earns_nothing_and_a_wasted_one_costs(mixture):
    first = mixture.draw("train", 1, "seed")[0][1].data["sources"][0]
    played = play(mixture, search(first), search(first), search("zzz"), "Nowhere")
    assert played.turn_rewards == pytest.approx([0.3 * 0.5, 0, -0.1, 0])
    assert heard(played)[-1] == "Nothing was found."
    assert played.success is False
    assert played.ending == "done"


@pytest.mark.parametrize(("sources", "quality"), [("kettles | Brenner", [0.5, 0.5]), ("", [0, 1])])
def test_a_users_corpus(sources, quality):
    rows = (f"Where is the K2 {verb}?,Graz,{sources}" for verb in ("made", "built"))
    environment = uploaded("\n".join(["question,answer,sources", *rows]), CORPUS)
    with closing(
        EnvironmentMixture({"mine": environment}, RunConfig(reward_weights={"retrieval_quality": 1}))
    ) as mixture:
        played = play(mixture, search("K2 kettles"), search("firm"), "Graz.")
        assert mixture.solve(mixture.draw("train", 1, ""))[0].success
    assert played.turn_rewards == [*quality, 1]
    assert heard(played)[0] == "Kettles: The K2 kettle is made by Brenner."
    assert environment.tasks("test", 9, Random(0)) != environment.tasks("train", 9, Random(0))


@pytest.mark.parametrize("query", ['"', "title: NEAR(a b) AND *", "'; DROP TABLE words; --", "\0", "-^"])
def test_a_query_is_only_words(query):
    assert Index(CORPUS[2:]).search(f"{query} teapot", 3) == CORPUS[2:]


def test_long_documents_are_found_by_the_passage_and_text_without_spaces_by_its_characters():
    long = Document(title="Diary", text="It rained all day. " * 200 + "A heron came.")
    (found,) = Index([long, *CORPUS]).search("herons", 3)
    assert found.title == "Diary"
    assert found.text.endswith("day. A heron came.")
    assert len(found.text) <= 600
    assert Index([Document(title="", text="日本の首都は東京です。"), *CORPUS]).search("東京", 1)[0].title == ""


def test_a_corpus_is_a_folder_or_a_table():
    Path("docs/.git").mkdir(parents=True)
    for name in ("docs/.git/a.txt", "docs/picture.png"):
        Path(name).write_bytes(b"\x81")
    Path("docs/Brenner.MD").write_bytes("Brenner is a firm in Graz.\r\n".encode("utf-16"))
    Path("docs.csv").write_text("ID;Title;Text\n1;Brenner;Brenner is a firm in Graz.\n")
    assert read_corpus(Path("docs"), None) == read_corpus(Path("docs.csv"), None) == (CORPUS[1:2], [])
    with pytest.raises(Invalid, match="the source 'Pots', but no document has that title"):
        check_sources([TaskRow(prompt="a", answer="b", sources=["Pots"])], CORPUS)
