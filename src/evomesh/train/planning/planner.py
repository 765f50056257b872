"""The rules that derive a run's settings. Each fills in only what the user left out, and adds its reason to the plan.

`make_plan` lists the rules in order. A later rule sees what the earlier ones have derived.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from evomesh.contracts.plan import Plan, PlanLine
from evomesh.core.errors import Invalid
from evomesh.core.run_config import ASKS_FOR_RL, DERIVED, MAX_TEST_TASKS, WITH_GRADIENTS, WITHOUT_GRADIENTS, RunConfig
from evomesh.core.run_metrics import METRICS
from evomesh.core.validation import validate
from evomesh.data.task_files.task_set import TaskSet
from evomesh.gate.paired import min_test_tasks
from evomesh.model.profile import ModelProfile
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.scorers import SCORERS
from evomesh.train.planning.cost import Costs, duration_text, seconds_for
from evomesh.train.planning.profiles import FileProfile, TaskProfile, profile_tasks
from evomesh.train.planning.reply_length import reply_limit

_SET_BY_USER = "As you set it."

_MIN_UPDATES = 150
_MAX_EPOCHS = 10
_TOKENS_PER_STEP = 50_000
_MAX_STEPS_PER_EPOCH = 20
_MAX_IMITATION_STEPS = 100
_IMITATION_LORA_RANK = 16
_IMITATION_RATES = {"lora": 1e-3, "all": 5e-5}
_REFERENCE_HIDDEN_SIZE = 576  # for which those rates hold. They fall with the square root of a larger one
_VALIDATION_SHARE = 0.15  # of the training's cost
_MIN_RL_STEPS_BETWEEN_VALIDATIONS = 5


@dataclass
class _Draft:
    """A plan in the making: what is known, and what the rules have added so far."""

    requested: RunConfig
    given: Collection[str]  # the settings that the user set
    tasks: TaskProfile
    model: ModelProfile | None
    derived: dict[str, object] = field(default_factory=dict)
    lines: list[PlanLine] = field(default_factory=list)

    @property
    def left_out(self) -> set[str]:
        """The settings that are the planner's to derive."""
        return set(DERIVED).difference(self.given)

    @property
    def config(self) -> RunConfig:
        """The run config with all that is derived so far."""
        return validate(RunConfig, self.derived | self.requested.model_dump(exclude=self.left_out))

    @property
    def uses_outside_model(self) -> bool:
        return self.model is None and self.config.algorithm in WITHOUT_GRADIENTS

    def user_value(self, name: str, default: object = None) -> Any:
        return getattr(self.requested, name) if name in self.given else default

    def derive(self, name: str, value: object) -> Any:
        """Propose a value for a setting. Returns the value that holds, which is the user's if there is one."""
        self.derived[name] = value
        return self.user_value(name, default=value)

    def add_line(self, topic: str, choice: str, reason: str) -> None:
        self.lines.append(PlanLine(topic=topic, choice=choice, reason=reason))

    def reason_for(self, name: str, reason_if_derived: str) -> str:
        return _SET_BY_USER if name in self.given else reason_if_derived


@dataclass(frozen=True)
class _Method:
    reason: str
    imitates_file: bool = False  # in epochs
    uses_rl: bool = False


def make_plan(
    config: RunConfig,
    given: Collection[str],
    mixture: EnvironmentMixture,
    uploaded: Mapping[str, TaskSet],
    model: ModelProfile | None,
) -> Plan:
    """`given` names the settings that the request set or inherited. `model` is None if nothing is known of it."""
    tasks = profile_tasks(mixture, uploaded, model, mixed=bool(config.mix))
    draft = _Draft(config, given, tasks, model)

    _describe_scorer(draft)
    max_new_tokens = _plan_reply_length(draft)
    _plan_test(draft)
    _plan_metric(draft)
    costs = Costs(tasks, max_new_tokens, reasons=bool(model and model.reasons))
    if draft.config.algorithm in WITH_GRADIENTS:
        _plan_training(draft)
        _plan_validation(draft, costs)
    seconds = _estimate_time(draft, costs)

    settings = draft.config.model_dump(include=draft.left_out)
    return Plan(settings=settings, max_new_tokens=max_new_tokens, lines=draft.lines, seconds=seconds)


def _describe_scorer(draft: _Draft) -> None:
    file = draft.tasks.file
    if not file or file.free_text:
        return
    built_in = SCORERS.get(file.scorer)
    draft.add_line("Scorer", file.scorer, built_in.description if built_in else "Your plug-in scores each reply.")
    if file.has_schemas:
        draft.add_line("Schema", "enforced while sampling", "Callers of the model must send it as response_format.")


def _plan_reply_length(draft: _Draft) -> int:
    limit = draft.requested.max_new_tokens
    reason = _SET_BY_USER
    if not limit:
        limit, reason = reply_limit(draft.tasks, draft.model)
        if draft.uses_outside_model:
            reason += " A model on an outside server has no limit unless you set one."
    draft.add_line("Reply", f"up to {limit:,} tokens (max_new_tokens)", reason)
    return limit


def _plan_test(draft: _Draft) -> None:
    """A file is tested on its whole split, up to a limit. An environment is tested on a fixed sample."""
    split = draft.config.eval_split
    available = draft.tasks.sizes[split] if draft.tasks.sizes else None
    if available == 0:
        raise Invalid(f"eval_split: there are too few tasks to hold any out for {split}. Add more tasks.")

    reason = "A sample, which is the same for every run."
    if draft.tasks.file and available and split != "train":
        draft.derive("eval_tasks", min(available, MAX_TEST_TASKS))
        is_whole = available <= MAX_TEST_TASKS
        reason = f"The whole {split} split." if is_whole else f"The most by default, of {available:,}."
    reason = draft.reason_for("eval_tasks", reason)

    count = draft.tasks.test_tasks(draft.config)
    wins_needed = min_test_tasks(draft.config.gate_level)
    if split == "test" and count < 2 * wins_needed:
        reason += f" So few can hardly show a gain: the gate needs {wins_needed} more right than before."
    draft.add_line("Test", f"{_plural(count, f'{split} task')} (eval_tasks)", reason)


def _plan_metric(draft: _Draft) -> None:
    """Free text is judged by its held-out loss, where a loss can be measured."""
    file = draft.tasks.file
    has_answers = bool(file and file.can_imitate and not file.has_corpus)
    can_measure_loss = has_answers and not draft.config.searches_prompts and not draft.uses_outside_model
    if file and file.free_text and can_measure_loss:
        draft.derive("metric", "loss")
        reason = "The answers are free text, which no scorer can judge."
    elif file and file.free_text:
        reason = "This run can't measure a loss, so a reply must be the answer to the letter."
    elif file and file.scorer in SCORERS and SCORERS[file.scorer].is_graded:
        draft.derive("metric", "mean_reward")
        reason = "The scorer gives partial credit."
    elif file and file.scorer in SCORERS:
        reason = "A reply is right or wrong."
    else:
        reason = "If rewards turn out to be graded, and nothing says what a success is, the mean reward."

    metric = draft.config.metric or "success_rate"
    if metric == "loss" and not has_answers:
        raise Invalid("metric: loss needs one task file with answers, and no mix, corpus or agent.")
    draft.add_line("Metric", METRICS[metric].title.lower(), draft.reason_for("metric", reason))


def _plan_training(draft: _Draft) -> None:
    method = _choose_method(draft)
    algorithm = draft.derive("algorithm", "grpo" if method.uses_rl else "sft")
    has_imitation = not method.uses_rl or method.imitates_file or draft.user_value("warm_start")
    if not method.uses_rl:
        choice = "imitation (sft)"
    elif has_imitation:
        choice = f"imitation, then {algorithm}"
    else:
        choice = algorithm
    draft.add_line("Method", choice, method.reason)

    if draft.user_value("steps") == 0:
        return
    if method.imitates_file or (has_imitation and draft.user_value("epochs")):
        _plan_imitation_epochs(draft, before_rl=method.uses_rl)
        _plan_imitation_rate(draft, before_rl=method.uses_rl)
    elif has_imitation:
        _describe_imitation_steps(draft)
    if method.uses_rl:
        _plan_rl(draft)


def _choose_method(draft: _Draft) -> _Method:
    """Imitation, RL, or one after the other. The first case that applies decides."""
    file = draft.tasks.file
    if draft.user_value("algorithm") == "sft":
        return _Method(_SET_BY_USER, imitates_file=bool(file and not draft.requested.trajectories_from))
    if "algorithm" in draft.given:
        return _Method(_SET_BY_USER, uses_rl=True)
    if "warm_start" in draft.given:
        return _Method("You set warm_start.", uses_rl=True)
    if not file:
        return _Method("An environment gives rewards, and RL learns from those.", uses_rl=True)

    why_not_imitate = _why_not_imitate(file, draft.model)
    if why_not_imitate:
        return _Method(why_not_imitate, uses_rl=True)
    why_rl = _why_rl(file, draft.given)
    if not why_rl:
        return _Method("Each task has its answer, and RL could add nothing to that.", imitates_file=True)
    if draft.requested.resume_run:
        return _Method(why_rl, uses_rl=True)
    return _Method(f"The file's answers are imitated first. {why_rl}", imitates_file=True, uses_rl=True)


def _why_not_imitate(file: FileProfile, model: ModelProfile | None) -> str | None:
    if not file.can_imitate:
        return "The file has no answers that would be right as replies, so RL learns from the scorer."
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


def _plan_imitation_epochs(draft: _Draft, *, before_rl: bool) -> None:
    """The batch size follows the number of tasks. Epochs and steps follow the number of tokens."""
    batch_size_setting = "warm_start_batch_size" if before_rl else "batch_size"
    steps_setting = "warm_start" if before_rl else "steps"
    tasks = draft.tasks.training_tasks(draft.requested)
    episode = draft.tasks.episode
    tokens = round(tasks * (episode.prompt + (episode.reply or 0)))

    batch_size = draft.derive(batch_size_setting, draft.user_value("batch_size", _default_batch_size(tasks)))
    steps_per_epoch = min(math.ceil(tokens / _TOKENS_PER_STEP), _MAX_STEPS_PER_EPOCH, tasks)
    if steps_setting in draft.given:
        epochs = draft.user_value(steps_setting) / steps_per_epoch
        reason = f"You set {steps_setting}, and an epoch takes {_plural(steps_per_epoch, 'step')}."
    else:
        epochs, reason = _default_epochs(tokens, updates_per_epoch=math.ceil(tasks / batch_size))
    epochs = draft.derive("epochs", float(epochs))
    steps = draft.derive(steps_setting, min(math.ceil(epochs * steps_per_epoch), _MAX_IMITATION_STEPS))
    if steps > round(epochs * tasks):
        raise Invalid(f"epochs: {epochs:g} passes over {tasks:,} tasks are too few for {steps:,} steps.")

    choice = f"{_plural(epochs, 'epoch')} over {tasks:,} tasks, in {_plural(steps, 'step')} and batches of {batch_size}"
    draft.add_line("Imitation", choice, draft.reason_for("epochs", reason))


def _default_batch_size(tasks: int) -> int:
    if tasks < 128:
        return 4
    if tasks < 1024:
        return 8
    return 16


def _default_epochs(tokens_per_epoch: int, updates_per_epoch: int) -> tuple[int, str]:
    if tokens_per_epoch > 1_000_000:
        return 1, f"One pass is enough for {tokens_per_epoch:,} tokens."
    if tokens_per_epoch > 200_000:
        return 2, f"Two passes suit {tokens_per_epoch:,} tokens."
    if 3 * updates_per_epoch >= _MIN_UPDATES:
        return 3, f"Three passes suit {tokens_per_epoch:,} tokens."
    epochs = min(math.ceil(_MIN_UPDATES / updates_per_epoch), _MAX_EPOCHS)
    return epochs, "A small file needs more passes for enough updates."


def _plan_imitation_rate(draft: _Draft, *, before_rl: bool) -> None:
    """The learning rate is lower for a wider model, and falls linearly to 0."""
    model = draft.model
    hidden_size = max(model.hidden_size if model else 0, _REFERENCE_HIDDEN_SIZE)
    scaled_rate = _IMITATION_RATES[draft.requested.tune] * math.sqrt(_REFERENCE_HIDDEN_SIZE / hidden_size)
    default_rate = float(f"{scaled_rate:.2g}")  # two significant digits
    rate_setting = "warm_start_learning_rate" if before_rl else "learning_rate"
    rate = draft.derive(rate_setting, draft.user_value("learning_rate", default_rate))
    schedule = draft.derive("lr_schedule", "linear")

    choice = f"{rate:g}, falling to 0" if schedule == "linear" else f"{rate:g}, constant"
    if draft.requested.tune == "lora":
        rank = draft.derive("lora_rank", _IMITATION_LORA_RANK)
        choice += f", for an adapter of rank {rank}"
    size = f"a hidden size of {model.hidden_size:,}" if model else "a small model"
    reason = f"That suits imitation with {size}." if rate == default_rate else _SET_BY_USER
    draft.add_line("Rate", choice, reason)


def _describe_imitation_steps(draft: _Draft) -> None:
    """Imitation that is not counted in epochs keeps the run config's defaults."""
    config = draft.config
    steps_setting = "steps" if config.algorithm == "sft" else "warm_start"
    choice = f"{_plural(config.imitation_steps, 'step')} of one update, at a rate of {config.imitation_rate:g}"
    reason = draft.reason_for(steps_setting, "The usual length. Give steps or epochs for another.")
    draft.add_line("Imitation", choice, reason)


def _plan_rl(draft: _Draft) -> None:
    """RL keeps the run config's defaults, unless the user has given its length in epochs."""
    reason = draft.reason_for("steps", "The usual length. Give steps for another.")
    epochs = draft.user_value("epochs")
    if epochs and not draft.config.warm_start:  # with a warm start, the epochs are the imitation's
        _derive_rl_steps(draft, epochs)
        reason = f"That makes {_plural(epochs, 'epoch')}."

    config = draft.config
    batch = f"{_plural(config.batch_size, 'task')} with {_plural(config.group_size, 'episode')} each"
    draft.add_line("RL", f"{_plural(config.steps, 'step')} of {batch}, at a rate of {config.learning_rate:g}", reason)


def _derive_rl_steps(draft: _Draft, epochs: float) -> None:
    tasks = max(1, round(epochs * draft.tasks.training_tasks(draft.requested)))
    if "steps" in draft.given:
        draft.derive("batch_size", math.ceil(tasks / draft.requested.steps))
    batch_size = draft.config.batch_size
    steps = draft.derive("steps", math.ceil(tasks / batch_size))
    if steps > tasks or math.ceil(tasks / steps) > batch_size:
        raise Invalid(f"epochs: {tasks:,} tasks don't make {steps:,} steps of {batch_size}. Leave out steps.")


def _plan_validation(draft: _Draft, costs: Costs) -> None:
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

    if draft.tasks.file:
        draft.derive("validate_every", _affordable_validation_interval(config, costs))
        config = draft.config
    if not config.validate_every:
        draft.add_line("Validation", "none", f"{_SET_BY_USER} The last checkpoint is tested and published.")
        return

    reason = "The best checkpoint is tested and published."
    validations = config.total_steps / config.validate_every
    if 0 < config.early_stopping < validations:
        reason += f" The run stops after {_plural(config.early_stopping, 'validation')} without a gain."
    interval = "every step" if config.validate_every == 1 else f"every {config.validate_every:,} steps"
    draft.add_line("Validation", f"{_plural(tasks, 'task')}, {interval}", reason)


def _affordable_validation_interval(config: RunConfig, costs: Costs) -> int:
    """In steps. Validations take a fixed share of the training's cost, but a run can always afford two."""
    validations = max(2, math.floor(_VALIDATION_SHARE * costs.training(config) / costs.validation(config)))
    min_interval = 1 if config.epochs and config.imitation_steps else _MIN_RL_STEPS_BETWEEN_VALIDATIONS
    return max(min_interval, math.ceil(config.total_steps / validations))


def _estimate_time(draft: _Draft, costs: Costs) -> float | None:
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
    draft.add_line("Time", duration_text(seconds), reason)
    return round(seconds)


def _plural(count: float, noun: str) -> str:
    suffix = "" if count == 1 else "s"
    return f"{round(count, 2):,g} {noun}{suffix}"
