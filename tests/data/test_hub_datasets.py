"""The real `datasets` client, against the double of the Hub."""

import io
import json
from random import Random

import datasets
import pytest
from datasets import ClassLabel, Dataset, List

from evomesh.core.errors import Invalid
from evomesh.sdk.task_files import TaskFiles
from tests.support.hub import TOKEN

NAMES = ["negative", "positive"]


@pytest.fixture
def hub(hub, monkeypatch, tmp_path):
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HUB_DATASETS_URL": hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
        "HF_DATASETS_CACHE": tmp_path / "datasets",
        "HF_HUB_OFFLINE": False,
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "USE_PARQUET_EXPORT": False,  # that is another host
    }.items():
        monkeypatch.setattr(datasets.config, name, value)
    return hub


def parquet(split, size, *, labelled=True):
    rows = [{"sentence": f"{split} {n}", "label": n % 2 if labelled else -1, "idx": n} for n in range(size)]
    file = io.BytesIO()
    Dataset.from_list(rows).cast_column("label", ClassLabel(names=NAMES)).to_parquet(file)
    return file.getvalue()


def publish(hub, name, splits, *, private=False, folder="data", card=""):
    files = {f"{folder}/{split}-00000-of-00001.parquet": content for split, content in splits.items()}
    hub.add("dataset", name, files | {"README.md": card.encode()}, private)


def read(**given):
    return TaskFiles(given, None)


def split_of(files, role):
    return {files.tasks.rows[index].prompt.split()[0] for index in files.tasks.splits().draw(role, 99, Random(0))}


def test_a_dataset_keeps_its_splits_and_its_labels_get_their_names(hub):
    publish(
        hub,
        "acme/moods",
        {split: parquet(split, size) for split, size in (("train", 20), ("validation", 4), ("test", 6))},
    )
    files = read(tasks="hf:acme/moods")
    assert files.name == "moods"
    assert files.tasks.splits().sizes() == {"train": 20, "validation": 4, "test": 6}
    assert [(row.prompt, row.answer) for row in files.tasks.rows[:2]] == [
        ("train 0", "negative"),
        ("train 1", "positive"),
    ]

    chosen = read(tasks="hf://datasets/acme/moods:train[:12]", test_file="hf:acme/moods:validation")
    assert (len(chosen.tasks.rows), split_of(chosen, "test")) == (16, {"validation"})


def test_where_the_test_labels_are_hidden_the_validation_split_is_the_test(hub):
    splits = {
        "train": parquet("train", 40),
        "validation": parquet("validation", 5),
        "test": parquet("test", 5, labelled=False),
    }
    publish(hub, "acme/glued", splits)
    files = read(tasks="hf:acme/glued")
    assert (split_of(files, "test"), split_of(files, "validation")) == ({"validation"}, {"train"})
    assert "The split 'test' has no labels, so it is left out." in files.notes


def test_several_test_splits_need_a_choice_and_a_lone_one_is_split_again(hub):
    publish(hub, "acme/two", {split: parquet(split, 5) for split in ("train", "test_easy", "test_hard")})
    with pytest.raises(Invalid, match=r"'test_easy', 'test_hard'.* --test-file hf:acme/two:SPLIT"):
        read(tasks="hf:acme/two")
    publish(hub, "acme/one", {"test": parquet("test", 30)})
    files = read(tasks="hf:acme/one")
    assert all(files.tasks.splits().sizes().values())
    assert any("is split again" in note for note in files.notes)


def test_a_subset_is_chosen_by_its_flag(hub):
    configs = [{"config_name": name, "data_files": [{"split": "train", "path": f"{name}/*"}]} for name in ("en", "de")]
    card = f"---\nconfigs: {json.dumps(configs)}\n---\n"
    hub.add(
        "dataset",
        "acme/languages",
        {"README.md": card.encode(), **{f"{name}/train.parquet": parquet(name, 5) for name in ("en", "de")}},
    )
    with pytest.raises(Invalid, match=r"--subset: \['(en|de)', '(en|de)'\]"):
        read(tasks="hf:acme/languages")
    assert read(tasks="hf:acme/languages", subset="de").tasks.rows[0].prompt == "de 0"


def test_a_private_dataset_needs_the_token(hub, monkeypatch):
    publish(hub, "acme/ours", {"train": parquet("train", 9)}, private=True)
    with pytest.raises(Invalid, match=r"hf:acme/ours: It can't be loaded.*HF_TOKEN"):
        read(tasks="hf:acme/ours")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert len(read(tasks="hf:acme/ours").tasks.rows) == 9


def test_several_labels_of_a_row_are_one_answer():
    rows = Dataset.from_dict({"text": ["a", "b"], "label": [[0, 1], [1]]})
    files = read(tasks=rows.cast_column("label", List(ClassLabel(names=NAMES))))
    assert [row.answer for row in files.tasks.rows] == ["negative, positive", "positive"]
