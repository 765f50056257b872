"""What the coordinator and its workers say to each other, and how a run's files are named."""

from uuid import UUID, uuid5

from pydantic import BaseModel

from evomesh.contracts.breakdown import Breakdown
from evomesh.contracts.plan import Plan
from evomesh.contracts.rollouts import AttemptRef, RolloutSettings, RolloutTask
from evomesh.contracts.runs import Batch, BatchKind, RunSetup
from evomesh.core.completions import ChatError, ChatRequest, Completion
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import RewardScale

OFFERS = "evomesh.rpc.idle.wake"  # only a hint to ask now: the queue is the database
POLL_SECONDS = 2  # a request that waits for something is answered after this long, and made again


class RunProposal(BaseModel):
    """A run that a worker is to check, before it is granted."""

    run_id: str
    environments: list[str]  # that the worker must have itself
    scorers: list[str]
    base_model: str
    revision: str | None
    recipe: RunConfig


class Unfit(BaseModel):
    run_id: str
    reason: str
    unknown: bool = False  # it has never heard of something that the run names
    holds_for: float = 30  # seconds until it is asked again: memory comes free, and plug-ins are added


class ClaimRun(BaseModel):
    id: str  # asking again with one id, after a lost answer, gets the same attempt
    worker: str
    address: str = ""  # under which it answers calls to a model
    device: str
    default_model: str
    fits: list[str] | None = None  # the runs that it has checked; None if it takes any
    unfit: Unfit | None = None


class RunAttempt(BaseModel):
    run_id: str
    attempt: int


class RunLease(RunAttempt):
    """Leave to train a run from where its record stands."""

    run_uuid: UUID
    correlation_id: str
    environment: str
    base_model: str
    recipe: RunConfig
    given: list[str] | None = None  # the settings to keep, if the others are still to be derived
    max_new_tokens: int | None = None  # once it is settled
    task_sets: dict[str, str]  # the files of those environments that are uploaded tasks, or agents
    ancestors_task_sets: list[str] = []  # other such files, which the runs that it starts from trained on
    geometry: dict[str, float]  # more reward weights
    revision: str | None  # of the base model, once any attempt, or the parent run, has loaded it
    start: str | None  # the parent run's checkpoint
    demonstrations: str | None  # the list of the trajectories to imitate
    has_baseline: bool
    reward_scale: RewardScale = RewardScale()  # as of the last recorded batch
    steps_before: int  # those of the runs that it goes on from
    step: int
    checkpoint: str | None
    lease_seconds: float


class Planned(RunAttempt):
    plan: Plan


class PlanQuery(BaseModel):
    """Asks a worker for the plan that a run would get."""

    environment: str
    base_model: str | None
    revision: str | None
    recipe: RunConfig
    given: list[str]
    task_sets: dict[str, str]


class Heartbeat(RunAttempt):
    worker: str
    phase: str


class Progress(RunAttempt):
    """Everything named here is in the artifact store already."""

    batch: Batch
    setup: RunSetup
    weights: str | None  # a step's checkpoint, or the final model
    warnings: list[str] = []
    breakdown: Breakdown | None = None


class Stop(RunAttempt):
    reason: str


class Enqueue(RunAttempt):
    address: str
    terms: RolloutSettings
    orders: list[RolloutTask]


class Collect(RunAttempt):
    taken: list[str]  # the rollouts of the last answer


class SpansPage(AttemptRef):
    skip: int


class AgentCall(AttemptRef):
    id: str
    question: ChatRequest


class Served(BaseModel):
    base_model: str
    revision: str | None
    weights: str | None
    recipe: RunConfig


class ChatCall(BaseModel):
    id: str
    model: Served
    question: ChatRequest
    temperature: float
    seed: str


class Relayed(BaseModel):
    """With neither, the worker is still at it."""

    answer: Completion | None = None
    refusal: ChatError | None = None


PROBE = "probe"  # a file that the coordinator writes, to try the store


def run_folder(run_uuid: UUID | str) -> str:
    return f"runs/{run_uuid}"  # not the run id: some file systems don't tell `Run` from `run`


def attempt_folder(run_uuid: UUID | str, attempt: int) -> str:
    return f"{run_folder(run_uuid)}/attempt-{attempt}"


def trajectory_id(run_uuid: UUID, kind: BatchKind, step: int, index: int) -> UUID:
    return uuid5(run_uuid, f"{kind}/{step}/{index}")
