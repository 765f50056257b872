"""What workers, the coordinator and runners say about rollouts: a task to run, and the attempts at it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from evomesh.core.clock import Time
from evomesh.core.completions import ChatError
from evomesh.core.hashing import digest
from evomesh.core.names import Name
from evomesh.core.tasks import ONLY_SUCCESS, Cause, Resources

RolloutState = Literal["queuing", "preparing", "running", "requeuing", "succeeded", "failed", "cancelled"]
AttemptState = Literal["preparing", "running", "succeeded", "failed", "timeout", "unresponsive", "cancelled"]
FailureKind = Literal["failed", "timeout", "unresponsive"]

_ATTEMPT_ENDS = frozenset({"succeeded", "cancelled", *get_args(FailureKind)})
_ROLLOUT_ENDS = frozenset({"succeeded", "failed", "cancelled", "requeuing"})
# Every legal change of state. A state that is no key here is final.
STATE_TRANSITIONS: Mapping[tuple[str, str], frozenset[str]] = MappingProxyType(
    {
        ("rollout", "queuing"): frozenset({"preparing", "cancelled"}),
        ("rollout", "requeuing"): frozenset({"preparing", "cancelled"}),
        ("rollout", "preparing"): _ROLLOUT_ENDS | {"running"},
        ("rollout", "running"): _ROLLOUT_ENDS,
        ("attempt", "preparing"): _ATTEMPT_ENDS | {"running"},
        ("attempt", "running"): _ATTEMPT_ENDS,
    }
)
WAITING, LIVE = ("queuing", "requeuing"), ("preparing", "running")

STREAM = "EVOMESH_ROLLOUTS"
SUBJECTS = "evomesh.rollouts"
MAX_PAYLOAD_BYTES = 400_000  # bytes for a task, a result or a batch of spans, so that any two fit in one message
MAX_SPAN_BYTES, MAX_SPANS = 65_536, 1000


def queue_of(agent: str) -> str:
    """The last token of its subject, and its consumer's name. Those may hold no dot, and may ignore case."""
    return f"{agent.replace('.', '_')}-{digest(agent)[:8]}"


def endpoint_path(rollout: str, attempt: object) -> str:
    return f"/rollouts/{rollout}/attempts/{attempt}/v1"


Reward = float | dict[str, float]  # a number is the part `task_success`


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Retries(_Closed):
    attempts: int = Field(default=3, ge=1, le=20)
    retry_on: list[FailureKind] = list(get_args(FailureKind))


class AgentSpec(Retries):
    """What a runner declares of its agent."""

    description: str = Field(default="", max_length=200)
    resources: Resources = {}
    max_new_tokens: int = Field(default=256, ge=1, le=32_768)
    reward_weights: dict[Name, float] = Field(default=dict(ONLY_SUCCESS), min_length=1)


class Span(_Closed):
    name: str = Field(min_length=1, max_length=200)
    status: Literal["ok", "error"] = "ok"
    attributes: dict[str, Any] = {}
    start_time: Time | float | None = None
    end_time: Time | float | None = None
    id: str | None = Field(default=None, min_length=1, max_length=64)  # with one, sending it twice is harmless


class SpanCounts(BaseModel):
    inserted: int = 0
    duplicates: int = 0
    failed: int = 0


class Result(_Closed):
    reward: Reward | None = None
    success: bool | None = None
    answer: str | None = None  # for the tasks' scorer
    turn_rewards: list[Reward] = []  # one for each call to the model, from the first on


class AgentResult(Result):
    printed: str | None = None  # a command's bare number. Where the tasks have a scorer, it is an answer
    cause: Cause | None = None  # of the exception that ended the attempt


class RolloutSettings(Retries):
    """What the rollouts of one batch share."""

    agent: str
    resources: Resources
    timeout: float


class RolloutTask(BaseModel):
    id: str
    task_id: str
    task: Any


class QueuedRollout(RolloutTask):
    """A message in the queue. It is only a hint: the coordinator grants the attempt."""

    run_id: str
    resources: str  # their version


class RolloutOutcome(BaseModel):
    """How a rollout ended, by its newest attempt."""

    id: str
    attempt: int
    status: AttemptState
    result: AgentResult
    error: str | None
    delivered: list[int]  # the answers that reached the agent, in that order
    refusal: ChatError | None  # of its last call
    resources: str
    span_count: int
    spans: list[dict[str, Any]] = []


class AttemptRef(BaseModel):
    rollout: str
    attempt: int


class ClaimRollouts(BaseModel):
    runner: str
    keys: list[tuple[str, str]]  # a rollout, and the digest of a key. Asking again with it gets the same attempt


class RunnerHeartbeat(BaseModel):
    runner: str
    agent: str
    leaving: bool
    held: list[tuple[str, int]]


class RunnerHeartbeatReply(BaseModel):
    over: list[tuple[str, int]]
    seconds: float  # until the next one
    known: bool  # whether the agent is registered


class AddSpans(AttemptRef):
    spans: list[Span]


class FinishAttempt(AddSpans):
    status: Literal["succeeded", "failed", "cancelled"]
    result: AgentResult
    error: str | None


class ResourcesRef(BaseModel):
    version: str
