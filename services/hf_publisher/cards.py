"""The README of each repository: what it is, how it was made, and how to load it."""

import json
from typing import Any

import yaml

from evomesh.environments.base import Message
from evomesh.events.payloads import Gate
from evomesh.recipe import RL
from evomesh.runs import Manifest, RunRecord, Setup

_KINDS = {
    "lora": ("peft", "AutoPeftModelForCausalLM", "A LoRA adapter for"),
    "all": ("transformers", "AutoModelForCausalLM", "A fully tuned"),
}
_USAGE = """\
```python
from {library} import {loader}
from transformers import AutoTokenizer

repository = "."  # this folder
tokenizer = AutoTokenizer.from_pretrained(repository)
model = {loader}.from_pretrained(repository, dtype="float32")

messages = {messages}
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens={max_new_tokens}, do_sample=False, repetition_penalty=1.0)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""


def model_card(run: RunRecord, setup: Setup, gate: Gate, dataset_id: str | None, prompt: list[Message]) -> str:
    library, loader, what = _KINDS[run.recipe.tune]
    method = (
        f"by imitating the run `{run.recipe.trajectories_from}`"
        if run.recipe.algorithm == "sft"
        else "with multi-turn RL"
    )
    parent = f" It started from the weights of the run `{run.recipe.from_run}`." if run.recipe.from_run else ""
    metadata: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation", "tags": _tags(run)}
    if setup.revision:  # a local model's alias means nothing to anyone else
        metadata["base_model"] = run.base_model
    if dataset_id:
        metadata["datasets"] = [dataset_id]
    messages = "[\n" + "".join(f"    {message!r},\n" for message in prompt) + "]"
    return _card(
        metadata,
        f"# An agent for `{run.environment}`",
        f"{what} `{run.base_model}`, trained by evomesh {method} in the run `{run.run_id}`.{parent}",
        *_results(gate),
        "## Use",
        "This plays the first turn of a held-out task. For the next, add the reply and the environment's answer.",
        _USAGE.format(library=library, loader=loader, messages=messages, max_new_tokens=setup.max_new_tokens),
        *_training(run, setup),
    )


def dataset_card(run: RunRecord, setup: Setup, gate: Gate, manifest: Manifest) -> str:
    counts = manifest.sizes()
    files = [{"split": split, "path": f"data/{split}.jsonl"} for split in counts]
    return _card(
        {"tags": _tags(run), "configs": [{"config_name": "default", "data_files": files}]},
        f"# Trajectories in `{run.environment}`",
        f"Every episode that `{run.base_model}` played in the evomesh run `{run.run_id}`, failures included. The model "
        "wrote the replies, and the environment gave the rewards.",
        f"- `train`: {counts.get('train', 0)} episodes, sampled during training.\n"
        f"- `test`: {counts['test']} greedy episodes on held-out tasks, before training (`step` 0) and after. "
        "Don't train on these.",
        "`messages` is the whole conversation. It opens with the environment's prompt and its worked examples; the "
        "model wrote only the last assistant messages, one for each entry of `sampled_ids`.",
        *_results(gate),
        *_training(run, setup),
    )


def _tags(run: RunRecord) -> list[str]:
    return ["evomesh", *(["reinforcement-learning"] if run.recipe.algorithm in RL else []), run.recipe.algorithm]


def _results(gate: Gate) -> list[str]:
    table = (
        f"| Model | Success on {gate.tasks} held-out tasks |\n|---|---|\n"
        f"| Starting | {gate.baseline:.1%} |\n| Trained | {gate.trained:.1%} |"
    )
    return ["## Results", table, gate.reason]


def _training(run: RunRecord, setup: Setup) -> list[str]:
    facts = run.recipe.model_dump() | {"max_new_tokens": setup.max_new_tokens, "base_revision": setup.revision}
    return ["## Training", f"```json\n{json.dumps(facts | {'versions': setup.versions}, indent=2)}\n```"]


def _card(metadata: dict[str, Any], *paragraphs: str) -> str:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n" + "\n\n".join(paragraphs) + "\n"
