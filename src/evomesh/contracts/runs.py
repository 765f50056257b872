"""What the coordinator is asked about runs, and what it tells the other services."""

from typing import Any, Literal
from uuid import UUID

from pydantic import AliasChoices, BaseModel, Field

from evomesh.contracts.breakdown import Breakdown
from evomesh.contracts.events.fields import Metrics
from evomesh.contracts.events.payloads import Publish
from evomesh.contracts.plan import Plan
from evomesh.core.names import ArtifactKey, RunId
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import Metric, RewardScale
from evomesh.core.tasks import Split
from evomesh.core.validation import StrictModel

RunState = Literal["pending", "running", "completed", "failed", "cancelled"]
OPEN_STATES: tuple[RunState, ...] = ("pending", "running")
FINAL_STATES: tuple[RunState, ...] = ("completed", "failed", "cancelled")
BatchKind = Literal["baseline", "step", "final"]


class RunRef(StrictModel):
    run_id: RunId


class JobsQuery(StrictModel):
    status: RunState | None = None
    limit: int = Field(default=50, ge=1, le=1000)
    before: int | None = Field(default=None, ge=0, lt=2**63)  # the number of the last run of the page before


class GateRequest(StrictModel):
    """Asks for the gate's verdict on a run: against its own starting model, or against the one that `rival` tested."""

    run_id: RunId
    rival: RunId | None
    level: float
    metric: Metric
    rival_name: str


class RunIds(StrictModel):
    """Runs whose files may go: the controller says so of members' checkpoints, and is asked about old runs."""

    run_ids: list[RunId]


class GcRequest(StrictModel):
    """Asks to delete the files of old runs."""

    older_than_days: float = Field(default=0, ge=0, le=100_000)
    budget_gb: float | None = Field(default=None, ge=0, le=10**9)
    dry_run: bool = False
    unverified: bool = Field(default=False, description="Also runs whose publication is gone or can't be checked.")


class Ancestor(BaseModel):
    """A run that another went on from."""

    run_id: str
    steps: int
    settings: dict[str, Any]
    split: Split
    metric: Metric = "success_rate"
    score: float = Field(validation_alias=AliasChoices("score", "success"))  # state version 1 stores the second
    tasks: float


class RunSetup(BaseModel):
    """What a worker learnt on loading the model, and what others need to repeat the run."""

    revision: str | None
    licence: dict[str, str] = {}  # the base model's, as a card's metadata has it
    max_new_tokens: int
    plain_tools: bool = False  # tools went as plain text, since the chat template has none
    versions: dict[str, str]
    prompting: dict[str, Any] = {}  # the best so far of a search, as settings of a request
    best_step: int | None = None  # whose weights validation prefers; 0 for those that the run went on from
    metric: Metric = "success_rate"
    reward_scale: RewardScale = RewardScale()


class Batch(BaseModel):
    """The episodes of one step, or of the test before or after training."""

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
    """The coordinator's own record, which counts for more than any event."""

    id: UUID
    run_id: str
    status: RunState
    environment: str
    base_model: str | None
    recipe: RunConfig
    geometry_config: dict[str, Any] | None = None
    publish: Publish
    plan: Plan | None = None
    setup: RunSetup | None
    ancestry: list[Ancestor]  # the oldest first
    descends_from: list[str] = []  # every run whose weights or episodes went into it
    model_was_named: bool  # or inherited, and not left to the worker
    checkpoint: str | None
    files_left: str | None = None  # after a clean-up: `model` or `none`
    result: dict[str, Any] | None  # the payload of train.completed
    breakdown: Breakdown | None = None
    error_message: str | None
    correlation_id: str | None
    last_event_id: str | None

    @property
    def metric(self) -> Metric:
        return self.setup.metric if self.setup else "success_rate"
