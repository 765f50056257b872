"""Improving an agent from its traffic: the settings, and requests about recorded calls and their feedback."""

from datetime import datetime
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from evomesh.contracts.events.feedback import check_episode
from evomesh.contracts.events.fields import Label
from evomesh.contracts.events.topics import COORDINATOR
from evomesh.contracts.method import Method
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message
from evomesh.core.names import EnvironmentName, ModelName
from evomesh.core.run_config import RunConfig
from evomesh.core.validation import StrictModel, validate

EPISODE_HEADER = "X-Evomesh-Episode"
COMMAND_LINE = "command line"
OPERATOR_SOURCES = ("dashboard", COMMAND_LINE)  # of feedback, which are trusted
# The settings that the operator may choose for the runs on feedback.
FEEDBACK_TRAINING = ("epochs", "batch_size", "learning_rate", "eval_tasks", "device", "memory_budget_gb")


class Improvement(StrictModel):
    """How an agent's calls are recorded, and how it learns from their feedback."""

    record_share: float = Field(default=1.0, gt=0, le=1, description="The share of episodes whose text is stored.")
    keep_days: float = Field(default=30.0, gt=0, le=36_500, description="How long a call and its feedback are kept.")
    trusted_sources: list[Label] = Field(
        default=[],
        max_length=100,
        description="Sources whose feedback counts in full, however much it is. `judge` names the judge.",
    )
    retrain: bool = Field(default=True, description="Retrain on the feedback. Otherwise it is only recorded.")
    min_feedback: int = Field(
        default=600, ge=10, le=10**6, description="The fewest newly rated episodes that start a retraining."
    )
    canary_share: float = Field(
        default=0.2, ge=0.01, le=0.5, description="The share of episodes that a canary gets at first."
    )
    canary_growth: float = Field(
        default=2.5, ge=1, le=50, description="Once a canary is ahead, its share grows by this factor, to at most half."
    )
    canary_episodes: int = Field(
        default=3000, ge=10, le=50_000, description="A canary ends after so many rated episodes, of both models."
    )
    canary_days: float = Field(
        default=14.0, gt=0, le=3650, description="A canary ends after so many days, or after keep_days."
    )
    if_undecided: Literal["withdraw", "promote"] = Field(
        default="withdraw", description="What happens to a canary that ends without proof either way."
    )
    approval: bool = Field(default=False, description="A promotion waits for `champions --approve`.")
    judge: ModelName | None = Field(default=None, description="A model that rates calls which nobody has rated.")
    rubric: str | None = Field(default=None, max_length=20_000, description="What the judge is to look for.")
    judge_share: float = Field(default=0.1, gt=0, le=1, description="The share of those calls that the judge rates.")
    judge_after: float = Field(default=600.0, ge=0, le=10**7, description="The seconds that people have to be first.")
    judge_budget: int = Field(default=1_000_000, ge=1, le=10**12, description="The judge's tokens in 24 hours.")
    training: dict[str, Any] = Field(default={}, description=f"For its runs: {', '.join(FEEDBACK_TRAINING)}.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.judge) != bool((self.rubric or "").strip()):
            raise ValueError("judge and rubric: give both, or neither")
        for name in self.training:
            if name not in FEEDBACK_TRAINING:
                raise ValueError(f"training.{name}: only {', '.join(FEEDBACK_TRAINING)} can be set")
        try:
            validate(RunConfig, self.training | {"algorithm": "feedback"}, "training")
        except Invalid as error:
            raise ValueError(str(error)) from error
        return self


class LiveScore(BaseModel):
    """The mean rating of some episodes, from 0 to 1, with its 95% interval."""

    episodes: int = 0
    score: float | None = None
    low: float | None = None
    high: float | None = None


class ImprovementStatus(BaseModel):
    """What the controller last made of an agent's feedback."""

    reason: str
    explanation: str
    new_episodes: int = Field(description="Rated since the last completed retraining began.")
    needed_episodes: int
    score_has_fallen: bool


class CanaryInfo(BaseModel):
    run_id: str
    awaits_approval: bool = False
    share: float = Field(description="Of the episodes that begin now.")
    grown_from: float | None = Field(default=None, description="Its first share, once that has grown.")
    max_episodes: int
    days: float
    expected_rating: float = Field(description="The champion's live score when the canary began, from 0.2 to 0.8.")
    challenger: LiveScore = LiveScore()
    champion: LiveScore = Field(default=LiveScore(), description="On the other episodes of the same time.")
    evidence_better: float = Field(default=0, description="It is promoted at 1.")
    evidence_worse: float = Field(default=0, description="It is withdrawn at 1.")

    @property
    def first_share(self) -> float:
        return self.grown_from or self.share


class VersionInfo(BaseModel):
    """The traffic of one model."""

    run_id: str
    calls: int = Field(description="That it has answered, with those whose records are deleted.")
    failed_calls: int = Field(description="That the champion answered in its place, while it was a canary.")
    last_call_at: datetime
    rating: LiveScore


class LiveQuery(StrictModel):
    environment: EnvironmentName
    champion: str
    canary: str | None
    trusted_sources: list[str]
    mark: int  # feedback with a higher number is new
    window: int  # the episodes of `recent`


class Tally(NamedTuple):
    """Episodes of a canary's test that have one rating."""

    to_challenger: bool
    share: float | None  # the canary's when they began. None for its first
    rating: float
    episodes: int


class LiveState(BaseModel):
    """An agent's feedback, as far as it counts."""

    versions: list[VersionInfo]
    mark: int  # the number of the newest feedback
    recorded: int  # rated episodes that have their text
    new: int  # of those
    is_testable: bool  # enough is held out, of both kinds
    capped: str | None  # a sentence about the source that does not count in full
    recent: LiveScore  # the champion's
    earlier: LiveScore
    challenger: LiveScore  # in the canary
    champion: LiveScore
    canary_ratings: list[Tally]


class GivenFeedback(BaseModel):
    source: str
    is_judge: bool
    value: float | None
    correction: Message | None
    comment: str | None
    reported_at: datetime


class RecordedCall(BaseModel):
    number: int = Field(description="Pass it as `before` to get the next page.")
    id: str
    episode_id: str
    run_id: str
    created_at: datetime
    trajectory: dict[str, Any] | None = Field(description="Null for a call outside `record_share`.")
    feedback: list[GivenFeedback] = Field(description="On the call, and on its episode.")


class CallList(BaseModel):
    calls: list[RecordedCall]
    count: int


class CallsQuery(StrictModel):
    environment: EnvironmentName
    limit: int = Field(default=50, ge=1, le=500)
    before: int | None = Field(default=None, ge=0, lt=2**63)


class Traffic(BaseModel):
    environment: str
    versions: list[VersionInfo] = Field(description="The model that was called last comes first.")
    feedback: int = Field(description="All that is stored for its calls, whether it counts or not.")
    capped: str | None = Field(description="Says which source does not count in full.")
    worst: list[RecordedCall] = Field(description="Badly rated calls that have no correction yet, the worst first.")


class StoredFeedback(BaseModel):
    outcome: Literal["stored", "unchanged", "outdated"]
    is_matched: bool = Field(description="Whether its call is stored. If not, it waits a day for that.")


class ForgetRequest(StrictModel):
    user: Label | None = Field(default=None, description="Their calls, and the feedback whose source they are.")
    episode_id: Label | None = Field(default=None, description="The `episode_id` of a reply, or the id that you gave.")
    environment: EnvironmentName | None = Field(default=None, description="Needed with an episode id of your own.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.user) == bool(self.episode_id):
            raise ValueError("give user or episode_id, and not both")
        if self.user and self.environment:
            raise ValueError("environment: a user's records are deleted in all environments")
        check_episode(self.environment, self.episode_id)
        return self


class Forgotten(BaseModel):
    calls: int
    feedback: int
    trained_runs: list[str] = Field(description="The runs that learnt from the records, and their descendants.")
    cancelled_runs: list[str] = Field(description="Those of them that were still open.")


class FeedbackSet(BaseModel):
    """The rated calls that a run learns from. The file is deleted when the run ends."""

    key: str
    mark: int
    fresh: int  # examples that the run's ancestors have not learnt
    earlier: int
    held_out: int
    mean_bytes: int  # of an example's messages


GET_LIVE_STATE = Method[LiveQuery, LiveState](COORDINATOR, "live")
