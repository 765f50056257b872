"""Finding a model, with the real Hub client against a fake Hub."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from evomesh.core.errors import EvomeshError, NotFound, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.model.base_models import SMALL_MODEL, default_model, fetch_base_model
from evomesh.model.policy import Policy
from tests.support.hub import refusal
from tests.support.models import CHATML, load_policy, random_model, word_tokenizer

HUGE = {"model_type": "llama", "hidden_size": 65536, "num_hidden_layers": 200, "num_attention_heads": 64}


@pytest.fixture
def hub(hub, novice):
    tiny = {file.name: file.read_bytes() for file in novice.iterdir()}
    hub.add("model", "org/tiny", tiny | {"evil.py": b"", "big.bin": b""})
    hub.add("model", "org/pickled", {"config.json": b"{}", "pytorch_model.bin": b"large"})
    custom = {"model_type": "mine", "auto_map": {"AutoConfig": "evil.Config"}}
    for name, config in {"huge": HUGE, "encoder": {"model_type": "vit"}, "custom": custom}.items():
        hub.add("model", f"org/{name}", {"config.json": json.dumps(config).encode(), "model.safetensors": b"large"})
    return hub


def start_outage(hub):
    hub.meddle = lambda *_: (503, {}, b"")


def find_model(name, revision=None):
    return fetch_base_model(name, revision, RunConfig(), {}, None, lambda: None)


def test_only_what_is_needed_is_downloaded_and_the_adapter_names_its_base(hub, tmp_path):
    Policy(find_model("org/tiny"), RunConfig()).save(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "org/tiny"
    assert config["revision"] == hub["model", "org/tiny"].sha()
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
def test_an_untrainable_model_is_refused_before_its_weights_are_downloaded(hub, name, reason):
    if name == "org/gated":
        hub.meddle = lambda *_: refusal(403, "GatedRepo")
    with pytest.raises(EvomeshError, match=reason) as raised:
        find_model(name)
    assert not isinstance(raised.value, Unavailable)
    assert set(hub.downloaded) <= {"config.json"}


def test_a_name_is_never_taken_for_a_folder(hub, novice):
    shutil.copytree(novice, Path("here/model"))
    with pytest.raises(NotFound):
        find_model("here/model")


@pytest.mark.parametrize("offline", [False, True])
def test_without_the_hub_a_model_comes_from_the_cache(hub, monkeypatch, offline):
    found = find_model("org/tiny")
    start_outage(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert find_model("org/tiny") == found
    assert find_model("org/tiny", hub["model", "org/tiny"].sha()) == found
    with pytest.raises(NotFound if offline else Unavailable, match="not in this worker's cache"):
        find_model("org/other")


def test_a_download_that_was_cut_short_is_retried_later(hub):
    weights = find_model("org/tiny").folder / "model.safetensors"
    weights.unlink()
    start_outage(hub)
    with pytest.raises(Unavailable, match="not in this worker's cache"):
        find_model("org/tiny")


def test_a_cpu_takes_the_small_model(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert default_model() == SMALL_MODEL


def test_a_token_that_may_not_read_gated_models_is_told_so(hub):
    denied = 403, {"X-Error-Message": "Please enable access to public gated repositories"}, b""
    hub.meddle = lambda step, act: denied if step == "resolve" else act()
    with pytest.raises(EvomeshError, match="permission to read public gated repositories") as raised:
        find_model("org/tiny")
    assert not isinstance(raised.value, Unavailable)


def test_a_model_with_several_templates_is_stored_with_them(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = {"default": CHATML, "tool_use": CHATML}
    random_model(tmp_path / "model", tokenizer=tokenizer)
    store = Artifacts(tmp_path)
    with store.writing("exported") as folder:
        load_policy(tmp_path / "model").export(folder)
    with store.reading("exported") as folder:
        assert AutoTokenizer.from_pretrained(folder).get_chat_template() == CHATML
