"""The run config: every setting of a training run, each declared once.

A field of `RunConfig` becomes a field of the request and its schema, a command-line flag, a field of the dashboard's
form, and a row of the manual's reference table.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import Field, JsonValue, model_validator

from evomesh.core.errors import Invalid
from evomesh.core.names import ModelName, Name, RunId
from evomesh.core.run_metrics import METRICS, Metric
from evomesh.core.tasks import Resources
from evomesh.core.validation import StrictModel, validate

# `group_rl` is RL that compares the episodes of one task with each other, so it needs several for each task.
AlgorithmKind = Literal[
    "group_rl", "rl", "distillation", "imitation", "preference", "feedback", "evaluation", "prompt_search"
]

# The kind decides which settings an algorithm reads. The implementations are in `evomesh.train`.
ALGORITHMS: Mapping[str, AlgorithmKind] = {
    "grpo": "group_rl",
    "rloo": "group_rl",
    "reinforce++": "rl",
    "ppo": "rl",
    "distill": "distillation",
    "sft": "imitation",
    "dpo": "preference",
    "kto": "preference",
    "feedback": "feedback",
    "baseline": "evaluation",
    "apo": "prompt_search",
}

if TYPE_CHECKING:  # a type checker can't read a Literal that is built from a table
    Algorithm = str
else:
    Algorithm = Literal[*ALGORITHMS]


def _algorithms_of(*kinds: AlgorithmKind) -> tuple[Algorithm, ...]:
    return tuple(name for name, kind in ALGORITHMS.items() if kind in kinds)


GROUP_RL = _algorithms_of("group_rl")
RL = _algorithms_of("group_rl", "rl")
ON_POLICY = _algorithms_of("group_rl", "rl", "distillation")  # they learn from the model's own episodes
PREFERENCE = _algorithms_of("preference")
FEEDBACK = _algorithms_of("feedback")
OFFLINE = _algorithms_of("imitation", "preference", "feedback")  # they learn from given episodes
WITH_GRADIENTS = ON_POLICY + OFFLINE
ON_TASKS = ON_POLICY + _algorithms_of("imitation", "preference")  # they train weights, and not on feedback
PROMPT_SEARCH = _algorithms_of("prompt_search")
WITHOUT_GRADIENTS = _algorithms_of("evaluation", "prompt_search")

LEARNING_RATES = {"lora": 4e-4, "all": 1e-5}  # by `tune`
MAX_TEST_TASKS = 5000  # of a task file, unless eval_tasks asks for more
MAX_STEPS = 100_000
SELF = "self"  # as a teacher: the model that the run starts from

_DEFAULT_HORIZON = 10
_DEFAULT_APO_ROUNDS = 3
MAX_EPISODES_PER_STEP = 16_384
_MIN_VALIDATION_TASKS = 32
_MAX_VALIDATION_TASKS = 1000


@dataclass(frozen=True)
class Usage:
    """How a setting is used, which its schema does not say."""

    derived: bool  # the planner chooses the value, unless the request sets one
    read_by: tuple[Algorithm, ...]  # changing the setting for any other algorithm is refused
    for_eval: bool  # it matters to an evaluation, so `evomesh eval` has a flag for it
    implies_rl: bool  # a request that sets it gets RL, also on a task file with answers
    shapes_prompt: bool  # trained weights come to expect the value, so later runs and tests keep it


def _setting(
    default: object,
    description: str,
    *,
    derived: str = "",
    read_by: tuple[Algorithm, ...] = tuple(ALGORITHMS),
    for_eval: bool = False,
    implies_rl: bool = False,
    shapes_prompt: bool = False,
    **limits: Any,
) -> Any:
    """Declares a field of the run config. `limits` are pydantic's, such as `ge` and `le`.

    `default` is a value, or a function of the fields that are declared earlier. `derived` tells the user what the
    planner chooses for a setting that is left out; `default` is then the value that suits an environment.
    """
    if derived:
        description = f"{description} If not set: {derived}"
    if callable(default):
        field = Field(default_factory=default, description=description, **limits)
    elif derived:  # a factory keeps the default out of the schema, which must not promise it
        field = Field(default_factory=lambda: default, description=description, **limits)
    else:
        field = Field(default=default, description=description, **limits)
    only_rl_reads_it = set(read_by) <= set(ON_POLICY)
    usage = Usage(
        derived=bool(derived),
        read_by=read_by,
        for_eval=for_eval,
        implies_rl=implies_rl or only_rl_reads_it,
        shapes_prompt=shapes_prompt,
    )
    field.metadata.append(usage)
    return field


def _default_validate_every(earlier: dict[str, Any]) -> int:
    """A checkpoint that was chosen on the validation tasks would get too good a score there."""
    return 0 if earlier.get("eval_split") == "validation" else 5


def _default_early_stopping(earlier: dict[str, Any]) -> int:
    """A quarter of the run, and at least five validations, since a validation on few tasks is noisy."""
    if earlier.get("algorithm") in WITHOUT_GRADIENTS or not earlier.get("validate_every"):
        return 0
    validations: int = earlier.get("steps", 0) // earlier["validate_every"]
    return max(5, validations // 4)


def _default_horizon(earlier: dict[str, Any]) -> int:
    schedule: list[list[int]] | None = earlier.get("horizon_schedule")
    return schedule[-1][1] if schedule else _DEFAULT_HORIZON


def _default_learning_rate(earlier: dict[str, Any]) -> float:
    return LEARNING_RATES[earlier.get("tune", "lora")]


_Mix = Annotated[dict[Name, Annotated[float, Field(gt=0, le=1e6)]], Field(max_length=32)]
_RewardWeights = Annotated[dict[Name, Annotated[float, Field(ge=-1e6, le=1e6)]], Field(max_length=50)]
_StepsAndTurns = Annotated[list[Annotated[int, Field(ge=0, le=100_000)]], Field(min_length=2, max_length=2)]
_HorizonSchedule = Annotated[list[_StepsAndTurns], Field(min_length=1, max_length=100)]
_StageSetting = Literal[
    "steps",
    "epochs",
    "budget",
    "learning_rate",
    "lr_schedule",
    "batch_size",
    "group_size",
    "temperature",
    "kl_coef",
    "entropy_coef",
    "horizon_schedule",
    "reward_weights",
]
_Stages = Annotated[list[dict[_StageSetting, JsonValue]], Field(max_length=200)]
STAGE_SETTINGS: tuple[str, ...] = get_args(_StageSetting)
_OF_FIRST_STAGE = {"stages", "epochs", "warm_start", "warm_start_batch_size", "warm_start_learning_rate"}


class RunConfig(StrictModel):
    # The method, the length of the run, and its evaluation

    algorithm: Algorithm = _setting(
        "grpo",
        "The training method. `sft` imitates good episodes, `dpo` learns from pairs, `kto` from ratings, and `distill` "
        "from a teacher's probabilities. `feedback` learns from the agent's rated calls, `apo` improves a prompt, "
        "`baseline` only evaluates, and the others are RL.",
        derived="`grpo` for an environment, and imitation for a task file with answers, followed by `grpo` where RL "
        "can add something. For an import, the one that suits its rows.",
    )
    steps: int = _setting(
        24,
        "The number of training steps. Each step stores a checkpoint.",
        derived=f"computed from `epochs` or `budget`, otherwise 24, or {_DEFAULT_APO_ROUNDS} for `apo`.",
        read_by=WITH_GRADIENTS + PROMPT_SEARCH,
        ge=0,
        le=MAX_STEPS,
    )
    epochs: float | None = _setting(
        None,
        "The number of passes over the training tasks, in imitation if the run has any, otherwise in RL.",
        derived="chosen by the size of a task file that is imitated.",
        read_by=WITH_GRADIENTS,
        gt=0,
        le=100_000,
    )
    budget: int | None = _setting(
        None,
        "Train until so many tokens are computed, in training and validation together.",
        read_by=ON_TASKS,
        ge=1,
        le=10**15,
    )
    stages: _Stages | None = _setting(
        None,
        "More training after the run's own steps. Each stage has its `steps`, and the settings that differ in it.",
        examples=[[{"steps": 8, "learning_rate": 0.001}]],
        read_by=ON_TASKS,
    )
    batch_size: int = _setting(
        4,
        "The number of tasks in one update.",
        derived="chosen by the size of a task file that is imitated, otherwise 4.",
        read_by=WITH_GRADIENTS + PROMPT_SEARCH,
        ge=1,
        le=1024,
    )
    group_size: int = _setting(
        8,
        "The number of episodes that are sampled for each task.",
        read_by=WITH_GRADIENTS,
        implies_rl=True,
        ge=1,
        le=256,
    )
    seed: int = _setting(0, "The seed for all of the run's randomness.", for_eval=True, ge=0, le=2**53 - 1)
    eval_tasks: int = _setting(
        64,
        "The number of held-out tasks on which the model is evaluated before and after training.",
        derived=f"the whole split of a task file, up to {MAX_TEST_TASKS:,}, otherwise 64.",
        for_eval=True,
        ge=1,
        le=10_000,
    )
    eval_split: Literal["test", "validation", "train"] = _setting(
        "test",
        "The split to evaluate on. With `validation`, the model is evaluated only after training and nothing is "
        "published. With `train`, `baseline` collects episodes to learn from.",
        for_eval=True,
    )
    timed_tasks: int = _setting(
        0,
        "Before the test, play so many of its tasks one at a time, to measure the latency of a reply.",
        read_by=_algorithms_of("evaluation"),
        for_eval=True,
        ge=0,
        le=1000,
    )
    validate_every: int = _setting(
        _default_validate_every,
        "The number of steps between validations, which choose the best checkpoint. 0 turns validation off.",
        derived="chosen by the cost of a validation for a task file, otherwise 5.",
        read_by=WITH_GRADIENTS,
        ge=0,
        le=100_000,
    )
    early_stopping: int = _setting(
        _default_early_stopping,
        "Stop after this many validations in a row without a gain. 0 turns early stopping off.",
        derived="a quarter of the run's validations, and at least 5.",
        read_by=WITH_GRADIENTS,
        ge=0,
        le=100_000,
    )
    metric: Metric | None = _setting(
        None,
        "The metric that chooses the best checkpoint and decides the gate.",
        derived="`win_rate` where a judge is the only scorer, `preference_accuracy` for `dpo` and `kto` on an import, "
        "`loss` for free text, `mean_reward` where rewards are graded, otherwise `success_rate`.",
    )
    gate_level: float = _setting(
        0.05, "The gate's significance level: the highest chance that a model which is no better passes.", gt=0, le=0.05
    )
    deadline: float = _setting(
        604_800.0,
        "The run fails this many seconds after it was accepted. Time in which the mesh is down does not count.",
        for_eval=True,
        gt=0,
        le=10**9,
    )
    device: Literal["cpu", "cuda"] | None = _setting(
        None,
        "Run only on a worker with this device. By default any worker may take the run, and a GPU is preferred.",
        for_eval=True,
    )

    # Environments, prompts and the warm start

    mix: _Mix | None = _setting(
        None,
        "More environments to train on, with their weights. `environment` has the weight 1 unless it is listed.",
        examples=[{"search": 0.5}],
        for_eval=True,
    )
    system_prompt: str | None = _setting(
        None,
        "Text that opens the system message, before the environment's own.",
        for_eval=True,
        shapes_prompt=True,
        max_length=100_000,
    )
    thinking: bool = _setting(
        False, "Let a reasoning model reason before it replies.", for_eval=True, shapes_prompt=True
    )
    worked_examples: int = _setting(
        0,
        "The number of solved training tasks to show in each prompt (few-shot).",
        for_eval=True,
        shapes_prompt=True,
        ge=0,
        le=64,
    )
    warm_start: int = _setting(
        0,
        "The number of extra steps before RL that imitate the teacher, or else the tasks' own solutions.",
        derived="chosen by the number of tasks, with a teacher or for a task file that is imitated, otherwise 0.",
        read_by=ON_POLICY,
        ge=0,
        le=100_000,
    )
    warm_start_batch_size: int | None = _setting(
        None,
        "The batch size during the warm start.",
        derived="`batch_size` if you set that, otherwise chosen as for imitation.",
        read_by=ON_POLICY,
        ge=1,
        le=1024,
    )
    warm_start_learning_rate: float | None = _setting(
        None,
        "The learning rate during the warm start.",
        derived="`learning_rate` if you set that, otherwise chosen as for imitation.",
        read_by=ON_POLICY,
        gt=0,
        le=1,
    )
    env_timeout: float = _setting(
        120.0, "The seconds that an environment or an agent may take between two turns.", for_eval=True, gt=0, le=86_400
    )
    resources: Resources | None = _setting(
        None,
        "Values that replace an agent's own resources, such as its prompt templates.",
        examples=[{"prompt": "Be brief."}],
        for_eval=True,
        shapes_prompt=True,
    )
    runner_wait: float = _setting(
        600.0, "The run fails when its agent has had no runner for this many seconds.", for_eval=True, gt=0, le=10**7
    )

    # Judges and teachers

    judge: ModelName | None = _setting(
        None,
        "A model that scores the episodes by `rubric`. It gives the only reward, unless `reward_weights` is set: then "
        "it is the part `judge`, beside the environment's.",
        for_eval=True,
    )
    rubric: str | None = _setting(
        None, "What the judge is to look for in an episode.", for_eval=True, min_length=1, max_length=20_000
    )
    judge_budget: int = _setting(
        20_000_000,
        "The most tokens that the judge may read and write. Training stops while enough are left for the test.",
        for_eval=True,
        ge=1,
        le=10**12,
    )
    teacher: ModelName | None = _setting(
        None,
        f"Whom the model learns from: a model, a completed run, a plug-in's function, or `{SELF}` for the starting "
        "model with `teacher_hint`.",
        read_by=(*ON_POLICY, "sft"),
    )
    teacher_hint: str | None = _setting(
        None,
        "Text that only the teacher sees. A field of the task in braces, such as `{answer}`, stands for its value.",
        read_by=(*ON_POLICY, "sft"),
        min_length=1,
        max_length=100_000,
    )

    # The starting point, and which weights are trained

    from_run: RunId | None = _setting(None, "Start from the best checkpoint of this run.", for_eval=True)
    resume_run: RunId | None = _setting(
        None,
        "Continue this completed run from its last weights and optimiser state. Its starting model stays the baseline.",
    )
    trajectories_from: RunId | None = _setting(
        None,
        "Learn from the episodes of this run or import, and not from the tasks' solutions.",
        read_by=_algorithms_of("imitation", "preference"),
    )
    replay: Literal["solutions", "successes"] = _setting(
        "solutions",
        "How `feedback` replays training tasks: by their solutions where they have any, or by the model's own "
        "successful episodes.",
        derived="`successes` where bare answers would teach the model to skip its working, otherwise `solutions`.",
        read_by=FEEDBACK,
    )
    tasks_from: RunId | None = _setting(
        None, "Use the version of the uploaded tasks that this run had, and not the latest version."
    )
    tune: Literal["lora", "all"] = _setting("lora", "Train a LoRA adapter, or all of the model's weights.")
    lora_rank: int = _setting(
        8,
        "The rank of the LoRA adapter, which covers the linear layers that text passes through.",
        derived="16 for imitation in epochs, otherwise 8.",
        ge=1,
        le=512,
    )
    lora_experts: bool = _setting(
        False, "In a mixture of experts, adapt every expert too, which is much slower. Routers stay frozen."
    )
    load_in_4bit: bool = _setting(
        False,
        "Hold the base model's linear layers in 4 bits (QLoRA), which saves memory and costs speed and some accuracy.",
        for_eval=True,
    )
    merge: bool = _setting(False, "Publish a full model with the adapter merged into it.", read_by=WITH_GRADIENTS)
    gguf: bool = _setting(
        False,
        "Also publish the model as GGUF in 16 and 8 bits, for llama.cpp, with Modelfiles for Ollama.",
        read_by=WITH_GRADIENTS,
    )
    memory_budget_gb: float | None = _setting(
        None,
        "The working memory in GB, not counting the weights and the optimiser. By default it follows the model's size, "
        "or a GPU's free memory.",
        for_eval=True,
        ge=0.1,
        le=10_000,
    )

    # Episodes

    horizon_schedule: _HorizonSchedule | None = _setting(
        None,
        "A turn limit that grows during training, as pairs of steps done and turn limit, such as [[0, 5], [10, 10]].",
        examples=[[[0, 5], [10, 10]]],
        read_by=ON_POLICY,
    )
    horizon: int = _setting(
        _default_horizon,
        "The maximum number of turns in an episode. By default the last turn limit of `horizon_schedule`, otherwise "
        f"{_DEFAULT_HORIZON}.",
        for_eval=True,
        validate_default=True,
        ge=1,
        le=1000,
    )
    max_repeats: int | None = _setting(
        None,
        "End an environment's episode as a failure once the same reply has got the same answer so many times in a row.",
        for_eval=True,
        ge=2,
        le=1000,
    )
    temperature: float = _setting(
        1.0, "The sampling temperature in training. Evaluation uses greedy decoding.", read_by=ON_POLICY, ge=0.01, le=10
    )
    max_new_tokens: int | None = _setting(
        None,
        "The maximum number of tokens in a reply. By default the environment decides.",
        for_eval=True,
        shapes_prompt=True,
        ge=1,
        le=32_768,
    )
    reward_weights: _RewardWeights | None = _setting(
        None,
        "Weights for the environment's reward parts, which replace its own weights.",
        examples=[{"task_success": 1}],
        for_eval=True,
    )

    # Optimisation

    learning_rate: float = _setting(
        _default_learning_rate,
        "AdamW's learning rate.",
        derived=f"chosen by the model's size for imitation in epochs, otherwise {LEARNING_RATES['lora']:g} for an "
        f"adapter and {LEARNING_RATES['all']:g} for all weights.",
        gt=0,
        le=1,
    )
    lr_schedule: Literal["constant", "linear"] = _setting(
        "constant",
        "The learning rate schedule after the warm-up, in imitation if the run has any, otherwise in RL.",
        derived="`linear`, down to 0, for imitation in epochs, otherwise `constant`.",
        read_by=WITH_GRADIENTS,
    )
    passes: int = _setting(1, "The number of updates from each batch.", read_by=WITH_GRADIENTS, ge=1, le=32)
    clip: float = _setting(
        0.2, "PPO's clip range: how far later passes may move a token's probability.", read_by=ON_POLICY, gt=0, lt=1
    )
    kl_coef: float = _setting(
        0.0, "The weight of the KL penalty towards the starting model.", read_by=(*ON_POLICY, "sft"), ge=0, le=100
    )
    beta: float = _setting(
        0.1, "For `dpo` and `kto`: a higher value keeps the model nearer to its start.", read_by=PREFERENCE, gt=0, le=10
    )
    entropy_coef: float = _setting(0.0, "The weight of the entropy bonus.", read_by=RL, ge=0, le=10)
    discount: float = _setting(
        1.0, "The discount factor: what a reward is worth one turn earlier.", read_by=RL, ge=0, le=1
    )
    gae_lambda: float = _setting(
        0.95, "GAE's lambda, for `ppo`: 0 trusts the value head, and 1 the rewards.", read_by=("ppo",), ge=0, le=1
    )
    sampling_lag: int = _setting(
        0,
        "How many steps sampling runs ahead of the update. It needs a vLLM server.",
        read_by=RL,
        ge=0,
        le=8,
    )
    resample_rounds: int = _setting(
        0,
        "How many times a step may replace the tasks whose episodes all got the same reward.",
        read_by=GROUP_RL,
        ge=0,
        le=10,
    )
    patience: int = _setting(
        20, "Stop after this many steps in a row without a learning signal.", read_by=RL, ge=1, le=100_000
    )

    # Prompt search

    apo_resource: Name | None = _setting(
        None,
        "The prompt that `apo` improves. By default the agent's only text resource, otherwise `system_prompt`.",
        read_by=PROMPT_SEARCH,
    )
    critic_model: ModelName | None = _setting(
        None, "The model that critiques and rewrites the prompt. By default the base model.", read_by=PROMPT_SEARCH
    )
    beam_width: int = _setting(
        4, "The number of prompts that `apo` keeps after a round.", read_by=PROMPT_SEARCH, ge=1, le=32
    )
    branches: int = _setting(
        4, "The number of rewrites of each kept prompt in a round.", read_by=PROMPT_SEARCH, ge=1, le=32
    )
    validation_batch: int = _setting(
        16, "The number of validation tasks on which `apo` ranks the prompts.", read_by=PROMPT_SEARCH, ge=1, le=10_000
    )

    @model_validator(mode="before")
    @classmethod
    def _default_apo_rounds(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("algorithm") in PROMPT_SEARCH and not data.get("num_epochs"):
            return {"steps": _DEFAULT_APO_ROUNDS} | data
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_algorithm_reads_settings()
        self._check_batch()
        self._check_combinations()
        self._check_judge()
        self._check_teacher()
        self._check_horizon_schedule()
        self._check_stages()
        return self

    def _differs_from_default(self, name: str) -> bool:
        default = RunConfig.model_fields[name].get_default(call_default_factory=True, validated_data=dict(self))
        return bool(getattr(self, name) != default)

    def _check_algorithm_reads_settings(self) -> None:
        for name, usage in USAGE.items():
            if self.algorithm not in usage.read_by and self._differs_from_default(name):
                raise ValueError(f"{name}: only for {', '.join(usage.read_by)}, not for {self.algorithm}")

    def _check_batch(self) -> None:
        episodes = self.batch_size * self.group_size
        if self.algorithm in GROUP_RL and self.group_size < 2:
            raise ValueError(f"group_size: {self.algorithm} compares a task's episodes, so it needs 2 or more")
        if self.algorithm in RL and episodes < 2:
            raise ValueError(f"batch_size: {self.algorithm} compares a step's episodes, so it needs 2 or more")
        if episodes > MAX_EPISODES_PER_STEP:
            raise ValueError(
                f"batch_size: a step may have {MAX_EPISODES_PER_STEP:,} episodes, which is batch_size times group_size"
            )

    def _check_combinations(self) -> None:
        if self.steps == 0 and not self.resume_run:
            raise ValueError("steps: must be 1 or more, unless resume_run is given")
        if self.resume_run and (self.warm_start or self.algorithm in WITHOUT_GRADIENTS):
            raise ValueError("resume_run: not with warm_start, baseline or apo. Use from_run")
        if self.learns_from_feedback and self.metric == "preference_accuracy":
            raise ValueError("metric: preference_accuracy can't show what a run on feedback forgets. Use loss")
        if self.learns_from_feedback and (self.resume_run or self.mix):
            raise ValueError("algorithm: feedback goes with from_run, and not with resume_run or mix")
        if self.epochs and (self.mix or self.trajectories_from or self.steps == 0):
            raise ValueError("epochs: not with mix, trajectories_from or 0 steps. Give steps")
        if self.metric and not METRICS[self.metric].is_reward and self.searches_prompts:
            raise ValueError(f"metric: apo ranks prompts by their rewards, so it can't be judged by {self.metric}")
        if self.metric and METRICS[self.metric].is_relative and self.algorithm == "baseline":
            raise ValueError(f"metric: {self.metric} compares a trained model with its start, and baseline trains none")
        if self.tasks_from and self.resume_run:
            raise ValueError("tasks_from: not with resume_run, which keeps the tasks of its own run")
        if self.eval_split == "train" and self.algorithm != "baseline":
            raise ValueError("eval_split: `train` is only for baseline")
        for name in ("lora_rank", "lora_experts", "merge"):
            if self.tune == "all" and self._differs_from_default(name):
                raise ValueError(f"{name}: there is no adapter when all weights are tuned")
        if self.load_in_4bit and (self.tune == "all" or self.merge):
            raise ValueError("load_in_4bit: weights in 4 bits can't change, so not with merge or with tune set to all")
        if self.sampling_lag and (self.tune == "all" or self.load_in_4bit or self.lora_experts):
            raise ValueError("sampling_lag: vLLM can't sample with load_in_4bit, lora_experts or tune set to all")
        if self.load_in_4bit and self.gguf:
            raise ValueError("gguf: not with load_in_4bit, since an adapter can't be merged into weights in 4 bits")

    def _check_judge(self) -> None:
        if self.judge and not (self.rubric or "").strip():
            raise ValueError("judge: give a rubric too, which says what makes an episode good")
        for name in ("rubric", "judge_budget"):
            if not self.judge and self._differs_from_default(name):
                raise ValueError(f"{name}: it needs a judge")
        if self.metric == "win_rate" and not self.judge:
            raise ValueError("metric: win_rate needs a judge")
        if self.judge and self.algorithm in RL and self.group_size < 2:
            raise ValueError("group_size: a judge ranks a task's episodes, so it needs 2 or more")

    def _check_teacher(self) -> None:
        if self.algorithm == "distill" and not self.teacher:
            raise ValueError("teacher: distill needs one")
        if self.teacher_hint and not self.teacher:
            raise ValueError(f"teacher_hint: it needs a teacher. For the model itself, set teacher to {SELF}")
        if self.teacher == SELF and not self.teacher_hint:
            raise ValueError(f"teacher: {SELF} knows no more than the model, so it needs a teacher_hint")
        if self.teacher and self.trajectories_from:
            raise ValueError("teacher: not with trajectories_from, whose episodes would be imitated in its place")

    def _check_horizon_schedule(self) -> None:
        if not self.horizon_schedule:
            return
        starts = [start for start, _ in self.horizon_schedule]
        limits = [limit for _, limit in self.horizon_schedule]
        starts_are_valid = starts[0] == 0 and all(earlier < later for earlier, later in pairwise(starts))
        limits_are_valid = limits == sorted(limits) and limits[0] >= 1 and limits[-1] <= self.horizon
        if not (starts_are_valid and limits_are_valid):
            raise ValueError("horizon_schedule: must start at 0 steps, and grow from 1 turn or more up to horizon")

    def _check_stages(self) -> None:
        for name in ("budget", "sampling_lag"):
            if self.stages and getattr(self, name):
                raise ValueError(f"stages: not with {name}")
        for index, stage in enumerate(self.stages or ()):
            if not stage.get("steps"):
                raise ValueError(f"stages.{index}.steps: must be 1 or more")
            try:
                self.stage(index + 1)
            except Invalid as error:
                raise ValueError(f"stages.{index}: {error}") from error

    def stage(self, number: int) -> "RunConfig":
        """The settings of a stage, counted from 1. It trains as a run with `resume_run` and these settings would."""
        assert self.stages
        kept = self.model_dump(include=RunConfig.model_fields.keys() - _OF_FIRST_STAGE)
        return validate(RunConfig, kept | self.stages[number - 1])

    @property
    def all_stages(self) -> list["RunConfig"]:
        """The run's own settings first."""
        return [self, *(self.stage(index + 1) for index in range(len(self.stages or ())))]

    @property
    def searches_prompts(self) -> bool:
        """The run improves a prompt, and trains no weights."""
        return self.algorithm in PROMPT_SEARCH

    @property
    def learns_from_feedback(self) -> bool:
        return self.algorithm in FEEDBACK

    @property
    def merges_adapter(self) -> bool:
        """The run merges its adapter into the base model, to publish the result as it is or as GGUF."""
        return self.tune == "lora" and (self.merge or self.gguf)

    @property
    def needs_reference(self) -> bool:
        """Training or its metric computes with the starting model's weights too."""
        compares_with_start = self.algorithm in PREFERENCE + FEEDBACK or self.metric == "preference_accuracy"
        has_penalty = any(stage.kl_coef for stage in self.all_stages)
        return has_penalty or compares_with_start or self.teacher == SELF

    @property
    def judge_is_only_scorer(self) -> bool:
        return bool(self.judge) and not self.reward_weights

    @property
    def total_steps(self) -> int:
        """The most that the run takes."""
        return 0 if self.algorithm == "baseline" else sum(stage.warm_start + stage.steps for stage in self.all_stages)

    @property
    def planned_steps(self) -> int | None:
        """None if a budget decides."""
        return None if any(stage.budget for stage in self.all_stages) else self.total_steps

    @property
    def imitation_steps(self) -> int:
        """How many of the run's first steps learn from given episodes."""
        return self.steps if self.algorithm in OFFLINE else self.warm_start

    @property
    def imitation_batch_size(self) -> int:
        return self.warm_start_batch_size or self.batch_size

    @property
    def imitation_rate(self) -> float:
        return self.warm_start_learning_rate or self.learning_rate

    @property
    def validation_tasks(self) -> int:
        """Half as many as the test has, within bounds, and never more than the test has."""
        wanted = max(self.eval_tasks // 2, _MIN_VALIDATION_TASKS)
        return min(wanted, _MAX_VALIDATION_TASKS, self.eval_tasks)

    def horizon_at(self, step: int) -> int:
        """The turn limit in a step, counted from 1. The schedule begins after the warm start."""
        if not self.horizon_schedule:
            return self.horizon
        rl_step = max(step - self.warm_start, 1)
        reached = [limit for start, limit in self.horizon_schedule if start < rl_step]
        return reached[-1]


USAGE: Mapping[str, Usage] = {
    name: item for name, field in RunConfig.model_fields.items() for item in field.metadata if isinstance(item, Usage)
}
DERIVED = tuple(name for name, usage in USAGE.items() if usage.derived)
ASKS_FOR_RL = tuple(name for name, usage in USAGE.items() if usage.implies_rl)
PROMPTING = tuple(name for name, usage in USAGE.items() if usage.shapes_prompt)
FREE_TEXT = (*PROMPTING, "rubric", "teacher_hint")  # they may hold a secret
READ_BY_RL = tuple(name for name, usage in USAGE.items() if set(usage.read_by) & set(RL))
READ_BY_EVAL = tuple(name for name, usage in USAGE.items() if usage.for_eval)
