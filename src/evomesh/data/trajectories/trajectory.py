"""A trajectory: the stored record of one episode, whether an environment or an agent played it."""

from typing import Annotated, Any, Protocol
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, computed_field

from evomesh.core.clock import Time
from evomesh.core.hashing import digest
from evomesh.core.messages import SYSTEM_ROLES, Message, Tool, text_of
from evomesh.core.run_metrics import TIE
from evomesh.core.tasks import IMITATED, JUDGE, TEACHER, Ending, Split

PREFERENCE_PAIR = "preference_pair"  # in the metadata of the two trajectories that an imported pair gives

_Count = Annotated[int, Field(ge=0, lt=2**31)]


class Branch(BaseModel):
    """A further conversation of one episode, which does not continue an earlier one."""

    tools: list[Tool] = []
    messages: list[Message]
    prompt_length: _Count
    turns: list[_Count]  # which of the episode's turns its replies are


def replies_in(messages: list[Message], prompt_length: int) -> list[int]:
    """The indices of the messages that the model wrote."""
    return [index for index in range(prompt_length, len(messages)) if messages[index]["role"] == "assistant"]


class Trajectory(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    id: UUID
    run_id: str | None = None
    environment: str | None = None
    split: Split = "train"
    step: _Count | None = None  # of training; 0 for a test before training, and the last for a test after it
    task_id: str
    task: dict[str, Any] = {}
    sample: _Count | None = None
    tools: list[Tool] = []
    messages: list[Message] = []
    prompt_length: _Count = 0  # the messages that were given, worked examples included
    branches: list[Branch] = []
    final_output: str | None = None
    reward: float | None = None  # None after an outage, which is no failure of the model
    turn_rewards: list[float] = []
    reward_parts: dict[str, float] = {}  # summed over the turns, before weighting
    success: bool | None = None
    ending: Ending | None = None
    error: str | None = None
    sampled_ids: list[list[_Count]] = []  # one list for each turn
    logprobs: list[list[float]] = []
    started_at: Time | None = None
    elapsed: float | None = None
    metadata: dict[str, Any] = {}  # whatever else its source said

    @computed_field  # type: ignore[prop-decorator]
    @property
    def system_prompt(self) -> str | None:
        first = self.messages[0] if self.messages else {}
        return text_of(first.get("content")) if first.get("role") in SYSTEM_ROLES else None

    @property
    def is_good(self) -> bool | None:
        """Where nothing says what a success is, any positive reward will do. None if it has neither."""
        if self.success is not None or self.reward is None:
            return self.success
        if TEACHER in self.metadata and IMITATED in self.metadata:
            return bool(self.metadata[IMITATED])
        if self.reward_parts.get(JUDGE) == self.reward and JUDGE in self.metadata:  # its rank in a group
            return self.reward > TIE
        return self.reward > 0

    def reply_indices(self) -> list[int]:
        return replies_in(self.messages, self.prompt_length)

    def prompt_digest(self) -> str:
        """Equal for episodes with the same tools and prompt."""
        return digest(self.tools, self.messages[: self.prompt_length] or self.task_id)


class Conversation(Protocol):
    tools: list[Tool]
    messages: list[Message]
    prompt_length: int


class _Branched(Conversation, Protocol):
    branches: list[Branch]


def conversations_of(episode: _Branched) -> list[Conversation]:
    return [episode, *episode.branches]
