"""The part of a model card that says how to serve the model with vLLM, llama.cpp and Ollama."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from evomesh.contracts.exports import ModelForm, files_by_form, gguf_name, modelfile_name
from evomesh.contracts.runs import RunRecord, RunSetup
from evomesh.core.messages import Message, Tool
from evomesh.model.exports.modelfile import ollama_forms
from hf_publisher.cards.markdown import code_block

_VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # it takes no other limit
_MAX_OLLAMA_NAME = 80


@dataclass(frozen=True)
class ExampleRequest:
    """The prompt of one task, as the model got it."""

    messages: list[Message]
    tools: list[Tool]
    response_format: object = None
    tool_choice: object = None


def runtime_sections(
    run: RunRecord, setup: RunSetup, stored_files: Collection[str], hub_id: str | None, example: ExampleRequest
) -> list[str]:
    """`hub_id` is None for a repository that is a folder."""
    forms = files_by_form(stored_files)
    name = run.run_id.lower().strip("-_")[:_MAX_OLLAMA_NAME] or "model"
    commands = [
        *_vllm(run, setup, name, is_adapter="adapter" in forms, has_tools=bool(example.tools)),
        *_llama_server(setup, name, forms),
        *_ollama(setup, name, stored_files, has_tools=bool(example.tools)),
    ]
    if not commands:
        return []

    download = f"evomesh download {run.run_id} --form FORM"
    where = f"`hf download {hub_id} --local-dir FOLDER` makes" if hub_id else "holds this card"
    introduction = (
        f"Run these commands in the folder that {where}. `{download}` fetches one form from the mesh: "
        f"{', '.join(f'`{form}`' for form in forms)}. The scores above were not measured in these runtimes."
    )
    return ["## Serve", introduction, *commands, *_request(setup, name, example)]


def _vllm(run: RunRecord, setup: RunSetup, name: str, *, is_adapter: bool, has_tools: bool) -> list[str]:
    # Without the last flag, vLLM would take its default sampling and penalties from the base model's authors.
    options = "--host 127.0.0.1 --port 8000 --generation-config vllm"
    if not is_adapter:
        command = f"vllm serve . --served-model-name {name} --dtype float32 {options}"
    elif setup.revision and not run.config.load_in_4bit:
        rank = next(limit for limit in _VLLM_LORA_RANKS if limit >= run.config.lora_rank)
        command = (
            f"vllm serve {run.base_model} --revision {setup.revision} --tokenizer . \\\n"
            f"  --enable-lora --max-lora-rank {rank} --lora-modules {name}=. {options}"
        )
    else:
        return []
    paragraphs = ["### vLLM", code_block("sh", command)]
    if has_tools:
        paragraphs.append("For tools, add `--enable-auto-tool-choice` and the `--tool-call-parser` of the base model.")
    return paragraphs


def _llama_server(setup: RunSetup, name: str, forms: Collection[ModelForm]) -> list[str]:
    if "f16" not in forms or setup.ollama is None:
        return []
    command = (
        f"llama-server --model {gguf_name('f16')} --alias {name} --jinja --ctx-size {setup.ollama.context_tokens} "
        "--port 8000"
    )
    return ["### llama.cpp", code_block("sh", command), f"`{gguf_name('q8_0')}` is the same model in 8 bits."]


def _ollama(setup: RunSetup, name: str, stored_files: Collection[str], *, has_tools: bool) -> list[str]:
    forms = ollama_forms(setup.ollama, stored_files) if setup.ollama else []
    if not forms:
        return []
    form: ModelForm = "f16" if "f16" in forms else "merged"
    notes = ["The Modelfile has the chat template, the stop tokens, and the system prompt if all tasks share one."]
    if form == "f16":
        notes.append(f"`{modelfile_name('q8_0')}` is for 8 bits.")
    else:
        notes.append(
            "Ollama converts the folder itself, and may tokenize differently. A run with `--gguf` avoids that."
        )
    if has_tools:
        notes.append("**This model was trained with tools, and its template for Ollama takes none.**")
    notes.append("Ollama listens on port 11434.")
    commands = f"ollama create {name} --file {modelfile_name(form)}\nollama run {name}"
    return ["### Ollama", code_block("sh", commands), " ".join(notes)]


def _request(setup: RunSetup, name: str, example: ExampleRequest) -> list[str]:
    body = {"model": name, "temperature": 0, "max_tokens": setup.max_new_tokens, "messages": example.messages}
    optional = {"tools": example.tools, "tool_choice": example.tool_choice, "response_format": example.response_format}
    body |= {name: value for name, value in optional.items() if value}
    # The shell expands nothing under a quoted delimiter, and no line of JSON can be that delimiter.
    command = (
        "curl http://127.0.0.1:8000/v1/chat/completions --header 'Content-Type: application/json' "
        f"--data-binary @- <<'END'\n{json.dumps(body, indent=2)}\nEND"
    )
    return ["### A request", "Send the prompt as the model was trained with it:", code_block("sh", command)]
