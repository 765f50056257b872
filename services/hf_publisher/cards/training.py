"""The parts of a card that say how the model was trained."""

import json

from evomesh.contracts.runs import RunRecord
from evomesh.core.run_config import ASKS_FOR_RL, ON_POLICY, PREFERENCE, RL, SELF, RunConfig
from evomesh.core.run_metrics import METRICS, score_text
from hf_publisher.cards.markdown import code_block, prose, table
from hf_publisher.cards.trained_run import TrainedRun, steps_taken

_APO_SETTINGS = ("apo_resource", "critic_model", "beam_width", "branches", "validation_batch")


def method_text(trained: TrainedRun) -> str:
    config = trained.run.config
    if config.algorithm in PREFERENCE:
        return f"with {config.algorithm.upper()} on {_source_text(trained)}"
    if config.learns_from_feedback:
        return "on the ratings and corrections of its users' calls"
    if not _had_own_steps(trained):
        return f"by imitating {_source_text(trained)}"
    if config.algorithm == "distill":
        return f"by on-policy distillation from {_teacher_text(config)}"
    method = "with RL" if trained.single_turn else "with multi-turn RL"
    if config.judge:
        method += f" on rewards judged by the model `{config.judge}`"
    return f"{method}, after a warm start on {_source_text(trained)}," if config.warm_start else method


def _source_text(trained: TrainedRun) -> str:
    run = trained.run
    if run.config.teacher:
        return f"the episodes of {_teacher_text(run.config)}"
    if run.config.trajectories_from or run.environment_is_import:
        return f"the episodes of `{run.config.trajectories_from or run.environment}`"
    return "the tasks' solutions"


def _teacher_text(config: RunConfig) -> str:
    name = "the starting model" if config.teacher == SELF else f"the teacher `{config.teacher}`"
    return f"{name}, which was shown a hint," if config.teacher_hint else name


def _had_own_steps(trained: TrainedRun) -> bool:
    """Whether the published checkpoint has learnt from its own episodes, and is not from the warm start."""
    config = trained.run.config
    best_step = trained.setup.best_step
    step = steps_taken(trained.run) if best_step is None else best_step
    return config.algorithm in ON_POLICY and not (config.warm_start and step <= config.warm_start)


def card_tags(trained: TrainedRun) -> list[str]:
    algorithm = trained.run.config.algorithm
    if algorithm in ON_POLICY and not _had_own_steps(trained):
        return ["evomesh", "sft"]
    return ["evomesh", "reinforcement-learning", algorithm] if algorithm in RL else ["evomesh", algorithm]


def training_sections(trained: TrainedRun) -> list[str]:
    run = trained.run
    setup = trained.setup
    settings = {name: value for name, value in run.config.model_dump().items() if _applies(name, trained)}
    facts = {
        "steps_taken": steps_taken(run),
        "best_step": setup.best_step,
        "max_new_tokens": setup.max_new_tokens,
        "base_revision": setup.revision,
        "precision": setup.precision,
        "versions": setup.versions,
    }
    return [*_lineage(run), "## Training", *_plan(run), json_block(settings | facts)]


def _applies(setting: str, trained: TrainedRun) -> bool:
    config = trained.run.config
    if setting == "horizon":
        return not trained.single_turn
    if setting == "group_size" and config.trajectories_from:  # it sizes the batch of episodes to imitate
        return True
    if setting in ASKS_FOR_RL:
        return config.algorithm in ON_POLICY
    if setting in ("rubric", "judge_budget"):
        return bool(config.judge)
    if setting == "replay":
        return config.learns_from_feedback
    if setting == "beta":
        return config.algorithm in PREFERENCE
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


def json_block(value: object) -> str:
    return code_block("json", json.dumps(value, indent=2))
