"""The README of each repository: what it is, how it was made, and how to load it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from evomesh.chat.plain_tools import without_tools
from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import RunRecord, RunSetup
from evomesh.core.run_config import ASKS_FOR_RL, RL
from evomesh.core.run_metrics import METRICS, score_text
from evomesh.core.tasks import Split
from evomesh.data.trajectories.trajectory import Trajectory
from hf_publisher.cards.errors import label_sections, wrong_answers_section
from hf_publisher.cards.markdown import code_block, prose
from hf_publisher.cards.scores import scores_table

PICTURE, PROMPT = "results.svg", "prompt.json"

_USAGE = """\
from {library} import {loader}
from transformers import AutoTokenizer

repository = {repository}
tokenizer = AutoTokenizer.from_pretrained(repository)
model = {loader}.from_pretrained(repository, dtype="float32")

messages = {messages}
options = dict({tools}add_generation_prompt=True, enable_thinking={thinking}, return_tensors="pt")
inputs = tokenizer.apply_chat_template(messages, **options)
output = model.generate(**inputs, max_new_tokens={max_new_tokens}, do_sample=False, repetition_penalty=1.0)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_CHAMPION = (
    "This repository holds the agent's champion, and moves with each promotion and rollback. The starting model below "
    "is the champion before this one, or the base model."
)
_APO_SETTINGS = ("apo_resource", "critic_model", "beam_width", "branches", "validation_batch")
_SPLITS = {
    "train": "for training.",
    "validation": "on held-out tasks. Don't train on these.",
    "test": "on held-out tasks. Don't train on these.",
}


@dataclass(frozen=True)
class Trained:
    """A run of this mesh."""

    run: RunRecord
    setup: RunSetup
    gate: Gate
    tested: Sequence[Trajectory]  # the final test's episodes, not redacted
    champion: bool = False  # then the gate compared it with the champion before it

    @property
    def single_turn(self) -> bool:
        return all(len(one.reply_indices()) <= 1 and not one.tools and not one.branches for one in self.tested)


def model_card(trained: Trained, repository: str, on_hub: bool, has_dataset: bool, example: Trajectory) -> str:
    run, setup, recipe = trained.run, trained.setup, trained.run.recipe
    adapter = recipe.tune == "lora" and not recipe.merge
    library, loader = ("peft", "AutoPeftModelForCausalLM") if adapter else ("transformers", "AutoModelForCausalLM")
    what = "A LoRA adapter for" if adapter else "A LoRA adapter merged into" if recipe.merge else "A fully tuned"
    prompt, tools = example.messages[: example.prompt_length], example.tools
    if tools and setup.plain_tools:
        prompt, tools = without_tools(prompt, tools), []
    parent = f" It started from the weights of the run `{recipe.from_run}`." if recipe.from_run else ""

    metadata: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation", "tags": _tags(trained)}
    if setup.revision:  # a local model's alias means nothing to anyone else
        metadata["base_model"] = run.base_model
    if has_dataset:
        metadata["datasets"] = [repository]
    usage = _USAGE.format(
        library=library,
        loader=loader,
        repository=f'"{repository}"' if on_hub else '"."  # this folder',
        messages="[\n" + "".join(f"    {message!r},\n" for message in prompt) + "]",
        tools=f"tools={tools!r}, " if tools else "",
        thinking=recipe.thinking,
        max_new_tokens=setup.max_new_tokens,
    )
    task = "your input" if run.publish == "model" else "a held-out task"
    if trained.single_turn:
        about_usage = f"This answers {task}, under the prompt that the model was trained with."
    else:
        about_usage = (
            f"This plays the first turn of {task}, under the prompt that the model was trained with. "
            "For the next turn, add its reply and the environment's answer."
        )
    local = f"`{run.base_model}` was a folder on the trainer's machine. Put that model under this name beside you."
    return _card(
        metadata | setup.licence | {"model-index": _index(trained, repository, has_dataset)},
        f"# {'A model' if trained.single_turn else 'An agent'} for {_environments(run)}",
        f"{what} `{run.base_model}`, trained by evomesh {_method(trained)} in the run `{run.run_id}`.{parent}",
        *([_CHAMPION] if trained.champion else []),
        *_results(trained),
        "## Use",
        about_usage,
        *([local] if adapter and not setup.revision else []),
        code_block("python", usage),
        *_wrong_answers(trained, repository, on_hub, has_dataset),
        *_training(trained),
    )


def prompt_card(trained: Trained, repository: str, on_hub: bool, has_dataset: bool, *, has_weights: bool) -> str:
    run, recipe = trained.run, trained.run.recipe
    weights = f" with the weights in this repository, which are those of the run `{recipe.from_run}`" * has_weights
    texts = {"system_prompt": recipe.system_prompt, **(recipe.resources or {})}
    return _card(
        {"tags": _tags(trained), "model-index": _index(trained, repository, has_dataset)},
        f"# A prompt for {_environments(run)}",
        f"evomesh found it by beam search in the run `{run.run_id}`, with `{recipe.critic_model or run.base_model}` as "
        f"the critic. It is for `{run.base_model}`{weights}. No weights were changed: below, the starting and the "
        f"trained model differ only in their prompt. `{PROMPT}` has it, as the settings of a request.",
        *([_CHAMPION] if trained.champion else []),
        *(f"## `{name}`\n\n{code_block('text', text)}" for name, text in texts.items() if isinstance(text, str)),
        *_results(trained),
        *_wrong_answers(trained, repository, on_hub, has_dataset),
        *_training(trained),
    )


def dataset_card(
    repository: str, on_hub: bool, sizes: Mapping[Split, int], source: Trained | dict[str, Any], secrets_removed: int
) -> str:
    """The source is a run of this mesh, or what another trainer has said of its own."""
    files = [{"split": split, "path": f"data/{split}-*.parquet"} for split in sizes]
    tags, more = ["evomesh"], list[str]()
    opening = "Episodes of agents, collected by evomesh. A session of events has no messages: see its `metadata`."
    if isinstance(source, Trained):
        tags = _tags(source)
        folder = f"../{repository.partition('/')[2]}"  # load_dataset refuses "."
        wrong = wrong_answers_section(source.run.run_id, source.tested, repository if on_hub else folder)
        more = [*_results(source), *(wrong if source.gate.metric == "success_rate" else ()), *_training(source)]
        opening = (
            f"Every episode that `{source.run.base_model}` played in {_environments(source.run)} in the evomesh run "
            f"`{source.run.run_id}`, failures included. The model wrote the replies, and the environment gave the "
            "rewards. Held-out tasks were played greedily, before training (`step` 0) and after."
        )
    elif source:
        more = ["## The run", "As its trainer reported it. evomesh has not checked this.", _json(source)]
    return _card(
        {"tags": tags, "configs": [{"config_name": "default", "data_files": files}]},
        f"# {repository.partition('/')[2]}",
        opening,
        "\n".join(f"- `{split}`: {size:,} episodes {_SPLITS[split]}" for split, size in sizes.items()),
        "`messages` is the whole conversation. Its first `prompt_length` entries were given to the model, worked "
        f"examples included. Secrets that were recognised read `[REDACTED]`, and there are {secrets_removed:,}.",
        *more,
    )


def vacant_card(environment: str) -> str:
    words = "The champion was rolled back, and there is no earlier one. Load the base model until another is promoted."
    return _card({"tags": ["evomesh"]}, f"# No champion for `{environment}`", words)


def _environments(run: RunRecord) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys([run.environment, *(run.recipe.mix or ())]))


def _method(trained: Trained) -> str:
    recipe = trained.run.recipe
    teacher = f"the run `{recipe.trajectories_from}`" if recipe.trajectories_from else "the tasks' solutions"
    if not _had_rl(trained):
        return f"by imitating {teacher}"
    method = "with RL" if trained.single_turn else "with multi-turn RL"
    return f"{method}, after a warm start on {teacher}," if recipe.warm_start else method


def _steps_taken(run: RunRecord) -> int:
    return int((run.result or {}).get("epoch") or 0)


def _had_rl(trained: Trained) -> bool:
    """Not if the published checkpoint is from the warm start."""
    recipe = trained.run.recipe
    best_step = trained.setup.best_step
    step = _steps_taken(trained.run) if best_step is None else best_step
    return recipe.algorithm in RL and not (recipe.warm_start and step <= recipe.warm_start)


def _wrong_answers(trained: Trained, repository: str, on_hub: bool, has_dataset: bool) -> list[str]:
    if trained.gate.metric != "success_rate":
        return []
    dataset = repository if on_hub else f"../../../datasets/{repository}"  # from the model's folder
    return wrong_answers_section(trained.run.run_id, trained.tested, dataset if has_dataset else None)


def _tags(trained: Trained) -> list[str]:
    algorithm = trained.run.recipe.algorithm
    if _had_rl(trained):
        return ["evomesh", "reinforcement-learning", algorithm]
    return ["evomesh", "sft" if algorithm in RL else algorithm]


def _index(trained: Trained, repository: str, has_dataset: bool) -> list[dict[str, Any]]:
    environment = trained.run.environment
    gate = trained.gate
    result = {
        "task": {"type": "text-generation"},
        "dataset": {"type": repository if has_dataset else environment, "name": environment, "split": "test"},
        "metrics": [{"type": gate.metric, "name": METRICS[gate.metric].title, "value": gate.trained}],
    }
    return [{"name": repository.partition("/")[2], "results": [result]}]


def _results(trained: Trained) -> list[str]:
    gate = trained.gate
    breakdown = trained.run.breakdown
    verdict = "**The model passed the gate.**" if gate.passed else "**The model did not pass the gate.**"
    if gate.overridden:
        verdict += " **The operator overrode the gate, and published it all the same.**"
    turns = "" if trained.single_turn else f", for at most {trained.run.recipe.horizon} turns"
    method = f"Both were evaluated with greedy decoding{turns}."
    if gate.metric == "loss":
        method = "A task's loss is the mean negative log-probability of its answer's tokens. Lower is better."
    return [
        "## Results",
        f"{verdict} {gate.reason} {method}",
        scores_table(gate, trained.run),
        *_checkpoint(trained),
        f"![{METRICS[gate.metric].title} by step, and on held-out tasks before and after]({PICTURE})",
        *(label_sections(breakdown.labels) if breakdown and breakdown.labels else []),
    ]


def _checkpoint(trained: Trained) -> list[str]:
    taken = _steps_taken(trained.run)
    planned = trained.run.recipe.total_steps
    sentences = []
    if taken < planned:
        sentences.append(f"Training stopped early, after {taken} of {planned} steps.")
    best_step = trained.setup.best_step
    if best_step is not None:
        which = f"of step {best_step} of {taken}" if best_step else "that this run resumed from"
        sentences.append(f"The trained model is the checkpoint {which}, which was the best on validation tasks.")
    return [" ".join(sentences)] if sentences else []


def _training(trained: Trained) -> list[str]:
    run = trained.run
    setup = trained.setup
    settings = {name: value for name, value in run.recipe.model_dump().items() if _applies(name, trained)}
    facts = {
        "steps_taken": _steps_taken(run),
        "best_step": setup.best_step,
        "max_new_tokens": setup.max_new_tokens,
        "base_revision": setup.revision,
        "versions": setup.versions,
    }
    return [*_lineage(run), "## Training", *_plan(run), _json(settings | facts)]


def _applies(setting: str, trained: Trained) -> bool:
    recipe = trained.run.recipe
    if setting == "horizon":
        return not trained.single_turn
    if setting == "group_size" and recipe.trajectories_from:  # it sizes the batch of episodes to imitate
        return True
    if setting in ASKS_FOR_RL:
        return recipe.algorithm in RL
    if setting in _APO_SETTINGS:
        return recipe.algorithm == "apo"
    return True


def _plan(run: RunRecord) -> list[str]:
    if run.plan is None:
        return []
    choices = run.plan.lines[:-1]  # the last line estimates the time, on the trainer's machine
    return ["\n".join(f"- {prose(line.topic)}: {prose(line.choice)}" for line in choices)]


def _lineage(run: RunRecord) -> list[str]:
    if not run.ancestry:
        return []
    names, done = sorted({name for ancestor in run.ancestry for name in ancestor.settings}), 0
    rows = [["Run", "Steps", *names, "Score"], ["---"] * (len(names) + 3)]
    for one in run.ancestry:
        values = (one.settings.get(name, "-") for name in names)
        shown = (f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
        score = f"{METRICS[one.metric].title.lower()} {score_text(one.metric, one.score)}"
        rows.append([f"`{one.run_id}`", f"{done + 1} to {done + one.steps}", *shown, f"{score} ({one.split})"])
        done += one.steps
    return [
        "## Lineage",
        "Each run went on from the weights and the optimiser of the one above it, with these settings. Validation "
        "scores chose among the members of a population, so they flatter the winner. The results above don't.",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
    ]


def _json(value: Any) -> str:
    return code_block("json", json.dumps(value, indent=2))


def _card(metadata: dict[str, Any], *paragraphs: str) -> str:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n" + "\n\n".join(paragraphs) + "\n"
