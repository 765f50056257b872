"""The rules that derive a run's settings. Each fills in only what the user left out, and adds its reason to the plan.

`make_plan` lists the rules in order. A later rule sees what the earlier ones have derived.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from evomesh.contracts.plan import Plan
from evomesh.contracts.traffic import FeedbackSet
from evomesh.core.errors import Invalid
from evomesh.core.run_config import (
    MAX_STEPS,
    MAX_TEST_TASKS,
    OFFLINE,
    PREFERENCE,
    RL,
    WITH_GRADIENTS,
    RunConfig,
)
from evomesh.data.task_files.task_set import TaskSet
from evomesh.gate.paired import min_test_tasks
from evomesh.model.profile import ModelProfile
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.scorers import NO_SCORER, SCORERS
from evomesh.train.epochs import replay_sizes
from evomesh.train.planning.cost import IN_TOKENS, Costs, duration_text, seconds_for
from evomesh.train.planning.draft import SET_BY_USER, Draft
from evomesh.train.planning.method import choose_method, plan_metric, why_not_imitate
from evomesh.train.planning.profiles import profile_tasks
from evomesh.train.planning.reply_length import reply_limit

_MIN_UPDATES = 150
_MAX_EPOCHS = 10
_TOKENS_PER_STEP = 50_000
_TOKENS_FOR_ONE_EPOCH = 1_000_000
_BYTES_PER_TOKEN = 3  # of a message as JSON, against its tokens in a chat template
_MAX_STEPS_PER_EPOCH = 20
_MAX_IMITATION_STEPS = 100
_MAX_TEACHER_TASKS = 2000  # a teacher may be paid for each
_ASSUMED_TEACHER_TOKENS = 500  # that it adds to a prompt
_TEACHER_STEPS = 32
_TEACHER_BATCH_SIZE = 8
_IMITATION_LORA_RANK = 16
_IMITATION_RATES = {"lora": 1e-3, "all": 5e-5}
_REFERENCE_HIDDEN_SIZE = 576  # for which those rates hold. They fall with the square root of a larger one
_PREFERENCE_RATE_SHARE = 0.2  # at the rate of imitation, DPO makes the chosen replies unlikely too
_VALIDATION_SHARE = 0.15  # of the training's cost
_MIN_RL_STEPS_BETWEEN_VALIDATIONS = 5
_WARM_START_SHARE = 0.5  # of a budget
_BUDGET_MARGIN = 1.3
_UNTIL_SPENT = "As many as the budget pays for."


def make_plan(
    config: RunConfig,
    given: Collection[str],
    mixture: EnvironmentMixture,
    uploaded: Mapping[str, TaskSet],
    model: ModelProfile | None,
    feedback: FeedbackSet | None = None,
) -> Plan:
    """`given` names the settings that the request set or inherited. `model` is None if nothing is known of it."""
    tasks = profile_tasks(mixture, uploaded, model, mixed=bool(config.mix))
    draft = Draft(config, given, tasks, model)

    _describe_scorer(draft)
    max_new_tokens = _plan_reply_length(draft)
    _plan_test(draft)
    plan_metric(draft)
    costs = Costs(tasks, max_new_tokens, reasons=bool(model and model.reasons))
    if config.learns_from_feedback:
        costs = replace(costs, offline_tokens=_plan_feedback(draft, feedback))
    elif draft.config.algorithm in WITH_GRADIENTS:
        tokens = replace(costs, prices=IN_TOKENS)
        _plan_training(draft, tokens)
        _plan_validation(draft, tokens if config.budget else costs)
        _describe_stages(draft)
    seconds = _estimate_time(draft, costs)

    settings = draft.config.model_dump(include=draft.left_out)
    return Plan(settings=settings, max_new_tokens=max_new_tokens, lines=draft.lines, seconds=seconds)


def _describe_scorer(draft: Draft) -> None:
    file = draft.tasks.file
    config = draft.requested
    if config.judge:
        role = "It gives the only reward" if config.judge_is_only_scorer else "Its reward is the part `judge`"
        draft.add_line("Judge", config.judge, f"{role}, within {config.judge_budget:,} tokens (judge_budget).")
    if not file or file.free_text or file.scorer == NO_SCORER:
        return
    built_in = SCORERS.get(file.scorer)
    draft.add_line("Scorer", file.scorer, built_in.description if built_in else "Your plug-in scores each reply.")
    if file.has_schemas:
        draft.add_line("Schema", "enforced while sampling", "Callers of the model must send it as response_format.")


def _plan_reply_length(draft: Draft) -> int:
    limit = draft.requested.max_new_tokens
    reason = SET_BY_USER
    if not limit:
        limit, reason = reply_limit(draft.tasks, draft.model)
        if draft.uses_outside_model:
            reason += " A model on an outside server has no limit unless you set one."
    draft.add_line("Reply", f"up to {limit:,} tokens (max_new_tokens)", reason)
    return limit


def _plan_test(draft: Draft) -> None:
    """A file is tested on its whole split, up to a limit. An environment is tested on a fixed sample."""
    split = draft.config.eval_split
    available = draft.tasks.sizes[split] if draft.tasks.sizes else None
    if available == 0:
        raise Invalid(f"eval_split: there are too few tasks to hold any out for {split}. Add more tasks.")

    reason = "A sample, which is the same for every run."
    if draft.tasks.is_dataset and available and split != "train":
        draft.derive("eval_tasks", min(available, MAX_TEST_TASKS))
        is_whole = available <= MAX_TEST_TASKS
        reason = f"The whole {split} split." if is_whole else f"The most by default, of {available:,}."
    reason = draft.reason_for("eval_tasks", reason)

    count = draft.tasks.test_tasks(draft.config)
    wins_needed = min_test_tasks(draft.config.gate_level)
    if split == "test" and count < 2 * wins_needed and not draft.config.learns_from_feedback:
        reason += f" So few can hardly show a gain: the gate needs {wins_needed} more right than before."
    draft.add_line("Test", f"{_plural(count, f'{split} task')} (eval_tasks)", reason)


def _plan_training(draft: Draft, tokens: Costs) -> None:
    method = choose_method(draft)
    logs = draft.tasks.logs
    offline_algorithm = logs.algorithm if logs and not method.has_teacher else "sft"
    algorithm = draft.derive("algorithm", "grpo" if method.uses_rl else offline_algorithm)
    if algorithm in RL and not (draft.tasks.has_rewards or draft.requested.judge):
        raise Invalid(f"{algorithm} needs rewards, and these tasks have no scorer. Give a judge and a rubric.")
    has_imitation = not method.uses_rl or method.in_epochs or method.has_teacher or draft.user_value("warm_start")
    if algorithm == "sft":
        choice = "imitation (sft)"
    elif algorithm in PREFERENCE:
        choice = algorithm
    elif has_imitation:
        choice = f"imitation, then {algorithm}"
    else:
        choice = algorithm
    draft.add_line("Method", choice, method.reason)

    if draft.user_value("steps") == 0:
        return
    budget = draft.requested.budget
    if budget:
        draft.add_line("Budget", _plural(budget, "token"), "Training and validation stop there. The tests come on top.")
    if method.in_epochs or (has_imitation and draft.user_value("epochs")):
        _plan_imitation_epochs(draft, tokens, before_rl=method.uses_rl)
        _plan_imitation_rate(draft, before_rl=method.uses_rl)
    elif has_imitation:
        if method.has_teacher:
            _plan_teacher_steps(draft, tokens, before_rl=method.uses_rl)
        _plan_imitation_steps(draft)
    if method.uses_rl:
        _plan_rl(draft)


def _plan_feedback(draft: Draft, feedback: FeedbackSet | None) -> float:
    """Returns about how many tokens an epoch has."""
    if feedback is None:
        raise Invalid("algorithm: a run on feedback is planned only once it has its calls, so there is no dry run.")
    file = draft.tasks.file
    objection = why_not_imitate(file, draft.model) if file else None
    replay = draft.derive("replay", "successes" if objection or draft.requested.thinking else "solutions")
    earlier, tasks = replay_sizes(feedback.fresh, feedback.earlier)
    if draft.tasks.sizes:
        tasks = min(tasks, draft.tasks.training_tasks(draft.requested))
    replayed = f"{_plural(earlier, 'earlier example')}, and {_plural(tasks, 'training task')} by {replay}"
    draft.add_line(
        "Method", f"feedback, on {_plural(feedback.fresh, 'new example')}", f"Each epoch replays {replayed}."
    )

    size = feedback.fresh + earlier + tasks
    tokens = size * feedback.mean_bytes / _BYTES_PER_TOKEN
    batch_size = draft.derive("batch_size", _default_batch_size(size))
    epochs = draft.derive("epochs", 1.0 if tokens > _TOKENS_FOR_ONE_EPOCH else 2.0)
    steps_per_epoch = min(math.ceil(tokens / _TOKENS_PER_STEP), _MAX_STEPS_PER_EPOCH, feedback.fresh)
    steps = draft.derive("steps", min(math.ceil(epochs * steps_per_epoch), _MAX_IMITATION_STEPS))
    choice = (
        f"{_plural(epochs, 'epoch')} over {size:,} examples, in {_plural(steps, 'step')} and batches of {batch_size}"
    )
    draft.add_line("Feedback", choice, draft.reason_for("epochs", "Two passes, or one over a million tokens."))
    _plan_imitation_rate(draft, before_rl=False)
    draft.derive("validate_every", 0)
    reason = "It must rank them better than its start, and must not lose on the test tasks."
    draft.add_line("Gate", _plural(feedback.held_out, "held-out example"), reason)
    return tokens


def _plan_imitation_epochs(draft: Draft, costs: Costs, *, before_rl: bool) -> None:
    """The batch size follows the number of tasks. Epochs and steps follow the number of tokens."""
    batch_size_setting = "warm_start_batch_size" if before_rl else "batch_size"
    steps_setting = "warm_start" if before_rl else "steps"
    tasks = draft.tasks.training_tasks(draft.requested)
    episode = draft.tasks.episode
    reply = _ASSUMED_TEACHER_TOKENS if draft.requested.teacher and not episode.measured else episode.reply or 0
    tokens = round(tasks * (episode.prompt + reply))

    batch_size = draft.derive(batch_size_setting, draft.user_value("batch_size", _default_batch_size(tasks)))
    max_steps_per_epoch = tasks if draft.requested.teacher else _MAX_STEPS_PER_EPOCH  # it may play part of an epoch
    steps_per_epoch = min(math.ceil(tokens / _TOKENS_PER_STEP), max_steps_per_epoch, tasks)
    if steps_setting in draft.given:
        epochs = draft.user_value(steps_setting) / steps_per_epoch
        reason = f"You set {steps_setting}, and an epoch takes {_plural(steps_per_epoch, 'step')}."
    else:
        epochs, reason = _default_epochs(tokens, updates_per_epoch=math.ceil(tasks / batch_size))
        if draft.requested.teacher and tasks > _MAX_TEACHER_TASKS:
            epochs = round(_MAX_TEACHER_TASKS / tasks, 6)
            reason = f"By default a teacher plays at most {_MAX_TEACHER_TASKS:,} tasks."
        if draft.requested.budget:
            per_task = draft.requested.passes * costs.imitated_episode(draft.config, batch_size)
            affordable = draft.requested.budget / (tasks * per_task)
            epochs, reason = _epochs_within(affordable, epochs, before_rl=before_rl)
            epochs = max(epochs, min(batch_size / tasks, 1))
    epochs = draft.derive("epochs", float(epochs))
    steps = draft.derive(steps_setting, min(math.ceil(epochs * steps_per_epoch), _MAX_IMITATION_STEPS))
    if steps > round(epochs * tasks):
        raise Invalid(f"epochs: {epochs:g} passes over {tasks:,} tasks are too few for {steps:,} steps.")

    choice = f"{_plural(epochs, 'epoch')} over {tasks:,} tasks, in {_plural(steps, 'step')} and batches of {batch_size}"
    draft.add_line(_offline_topic(draft), choice, draft.reason_for("epochs", reason))


def _epochs_within(affordable: float, usual: float, *, before_rl: bool) -> tuple[float, str]:
    """`affordable` is an estimate, so a run that only imitates is planned longer, and its budget ends it."""
    if before_rl:
        return round(min(usual, _WARM_START_SHARE * affordable), 6), "At most half of the budget, before RL."
    epochs = round(min(_BUDGET_MARGIN * affordable, _MAX_EPOCHS), 6)
    return epochs, f"That is the most: the budget pays for about {affordable:.2g}."


def _offline_topic(draft: Draft) -> str:
    algorithm = draft.config.algorithm
    return algorithm.upper() if algorithm in PREFERENCE else "Imitation"


def _plan_teacher_steps(draft: Draft, costs: Costs, *, before_rl: bool) -> None:
    """For tasks without end, or a mix."""
    batch_size = draft.user_value("batch_size", _TEACHER_BATCH_SIZE)
    steps = _TEACHER_STEPS
    if draft.requested.budget:
        per_step = batch_size * costs.imitated_episode(draft.config, batch_size)
        steps = min(steps, math.ceil(_WARM_START_SHARE * draft.requested.budget / per_step))
    draft.derive("warm_start" if before_rl else "steps", steps)
    draft.derive("warm_start_batch_size" if before_rl else "batch_size", batch_size)


def _default_batch_size(tasks: int) -> int:
    if tasks < 128:
        return 4
    if tasks < 1024:
        return 8
    return 16


def _default_epochs(tokens_per_epoch: int, updates_per_epoch: int) -> tuple[int, str]:
    if tokens_per_epoch > _TOKENS_FOR_ONE_EPOCH:
        return 1, f"One pass is enough for {tokens_per_epoch:,} tokens."
    if tokens_per_epoch > 200_000:
        return 2, f"Two passes suit {tokens_per_epoch:,} tokens."
    if 3 * updates_per_epoch >= _MIN_UPDATES:
        return 3, f"Three passes suit {tokens_per_epoch:,} tokens."
    epochs = min(math.ceil(_MIN_UPDATES / updates_per_epoch), _MAX_EPOCHS)
    return epochs, "A small file needs more passes for enough updates."


def _plan_imitation_rate(draft: Draft, *, before_rl: bool) -> None:
    """The learning rate is lower for a wider model, and falls linearly to 0."""
    model = draft.model
    hidden_size = max(model.hidden_size if model else 0, _REFERENCE_HIDDEN_SIZE)
    scaled_rate = _IMITATION_RATES[draft.requested.tune] * math.sqrt(_REFERENCE_HIDDEN_SIZE / hidden_size)
    if draft.config.algorithm in PREFERENCE:
        scaled_rate *= _PREFERENCE_RATE_SHARE
    default_rate = float(f"{scaled_rate:.2g}")  # two significant digits
    rate_setting = "warm_start_learning_rate" if before_rl else "learning_rate"
    rate = draft.derive(rate_setting, draft.user_value("learning_rate", default_rate))
    schedule = draft.derive("lr_schedule", "linear")

    choice = f"{rate:g}, falling to 0" if schedule == "linear" else f"{rate:g}, constant"
    if draft.requested.tune == "lora":
        rank = draft.derive("lora_rank", _IMITATION_LORA_RANK)
        choice += f", for an adapter of rank {rank}"
    method = draft.config.algorithm if draft.config.algorithm in PREFERENCE else "imitation"
    size = f"a hidden size of {model.hidden_size:,}" if model else "a small model"
    reason = f"That suits {method} with {size}." if rate == default_rate else SET_BY_USER
    draft.add_line("Rate", choice, reason)


def _plan_imitation_steps(draft: Draft) -> None:
    """Imitation that is not counted in epochs keeps the run config's defaults."""
    if draft.config.algorithm in OFFLINE and _plan_steps_by_budget(draft):
        choice = f"steps of one update, at a rate of {draft.config.imitation_rate:g}"
        draft.add_line(_offline_topic(draft), choice, _UNTIL_SPENT)
        return
    config = draft.config
    steps_setting = "steps" if config.algorithm in OFFLINE else "warm_start"
    choice = f"{_plural(config.imitation_steps, 'step')} of one update, at a rate of {config.imitation_rate:g}"
    reason = draft.reason_for(steps_setting, "The usual length. Give steps or epochs for another.")
    draft.add_line(_offline_topic(draft), choice, reason)


def _plan_steps_by_budget(draft: Draft) -> bool:
    """Returns whether the budget alone decides their number."""
    if not draft.requested.budget or "steps" in draft.given:
        return False
    draft.derive("steps", MAX_STEPS)
    return True


def _plan_rl(draft: Draft) -> None:
    """RL keeps the run config's defaults, unless the user has given its length in epochs."""
    reason = draft.reason_for("steps", "The usual length. Give steps for another.")
    epochs = draft.user_value("epochs")
    if epochs and not draft.config.warm_start:  # with a warm start, the epochs are the imitation's
        _derive_rl_steps(draft, epochs)
        reason = f"That makes {_plural(epochs, 'epoch')}."
    elif _plan_steps_by_budget(draft):
        reason = _UNTIL_SPENT

    config = draft.config
    batch = f"{_plural(config.batch_size, 'task')} with {_plural(config.group_size, 'episode')} each"
    steps = "steps" if reason == _UNTIL_SPENT else _plural(config.steps, "step")
    topic = "RL" if config.algorithm in RL else "Distillation"
    draft.add_line(topic, f"{steps} of {batch}, at a rate of {config.learning_rate:g}", reason)


def _derive_rl_steps(draft: Draft, epochs: float) -> None:
    tasks = max(1, round(epochs * draft.tasks.training_tasks(draft.requested)))
    if "steps" in draft.given:
        draft.derive("batch_size", math.ceil(tasks / draft.requested.steps))
    batch_size = draft.config.batch_size
    steps = draft.derive("steps", math.ceil(tasks / batch_size))
    if steps > tasks or math.ceil(tasks / steps) > batch_size:
        raise Invalid(f"epochs: {tasks:,} tasks don't make {steps:,} steps of {batch_size}. Leave out steps.")


def _plan_validation(draft: Draft, costs: Costs) -> None:
    config = draft.config
    tasks = draft.tasks.validation_tasks(config)
    if not config.total_steps or not tasks:
        draft.derive("validate_every", 0)
        draft.add_line(
            "Validation", "none", "There are too few tasks." if config.total_steps else "Nothing is trained."
        )
        return
    if config.eval_split == "validation" and "validate_every" not in draft.given:
        reason = "The run is scored on those tasks, so they must not choose its checkpoint."
        draft.add_line("Validation", "none", reason)
        return

    if config.budget and 2 * costs.validation(config) > _VALIDATION_SHARE * config.budget:
        if draft.derive("validate_every", 0) == 0:
            draft.add_line("Validation", "none", "The budget is too small. The last checkpoint is tested.")
            return
    elif draft.tasks.is_dataset or config.budget:
        draft.derive("validate_every", _affordable_validation_interval(config, costs))
    config = draft.config
    if not config.validate_every:
        draft.add_line("Validation", "none", f"{SET_BY_USER} The last checkpoint is tested and published.")
        return

    reason = "The best checkpoint is tested and published."
    validations = config.total_steps / config.validate_every
    if 0 < config.early_stopping < validations and config.steps < MAX_STEPS:
        reason += f" The run stops after {_plural(config.early_stopping, 'validation')} without a gain."
    interval = "every step" if config.validate_every == 1 else f"every {config.validate_every:,} steps"
    draft.add_line("Validation", f"{_plural(tasks, 'task')}, {interval}", reason)


def _affordable_validation_interval(config: RunConfig, costs: Costs) -> int:
    """In steps. Validations take a fixed share of the training's cost, but a run can always afford two."""
    validations = max(2, math.floor(_VALIDATION_SHARE * costs.training(config) / costs.validation(config)))
    min_interval = 1 if config.epochs and config.imitation_steps else _MIN_RL_STEPS_BETWEEN_VALIDATIONS
    return max(min_interval, math.ceil(config.total_steps / validations))


def _describe_stages(draft: Draft) -> None:
    if draft.requested.stages:
        draft.add_line("Stages", f"{len(draft.requested.stages)} more, after those steps", SET_BY_USER)


def _estimate_time(draft: Draft, costs: Costs) -> float | None:
    """In seconds."""
    if draft.model is None:
        draft.add_line("Time", "not estimated", "The model's size and tokenizer are not at hand.")
        return None
    if draft.config.searches_prompts:
        draft.add_line("Time", "not estimated", "It depends on the critic's rewrites.")
        return None

    seconds = seconds_for(costs.whole_run(draft.config), draft.model)

    reason = f"For {draft.model.name} on {draft.model.hardware}, tests included."
    if not draft.tasks.episode.measured:
        reason += " It is a rough guess: the length of an episode is unknown, and so is the environment's own time."
    if draft.requested.judge or draft.requested.teacher:
        reason += " The time of a judge or a teacher comes on top."
    draft.add_line("Time", duration_text(seconds), reason)
    return round(seconds)


def _plural(count: float, noun: str) -> str:
    suffix = "" if count == 1 else "s"
    return f"{round(count, 2):,.15g} {noun}{suffix}"
