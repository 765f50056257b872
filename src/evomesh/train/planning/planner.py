"""The rules that derive a run's settings. Each fills in only what the request left out, and gives its reason."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from evomesh.contracts.plan import Plan, PlanLine
from evomesh.core.errors import Invalid
from evomesh.core.run_config import ASKS_FOR_RL, DERIVED, MOST_TEST_TASKS, RL, WITHOUT_GRADIENTS, RunConfig
from evomesh.core.run_metrics import METRICS
from evomesh.core.validation import validate
from evomesh.data.task_files.task_set import TaskSet
from evomesh.gate.paired import fewest_tasks
from evomesh.model.profile import ModelProfile
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.planning.cost import Costs, in_words, seconds_for
from evomesh.train.planning.profiles import FileProfile, TaskProfile, profile_tasks
from evomesh.train.planning.reply_length import room_for_a_reply

_AS_GIVEN = "As you set it."
_SCORERS = {
    "exact": "A reply must be the answer, apart from case and spacing.",
    "number": "A reply's result must equal the answer's number.",
    "math": "A reply's result must equal the answer as mathematics.",
    "choice": "A reply must name the right choice.",
    "contains": "A reply must hold the answer.",
    "regex": "A reply must match the answer's pattern.",
}

_FEWEST_UPDATES = 150
_MOST_EPOCHS = 10
_TOKENS_A_STEP = 50_000
_MOST_STEPS_AN_EPOCH = 20
_MOST_IMITATION_STEPS = 100
_IMITATION_RANK = 16
_IMITATION_RATES = {"lora": 1e-3, "all": 5e-5}  # at this hidden size, and lower by the square root for a wider model
_AT_HIDDEN_SIZE = 576
_VALIDATION_SHARE = 0.15  # of the training's cost
_RL_STEPS_BETWEEN_VALIDATIONS = 5


def make_plan(
    recipe: RunConfig,
    given: Collection[str],
    course: EnvironmentMixture,
    uploaded: Mapping[str, TaskSet],
    model: ModelProfile | None,
) -> Plan:
    """`given` names the settings that the request set or inherited."""
    return _Planner(recipe, given, profile_tasks(course, uploaded, model, mixed=bool(recipe.mix)), model).plan()


class _Planner:
    def __init__(
        self, recipe: RunConfig, given: Collection[str], tasks: TaskProfile, model: ModelProfile | None
    ) -> None:
        self._given, self._tasks, self._model = given, tasks, model
        self._asked = recipe.model_dump(exclude={name for name in DERIVED if name not in given})
        self._derived: dict[str, Any] = {}
        self._lines: list[PlanLine] = []

    def plan(self) -> Plan:
        file = self._tasks.file
        if file and not file.free_text:
            self._say("Scorer", file.scorer, _SCORERS.get(file.scorer, "Your plug-in scores each reply."))
        room = self._plan_room()
        self._plan_test()
        self._plan_metric()
        costs = Costs(self._tasks.episode, room, bool(self._model and self._model.reasons), self._recipe().tune)
        if self._recipe().algorithm in (*RL, "sft"):
            self._plan_training()
            self._plan_validation(costs)
        seconds = self._plan_time(costs)
        settings = self._recipe().model_dump(include={name for name in DERIVED if name not in self._given})
        return Plan(settings=settings, max_new_tokens=room, lines=self._lines, seconds=seconds)

    def _recipe(self) -> RunConfig:
        return validate(RunConfig, self._derived | self._asked)

    def _derive(self, name: str, value: Any) -> Any:
        """Returns the value that holds: what the user set wins."""
        self._derived[name] = value
        return self._asked.get(name, value)

    def _say(self, topic: str, choice: str, reason: str) -> None:
        self._lines.append(PlanLine(topic=topic, choice=choice, reason=reason))

    def _why(self, name: str, reason: str) -> str:
        return _AS_GIVEN if name in self._given else reason

    def _plan_room(self) -> int:
        if self._asked["max_new_tokens"]:
            room, reason = self._asked["max_new_tokens"], _AS_GIVEN
        else:
            room, reason = room_for_a_reply(self._tasks, self._model)
            if self._model is None and self._recipe().algorithm in WITHOUT_GRADIENTS:
                reason += " A model on an outside server has no limit unless you set one."
        self._say("Reply", f"up to {room:,} tokens (max_new_tokens)", reason)
        return int(room)

    def _plan_test(self) -> None:
        split = self._recipe().eval_split
        available = self._tasks.sizes[split] if self._tasks.sizes else None
        if available == 0:
            raise Invalid(f"eval_split: there are too few tasks to hold any out for {split}. Add more tasks.")
        reason = "A sample, which is the same for every run."
        if self._tasks.file and available and split != "train":
            self._derive("eval_tasks", min(available, MOST_TEST_TASKS))
            whole = available <= MOST_TEST_TASKS
            reason = f"The whole {split} split." if whole else f"The most by default, of {available:,}."
        count, fewest = self._tested(), fewest_tasks(self._recipe().gate_level)
        reason = self._why("eval_tasks", reason)
        if count < 2 * fewest and split == "test":
            reason += f" So few can hardly show a gain: the gate needs {fewest} more right than before."
        self._say("Test", f"{_counted(count, f'{split} task')} (eval_tasks)", reason)

    def _plan_metric(self) -> None:
        file = self._tasks.file
        algorithm = self._recipe().algorithm
        has_answers = bool(file and file.can_imitate and not file.searched)
        is_outside = self._model is None and algorithm in WITHOUT_GRADIENTS
        reason = "A reply is right or wrong."
        if file and file.free_text and has_answers and algorithm != "apo" and not is_outside:
            self._derive("metric", "loss")
            reason = "The answers are free text, which no scorer can judge."
        elif file and file.free_text:
            reason = "This run can't measure a loss, so a reply must be the answer to the letter."
        elif not (file and file.scorer in _SCORERS):
            reason = "If rewards turn out to be graded, and nothing says what a success is, the mean reward."
        metric = self._recipe().metric
        if metric == "loss" and not has_answers:
            raise Invalid("metric: loss needs one task file with answers, and no mix, corpus or agent.")
        self._say("Metric", METRICS[metric or "success_rate"].title.lower(), self._why("metric", reason))

    def _tested(self) -> int:
        recipe, sizes = self._recipe(), self._tasks.sizes
        return min(recipe.eval_tasks, sizes[recipe.eval_split]) if sizes else recipe.eval_tasks

    def _plan_training(self) -> None:
        imitates, reinforces, reason = self._choose_method()
        algorithm = self._derive("algorithm", "grpo" if reinforces else "sft")
        warm = imitates or self._asked.get("warm_start")
        method = "imitation (sft)" if not reinforces else f"imitation, then {algorithm}" if warm else algorithm
        self._say("Method", method, reason)

        if self._asked.get("steps") == 0:
            return
        if imitates or (self._asked.get("epochs") and (warm or not reinforces)):
            self._plan_imitation(before_rl=reinforces)
        elif warm or not reinforces:
            self._describe_imitation_steps()
        if reinforces:
            self._plan_rl()

    def _choose_method(self) -> tuple[bool, bool, str]:
        """Whether to imitate in epochs, whether to use RL, and why."""
        file, asked = self._tasks.file, self._asked
        if "algorithm" in asked:
            is_sft = asked["algorithm"] == "sft"
            return bool(is_sft and file and not asked["trajectories_from"]), not is_sft, _AS_GIVEN
        if "warm_start" in asked:
            return False, True, "You set warm_start."
        if not file:
            return False, True, "An environment gives rewards, and RL learns from those."
        if not file.can_imitate:
            return False, True, "The file has no answers that would be right as replies, so RL learns from the scorer."
        has_bare_answers = not (file.worked_solutions or file.free_text)
        if has_bare_answers and self._model and self._model.reasons:
            return False, True, "Imitating bare answers would teach the model to skip its reasoning."
        if has_bare_answers and file.asks_for_work:
            return (
                False,
                True,
                "The prompts ask for working, which imitating bare answers would teach the model to skip.",
            )
        hints = [name for name in ASKS_FOR_RL if name in self._given]
        gain = f"The request sets {hints[0]}, which is for RL." if hints else _what_rl_adds(file)
        if not gain:
            return True, False, "Each task has its answer, and RL could add nothing to that."
        if asked["resume_run"]:
            return False, True, gain
        return True, True, f"The file's answers are imitated first. {gain}"

    def _training_tasks(self) -> int:
        if not self._tasks.sizes:
            raise Invalid("epochs: this environment generates tasks without end, so it has no epochs. Give steps.")
        return self._tasks.sizes["train"] - min(self._asked["worked_examples"], self._tasks.sizes["train"] - 1)

    def _plan_imitation(self, *, before_rl: bool) -> None:
        tasks, episode = self._training_tasks(), self._tasks.episode
        prefix = "warm_start_" if before_rl else ""
        steps_name = "warm_start" if before_rl else "steps"
        tokens = round(tasks * (episode.prompt + (episode.reply or 0)))

        usual_batch = 4 if tasks < 128 else 8 if tasks < 1024 else 16
        batch_size = self._derive(f"{prefix}batch_size", self._asked.get("batch_size", usual_batch))
        epochs, reason = _usual_epochs(tokens, updates=math.ceil(tasks / batch_size))
        steps_an_epoch = min(math.ceil(tokens / _TOKENS_A_STEP), _MOST_STEPS_AN_EPOCH, tasks)
        if steps_name in self._asked:
            epochs = self._asked[steps_name] / steps_an_epoch
            reason = f"You set {steps_name}, and an epoch takes {_counted(steps_an_epoch, 'step')}."
        epochs = self._derive("epochs", float(epochs))
        steps = self._derive(steps_name, min(math.ceil(epochs * steps_an_epoch), _MOST_IMITATION_STEPS))
        if steps > round(epochs * tasks):
            raise Invalid(f"epochs: {epochs:g} passes over {tasks:,} tasks are too few for {steps:,} steps.")
        length = f"{_counted(epochs, 'epoch')} over {tasks:,} tasks, in {_counted(steps, 'step')}"
        self._say("Imitation", f"{length} and batches of {batch_size}", self._why("epochs", reason))
        self._plan_imitation_rate(f"{prefix}learning_rate")

    def _plan_imitation_rate(self, name: str) -> None:
        hidden_size = max(self._model.hidden_size if self._model else 0, _AT_HIDDEN_SIZE)
        usual_rate = float(f"{_IMITATION_RATES[self._asked['tune']] * math.sqrt(_AT_HIDDEN_SIZE / hidden_size):.2g}")
        rate = self._derive(name, self._asked.get("learning_rate", usual_rate))
        schedule = self._derive("lr_schedule", "linear")
        choice = f"{rate:g}, {'falling to 0' if schedule == 'linear' else 'constant'}"
        if self._asked["tune"] == "lora":
            choice += f", for an adapter of rank {self._derive('lora_rank', _IMITATION_RANK)}"
        size = f"a hidden size of {self._model.hidden_size:,}" if self._model else "a small model"
        self._say("Rate", choice, _AS_GIVEN if rate != usual_rate else f"That suits imitation with {size}.")

    def _describe_imitation_steps(self) -> None:
        recipe = self._recipe()
        name = "steps" if recipe.algorithm == "sft" else "warm_start"
        choice = f"{_counted(getattr(recipe, name), 'step')} of one update, at a rate of {recipe.imitation_rate:g}"
        self._say("Imitation", choice, self._why(name, "The usual length. Give steps or epochs for another."))

    def _plan_rl(self) -> None:
        reason = self._why("steps", "The usual length. Give steps for another.")
        if self._asked.get("epochs") and not self._recipe().warm_start:
            total = max(1, round(self._asked["epochs"] * self._training_tasks()))
            if "steps" in self._asked:
                self._derive("batch_size", math.ceil(total / self._asked["steps"]))
            batch_size = self._recipe().batch_size
            steps = self._derive("steps", math.ceil(total / batch_size))
            if steps > total or math.ceil(total / steps) > batch_size:
                raise Invalid(f"epochs: {total:,} tasks don't make {steps:,} steps of {batch_size}. Leave out steps.")
            reason = f"That makes {_counted(self._asked['epochs'], 'epoch')}."
        recipe = self._recipe()
        episodes = f"{_counted(recipe.batch_size, 'task')} with {_counted(recipe.group_size, 'episode')} each"
        self._say(
            "RL", f"{_counted(recipe.steps, 'step')} of {episodes}, at a rate of {recipe.learning_rate:g}", reason
        )

    def _plan_validation(self, costs: Costs) -> None:
        recipe, tasks = self._recipe(), self._validated()
        if not (tasks and recipe.total_steps):
            self._derive("validate_every", 0)
            self._say("Validation", "none", "There are too few tasks." if recipe.total_steps else "Nothing is trained.")
            return
        if recipe.eval_split == "validation" and "validate_every" not in self._given:
            self._say("Validation", "none", "The run is scored on those tasks, so they must not choose its checkpoint.")
            return
        reason = "The best checkpoint is tested and published."
        if self._tasks.file:
            one = costs.playing(tasks, imitated=recipe.imitation_steps > 0)
            affordable = max(2, math.floor(_VALIDATION_SHARE * self._training_cost(costs) / one))
            fewest = 1 if recipe.epochs and recipe.imitation_steps else _RL_STEPS_BETWEEN_VALIDATIONS
            self._derive("validate_every", max(fewest, math.ceil(recipe.total_steps / affordable)))
        recipe = self._recipe()
        if not recipe.validate_every:
            self._say("Validation", "none", f"{_AS_GIVEN} The last checkpoint is tested and published.")
            return
        if 0 < recipe.early_stopping < recipe.total_steps / recipe.validate_every:
            reason += f" The run stops after {_counted(recipe.early_stopping, 'validation')} without a gain."
        every = "every step" if recipe.validate_every == 1 else f"every {recipe.validate_every:,} steps"
        self._say("Validation", f"{_counted(tasks, 'task')}, {every}", reason)

    def _validated(self) -> int:
        wanted = self._recipe().validation_tasks
        return min(wanted, self._tasks.sizes["validation"]) if self._tasks.sizes else wanted

    def _training_cost(self, costs: Costs) -> float:
        recipe = self._recipe()
        imitated = recipe.imitation_steps * recipe.imitation_batch_size
        if recipe.epochs and recipe.imitation_steps:
            imitated = round(recipe.epochs * self._training_tasks())
        imitation = recipe.passes * costs.imitating(imitated, recipe.imitation_batch_size)
        return imitation + (recipe.total_steps - recipe.imitation_steps) * costs.rl_step(recipe)

    def _plan_time(self, costs: Costs) -> float | None:
        recipe, model = self._recipe(), self._model
        if model is None or recipe.algorithm == "apo":
            why = "It depends on the critic's rewrites." if model else "The model's size and tokenizer are not at hand."
            self._say("Time", "not estimated", why)
            return None
        imitated = recipe.imitation_steps > 0
        cost = self._training_cost(costs) + costs.playing(self._tested(), imitated=imitated)
        if recipe.algorithm != "baseline" and recipe.eval_split == "test":
            cost += costs.playing(self._tested(), imitated=False)
        if recipe.validate_every:
            validations = math.ceil(recipe.total_steps / recipe.validate_every)
            cost += validations * costs.playing(self._validated(), imitated=imitated)
        seconds = seconds_for(cost, model)
        reason = f"For {model.name} on {model.hardware}, tests included."
        if not self._tasks.episode.measured:
            reason += " It is a rough guess: the length of an episode is unknown, and so is the environment's own time."
        self._say("Time", in_words(seconds), reason)
        return round(seconds)


def _what_rl_adds(file: FileProfile) -> str | None:
    """RL gains only where other replies than the file's own are right too."""
    if file.searched:
        return "RL then learns which searches find them."
    if file.worked_solutions:
        return "RL then rewards any working that reaches the result."
    if file.scorer not in _SCORERS:
        return "RL then learns what else your scorer rewards."
    return None


def _usual_epochs(tokens: int, updates: int) -> tuple[int, str]:
    """Both numbers are those of one epoch."""
    if tokens > 1_000_000:
        return 1, f"One pass is enough for {tokens:,} tokens."
    if tokens > 200_000:
        return 2, f"Two passes suit {tokens:,} tokens."
    if 3 * updates >= _FEWEST_UPDATES:
        return 3, f"Three passes suit {tokens:,} tokens."
    return min(math.ceil(_FEWEST_UPDATES / updates), _MOST_EPOCHS), "A small file needs more passes for enough updates."


def _counted(count: float, thing: str) -> str:
    return f"{round(count, 2):,g} {thing}{'' if count == 1 else 's'}"
