"""Finding a model, with the real Hub client against a small double of the Hub."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from evomesh.errors import EvomeshError, NotFound, Unavailable
from evomesh.recipe import Recipe
from evomesh.training.base_models import SMALL_MODEL, default_model, obtain
from evomesh.training.policy import Policy
from tests.support.web import website

COMMIT = "a" * 40
HUGE = {"model_type": "llama", "hidden_size": 65536, "num_hidden_layers": 200, "num_attention_heads": 64}


class Hub:
    def __init__(self, novice):
        def model(config):
            return {"config.json": json.dumps(config).encode(), "model.safetensors": b"large"}

        self.downloaded, self.down = [], False
        self.models = {
            "org/tiny": {file.name: file.read_bytes() for file in novice.iterdir()} | {"evil.py": b"", "big.bin": b""},
            "org/huge": model(HUGE),
            "org/encoder": model({"model_type": "vit"}),
            "org/custom": model({"model_type": "mine", "auto_map": {"AutoConfig": "evil.Config"}}),
            "org/pickled": {"config.json": b"{}", "pytorch_model.bin": b"large"},
        }

    def answer(self, method, path):
        parts = path.removeprefix("/api/models").strip("/").split("/")
        name = "/".join(parts[:2])
        if self.down:
            return 503, {}, b""
        if name == "org/gated":
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if name not in self.models:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        files = self.models[name]
        if path.startswith("/api/"):
            return (
                200,
                {},
                json.dumps({"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}).encode(),
            )
        if method == "GET":
            self.downloaded.append(parts[-1])
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(files[parts[-1]]).hexdigest()}, files[parts[-1]]


@pytest.fixture
def hub(novice, tmp_path, monkeypatch):
    hub = Hub(novice)
    with website(hub.answer) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def get(name, revision=None):
    return obtain(name, revision, Recipe(), {}, None, lambda: None)


def test_only_what_is_needed_is_downloaded_and_the_adapter_names_its_base(hub, tmp_path):
    Policy(get("org/tiny"), Recipe()).save(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/tiny", COMMIT)
    assert "model.safetensors" in hub.downloaded
    assert not {"evil.py", "big.bin"} & set(hub.downloaded)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("org/typo", "no model 'org/typo'.*Check the spelling"),
        ("org/gated", "gated.*HF_TOKEN"),
        ("org/huge", f"billion parameters and needs about .* GB.*{SMALL_MODEL}"),
        ("org/encoder", "no causal language model"),
        ("org/custom", "without remote code"),
        ("org/pickled", "safetensors"),
        ("org/a--b", "neither a model's name"),
    ],
)
def test_a_hopeless_model_is_refused_before_its_weights_are_downloaded(hub, name, reason):
    with pytest.raises(EvomeshError, match=reason) as refusal:
        get(name)
    assert not isinstance(refusal.value, Unavailable)
    assert set(hub.downloaded) <= {"config.json"}


def test_a_name_is_never_taken_for_a_folder(hub, novice):
    shutil.copytree(novice, Path("here/model"))
    with pytest.raises(NotFound):
        get("here/model")


@pytest.mark.parametrize("offline", [False, True])
def test_without_the_hub_the_cache_serves(hub, monkeypatch, offline):
    found = get("org/tiny")
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert get("org/tiny") == get("org/tiny", COMMIT) == found
    with pytest.raises(NotFound if offline else Unavailable, match="not in this worker's cache"):
        get("org/other")


def test_a_download_that_was_cut_short_is_tried_again_later(hub):
    (get("org/tiny").folder / "model.safetensors").unlink()
    hub.down = True
    with pytest.raises(Unavailable, match="not in this worker's cache"):
        get("org/tiny")


def test_a_cpu_takes_the_small_model(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert default_model() == SMALL_MODEL
