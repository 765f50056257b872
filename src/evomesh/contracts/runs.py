"""Requests to the coordinator about runs, and its replies."""

from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import AliasChoices, BaseModel, Field, JsonValue, PlainSerializer

from evomesh.contracts.breakdown import Breakdown
from evomesh.contracts.events.fields import Label, Metrics
from evomesh.contracts.events.payloads import Gate, ModelPublished, Publish, TrainCompleted, TrainRequested
from evomesh.contracts.events.topics import COORDINATOR
from evomesh.contracts.exports import OllamaSetup
from evomesh.contracts.method import Method
from evomesh.contracts.plan import Plan
from evomesh.core.names import ArtifactKey, RunId
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import Metric, RewardScale
from evomesh.core.tasks import Split
from evomesh.core.validation import StrictModel

RunState = Literal["pending", "running", "completed", "failed", "cancelled"]
OPEN_STATES: tuple[RunState, ...] = ("pending", "running")
FINAL_STATES: tuple[RunState, ...] = ("completed", "failed", "cancelled")
# All but `step` are tests: of the starting model, the teacher, the model after imitating it, and the trained model.
BatchKind = Literal["baseline", "teacher", "step", "warm_start", "final"]
FilesLeft = Literal["model", "none"]  # after garbage collection
SparedBecause = Literal[
    "controller", "unpublished", "unverified", "named_dataset", "imitated", "unlisted", "unrecorded"
]

# A run's result is the payload of its train.completed event, with only the keys that were sent.
RunResult = Annotated[TrainCompleted, PlainSerializer(lambda event: event.as_sent())]
PublishedEvent = Annotated[ModelPublished, PlainSerializer(lambda event: event.as_sent())]
ShownConfig = Annotated[
    dict[str, JsonValue],
    Field(description="The fields of `train.requested`, with defaults. A setting that is yet to be derived is null."),
]


class RunRef(StrictModel):
    run_id: RunId


class RunsQuery(StrictModel):
    status: RunState | None = None
    correlation_id: Label | None = None
    limit: int = Field(default=50, ge=1, le=1000)
    before: int | None = Field(default=None, ge=0, lt=2**63)  # the number of the previous page's last run


class GateRequest(StrictModel):
    """Asks for the gate's verdict on a run: against its own starting model, or against the model of `rival`."""

    run_id: RunId
    rival: RunId | None
    level: float
    metric: Metric
    rival_name: str


class RunIds(StrictModel):
    run_ids: list[RunId]


class GcRequest(StrictModel):
    """Asks to delete the files of old runs."""

    older_than_days: float = Field(default=0, ge=0, le=100_000)
    budget_gb: float | None = Field(default=None, ge=0, le=10**9)
    dry_run: bool = False
    unverified: bool = Field(default=False, description="Also runs whose publication is gone or can't be checked.")


class GcReport(BaseModel):
    """What garbage collection deleted, or would delete in a dry run."""

    runs: list[str] = Field(description="The runs whose files were deleted.")
    spared: dict[SparedBecause, int] = Field(description="How many runs kept their files, by reason.")
    bytes_freed: int
    bytes_left: int


class Ancestor(BaseModel):
    """A run that another run resumed."""

    run_id: str
    steps: int
    settings: dict[str, Any]
    split: Split
    metric: Metric = "success_rate"
    score: float = Field(validation_alias=AliasChoices("score", "success"))  # state version 1 stores `success`
    tasks: float


class RunSetup(BaseModel):
    """What a worker learnt on loading the model, and what others need to repeat the run."""

    revision: str | None
    licence: dict[str, str] = {}  # the base model's, as a card's metadata has it
    max_new_tokens: int
    plain_tools: bool = False  # tools were sent as plain text, since the chat template has none
    versions: dict[str, str]
    engine: str | None = None
    sampler: str | None = None
    precision: str | None = None
    stop_ids: list[int] = []  # the tokens that end a turn
    dequantized_from: str | None = None  # the format of a base model that was dequantised on loading
    prompting: dict[str, Any] = {}  # a prompt search's best prompt so far, as settings of a run config
    best_step: int | None = None  # the step that validation prefers; 0 for the weights that the run resumed
    metric: Metric = "success_rate"
    reward_scale: RewardScale = RewardScale()
    ollama: OllamaSetup | None = None  # once a model is stored in a form that Ollama can import


class Batch(BaseModel):
    """The episodes of one step, or of one test."""

    kind: BatchKind
    step: int
    key: ArtifactKey
    episodes: int
    metrics: Metrics

    @property
    def split(self) -> Split:
        return "train" if self.kind == "step" else "test"


class Manifest(BaseModel):
    """The file that `trajectories_key` names."""

    format: Literal[1] = 1
    batches: list[Batch]


class RunRecord(BaseModel):
    """A run as the coordinator has stored it. Other services trust this over any event."""

    id: UUID
    run_id: str
    status: RunState
    environment: str
    environment_is_import: bool = False
    base_model: str | None
    config: RunConfig
    geometry_config: dict[str, Any] | None = None
    publish: Publish
    plan: Plan | None = None
    setup: RunSetup | None
    ancestry: list[Ancestor]  # the oldest first
    descends_from: list[str] = []  # every run whose weights or episodes went into this run
    model_was_named: bool  # by the request or a parent run, and not left to the worker
    checkpoint: str | None
    files_left: FilesLeft | None = None
    metrics: Metrics = {}  # of the latest step
    result: RunResult | None
    breakdown: Breakdown | None = None
    error_message: str | None
    correlation_id: str | None
    last_event_id: str | None

    @property
    def metric(self) -> Metric:
        return self.setup.metric if self.setup else "success_rate"


class AcceptedRun(BaseModel):
    """The new run, or the existing run with the requested id."""

    training_run_id: str
    run_id: str = Field(description="The same as training_run_id.")
    run_uuid: str
    status: RunState
    config: ShownConfig
    environment: str
    population_id: str | None
    warnings: list[str]


class RunSummary(BaseModel):
    """A run's settings, progress and scores."""

    number: int = Field(description="Pass it as `before` to list older runs.")
    id: str
    run_id: str
    status: RunState
    phase: str | None = Field(description="What an open run is doing, or waiting for.")
    environment: str
    base_model: str | None
    base_revision: str | None = Field(description="The base model's commit on the Hub, once it is known.")
    task_versions: dict[str, str] = Field(description="The digest of each set of uploaded tasks that the run uses.")
    config: ShownConfig
    warnings: list[str]
    best_prompt: dict[str, JsonValue] | None = Field(description="A prompt search's best prompt, as settings.")
    correlation_id: str | None
    attempt: int
    device: str | None
    engine: str | None = Field(description="`tree` if shared prefixes are computed once, otherwise `plain`.")
    sampler: str | None = Field(description="`vllm` if a vLLM server samples for the worker, otherwise `local`.")
    precision: str | None = Field(description="The type that the model computes in: `bfloat16` or `float32`.")
    current_epoch: int = Field(description="The steps taken.")
    total_epochs: int | None = Field(description="The steps to take, once they are known.")
    best_step: int | None
    files_left: Literal["all", FilesLeft]
    checkpoint_path: str | None
    metrics: Metrics = Field(description="Of the latest step.")
    mean_reward: float | None
    std_reward: float | None
    final_reward: float | None
    metric: Metric = Field(description="What the scores measure.")
    baseline_score: float | None
    score: float | None
    score_low: float | None
    score_high: float | None
    baseline_success_rate: float | None
    task_success_rate: float | None
    error_message: str | None
    exit_code: int | None
    created_at: datetime
    started_at: datetime | None
    updated_at: datetime
    completed_at: datetime | None


class PublicationStatus(BaseModel):
    status: Literal["pending", "published", "failed", "unknown"] = Field(
        description="`unknown` while the publisher does not answer."
    )
    reason: str | None = Field(description="Why the publication failed, or why it waits.")
    event: PublishedEvent | None = Field(description="The payload of `model.published`.")


class RunStatus(RunSummary):
    """A run's summary, with its plan, result and publication."""

    plan: Plan | None
    result: RunResult | None
    breakdown: Breakdown | None
    publication: PublicationStatus | None


class RunList(BaseModel):
    jobs: list[RunSummary]
    count: int


class StepList(BaseModel):
    steps: list[dict[str, int | float]] = Field(description="Each has `step`, and that step's metrics.")


class RepeatedRun(BaseModel):
    request: dict[str, JsonValue] = Field(description="The fields of a `train.requested` that repeats the run.")


class CancelledRun(BaseModel):
    run_id: str
    status: RunState


START_RUN = Method[TrainRequested, AcceptedRun](COORDINATOR, "start")
GET_RUN_STATUS = Method[RunRef, RunStatus](COORDINATOR, "status")
LIST_RUNS = Method[RunsQuery, RunList](COORDINATOR, "jobs")
CANCEL_RUN = Method[RunRef, CancelledRun](COORDINATOR, "cancel")
GET_RUN = Method[RunRef, RunRecord](COORDINATOR, "record")
GET_VERDICT = Method[GateRequest, Gate](COORDINATOR, "verdict")
RELEASE_CHECKPOINTS = Method[RunIds, None](COORDINATOR, "release")  # of a population's members
