"""Every event's payload. Within v1, fields may be added, never changed."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from evomesh.contracts.events.fields import Label, Metrics, Observation, Payload, Report
from evomesh.core.clock import Time
from evomesh.core.names import ArtifactKey, Commit, EnvironmentName, ModelName, Name, RunId, TaskVersion
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import Metric
from evomesh.core.validation import StrictModel

Publish = Literal["both", "model", "dataset", "none"]


def _with_one_error(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    try:
        return check(value)
    except ValidationError as error:
        raise ValueError("must be a number, a short text, true, false or null") from error


_Scalar = Annotated[float | Label | bool | None, WrapValidator(_with_one_error)]


def geometry_weights(config: dict[str, Any] | None) -> dict[str, Any]:
    """The weights in PMOVES's `geometry_config`, by reward part."""
    named = {key: value for key, value in (config or {}).items() if key.endswith("_weight") and value is not None}
    return {key.removesuffix("_weight"): value for key, value in named.items()}


class RunSettings(RunConfig):
    environment: EnvironmentName
    base_model: ModelName | None = Field(
        default=None, description="The model to train. By default the worker chooses a model that suits it."
    )
    num_epochs: int | None = Field(default=None, ge=1, le=100_000, description="PMOVES's name for `steps`.")
    publish: Publish = Field(default="both", description="Which repositories to publish.")
    population_id: Label | None = Field(default=None, description="A label, passed on in the run's events.")
    trigger_reason: Label | None = Field(default=None, description="Why the run was asked for.")
    geometry_config: Annotated[dict[Label, _Scalar], Field(max_length=50)] | None = Field(
        default=None,
        description="`PART_weight` weighs that reward part, if there is one. Other keys are only recorded.",
        examples=[{"efficiency_weight": 0.1}],
    )
    timestamp: Time | None = None

    @model_validator(mode="after")
    def _check_num_epochs(self) -> Self:
        if "steps" in self.model_fields_set and self.num_epochs not in (None, self.steps):
            raise ValueError("steps and num_epochs are two names for one setting, and they differ")
        if self.algorithm == "baseline" and self.num_epochs:
            raise ValueError("num_epochs: baseline only tests, and takes no steps")
        return self

    @model_validator(mode="after")
    def _weights_are_numbers(self) -> Self:
        for part, weight in geometry_weights(self.geometry_config).items():
            if isinstance(weight, str | bool) or abs(weight) > 1e6:
                raise ValueError(f"geometry_config.{part}_weight: must be a number of at most a million")
        return self


class TrainRequested(RunSettings, Payload):
    """Asks for a run. Only `environment` is required."""

    subject = "agentgym.train.requested.v1"

    training_run_id: RunId | None = Field(
        default=None, description="The run's id. If you choose it, the request is idempotent."
    )
    base_revision: Commit | None = Field(
        default=None, description="The base model's commit on the Hub. By default the latest."
    )
    task_versions: Annotated[dict[Name, TaskVersion], Field(max_length=33)] | None = Field(
        default=None,
        description="The version of each set of uploaded tasks, by its name. By default the latest.",
        examples=[{"dates": "0f" * 16}],
    )

    @model_validator(mode="after")
    def _check_revision(self) -> Self:
        if self.base_revision and not (self.base_model or self.from_run or self.resume_run):
            raise ValueError("base_revision: it needs base_model")
        return self


class TrainStarted(RunSettings, Report):
    """A worker has taken the run. Sent by someone else for a run that is not known, it is a request."""

    model_config = ConfigDict(extra="allow")
    subject = "agentgym.train.started.v1"

    training_run_id: RunId


class TrainProgress(Report):
    """A step is done and its checkpoint is stored. Sent once for each step."""

    subject = "agentgym.train.progress.v1"

    training_run_id: RunId
    step: int = Field(ge=1)
    total_steps: int | None = None
    metrics: Metrics
    timestamp: Time | None = None


class TrainCompleted(Report):
    """The run is trained and tested."""

    subject = "agentgym.train.completed.v1"

    training_run_id: RunId
    run_id: str | None = Field(default=None, description="The same as training_run_id.")
    environment: str | None = None
    model_id: str | None = Field(default=None, description="The base model.")
    population_id: str | None = None
    metric: str | None = Field(
        default=None,
        description="What the run is judged by: success_rate, mean_reward, loss, win_rate or preference_accuracy.",
    )
    fitness_metrics: Metrics | None = Field(
        default=None,
        description="On held-out tasks. Among others that metric, as task_success_rate, avg_reward or heldout_loss.",
    )
    mean_reward: float | None = Field(default=None, description="On held-out tasks, after training.")
    trajectory_ids: list[str] | None = Field(default=None, description="Empty when there are more than 1,000.")
    trajectory_count: int | None = None
    trajectories_key: ArtifactKey | None = Field(default=None, description="Opaque: what it points to is internal.")
    model_key: ArtifactKey | None = Field(default=None, description="Opaque: what it points to is internal.")
    epoch: int | None = Field(default=None, description="The steps taken.")
    generation: int | None = None
    timestamp: Time | None = None


class _Stopped(Report):
    training_run_id: RunId
    reason: str
    timestamp: Time | None = None


class TrainFailed(_Stopped):
    """The run can't go on. The reason says what to do."""

    subject = "agentgym.train.failed.v1"


class TrainCancelled(_Stopped):
    """The run was cancelled."""

    subject = "agentgym.train.cancelled.v1"


class PublishRequested(Payload):
    """Asks to publish a run. Only the repositories that the destination lacks are written."""

    subject = "agentgym.publish.requested.v1"

    training_run_id: RunId
    override_gate: bool = Field(default=False, description="Publish weights that the gate refused. The card says so.")


class PublishFailed(_Stopped):
    """The publication is not complete. The run's files are kept."""

    subject = "agentgym.publish.failed.v1"


class FeedbackTest(StrictModel):
    """How often each model ranks the better rated of two held-out replies higher."""

    model_config = ConfigDict(extra="allow")

    before: float
    after: float
    episodes: int
    p_value: float


class Gate(StrictModel):
    """Whether the trained model beat the one it started from, on the same held-out tasks."""

    model_config = ConfigDict(extra="allow")

    passed: bool
    reason: str
    metric: Metric = Field(default="success_rate", description="What the figures are. A lower loss is better.")
    baseline: float = Field(description="The starting model's score.")
    trained: float = Field(description="The trained model's score.")
    effect: float | None = Field(default=None, description="The trained model's score, less the starting model's.")
    effect_low: float | None = Field(default=None, description="The lower end of its 95% interval.")
    effect_high: float | None = Field(default=None, description="The upper end.")
    tasks: int
    p_value: float
    level: float = Field(description="The chance that a model which is no better passes, at most.")
    overridden: bool = Field(description="Whether the weights went out although they did not pass.")
    feedback: FeedbackTest | None = Field(
        default=None,
        exclude_if=lambda test: test is None,
        description="A run on feedback must win here. On the tasks above, it only must not lose.",
    )


class ModelPublished(Report):
    """A run's repositories are written. There are weights only if `model_url` is set."""

    subject = "agentgym.model.published.v1"

    training_run_id: RunId
    run_id: str | None = Field(default=None, description="The same as training_run_id.")
    model_id: str | None = Field(default=None, description="The base model.")
    model_url: str | None = Field(default=None, description="The trained weights.")
    hf_id: str | None = Field(default=None, description="The weights' repository, if they are on the Hub.")
    revision: str | None = Field(default=None, description="Their commit there.")
    dataset_id: str | None = None
    repo_url: str | None = Field(default=None, description="The dataset.")
    trajectory_count: int | None = None
    secrets_removed: int | None = Field(default=None, description="Places in the dataset that now read [REDACTED].")
    mean_reward: float | None = None
    gate: Gate | None = Field(default=None, description="Absent for a run that this mesh did not train.")
    warnings: list[str] | None = None
    source: str | None = None
    timestamp: Time | None = None


class BenchmarkRequested(Report):
    """Invites a benchmark pipeline to look at what was just published."""

    subject = "skills.pipeline.model-benchmark-viz.v1"

    training_run_id: RunId
    model_id: str | None = None
    repo_url: str | None = None
    picture_url: str | None = Field(default=None, description="The learning curve, and before against after, as SVG.")
    gate: Gate | None = None
    source: str | None = None


class GeometryEvent(Observation):
    """A step of an agent in another system. Events with the same `session_id` (or `session`) form a trajectory."""

    subject = "geometry.event.v1"


class TokenismGeometryEvent(Observation):
    """The same as geometry.event.v1."""

    subject = "tokenism.geometry.event.v1"


class ModelDownloaded(Report):
    """Another system has downloaded a model. It is only recorded."""

    subject = "hf.model.downloaded.v1"

    model_id: str


class FitnessReported(Report):
    """How well an agent is doing. An agent is an environment and a base model."""

    subject = "agentgym.fitness.reported.v1"

    environment: EnvironmentName
    fitness: float = Field(ge=-1e100, le=1e100, description="Higher is better. The plateau rule suits 0 to 1.")
    base_model: ModelName | None = None
    constellation_id: Label | None = None


class EventRejected(Report):
    """A message was unusable. It is kept, and can be replayed."""

    subject = "agentgym.event.rejected.v1"

    rejection_id: str
    rejected_subject: str = Field(alias="subject")
    reason: str
    body: str = Field(description="The original, cut if long.")
    timestamp: Time | None = None
