"""Finding a model, with the real Hub client against a fake Hub."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from evomesh.core.errors import EvomeshError, Invalid, NotFound, Unavailable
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


def find_model(name, revision=None, **settings):
    return fetch_base_model(name, revision, RunConfig(**settings), {}, None, lambda: None)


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


def changed(file, **fields):
    return lambda files: files | {file: json.dumps(json.loads(files[file]) | fields).encode()}


def without(name):
    return lambda files: {file: data for file, data in files.items() if file != name}


def quantised(**fields):
    return changed("config.json", quantization_config=fields)


def with_one_shard_of_two(files):
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    shards = {"model-1.safetensors": b"large", "model.safetensors.index.json": json.dumps(index).encode()}
    return without("model.safetensors")(files) | shards


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        (quantised(quant_method="awq", bits=4), {}, "quantised with awq.*load_in_4bit"),
        (quantised(quant_method="gptq", bits=4), {}, "quantised with gptq"),
        (quantised(quant_method="compressed-tensors"), {}, "quantised with compressed-tensors"),
        (quantised(bits=4, group_size=64), {}, "quantised with an unnamed method"),
        (changed("config.json", quantization={"bits": 4}), {}, "quantised with MLX"),
        (quantised(quant_method="mxfp4"), {"load_in_4bit": True}, "can't be quantised again"),
        (quantised(quant_method="bitsandbytes", load_in_4bit=True), {"tune": "all"}, "Train an adapter"),
        (quantised(quant_method="bitsandbytes", load_in_8bit=True), {"merge": True}, "leave out merge"),
        (changed("config.json", architectures=["GPT2ForSequenceClassification"]), {}, "no causal language model"),
        (changed("config.json", n_embd="wide"), {}, "no causal language model"),
        (changed("tokenizer_config.json", eos_token=None), {}, "no end-of-sequence token"),
        (without("tokenizer.json"), {}, "has no tokenizer"),
        (lambda files: files | {"tokenizer.json": b"{}"}, {}, "tokenizer of 'org/odd' can't be loaded"),
        (lambda files: files | {"chat_template.jinja": b"{% for"}, {}, "not valid Jinja"),
        (with_one_shard_of_two, {}, "lacks model-2.safetensors"),
        (dict, {"lora_experts": True}, "has no experts"),
    ],
)
def test_a_checkpoint_that_would_fail_is_refused_before_its_weights(hub, novice, change, settings, reason):
    hub.add("model", "org/odd", change({file.name: file.read_bytes() for file in novice.iterdir()}))
    with pytest.raises(Invalid, match=reason):
        find_model("org/odd", **settings)
    assert not [file for file in hub.downloaded if file.endswith(".safetensors")]


def test_a_model_without_a_chat_template_is_accepted(hub, novice):
    hub.add("model", "org/raw", without("chat_template.jinja")({f.name: f.read_bytes() for f in novice.iterdir()}))
    assert Policy(find_model("org/raw"), RunConfig()).chat.encode([{"role": "user", "content": "find"}], ())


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
