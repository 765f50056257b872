"""What a run is judged by, and how it learns."""

from collections.abc import Collection
from dataclasses import dataclass

from evomesh.core.errors import Invalid
from evomesh.core.run_config import ASKS_FOR_RL, OFFLINE, WITHOUT_GRADIENTS
from evomesh.core.run_metrics import METRICS
from evomesh.model.profile import ModelProfile
from evomesh.scorers import SCORERS
from evomesh.train.planning.draft import SET_BY_USER, Draft
from evomesh.train.planning.profiles import FileProfile


@dataclass(frozen=True)
class Method:
    reason: str
    in_epochs: bool = False  # it has offline steps, which pass over all tasks
    uses_rl: bool = False  # or distillation
    has_teacher: bool = False  # whom it imitates


def plan_metric(draft: Draft) -> None:
    """Free text is judged by its held-out loss, where a loss can be measured."""
    file = draft.tasks.file
    has_answers = bool(file and file.can_imitate and not file.has_corpus)
    can_measure_loss = has_answers and not draft.config.searches_prompts and not draft.uses_outside_model
    config = draft.config
    logs = draft.tasks.logs
    only_plays = config.algorithm in WITHOUT_GRADIENTS
    if config.judge and (config.judge_is_only_scorer or only_plays or not draft.tasks.has_rewards):
        if only_plays or config.eval_split != "test":
            draft.derive("metric", "mean_reward")
            reason = "There is no starting model to compare with, so the judge rates each episode by itself."
        else:
            draft.derive("metric", "win_rate")
            reason = "The judge compares the trained model's episodes with the starting model's, in both orders."
    elif logs:
        draft.derive("metric", logs.metric)
        reason = "An import gives no rewards, so the model is measured against its held-out replies."
    elif file and file.free_text and can_measure_loss:
        draft.derive("metric", "loss")
        reason = "The answers are free text, which no scorer can judge."
    elif file and file.free_text:
        reason = "This run can't measure a loss, so a reply must be the answer to the letter."
    elif file and file.scorer in SCORERS and SCORERS[file.scorer].is_graded:
        draft.derive("metric", "mean_reward")
        reason = "The scorer gives partial credit."
    elif file and file.scorer in SCORERS:
        if config.judge:  # or it would rate the held-out episodes, in case their rewards are graded
            draft.derive("metric", "success_rate")
        reason = "A reply is right or wrong."
    else:
        reason = "If rewards turn out to be graded, and nothing says what a success is, the mean reward."

    metric = draft.config.metric or "success_rate"
    if metric == "loss" and not (has_answers or logs):
        raise Invalid("metric: loss needs an import or one task file with answers, and no mix, corpus or agent.")
    if metric == "preference_accuracy" and not logs:
        raise Invalid("metric: preference_accuracy needs an import as the environment.")
    is_judged = config.judge and metric == "mean_reward"
    if METRICS[metric].is_reward and not (draft.tasks.has_rewards or is_judged):
        raise Invalid(f"metric: {metric} needs rewards, and these tasks have no scorer. Give a judge and a rubric.")
    draft.add_line("Metric", METRICS[metric].title.lower(), draft.reason_for("metric", reason))


def choose_method(draft: Draft) -> Method:
    """Imitation, RL, or one after the other. The first case that applies decides."""
    file = draft.tasks.file
    logs = draft.tasks.logs
    algorithm = draft.user_value("algorithm")
    imitates_teacher = algorithm != "distill" and draft.user_value("warm_start") != 0 and not draft.requested.resume_run
    if draft.requested.teacher and (imitates_teacher or algorithm == "sft"):
        return _with_teacher(draft)
    if logs:
        is_offline = logs.algorithm in OFFLINE
        return Method(logs.reason, in_epochs=is_offline, uses_rl=not is_offline)
    if algorithm in OFFLINE:
        return Method(SET_BY_USER, in_epochs=bool(file and not draft.requested.trajectories_from))
    if "algorithm" in draft.given:
        return Method(SET_BY_USER, uses_rl=True)
    if "warm_start" in draft.given:
        return Method("You set warm_start.", uses_rl=True)
    if not file:
        return Method("An environment gives rewards, and RL learns from those.", uses_rl=True)

    objection = why_not_imitate(file, draft.model)
    if objection:
        return Method(objection, uses_rl=True)
    why_rl = "RL then learns from the judge." if draft.requested.judge else _why_rl(file, draft.given)
    if not why_rl:
        return Method("Each task has its answer, and RL could add nothing to that.", in_epochs=True)
    if draft.requested.resume_run:
        return Method(why_rl, uses_rl=True)
    return Method(f"The file's answers are imitated first. {why_rl}", in_epochs=True, uses_rl=True)


def _with_teacher(draft: Draft) -> Method:
    can_reinforce = draft.tasks.has_rewards or bool(draft.requested.judge)
    algorithm = draft.user_value("algorithm", "grpo" if can_reinforce else "sft")
    reason = f"{draft.requested.teacher} plays the training tasks, and the model imitates the episodes that succeed."
    return Method(reason, in_epochs=bool(draft.tasks.sizes), uses_rl=algorithm != "sft", has_teacher=True)


def why_not_imitate(file: FileProfile, model: ModelProfile | None) -> str | None:
    if not file.can_imitate:
        return "The file has no answers that would be right as replies, so RL learns from the rewards."
    has_bare_answers = not (file.worked_solutions or file.free_text)
    if has_bare_answers and model and model.reasons:
        return "Imitating bare answers would teach the model to skip its reasoning."
    if has_bare_answers and file.asks_for_work and file.scorer != "exact":  # `exact` would reject any working
        return "The prompts ask for working, which imitating bare answers would teach the model to skip."
    return None


def _why_rl(file: FileProfile, given: Collection[str]) -> str | None:
    """Unless the user asks for it, RL is used only where replies other than the file's own are right too."""
    for name in ASKS_FOR_RL:
        if name in given:
            return f"The request sets {name}, which is for RL."
    if file.has_corpus:
        return "RL then learns which searches find them."
    if file.worked_solutions:
        return "RL then rewards any working that reaches the result."
    if file.scorer not in SCORERS:
        return "RL then learns what else your scorer rewards."
    if SCORERS[file.scorer].is_graded:
        return "RL then learns from the partial credit."
    return None
