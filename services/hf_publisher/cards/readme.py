"""The README of each repository: what it is, how it was made, and how to load it."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from evomesh.chat.plain_tools import without_tools
from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import Batch, RunRecord, RunSetup
from evomesh.core.run_config import ASKS_FOR_RL, RL, RunConfig
from evomesh.core.run_metrics import METRICS, score_text
from evomesh.core.tasks import CONSTRAINTS, Split
from evomesh.data.trajectories.trajectory import Trajectory
from hf_publisher.cards.error_analysis import label_sections, wrong_answers_section
from hf_publisher.cards.markdown import code_block, prose, table
from hf_publisher.cards.runtimes import ExampleRequest, runtime_sections
from hf_publisher.cards.scores import scores_table

PICTURE = "results.svg"
PROMPT = "prompt.json"

_USAGE = """\
from {library} import {loader}
from transformers import AutoTokenizer{quantization_class}

repository = {repository}
tokenizer = AutoTokenizer.from_pretrained(repository)
{load_model}

messages = {messages}
options = dict({tools}add_generation_prompt=True, enable_thinking={thinking}, return_tensors="pt")
inputs = tokenizer.apply_chat_template(messages, **options).to(model.device)
output = model.generate(**inputs, max_new_tokens={max_new_tokens}, {stops}do_sample=False, repetition_penalty=1.0)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_LOAD = 'model = {loader}.from_pretrained(repository, dtype="{dtype}")'
_LOAD_QUANTIZED = """\
quantization = {quantization}
model = {loader}.from_pretrained(repository, dtype="{dtype}", quantization_config=quantization)"""
# The base model is loaded as it was for training, or the scores would not hold.
_NF4 = 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
_DEQUANTIZE = {"mxfp4": "Mxfp4Config(dequantize=True)", "fp8": "FineGrainedFP8Config(dequantize=True)"}
_CHAMPION_NOTE = (
    "This repository holds the agent's champion, and moves with each promotion and rollback. The starting model below "
    "is the champion before this one, or the base model."
)
_APO_SETTINGS = ("apo_resource", "critic_model", "beam_width", "branches", "validation_batch")
_SPLIT_PURPOSES = {
    "train": "for training.",
    "validation": "on held-out tasks. Don't train on these.",
    "test": "on held-out tasks. Don't train on these.",
}


@dataclass(frozen=True)
class TrainedRun:
    """What a card tells about a run of this mesh."""

    run: RunRecord
    setup: RunSetup
    gate: Gate
    batches: Sequence[Batch]
    test_episodes: Sequence[Trajectory]  # of the test after training; not redacted
    is_champion: bool = False  # then the gate compared it with the previous champion

    @property
    def single_turn(self) -> bool:
        return all(
            len(episode.reply_indices()) <= 1 and not episode.tools and not episode.branches
            for episode in self.test_episodes
        )


@dataclass(frozen=True)
class CardRepository:
    """The repository that a card is written for."""

    id: str  # ORG/NAME
    loads_by_id: bool  # otherwise the card's snippets load it from a folder
    has_dataset: bool  # a dataset with this id is published

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]


def model_card(
    trained: TrainedRun, repository: CardRepository, example: Trajectory, stored_files: Collection[str]
) -> str:
    run = trained.run
    config = run.config
    is_adapter = _is_adapter(config)
    library = "peft" if is_adapter else "transformers"
    metadata: dict[str, object] = {"library_name": library, "pipeline_tag": "text-generation", "tags": _tags(trained)}
    if trained.setup.revision:  # a local model's alias means nothing to anyone else
        metadata["base_model"] = run.base_model
    if repository.has_dataset:
        metadata["datasets"] = [repository.id]
    metadata |= trained.setup.licence
    metadata["model-index"] = _model_index(trained, repository)

    if is_adapter:
        kind = "A LoRA adapter for"
    elif config.merge:
        kind = "A LoRA adapter merged into"
    else:
        kind = "A fully tuned"
    summary = f"{kind} `{run.base_model}`, trained by evomesh {_method(trained)} in the run `{run.run_id}`."
    if config.from_run:
        summary += f" It started from the weights of the run `{config.from_run}`."
    request = _example_request(trained, example)
    hub_id = repository.id if repository.loads_by_id else None
    return _card(
        metadata,
        f"# {'A model' if trained.single_turn else 'An agent'} for {_environments(run)}",
        summary,
        *_champion_note(trained),
        *_results(trained),
        *_usage(trained, repository, request),
        *runtime_sections(run, trained.setup, stored_files, hub_id, request),
        *_wrong_answers(trained, repository, f"../../../datasets/{repository.id}"),
        *_training(trained),
    )


def prompt_card(trained: TrainedRun, repository: CardRepository, *, has_weights: bool) -> str:
    run = trained.run
    config = run.config
    model = f"`{run.base_model}`"
    if has_weights:
        model += f" with the weights in this repository, which are those of the run `{config.from_run}`"
    prompts = {"system_prompt": config.system_prompt, **(config.resources or {})}
    return _card(
        {"tags": _tags(trained), "model-index": _model_index(trained, repository)},
        f"# A prompt for {_environments(run)}",
        f"evomesh found it by beam search in the run `{run.run_id}`, with `{config.critic_model or run.base_model}` as "
        f"the critic. It is for {model}. No weights were changed: below, the starting and the "
        f"trained model differ only in their prompt. `{PROMPT}` has it, as the settings of a request.",
        *_champion_note(trained),
        *(f"## `{name}`\n\n{code_block('text', text)}" for name, text in prompts.items() if isinstance(text, str)),
        *_results(trained),
        *_wrong_answers(trained, repository, f"../../../datasets/{repository.id}"),
        *_training(trained),
    )


def dataset_card(
    repository: CardRepository, sizes: Mapping[Split, int], source: TrainedRun | dict[str, Any], secrets_removed: int
) -> str:
    """The source is a run of this mesh, or what another trainer has reported about its run."""
    tags = ["evomesh"]
    summary = "Episodes of agents, collected by evomesh. A session of events has no messages: see its `metadata`."
    sections: list[str] = []
    if isinstance(source, TrainedRun):
        run = source.run
        tags = _tags(source)
        summary = (
            f"Every episode that `{run.base_model}` played in {_environments(run)} in the evomesh run "
            f"`{run.run_id}`, failures included. The model wrote the replies, and the environment gave the "
            "rewards. Held-out tasks were played greedily, before training (`step` 0) and after."
        )
        sections += _results(source)
        sections += _wrong_answers(source, repository, f"../{repository.name}")  # load_dataset refuses "."
        sections += _training(source)
    elif source:
        sections += ["## The run", "As its trainer reported it. evomesh has not checked this.", _json(source)]

    data_files = [{"split": split, "path": f"data/{split}-*.parquet"} for split in sizes]
    return _card(
        {"tags": tags, "configs": [{"config_name": "default", "data_files": data_files}]},
        f"# {repository.name}",
        summary,
        "\n".join(f"- `{split}`: {size:,} episodes {_SPLIT_PURPOSES[split]}" for split, size in sizes.items()),
        "`messages` is the whole conversation. Its first `prompt_length` entries were given to the model, worked "
        f"examples included. Secrets that were recognised read `[REDACTED]`, and there are {secrets_removed:,}.",
        *sections,
    )


def no_champion_card(environment: str) -> str:
    text = "The champion was rolled back, and there is no earlier one. Load the base model until another is promoted."
    return _card({"tags": ["evomesh"]}, f"# No champion for `{environment}`", text)


def _is_adapter(config: RunConfig) -> bool:
    return config.tune == "lora" and not config.merge


def _champion_note(trained: TrainedRun) -> list[str]:
    return [_CHAMPION_NOTE] if trained.is_champion else []


def _example_request(trained: TrainedRun, example: Trajectory) -> ExampleRequest:
    prompt = example.messages[: example.prompt_length]
    constraints = example.metadata.get(CONSTRAINTS, ())
    # Of several turns, it is not recorded which had a constraint.
    constraint = constraints[0] if constraints and len(example.reply_indices()) == 1 else {}
    if example.tools and trained.setup.plain_tools:
        return ExampleRequest(without_tools(prompt, example.tools), [], constraint.get("response_format"))
    return ExampleRequest(prompt, example.tools, constraint.get("response_format"), constraint.get("tool_choice"))


def _usage(trained: TrainedRun, repository: CardRepository, example: ExampleRequest) -> list[str]:
    run = trained.run
    is_adapter = _is_adapter(run.config)
    loader = "AutoPeftModelForCausalLM" if is_adapter else "AutoModelForCausalLM"
    quantization = _quantization(trained)
    load_model = _LOAD_QUANTIZED if quantization else _LOAD
    # An adapter's base is loaded as it was for its scores. A full model stays in fp32, as bf16 would round its update.
    precision = trained.setup.precision or "float32"
    dtype = precision if is_adapter else "float32"
    stop_ids = trained.setup.stop_ids  # peft takes the base model's, which may lack some
    snippet = _USAGE.format(
        library="peft" if is_adapter else "transformers",
        loader=loader,
        quantization_class=f", {quantization.partition('(')[0]}" if quantization else "",
        load_model=load_model.format(loader=loader, dtype=dtype, quantization=quantization),
        repository=f'"{repository.id}"' if repository.loads_by_id else '"."  # this folder',
        messages="[\n" + "".join(f"    {message!r},\n" for message in example.messages) + "]",
        tools=f"tools={example.tools!r}, " if example.tools else "",
        stops=f"eos_token_id={stop_ids}, " if stop_ids else "",
        thinking=run.config.thinking,
        max_new_tokens=trained.setup.max_new_tokens,
    )

    paragraphs = ["## Use"]
    task = "your input" if run.publish == "model" else "a held-out task"
    if trained.single_turn:
        paragraphs.append(f"This answers {task}, under the prompt that the model was trained with.")
    else:
        paragraphs.append(
            f"This plays the first turn of {task}, under the prompt that the model was trained with. "
            "For the next turn, add its reply and the environment's answer."
        )
    if dtype != precision:
        paragraphs.append(f"The scores were computed in `{precision}`, so a few replies may differ in `{dtype}`.")
    if run.config.load_in_4bit:
        paragraphs.append("The scores are those of the adapter on the base model in 4 bits, which needs bitsandbytes.")
    if is_adapter and not trained.setup.revision:
        paragraphs.append(
            f"`{run.base_model}` was a folder on the trainer's machine. Put that model under this name beside you."
        )
    return [*paragraphs, code_block("python", snippet)]


def _quantization(trained: TrainedRun) -> str | None:
    """The code for the quantisation config of an adapter's base model, if it needs one."""
    config = trained.run.config
    if config.load_in_4bit:
        return _NF4
    return _DEQUANTIZE.get(trained.setup.dequantized_from or "") if _is_adapter(config) else None


def _environments(run: RunRecord) -> str:
    names = dict.fromkeys([run.environment, *(run.config.mix or ())])
    return ", ".join(f"`{name}`" for name in names)


def _method(trained: TrainedRun) -> str:
    config = trained.run.config
    teacher = f"the episodes of `{config.trajectories_from}`" if config.trajectories_from else "the tasks' solutions"
    if not _had_rl(trained):
        return f"by imitating {teacher}"
    method = "with RL" if trained.single_turn else "with multi-turn RL"
    return f"{method}, after a warm start on {teacher}," if config.warm_start else method


def _steps_taken(run: RunRecord) -> int:
    return (run.result.epoch or 0) if run.result else 0


def _had_rl(trained: TrainedRun) -> bool:
    """False if the published checkpoint is from the warm start."""
    config = trained.run.config
    best_step = trained.setup.best_step
    step = _steps_taken(trained.run) if best_step is None else best_step
    return config.algorithm in RL and not (config.warm_start and step <= config.warm_start)


def _wrong_answers(trained: TrainedRun, repository: CardRepository, dataset_folder: str) -> list[str]:
    """`dataset_folder` leads from the card's folder to the dataset, for a destination that does not load by id."""
    if trained.gate.metric != "success_rate":
        return []
    dataset = None
    if repository.has_dataset:
        dataset = repository.id if repository.loads_by_id else dataset_folder
    return wrong_answers_section(trained.run.run_id, trained.test_episodes, dataset)


def _tags(trained: TrainedRun) -> list[str]:
    algorithm = trained.run.config.algorithm
    if _had_rl(trained):
        return ["evomesh", "reinforcement-learning", algorithm]
    return ["evomesh", "sft" if algorithm in RL else algorithm]


def _model_index(trained: TrainedRun, repository: CardRepository) -> list[dict[str, object]]:
    environment = trained.run.environment
    gate = trained.gate
    dataset = repository.id if repository.has_dataset else environment
    result = {
        "task": {"type": "text-generation"},
        "dataset": {"type": dataset, "name": environment, "split": "test"},
        "metrics": [{"type": gate.metric, "name": METRICS[gate.metric].title, "value": gate.trained}],
    }
    return [{"name": repository.name, "results": [result]}]


def _constraint_note(trained: TrainedRun) -> list[str]:
    constraints = [each for episode in trained.test_episodes for each in episode.metadata.get(CONSTRAINTS, ())]
    parameters = sorted({f"`{name}`" for constraint in constraints for name in constraint})
    if not parameters:
        return []
    return [
        f"**The model was tested under a schema**, which {' and '.join(parameters)} enforced while sampling. The "
        "scores hold only where a runtime enforces it too, and plain `generate()` does not."
    ]


def _results(trained: TrainedRun) -> list[str]:
    gate = trained.gate
    breakdown = trained.run.breakdown
    verdict = "**The model passed the gate.**" if gate.passed else "**The model did not pass the gate.**"
    if gate.overridden:
        verdict += " **The operator overrode the gate, and published it all the same.**"
    if gate.metric == "loss":
        method = "A task's loss is the mean negative log-probability of its answer's tokens. Lower is better."
    elif trained.single_turn:
        method = "Both were evaluated with greedy decoding."
    else:
        method = f"Both were evaluated with greedy decoding, for at most {trained.run.config.horizon} turns."
    paragraphs = [
        "## Results",
        f"{verdict} {gate.reason} {method}",
        *_constraint_note(trained),
        scores_table(gate, trained.run),
        *_checkpoint(trained),
        f"![{METRICS[gate.metric].title} by step, and on held-out tasks before and after]({PICTURE})",
    ]
    if breakdown and breakdown.labels:
        paragraphs += label_sections(breakdown.labels)
    return paragraphs


def _checkpoint(trained: TrainedRun) -> list[str]:
    taken = _steps_taken(trained.run)
    planned = trained.run.config.total_steps
    sentences = []
    if taken < planned:
        sentences.append(f"Training stopped early, after {taken} of {planned} steps.")
    best_step = trained.setup.best_step
    if best_step is not None:
        which = f"of step {best_step} of {taken}" if best_step else "that this run resumed from"
        sentences.append(f"The trained model is the checkpoint {which}, which was the best on validation tasks.")
    return [" ".join(sentences)] if sentences else []


def _training(trained: TrainedRun) -> list[str]:
    run = trained.run
    setup = trained.setup
    settings = {name: value for name, value in run.config.model_dump().items() if _applies(name, trained)}
    facts = {
        "steps_taken": _steps_taken(run),
        "best_step": setup.best_step,
        "max_new_tokens": setup.max_new_tokens,
        "base_revision": setup.revision,
        "precision": setup.precision,
        "versions": setup.versions,
    }
    return [*_lineage(run), "## Training", *_plan(run), _json(settings | facts)]


def _applies(setting: str, trained: TrainedRun) -> bool:
    config = trained.run.config
    if setting == "horizon":
        return not trained.single_turn
    if setting == "group_size" and config.trajectories_from:  # it sizes the batch of episodes to imitate
        return True
    if setting in ASKS_FOR_RL:
        return config.algorithm in RL
    if setting in _APO_SETTINGS:
        return config.searches_prompts
    return True


def _plan(run: RunRecord) -> list[str]:
    if run.plan is None:
        return []
    choices = run.plan.lines[:-1]  # the last line estimates the time, on the trainer's machine
    return ["\n".join(f"- {prose(line.topic)}: {prose(line.choice)}" for line in choices)]


def _lineage(run: RunRecord) -> list[str]:
    if not run.ancestry:
        return []
    names = sorted({name for ancestor in run.ancestry for name in ancestor.settings})
    rows = []
    steps_done = 0
    for ancestor in run.ancestry:
        steps = f"{steps_done + 1} to {steps_done + ancestor.steps}"
        values = [ancestor.settings.get(name, "-") for name in names]
        settings = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]
        score = f"{METRICS[ancestor.metric].title.lower()} {score_text(ancestor.metric, ancestor.score)}"
        rows.append([f"`{ancestor.run_id}`", steps, *settings, f"{score} ({ancestor.split})"])
        steps_done += ancestor.steps
    return [
        "## Lineage",
        "Each run went on from the weights and the optimiser of the one above it, with these settings. Validation "
        "scores chose among the members of a population, so they flatter the winner. The results above don't.",
        table(["Run", "Steps", *names, "Score"], rows),
    ]


def _json(value: object) -> str:
    return code_block("json", json.dumps(value, indent=2))


def _card(metadata: Mapping[str, object], *paragraphs: str) -> str:
    return f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False)}---\n\n" + "\n\n".join(paragraphs) + "\n"
