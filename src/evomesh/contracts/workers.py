"""Requests between the coordinator and its workers, and how a run's files are named."""

from uuid import UUID, uuid5

from pydantic import BaseModel

from evomesh.contracts.breakdown import Breakdown
from evomesh.contracts.events.topics import COORDINATOR, WORKERS
from evomesh.contracts.method import Method
from evomesh.contracts.plan import Plan
from evomesh.contracts.rollouts import AttemptRef, RolloutOutcome, RolloutSettings, RolloutTask, StoredSpan
from evomesh.contracts.runs import Batch, BatchKind, RunSetup
from evomesh.contracts.traffic import FeedbackSet
from evomesh.core.completions import ChatError, ChatRequest, Completion
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import RewardScale

# Tells idle workers to claim now. It is only a hint: the queue is the database.
WAKE_WORKERS_SUBJECT = "evomesh.rpc.idle.wake"
POLL_SECONDS = 2  # a long poll is answered after this time, and then made again
STORE_PROBE_KEY = "probe"  # the file that the coordinator writes to check the artifact store


class Unfit(BaseModel):
    """Why a worker can't train a run."""

    run_id: str
    reason: str
    unknown: bool = False  # the worker has never heard of something that the run names
    holds_for: float = 30  # seconds until the worker is asked again: memory comes free, and plug-ins are added


class ClaimRun(BaseModel):
    """An idle worker asks for a run."""

    id: str  # makes the claim idempotent: after a lost reply, the same id gets the same attempt
    worker: str
    device: str
    default_model: str
    fits: list[str] | None = None  # the proposed runs that the worker can train; None if it takes any run
    unfit: Unfit | None = None


class TeacherRun(BaseModel):
    """The model of a run that is another run's teacher."""

    base_model: str
    revision: str | None
    config: RunConfig
    checkpoint: str | None


class RunProposal(BaseModel):
    """A run that a worker must check before it gets the lease."""

    run_id: str
    environments: list[str]  # those that the worker must have itself
    scorers: list[str]
    base_model: str
    revision: str | None
    config: RunConfig
    teacher_run: TeacherRun | None = None


class RunAttempt(BaseModel):
    """The fencing token in a worker's requests."""

    run_id: str
    attempt: int


class ImportedEpisodes(BaseModel):
    run_id: str  # of the import
    shards: list[str]  # its files, which may hold other episodes too


class ImitatedImport(ImportedEpisodes):
    """What an ancestor of a run learnt from."""

    was_environment: bool = False  # then it held a part out
    with_bad_episodes: bool = False  # DPO and KTO learn from these too
    task_sets: list[str]  # the ancestor's. It left out the episodes that ask their held-out tasks.


class RunLease(RunAttempt):
    """The right to train a run, from its last recorded step."""

    run_uuid: UUID
    correlation_id: str
    environment: str
    base_model: str
    config: RunConfig
    given: list[str] | None = None  # the settings to keep, if the others are still to be derived
    max_new_tokens: int | None = None  # once it is decided
    task_sets: dict[str, str]  # the files of those environments that are uploaded tasks, or agents
    ancestors_task_sets: list[str] = []  # other such files, which the run's ancestors trained on
    ancestors_imports: list[ImitatedImport] = []
    geometry: dict[str, float]  # more reward weights
    revision: str | None  # of the base model, once any attempt, or the parent run, has loaded it
    start: str | None  # the parent run's checkpoint
    demonstrations: str | None  # the manifest of the trajectories to imitate
    imported: ImportedEpisodes | None = None  # or else an import to imitate
    logs: ImportedEpisodes | None = None  # the import that is the run's environment
    teacher_run: TeacherRun | None = None
    feedback: FeedbackSet | None = None
    tests_done: list[BatchKind]
    reward_scale: RewardScale = RewardScale()  # as of the last recorded batch
    steps_before: int  # the steps of the runs that this run resumes
    step: int
    checkpoint: str | None
    lease_seconds: float


class Heartbeat(RunAttempt):
    worker: str
    phase: str


class PlanReport(RunAttempt):
    plan: Plan


class ProgressReport(RunAttempt):
    """A finished batch. Every file named here is in the artifact store already."""

    batch: Batch
    setup: RunSetup
    weights: str | None  # a step's checkpoint, or the final model
    warnings: list[str] = []
    breakdown: Breakdown | None = None


class FailureReport(RunAttempt):
    """An attempt that can't go on."""

    reason: str


# A worker takes a run, and reports on it. Each request is idempotent.
CLAIM_RUN = Method[ClaimRun, RunLease | RunProposal | None](COORDINATOR, "claim")
RENEW_LEASE = Method[Heartbeat, None](COORDINATOR, "heartbeat")
REPORT_PLAN = Method[PlanReport, None](COORDINATOR, "planned")
REPORT_PROGRESS = Method[ProgressReport, None](COORDINATOR, "progress")
COMPLETE_RUN = Method[ProgressReport, None](COORDINATOR, "complete")

# A worker ends its attempt early.
RELEASE_LEASE = Method[RunAttempt, None](COORDINATOR, "hand_back")
FAIL_RUN = Method[FailureReport, None](COORDINATOR, "fail")
REPORT_DIVERGENCE = Method[FailureReport, None](COORDINATOR, "diverge")
REPORT_RETRYABLE_FAILURE = Method[FailureReport, None](COORDINATOR, "retryable_failure")
REPORT_LOST_CHECKPOINT = Method[FailureReport, None](COORDINATOR, "lost_checkpoint")
REPORT_FULL_STORE = Method[FailureReport, None](COORDINATOR, "wait_for_store")


class EnqueueRollouts(RunAttempt):
    address: str  # of the worker that answers the rollouts' chat requests
    settings: RolloutSettings
    tasks: list[RolloutTask]


class CollectRollouts(RunAttempt):
    taken: list[str]  # acknowledges the rollouts of the previous reply


class SpansPage(AttemptRef):
    skip: int


# A worker has a user's agent play its tasks.
ENQUEUE_ROLLOUTS = Method[EnqueueRollouts, None](COORDINATOR, "enqueue")
COLLECT_ROLLOUTS = Method[CollectRollouts, list[RolloutOutcome]](COORDINATOR, "collect")
GET_SPANS = Method[SpansPage, list[StoredSpan]](COORDINATOR, "spans_of")


class PlanQuery(BaseModel):
    """Asks a worker for the plan that a run would get."""

    environment: str
    base_model: str | None
    revision: str | None
    config: RunConfig
    given: list[str]
    task_sets: dict[str, str]
    logs: ImportedEpisodes | None = None


class AgentCall(AttemptRef):
    """A chat request of an agent to the model in training."""

    id: str
    request: ChatRequest
    stream: bool = False


class ChatReply(BaseModel):
    """A completion or an error. With neither, the model is still sampling, and the caller asks again."""

    answer: Completion | None = None
    refusal: ChatError | None = None


# The coordinator asks any worker.
PREVIEW_PLAN = Method[PlanQuery, Plan](WORKERS, "plan")

# The coordinator asks one worker, with `service=worker_at(address)`.
ANSWER_AGENT = Method[AgentCall, ChatReply](WORKERS, "answer")


def run_folder(run_uuid: UUID | str) -> str:
    return f"runs/{run_uuid}"  # not the run id: some file systems don't tell `Run` from `run`


def run_uuid_of(key: str) -> str:
    """The run in whose folder a file lies."""
    return key.split("/")[1]


def run_cache_folder(run_uuid: UUID | str) -> str:
    """What all attempts of a run share, until the run ends."""
    return f"{run_folder(run_uuid)}/cache"


def attempt_folder(run_uuid: UUID | str, attempt: int) -> str:
    return f"{run_folder(run_uuid)}/attempt-{attempt}"


def trajectory_id(run_uuid: UUID, kind: BatchKind, step: int, index: int) -> UUID:
    return uuid5(run_uuid, f"{kind}/{step}/{index}")
