"""Which models are written as GGUF, and what an exported folder holds. `test_runtimes.py` runs the files."""

import json

import pytest
import torch
from gguf import GGUFReader
from tokenizers import normalizers, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

from evomesh.core.errors import Invalid
from evomesh.core.messages import text_message
from evomesh.core.run_config import RunConfig
from evomesh.model.base_models import fetch_base_model
from evomesh.model.exports.chat_format import find_chat_format
from evomesh.model.exports.folder import complete_folder
from evomesh.model.exports.gguf_file import write_gguf
from evomesh.model.exports.ollama import describe_for_ollama
from evomesh.model.renderer import ChatRenderer
from tests.support.exportable import MODELS, exportable_model, llama3_tokenizer, smollm_tokenizer, template_of
from tests.support.families import FAMILIES, family_model
from tests.support.models import load_policy, random_model


def check(folder, **settings):
    return fetch_base_model("tiny", None, RunConfig(**settings), {"tiny": folder}, None, lambda: None, weights=False)


def require_refusal(folder, reason):
    assert check(folder).folder == folder
    with pytest.raises(Invalid, match=f"'tiny' can't be published as GGUF: .*{reason}.* Leave out gguf"):
        check(folder, gguf=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_covered_model_is_accepted(tmp_path, name):
    exportable_model(tmp_path, name)
    assert check(tmp_path, gguf=True).folder == tmp_path


def test_another_family_is_refused_without_its_weights(tmp_path):
    random_model(tmp_path, "gpt2", smollm_tokenizer())
    require_refusal(tmp_path, "family gpt2, and only Llama, Qwen2, Qwen3 and Gemma 3")
    with pytest.raises(Invalid, match="can't be written as GGUF: it is of the family gpt2"):
        write_gguf(tmp_path, tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama3", {"hidden_act": "relu"}, "activation is relu"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0}}, "scaling is yarn"),
        ("qwen3", {"attention_bias": True}, "biases"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "sliding window"),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 3}, "every sixth"),
        ("gemma3", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar"),
    ],
)
def test_a_variant_that_llama_cpp_would_compute_differently_is_refused(tmp_path, name, changes, reason):
    exportable_model(tmp_path, name, **changes)
    require_refusal(tmp_path, reason)


def test_a_tokenizer_or_a_template_that_a_runtime_lacks_is_refused(tmp_path):
    random_model(tmp_path / "words")
    require_refusal(tmp_path / "words", "tokenizer is WordLevel")

    splitting = smollm_tokenizer()
    splitting.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    lowering = smollm_tokenizer()
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    numbering = smollm_tokenizer()
    numbering.chat_template = "{% for m in messages %}{{ loop.index }}. {{ m.content }}<|im_end|>{% endfor %}"
    for reason, tokenizer in {"splits text": splitting, "Lowercase": lowering, "every turn alike": numbering}.items():
        random_model(tmp_path / reason, tokenizer=tokenizer)
        require_refusal(tmp_path / reason, reason)


def test_gguf_is_refused_with_weights_in_4_bits_and_without_training():
    with pytest.raises(ValueError, match="gguf: not with load_in_4bit"):
        RunConfig(gguf=True, load_in_4bit=True)
    with pytest.raises(ValueError, match="gguf: only for"):
        RunConfig(gguf=True, algorithm="baseline")


def test_the_gguf_files_beside_an_adapter_hold_the_merged_weights(tmp_path):
    exportable_model(tmp_path / "base", "qwen3")
    for name, settings in {"adapter": {}, "merged": {"merge": True}}.items():
        policy = load_policy(tmp_path / "base", gguf=True, **settings)
        policy.set_weights({key: torch.full_like(weights, 0.1) for key, weights in policy.parameters.items()})
        (tmp_path / name).mkdir()
        policy.export(tmp_path / name)
    write_gguf(tmp_path / "base", tmp_path / "base.gguf")

    def query(file):
        return next(tensor for tensor in GGUFReader(tmp_path / file).tensors if tensor.name == "blk.0.attn_q.weight")

    # Rank 8, entries of 0.1 and a scale of 2.
    assert query("adapter/model-f16.gguf").data - query("base.gguf").data == pytest.approx(0.16, abs=1e-3)
    assert query("adapter/model-q8_0.gguf").tensor_type.name == "Q8_0"
    assert (tmp_path / "adapter/model-q8_0.gguf").read_bytes() == (tmp_path / "merged/model-q8_0.gguf").read_bytes()
    assert all(path.is_file() and path.name != "model.safetensors" for path in (tmp_path / "adapter").iterdir())


def test_a_fully_tuned_model_has_its_template_and_rope_where_older_readers_look(tmp_path):
    exportable_model(tmp_path / "base", "llama3")
    policy = load_policy(tmp_path / "base", tune="all", gguf=True)
    policy.export(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (500, "llama3")
    template = json.loads((tmp_path / "model/tokenizer_config.json").read_text())["chat_template"]
    assert template == AutoTokenizer.from_pretrained(tmp_path / "model").chat_template
    assert template == policy.chat.tokenizer.chat_template
    assert (tmp_path / "model/model-f16.gguf").exists()


def test_a_merged_model_with_a_tower_keeps_the_files_of_its_processor_and_of_sentencepiece(tmp_path):
    exportable_model(tmp_path / "base", "gemma3")
    (tmp_path / "base/preprocessor_config.json").write_text('{"image_seq_length": 256}')
    load_policy(tmp_path / "base", merge=True).export(tmp_path / "model")
    for name in ("preprocessor_config.json", "tokenizer.model"):
        assert (tmp_path / "model" / name).read_bytes() == (tmp_path / "base" / name).read_bytes()


@pytest.mark.parametrize("name", ["smollm2", "llama3", "llama3_2", "qwen3_instruct_2507", "qwen3_thinking_2507"])
def test_the_templates_of_these_releases_reduce_to_texts_between_messages(name):
    tokenizer = llama3_tokenizer()
    tokenizer.chat_template = template_of(name)
    found = find_chat_format(ChatRenderer(tokenizer, ()), adds_bos=False)
    messages = [text_message("user", "Why?"), text_message("assistant", "So."), text_message("user", "And?")]
    prompt = f"{found.before_user}Why?{found.user_to_reply}So.{found.reply_to_user}And?{found.generation_prompt}"
    assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert found.reasoning_marks == (["<think>", "</think>"] if "thinking" in name else [])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS, *(f"family:{family}" for family in FAMILIES)])
def test_transformers_reads_a_completed_folder_as_before(tmp_path, name):
    if name in MODELS:
        exportable_model(tmp_path, name)
    else:
        family_model(tmp_path, name.removeprefix("family:"), smollm_tokenizer())
    before = AutoConfig.from_pretrained(tmp_path).to_dict()
    (tmp_path / "no base").mkdir()
    complete_folder(tmp_path, tmp_path / "no base")
    after = AutoConfig.from_pretrained(tmp_path)
    rope = after.get_text_config().rope_parameters
    assert rope.get("full_attention", rope).pop("type", "linear") == "linear"  # an alias of `rope_type`
    assert after.to_dict() == before


def test_a_modelfile_gets_only_a_system_prompt_that_all_tasks_share_and_room_for_long_prompts(tmp_path):
    exportable_model(tmp_path, "qwen3", max_position_embeddings=20_000)
    chat = load_policy(tmp_path).chat
    brief = [text_message("system", "Be brief.")]
    shared = describe_for_ollama(tmp_path, chat, [brief, brief], 3000, 8)
    assert (shared.system_prompt, shared.context_tokens, shared.reply_tokens) == ("Be brief.", 8192, 512)
    assert not shared.imports_merged
    mixed = describe_for_ollama(tmp_path, chat, [brief, [text_message("user", "Go.")]], 9000, 1000)
    assert (mixed.system_prompt, mixed.context_tokens, mixed.reply_tokens) == (None, 20_000, 1000)
