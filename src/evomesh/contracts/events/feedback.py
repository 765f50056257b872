"""The payloads of feedback and canaries. Within v1, fields may be added, never changed."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from evomesh.contracts.events.fields import Label, Payload, Report
from evomesh.core.clock import Time
from evomesh.core.hashing import digest
from evomesh.core.messages import Message, text_message, tool_call_message
from evomesh.core.names import CallId, EnvironmentName
from evomesh.core.validation import StrictModel

ChallengerState = Literal["refused", "canary", "awaiting_approval", "promoted", "withdrawn"]

_EPISODE_ID = re.compile("ep_[0-9a-f]{32}")
_Text = Annotated[str, StringConstraints(max_length=200_000)]


def episode_id_of(environment: str | None, given: str) -> str:
    """The id that replies carry. It stays as it is, unless it is another environment's."""
    prefix = f"ep_{digest(environment)[:8]}"
    if _EPISODE_ID.fullmatch(given) and (environment is None or given.startswith(prefix)):
        return given
    return prefix + digest(environment, given)[:24]


def check_episode(environment: str | None, episode_id: str | None) -> None:
    if episode_id is not None and not (environment or _EPISODE_ID.fullmatch(episode_id)):
        raise ValueError("environment: required with an episode id of your own")


class CorrectedCall(StrictModel):
    """The tool call that the model should have made."""

    name: Annotated[str, StringConstraints(min_length=1, max_length=500)]
    arguments: dict[str, Any]


class FeedbackReported(Payload):
    """How good a champion's reply or episode was. A later one from the same source replaces it."""

    subject = "agentgym.feedback.reported.v1"

    call_id: CallId | None = Field(default=None, description="The `id` of a reply.")
    episode_id: Label | None = Field(
        default=None, description="In place of call_id: the `episode_id` of a reply, or the id that you gave it."
    )
    environment: EnvironmentName | None = Field(default=None, description="Needed with an episode id of your own.")
    thumb: Literal["up", "down"] | None = Field(default=None, description="Whether it was good.")
    score: float | None = Field(default=None, ge=0, le=1, description="In place of a thumb: from 0 (bad) to 1 (good).")
    correction: _Text | CorrectedCall | None = Field(default=None, description="What the reply should have been.")
    comment: _Text | None = Field(default=None, description="It is shown, and is not trained on.")
    source: Label | None = Field(default=None, description="Who gives the feedback. By default the call's `user`.")
    timestamp: Time | None = Field(default=None, description="When it was given. By default when it arrives.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.call_id is None) == (self.episode_id is None):
            raise ValueError("give call_id or episode_id, and not both")
        check_episode(self.environment, self.episode_id)
        if all(value is None for value in (self.thumb, self.score, self.correction, self.comment)):
            raise ValueError("give a thumb, a score, a correction or a comment")
        if self.thumb and self.score is not None:
            raise ValueError("give a thumb or a score, and not both")
        if self.correction is not None and not self.call_id:
            raise ValueError("correction: it replaces one reply, so it needs call_id")
        if isinstance(self.correction, str) and not self.correction.strip():
            raise ValueError("correction: it is blank, and would teach the model to say nothing")
        return self

    @property
    def target(self) -> str:
        """The id of what is rated."""
        return self.call_id or episode_id_of(self.environment, self.episode_id or "")

    @property
    def value(self) -> float | None:
        return float(self.thumb == "up") if self.thumb else self.score

    @property
    def corrected_reply(self) -> Message | None:
        if isinstance(self.correction, CorrectedCall):
            return tool_call_message([self.correction.model_dump()])
        return text_message("assistant", self.correction.strip()) if self.correction else None


class ChallengerChanged(Report):
    """A challenger of an agent that improves from feedback has taken a step: through the gate, and then as a canary."""

    subject = "agentgym.challenger.changed.v1"

    environment: str
    base_model: str | None
    training_run_id: str
    status: ChallengerState
    reason: str = Field(description="The reason of the controller's decision.")
    explanation: str
    timestamp: Time | None = None
