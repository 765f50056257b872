"""The README of each repository: what it is, how it was made, and how to load it."""

from collections.abc import Collection, Mapping
from typing import Any

import yaml

from evomesh.contracts.runs import RunRecord
from evomesh.core.run_metrics import METRICS
from evomesh.core.tasks import Split
from evomesh.data.trajectories.trajectory import Trajectory
from hf_publisher.cards.error_analysis import wrong_answers_section
from hf_publisher.cards.markdown import code_block
from hf_publisher.cards.results import results_section
from hf_publisher.cards.runtimes import runtime_sections
from hf_publisher.cards.trained_run import CardRepository, TrainedRun, has_adapter
from hf_publisher.cards.training import card_tags, json_block, method_text, training_sections
from hf_publisher.cards.usage import example_request, usage_section

PROMPT = "prompt.json"

_CHAMPION_NOTE = (
    "This repository holds the agent's champion, and moves with each promotion and rollback. The starting model below "
    "is the champion before this one, or the base model."
)
_SPLIT_PURPOSES = {
    "train": "for training.",
    "validation": "on held-out tasks. Don't train on these.",
    "test": "on held-out tasks. Don't train on these.",
}


def model_card(
    trained: TrainedRun, repository: CardRepository, example: Trajectory, stored_files: Collection[str]
) -> str:
    run = trained.run
    config = run.config
    is_adapter = has_adapter(config)
    library = "peft" if is_adapter else "transformers"
    metadata: dict[str, object] = {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "tags": card_tags(trained),
    }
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
    summary = f"{kind} `{run.base_model}`, trained by evomesh {method_text(trained)} in the run `{run.run_id}`."
    if config.from_run:
        summary += f" It started from the weights of the run `{config.from_run}`."
    request = example_request(trained, example)
    hub_id = repository.id if repository.loads_by_id else None
    return _card(
        metadata,
        f"# {'A model' if trained.single_turn else 'An agent'} for {_environments(run)}",
        summary,
        *_champion_note(trained),
        *results_section(trained),
        *usage_section(trained, repository, request),
        *runtime_sections(run, trained.setup, stored_files, hub_id, request),
        *_wrong_answers(trained, repository, f"../../../datasets/{repository.id}"),
        *training_sections(trained),
    )


def prompt_card(trained: TrainedRun, repository: CardRepository, *, has_weights: bool) -> str:
    run = trained.run
    config = run.config
    model = f"`{run.base_model}`"
    if has_weights:
        model += f" with the weights in this repository, which are those of the run `{config.from_run}`"
    prompts = {"system_prompt": config.system_prompt, **(config.resources or {})}
    return _card(
        {"tags": card_tags(trained), "model-index": _model_index(trained, repository)},
        f"# A prompt for {_environments(run)}",
        f"evomesh found it by beam search in the run `{run.run_id}`, with `{config.critic_model or run.base_model}` as "
        f"the critic. It is for {model}. No weights were changed: below, the starting and the "
        f"trained model differ only in their prompt. `{PROMPT}` has it, as the settings of a request.",
        *_champion_note(trained),
        *(f"## `{name}`\n\n{code_block('text', text)}" for name, text in prompts.items() if isinstance(text, str)),
        *results_section(trained),
        *_wrong_answers(trained, repository, f"../../../datasets/{repository.id}"),
        *training_sections(trained),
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
        tags = card_tags(source)
        summary = (
            f"Every episode that `{run.base_model}` played in {_environments(run)} in the evomesh run "
            f"`{run.run_id}`, failures included. The model wrote the replies, and the environment gave the "
            "rewards. Held-out tasks were played greedily, before training (`step` 0) and after."
        )
        if run.config.teacher:
            summary += f" Those with `teacher` in their `metadata` were played by `{run.config.teacher}` instead."
        if run.config.judge:
            summary += f" The reward part `judge` is model-judged, by `{run.config.judge}`."
        sections += results_section(source)
        sections += _wrong_answers(source, repository, f"../{repository.name}")  # load_dataset refuses "."
        sections += training_sections(source)
    elif source:
        sections += ["## The run", "As its trainer reported it. evomesh has not checked this.", json_block(source)]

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


def _champion_note(trained: TrainedRun) -> list[str]:
    return [_CHAMPION_NOTE] if trained.is_champion else []


def _environments(run: RunRecord) -> str:
    names = dict.fromkeys([run.environment, *(run.config.mix or ())])
    return ", ".join(f"`{name}`" for name in names)


def _wrong_answers(trained: TrainedRun, repository: CardRepository, dataset_folder: str) -> list[str]:
    """`dataset_folder` leads from the card's folder to the dataset, for a destination that does not load by id."""
    if trained.gate.metric != "success_rate":
        return []
    dataset = None
    if repository.has_dataset:
        dataset = repository.id if repository.loads_by_id else dataset_folder
    return wrong_answers_section(trained.run.run_id, trained.test_episodes, dataset)


def _model_index(trained: TrainedRun, repository: CardRepository) -> list[dict[str, object]]:
    environment = trained.run.environment
    gate = trained.gate
    dataset = repository.id if repository.has_dataset else environment
    judged = f" (model-judged, by {trained.run.config.judge})" if trained.is_model_judged else ""
    result = {
        "task": {"type": "text-generation"},
        "dataset": {"type": dataset, "name": environment, "split": "test"},
        "metrics": [{"type": gate.metric, "name": METRICS[gate.metric].title + judged, "value": gate.trained}],
    }
    return [{"name": repository.name, "results": [result]}]


def _card(metadata: Mapping[str, object], *paragraphs: str) -> str:
    return f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False)}---\n\n" + "\n\n".join(paragraphs) + "\n"
