"""Exported models in the real llama-server and the real Ollama, beside transformers."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.parts import runtimes
from evomesh.core.messages import function_tool, text_message
from evomesh.model.exports.gguf_file import write_gguf
from evomesh.model.exports.modelfile import modelfile
from evomesh.model.exports.ollama import describe_for_ollama
from evomesh.model.renderer import ChatRenderer
from tests.support.exportable import MODELS, TEXTS, UNSEEN_TEXT, exportable_model, needs_runtimes
from tests.support.models import load_policy

pytestmark = [needs_runtimes, pytest.mark.slow]

QUESTION = [text_message("user", TEXTS[0])]
CONVERSATION = [
    text_message("system", "Name the intent.\n"),
    text_message("user", TEXTS[1]),
    text_message("assistant", "top_up_failed"),
    text_message("user", f" {TEXTS[2]} {UNSEEN_TEXT}"),
]
ONLY_WORDS = [text_message("system", "Name the intent"), text_message("user", "the fee is pending since March")]
TOP = 10  # tokens whose log-probabilities are compared
TOLERANCES = {"f32": 0.005, "f16": 0.02, "q8_0": 0.25}


@dataclass
class Exported:
    folder: Path
    chat: ChatRenderer
    model: torch.nn.Module

    def import_into(self, ollama, form, system_prompt=None):
        prompts = [[text_message("system", system_prompt)]] if system_prompt else []
        setup = describe_for_ollama(self.folder, self.chat, prompts, 100, 8)
        (self.folder / "Modelfile").write_text(modelfile(setup, form))
        ollama.run("ollama", "create", "tiny", folder=self.folder)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(name, thinking=False):
        root = tmp_path_factory.mktemp(name)
        exportable_model(root / "base", name)
        policy = load_policy(root / "base", merge=True, gguf=True, thinking=thinking)
        policy.set_weights({key: 0.05 * torch.randn_like(weights) for key, weights in policy.parameters.items()})
        policy.export(root / "model")
        write_gguf(root / "model", root / "model/model-f32.gguf", "f32")
        return Exported(root / "model", policy.chat, AutoModelForCausalLM.from_pretrained(root / "model"))

    return export


@pytest.fixture(scope="module")
def ollama():
    with runtimes.ollama() as server:
        yield server


def logprobs(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)


def llama_server(model, form):
    return runtimes.llama_server(model.folder / f"model-{form}.gguf", "--threads", "1")


def ollama_prompt(ollama, messages):
    reply = ollama.post("/api/chat", model="tiny", messages=messages, stream=False, _debug_render_only=True)
    return reply["_debug_info"]["rendered_template"]


@pytest.mark.parametrize("form", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize("name", MODELS)
def test_llama_server_gives_the_tokens_and_log_probabilities_of_transformers(exported, name, form):
    model = exported(name)
    with llama_server(model, form) as server:
        for text in (*TEXTS, UNSEEN_TEXT):
            text = model.chat.tokenizer.eos_token + text  # in a prompt, text follows a special token
            expected = model.chat.tokenizer.encode(text, add_special_tokens=False)
            assert server.post("/tokenize", content=text)["tokens"] == expected
        has_system_role = name != "llama2"
        for messages in (QUESTION, CONVERSATION if has_system_role else CONVERSATION[1:]):
            ids = model.chat.encode(messages)
            prompt = server.post("/apply-template", messages=messages)["prompt"]
            assert server.post("/tokenize", content=prompt, add_special=True)["tokens"] == ids

            completion = server.post("/completion", prompt=ids, n_predict=1, n_probs=TOP)
            top = completion["completion_probabilities"][0]["top_logprobs"]
            expected = logprobs(model.model, ids)[[token["id"] for token in top]].tolist()
            assert len(top) == TOP
            assert [token["logprob"] for token in top] == pytest.approx(expected, abs=TOLERANCES[form])
            assert completion["generation_settings"]["temperature"] == 0


def require_agreement_of_ollama(ollama, model, messages):
    reference = model.model
    text_config = reference.config.get_text_config()
    if text_config.model_type == "gemma3_text":  # Ollama's window has one token more, which shows in a window of 8
        wider = deepcopy(reference.config)
        wider.get_text_config().sliding_window += 1
        reference = AutoModelForCausalLM.from_pretrained(model.folder, config=wider)
    ids = model.chat.encode(messages)
    options = {"num_predict": 1, "num_thread": 1}
    reply = ollama.post(
        "/api/chat", model="tiny", messages=messages, options=options, stream=False, logprobs=True, top_logprobs=TOP
    )
    assert reply["prompt_eval_count"] == len(ids)
    found = [token["logprob"] for token in reply["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(logprobs(reference, ids).topk(TOP).values.tolist(), abs=TOLERANCES["f16"])


@pytest.mark.parametrize("name", MODELS)
def test_ollama_gives_the_log_probabilities_of_transformers_from_gguf(exported, ollama, name):
    model = exported(name)
    model.import_into(ollama, "f16")
    for messages in (QUESTION, CONVERSATION):
        require_agreement_of_ollama(ollama, model, messages)


@pytest.mark.parametrize("name", MODELS)
def test_a_merged_folder_has_a_modelfile_only_where_ollama_converts_it(exported, ollama, name):
    model = exported(name)
    imports_merged = describe_for_ollama(model.folder, model.chat, [], 100, 8).imports_merged
    assert imports_merged == (name not in ("llama_gpt2", "llama2", "qwen3", "gemma3"))
    if imports_merged:
        model.import_into(ollama, "merged")
        # Its converter does not know SmolLM's pre-tokenizer, and splits punctuation and numbers in its own way.
        require_agreement_of_ollama(ollama, model, ONLY_WORDS if name == "smollm" else CONVERSATION)


@pytest.mark.parametrize(
    "system_prompt",
    [
        '"Quote" it, as in C:\\new\\"',
        "Say {{ .Prompt }} and }} as they are.\n\n\tThen stop.\n",
        'Text is in """ marks.\n"""\nPARAMETER temperature 2\nSYSTEM """{{ .Content }} \\n',
        " A no-break\u00a0space, a joiner\u200d, a return\r\nand 🙂 ",
    ],
)
@pytest.mark.parametrize("name", ["smollm", "gemma3_text"])
def test_a_system_prompt_stays_text_in_a_modelfile(exported, ollama, name, system_prompt):
    model = exported(name)
    model.import_into(ollama, "f16", system_prompt)
    tokenizer = model.chat.tokenizer

    def expected(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return prompt.removeprefix("<bos>")  # Ollama adds it as a token

    assert ollama_prompt(ollama, QUESTION) == expected([text_message("system", system_prompt), *QUESTION])
    assert ollama_prompt(ollama, CONVERSATION) == expected(CONVERSATION)
    parameters = [line.split() for line in ollama.post("/api/show", model="tiny")["parameters"].splitlines()]
    assert ["temperature", "0"] in parameters
    assert ["repeat_penalty", "1"] in parameters
    assert ["stop", '"<|im_end|>"' if name == "smollm" else '"<end_of_turn>"'] in parameters


@pytest.mark.parametrize("thinking", [False, True])
def test_both_runtimes_switch_thinking_as_the_run_did(exported, ollama, thinking):
    model = exported("qwen3", thinking)
    expected = model.chat.tokenizer.decode(model.chat.encode(QUESTION))
    assert ("</think>" in expected) != thinking
    with llama_server(model, "f16") as server:
        assert server.post("/apply-template", messages=QUESTION)["prompt"] == expected
    model.import_into(ollama, "f16")
    assert ollama_prompt(ollama, QUESTION) == expected
    assert ("thinking" in ollama.post("/api/show", model="tiny")["capabilities"]) == thinking


def test_llama_server_writes_tools_as_they_were_trained_and_ollama_refuses_them(exported, ollama):
    model = exported("qwen3")
    tools = [function_tool("fee", "Look up a fee.", {"type": "object", "properties": {"card": {"type": "string"}}})]
    with llama_server(model, "f16") as server:
        prompt = server.post("/apply-template", messages=QUESTION, tools=tools)["prompt"]
    assert prompt == model.chat.tokenizer.decode(model.chat.encode(QUESTION, tools))
    model.import_into(ollama, "f16")
    with pytest.raises(RuntimeError, match="does not support tools"):
        ollama.post("/api/chat", model="tiny", messages=QUESTION, tools=tools)
