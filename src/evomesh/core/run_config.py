"""How a run trains. This one model gives the request's fields, the command line's flags and the trainer's settings."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from evomesh.core.names import ModelName, Name, RunId
from evomesh.core.run_metrics import Metric
from evomesh.core.tasks import Resources
from evomesh.core.validation import StrictModel

T = TypeVar("T")

Algorithm = Literal["grpo", "rloo", "reinforce++", "ppo", "sft", "baseline", "apo"]
RL: tuple[Algorithm, ...] = ("grpo", "rloo", "reinforce++", "ppo")
WITHOUT_GRADIENTS: tuple[Algorithm, ...] = ("baseline", "apo")
# What trained weights come to expect.
PROMPTING = ("system_prompt", "resources", "worked_examples", "max_new_tokens", "thinking")
LEARNING_RATES = {"lora": 4e-4, "all": 1e-5}
MOST_TEST_TASKS = 5000  # of a task file, unless eval_tasks asks for more
# The planner derives these unless the request sets them. Their values here suit an environment, and come from
# factories, so that the schemas promise no default.
DERIVED = (
    "algorithm",
    "steps",
    "epochs",
    "batch_size",
    "eval_tasks",
    "validate_every",
    "early_stopping",
    "warm_start",
    "warm_start_batch_size",
    "warm_start_learning_rate",
    "lora_rank",
    "learning_rate",
    "lr_schedule",
    "metric",
)

_Stage = Annotated[list[Annotated[int, Field(ge=0, le=100_000)]], Field(min_length=2, max_length=2)]
_HORIZON, _APO_ROUNDS, _MOST_EPISODES = 10, 3, 16_384
_FEWEST_VALIDATION_TASKS, _MOST_VALIDATION_TASKS = 32, 1000
# Settings that only some algorithms read. Changing one for another algorithm is a mistake.
_READ_BY: Mapping[str, tuple[Algorithm, ...]] = {
    **dict.fromkeys(("temperature", "entropy_coef", "clip", "discount", "horizon_schedule", "patience"), RL),
    **dict.fromkeys(("group_size", "passes", "kl_coef", "merge", "validate_every"), (*RL, "sft")),
    **dict.fromkeys(("epochs", "lr_schedule", "early_stopping"), (*RL, "sft")),
    **dict.fromkeys(("steps", "batch_size"), (*RL, "sft", "apo")),
    **dict.fromkeys(("apo_resource", "critic_model", "beam_width", "branches", "validation_batch"), ("apo",)),
    **dict.fromkeys(("warm_start", "warm_start_batch_size", "warm_start_learning_rate"), RL),
    "resample_rounds": ("grpo", "rloo"),
    "gae_lambda": ("ppo",),
    "trajectories_from": ("sft",),
}
# A request that sets one of these wants RL, also on a file with answers.
ASKS_FOR_RL = ("group_size", *(name for name, algorithms in _READ_BY.items() if set(algorithms) <= set(RL)))


def read_by_rl(name: str) -> bool:
    return bool(set(_READ_BY.get(name, RL)) & set(RL))


def _default_horizon(given: dict[str, Any]) -> int:
    return int(given["horizon_schedule"][-1][1]) if given.get("horizon_schedule") else _HORIZON


def _default_early_stopping(given: dict[str, Any]) -> int:
    """A quarter of the run, and at least five validations, since one on few tasks is noisy."""
    if given.get("algorithm") in WITHOUT_GRADIENTS or not given.get("validate_every"):
        return 0
    return max(5, int(given.get("steps", 0)) // int(given["validate_every"]) // 4)


def _usually(value: T) -> Callable[[], T]:
    return lambda: value


class RunConfig(StrictModel):
    algorithm: Algorithm = Field(
        default_factory=_usually("grpo"),
        description="`sft` imitates solved episodes; `apo` improves a prompt; `baseline` only tests. Derived: "
        "imitation for a file with answers, grpo after it where that can add something, and grpo for an environment.",
    )
    steps: int = Field(
        default_factory=_usually(24),
        ge=0,
        le=100_000,
        description=f"Steps, each with a checkpoint. Derived from epochs; else 24, or {_APO_ROUNDS} for apo.",
    )
    epochs: float | None = Field(
        default_factory=_usually(None),
        gt=0,
        le=100_000,
        description="Passes over the training tasks: of the imitation if the run has any, else of RL. "
        "Derived for imitating a file.",
    )
    batch_size: int = Field(
        default_factory=_usually(4),
        ge=1,
        le=1024,
        description="Tasks in one update. Derived for imitating a file; else 4.",
    )
    group_size: int = Field(default=8, ge=1, le=256, description="Episodes for each task.")
    seed: int = Field(default=0, ge=0, le=2**53 - 1, description="All of a run's randomness derives from it.")
    eval_tasks: int = Field(
        default_factory=_usually(64),
        ge=1,
        le=10_000,
        description="Held-out tasks, played before and after. Derived: a file's whole split, "
        f"up to {MOST_TEST_TASKS:,}; else 64.",
    )
    eval_split: Literal["test", "validation", "train"] = Field(
        default="test",
        description="With `validation` they are played only afterwards, and nothing is published. With `train`, "
        "baseline collects episodes to learn from.",
    )
    validate_every: int = Field(
        # A checkpoint that was chosen on the validation tasks would get too good a score there.
        default_factory=lambda given: 0 if given.get("eval_split") == "validation" else 5,
        ge=0,
        le=100_000,
        description="Steps between validations, which choose the best checkpoint. 0 for none. "
        "Derived for a file; else 5.",
    )
    early_stopping: int = Field(
        default_factory=_default_early_stopping,
        ge=0,
        le=100_000,
        description="Stop after so many validations in a row without a gain. 0 for never. "
        "Derived: a quarter of all, and at least 5.",
    )
    metric: Metric | None = Field(
        default_factory=_usually(None),
        description="What chooses the checkpoint and passes the gate. Derived: loss for a file of free text, "
        "mean_reward where rewards are graded, else success_rate.",
    )
    gate_level: float = Field(
        default=0.05, gt=0, le=0.05, description="The most chance that a model which is no better passes the gate."
    )
    deadline: float = Field(
        default=604_800.0,
        gt=0,
        le=10**9,
        description="Seconds from its acceptance, while the mesh is up, until the run fails.",
    )
    device: Literal["cpu", "cuda"] | None = Field(
        default=None, description="Only a worker with this. By default a GPU first."
    )

    mix: Annotated[dict[Name, Annotated[float, Field(gt=0, le=1e6)]], Field(max_length=32)] | None = Field(
        default=None, description="More environments, with their weights. `environment` has 1 unless it is listed."
    )
    system_prompt: str | None = Field(
        default=None, max_length=100_000, description="Opens the system message, before the environment's own words."
    )
    thinking: bool = Field(default=False, description="Let a reasoning model reason before it replies.")
    worked_examples: int = Field(default=0, ge=0, le=64, description="Solved training tasks to show in each prompt.")
    warm_start: int = Field(
        default_factory=_usually(0),
        ge=0,
        le=100_000,
        description="Extra steps before RL that imitate the tasks' own solutions. Derived for a file; else 0.",
    )
    warm_start_batch_size: int | None = Field(
        default_factory=_usually(None),
        ge=1,
        le=1024,
        description="For those steps. Derived, unless batch_size is given.",
    )
    warm_start_learning_rate: float | None = Field(
        default_factory=_usually(None),
        gt=0,
        le=1,
        description="For those steps. Derived, unless learning_rate is given.",
    )
    env_timeout: float = Field(
        default=120.0,
        gt=0,
        le=86_400,
        description="Seconds that an environment, or an agent, may take between two turns.",
    )
    resources: Resources | None = Field(
        default=None, description="Values for an agent's resources, in place of its own."
    )
    runner_wait: float = Field(
        default=600.0, gt=0, le=10**7, description="Seconds after which a run gives up when its agent has no runner."
    )

    from_run: RunId | None = Field(default=None, description="Start from this run's best checkpoint.")
    resume_run: RunId | None = Field(
        default=None,
        description="Go on from this completed run's last weights and optimiser, keeping its starting model.",
    )
    trajectories_from: RunId | None = Field(
        default=None, description="For sft: a run whose successes to imitate, in place of the tasks' own solutions."
    )
    tasks_from: RunId | None = Field(
        default=None, description="Use uploaded tasks as this run had them, and not their latest version."
    )
    tune: Literal["lora", "all"] = Field(default="lora", description="An adapter, or all of the model's weights.")
    lora_rank: int = Field(
        default_factory=_usually(8),
        ge=1,
        le=512,
        description="Rank of the adapter, on every linear layer. Derived: 16 for imitating in epochs; else 8.",
    )
    merge: bool = Field(default=False, description="Publish a full model with the adapter merged into it.")
    memory_budget_gb: float | None = Field(
        default=None,
        ge=0.1,
        le=10_000,
        description="Working memory beside weights and optimiser. By default by the model, or by a GPU's free memory.",
    )

    horizon_schedule: Annotated[list[_Stage], Field(min_length=1, max_length=100)] | None = Field(
        default=None, description="Pairs of steps done and turn limit, such as [[0, 5], [10, 10]]."
    )
    horizon: int = Field(
        default_factory=_default_horizon,
        validate_default=True,
        ge=1,
        le=1000,
        description=f"The most turns in an episode. By default the schedule's last, else {_HORIZON}.",
    )
    temperature: float = Field(default=1.0, ge=0.01, le=10, description="For training. Tests are played greedily.")
    max_new_tokens: int | None = Field(
        default=None, ge=1, le=32_768, description="The most tokens in a reply. By default the environment decides."
    )
    reward_weights: Annotated[dict[Name, Annotated[float, Field(ge=-1e6, le=1e6)]], Field(max_length=50)] | None = (
        Field(default=None, description="Weights for the environment's reward parts, in place of its own.")
    )

    learning_rate: float = Field(
        default_factory=lambda given: LEARNING_RATES[given.get("tune", "lora")],
        gt=0,
        le=1,
        description="AdamW's rate. Derived from the model for imitating in epochs; else {lora:g}, or {all:g} for all "
        "weights.".format(**LEARNING_RATES),
    )
    lr_schedule: Literal["constant", "linear"] = Field(
        default_factory=_usually("constant"),
        description="After a warm-up, of the imitation if the run has any, else of RL. Derived: linear, down to 0, for "
        "imitating in epochs.",
    )
    passes: int = Field(default=1, ge=1, le=32, description="Updates from each batch.")
    clip: float = Field(default=0.2, gt=0, lt=1, description="How far later passes may move a token's probability.")
    kl_coef: float = Field(default=0.0, ge=0, le=100, description="Weight of the KL penalty to the starting model.")
    entropy_coef: float = Field(default=0.0, ge=0, le=10, description="Weight of the entropy bonus.")
    discount: float = Field(default=1.0, ge=0, le=1, description="What a reward is worth one turn earlier.")
    gae_lambda: float = Field(default=0.95, ge=0, le=1, description="For ppo: 0 trusts the value head, 1 the rewards.")
    resample_rounds: int = Field(
        default=0, ge=0, le=10, description="How often a step replaces tasks whose episodes all scored alike."
    )
    patience: int = Field(default=20, ge=1, le=100_000, description="Stop after so many steps in a row without signal.")

    apo_resource: Name | None = Field(
        default=None, description="The prompt to improve. By default the agent's only text, or else `system_prompt`."
    )
    critic_model: ModelName | None = Field(default=None, description="Who rewrites it. By default the base model.")
    beam_width: int = Field(default=4, ge=1, le=32, description="Prompts that apo keeps after a round.")
    branches: int = Field(default=4, ge=1, le=32, description="Rewrites of each of them in a round.")
    validation_batch: int = Field(default=16, ge=1, le=10_000, description="Validation tasks that rank them.")

    @model_validator(mode="before")
    @classmethod
    def _few_rounds(cls, data: Any) -> Any:
        unsaid = isinstance(data, dict) and data.get("algorithm") == "apo" and not data.get("num_epochs")
        return {"steps": _APO_ROUNDS} | data if unsaid else data

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        def changed(name: str) -> bool:
            usual = RunConfig.model_fields[name].get_default(call_default_factory=True, validated_data=dict(self))
            return bool(getattr(self, name) != usual)

        for name, algorithms in _READ_BY.items():
            if self.algorithm not in algorithms and changed(name):
                raise ValueError(f"{name}: only for {', '.join(algorithms)}, not for {self.algorithm}")
        if self.algorithm in ("grpo", "rloo") and self.group_size < 2:
            raise ValueError(f"group_size: {self.algorithm} compares a task's episodes, so it needs 2 or more")
        if self.algorithm in RL and self.batch_size * self.group_size < 2:
            raise ValueError(f"batch_size: {self.algorithm} compares a step's episodes, so it needs 2 or more")
        if self.batch_size * self.group_size > _MOST_EPISODES:
            raise ValueError(
                f"batch_size: a step may have {_MOST_EPISODES:,} episodes, which is batch_size times group_size"
            )
        if not (self.steps or self.resume_run):
            raise ValueError("steps: must be 1 or more, unless resume_run is given")
        if self.resume_run and (self.warm_start or self.algorithm in WITHOUT_GRADIENTS):
            raise ValueError("resume_run: not with warm_start, baseline or apo. Use from_run")
        if self.epochs and (self.mix or self.trajectories_from or not self.steps):
            raise ValueError("epochs: not with mix, trajectories_from or 0 steps. Give steps")
        if self.metric == "loss" and self.algorithm == "apo":
            raise ValueError("metric: apo ranks prompts by their rewards, so it can't be judged by loss")
        if self.tasks_from and self.resume_run:
            raise ValueError("tasks_from: not with resume_run, which keeps the tasks of its own run")
        if self.eval_split == "train" and self.algorithm != "baseline":
            raise ValueError("eval_split: `train` is only for baseline")
        for name in ("lora_rank", "merge"):
            if self.tune == "all" and changed(name):
                raise ValueError(f"{name}: there is no adapter when all weights are tuned")
        if stages := self.horizon_schedule:
            grows = all(one[0] < next_[0] and one[1] <= next_[1] for one, next_ in pairwise(stages))
            if not grows or stages[0][0] != 0 or not 1 <= stages[0][1] <= stages[-1][1] <= self.horizon:
                raise ValueError("horizon_schedule: must start at 0 steps, and grow from 1 turn or more up to horizon")
        return self

    @property
    def total_steps(self) -> int:
        return 0 if self.algorithm == "baseline" else self.warm_start + self.steps

    @property
    def imitation_steps(self) -> int:
        """The run's first steps."""
        return self.steps if self.algorithm == "sft" else self.warm_start

    @property
    def imitation_batch_size(self) -> int:
        return self.warm_start_batch_size or self.batch_size

    @property
    def imitation_rate(self) -> float:
        return self.warm_start_learning_rate or self.learning_rate

    @property
    def validation_tasks(self) -> int:
        """Half as many as the test has, within bounds."""
        bounded = min(max(self.eval_tasks // 2, _FEWEST_VALIDATION_TASKS), _MOST_VALIDATION_TASKS)
        return min(bounded, self.eval_tasks)

    def horizon_at(self, step: int) -> int:
        """The turn limit in a step, counted from 1. The schedule begins after the warm start."""
        stages = self.horizon_schedule or [[0, self.horizon]]
        return [turns for done, turns in stages if done < max(step - self.warm_start, 1)][-1]
