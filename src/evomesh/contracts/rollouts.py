"""Rollouts: tasks that are queued for a user's agent, and the attempts that runners make at them."""

from collections.abc import Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from evomesh.contracts.events.topics import COORDINATOR
from evomesh.contracts.method import Method
from evomesh.core.clock import Time
from evomesh.core.completions import ChatError
from evomesh.core.hashing import digest
from evomesh.core.names import Name
from evomesh.core.tasks import ONLY_SUCCESS, Cause, Resources
from evomesh.core.validation import StrictModel

RolloutState = Literal["queuing", "preparing", "running", "requeuing", "succeeded", "failed", "cancelled"]
AttemptState = Literal["preparing", "running", "succeeded", "failed", "timeout", "unresponsive", "cancelled"]
FailureKind = Literal["failed", "timeout", "unresponsive"]

_ATTEMPT_OUTCOMES = frozenset({"succeeded", "cancelled", *get_args(FailureKind)})
_ROLLOUT_OUTCOMES = frozenset({"succeeded", "failed", "cancelled", "requeuing"})
# Every legal change of state. A state that is no key here is final.
STATE_TRANSITIONS: Mapping[tuple[str, str], frozenset[str]] = MappingProxyType(
    {
        ("rollout", "queuing"): frozenset({"preparing", "cancelled"}),
        ("rollout", "requeuing"): frozenset({"preparing", "cancelled"}),
        ("rollout", "preparing"): _ROLLOUT_OUTCOMES | {"running"},
        ("rollout", "running"): _ROLLOUT_OUTCOMES,
        ("attempt", "preparing"): _ATTEMPT_OUTCOMES | {"running"},
        ("attempt", "running"): _ATTEMPT_OUTCOMES,
    }
)
WAITING: tuple[RolloutState, ...] = ("queuing", "requeuing")
LIVE: tuple[RolloutState, ...] = ("preparing", "running")

STREAM = "EVOMESH_ROLLOUTS"
SUBJECTS = "evomesh.rollouts"
MAX_PAYLOAD_BYTES = 400_000  # bytes for a task, a result or a batch of spans, so that any two fit in one message
MAX_SPAN_BYTES = 65_536
MAX_SPANS = 1000  # of one attempt


def queue_of(agent: str) -> str:
    """The last token of the agent's subject, and its consumer's name. Those hold no dot, and may ignore case."""
    return f"{agent.replace('.', '_')}-{digest(agent)[:8]}"


def endpoint_path(rollout: str, attempt: object) -> str:
    return f"/rollouts/{rollout}/attempts/{attempt}/v1"


Reward = float | dict[str, float]  # a number is the part `task_success`


class _ClosedModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Retries(_ClosedModel):
    attempts: int = Field(default=3, ge=1, le=20)
    retry_on: list[FailureKind] = list(get_args(FailureKind))


class AgentSpec(Retries):
    """What a runner declares of its agent."""

    description: str = Field(default="", max_length=200)
    resources: Resources = {}
    max_new_tokens: int = Field(default=256, ge=1, le=32_768)
    reward_weights: dict[Name, float] = Field(default=dict(ONLY_SUCCESS), min_length=1)


class Span(_ClosedModel):
    name: str = Field(min_length=1, max_length=200)
    status: Literal["ok", "error"] = "ok"
    attributes: dict[str, Any] = {}
    start_time: Time | float | None = None
    end_time: Time | float | None = None
    id: str | None = Field(default=None, min_length=1, max_length=64)  # with an id, sending the span is idempotent


class StoredSpan(BaseModel):
    """A `Span` that was accepted. It has no limits, since redaction may lengthen its texts."""

    id: str
    name: str
    status: Literal["ok", "error"]
    attributes: dict[str, Any]
    start_time: str | float | None
    end_time: str | float | None


class SpanCounts(BaseModel):
    inserted: int = 0
    duplicates: int = 0
    failed: int = 0


class Result(_ClosedModel):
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
    """A message in the queue. It is only a hint: a runner must claim the rollout from the coordinator."""

    run_id: str
    resources: str  # their version


class RolloutOutcome(BaseModel):
    """How a rollout ended, by its newest attempt."""

    id: str
    attempt: int
    status: AttemptState
    result: AgentResult
    error: str | None
    delivered: list[int]  # the numbers of the completions that reached the agent, in that order
    refusal: ChatError | None  # of its last call
    resources: str
    span_count: int
    spans: list[StoredSpan] = []


class AttemptRef(BaseModel):
    rollout: str
    attempt: int


# What runners ask of the coordinator. Each request is safe to repeat.


class ClaimRollouts(BaseModel):
    runner: str
    keys: list[tuple[str, str]]  # a rollout, and the digest of an API key. The same key gets the same attempt again


class RunnerHeartbeat(BaseModel):
    runner: str
    agent: str
    leaving: bool
    held: list[tuple[str, int]]  # the attempts that the runner is making: a rollout, and the attempt's number


class RunnerHeartbeatReply(BaseModel):
    over: list[tuple[str, int]]  # the held attempts that have ended
    seconds: float  # until the next heartbeat
    known: bool  # whether the agent is registered


class AddSpans(AttemptRef):
    spans: list[Span]


class FinishAttempt(AddSpans):
    status: Literal["succeeded", "failed", "cancelled"]
    result: AgentResult
    error: str | None


class ResourcesRef(BaseModel):
    version: str


RUNNER_HEARTBEAT = Method[RunnerHeartbeat, RunnerHeartbeatReply](COORDINATOR, "runner_beat")
# For each rollout, the number of the new attempt, or None if the queue's message was stale.
CLAIM_ROLLOUTS = Method[ClaimRollouts, list[int | None]](COORDINATOR, "claim_rollouts")
GET_RESOURCES = Method[ResourcesRef, Resources](COORDINATOR, "resources")
COUNT_TURNS = Method[AttemptRef, int](COORDINATOR, "turns")
ADD_SPANS = Method[AddSpans, SpanCounts](COORDINATOR, "add_spans")
FINISH_ATTEMPT = Method[FinishAttempt, SpanCounts](COORDINATOR, "finish")


# The routes under /agentgym/rollouts.


class RolloutsQuery(StrictModel):
    run_id: str | None = None
    status: RolloutState | None = None
    limit: int = Field(default=50, ge=1, le=1000)
    before: int | None = Field(default=None, ge=0, lt=2**63)  # the number of the last rollout of the page before


class _RolloutFields(BaseModel):
    number: int
    id: str
    run_id: str
    agent: str
    task_id: str
    status: RolloutState
    attempt: int  # the newest; 0 before the first
    created_at: datetime
    ended_at: datetime | None


class RolloutSummary(_RolloutFields):
    """A rollout, with the outcome of its newest attempt."""

    runner: str | None
    error: str | None
    turns: int
    reward: Reward | None


class RolloutList(BaseModel):
    rollouts: list[RolloutSummary]
    count: int


class AttemptDetail(BaseModel):
    number: int
    status: AttemptState
    runner: str
    resources: str  # their version
    spans: list[StoredSpan]  # as the agent sent them, each with an id
    refusal: ChatError | None  # of its last call
    result: dict[str, Any] | None  # the fields of an `AgentResult` that the agent set
    error: str | None
    started_at: datetime
    ended_at: datetime | None
    turns: int


class RolloutDetail(_RolloutFields):
    task: Any
    attempts: list[AttemptDetail]


class RolloutCancelled(BaseModel):
    id: str
    status: Literal["cancelled"]
