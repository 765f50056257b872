"""The record of an episode, whether an environment or a user's agent drove it. It is stored as a `Trajectory`."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any
from uuid import UUID

from evomesh.core.clock import now
from evomesh.core.completions import ChatRequest, Completion
from evomesh.core.messages import Message, Tool
from evomesh.core.tasks import CONSTRAINTS, SUCCESS, Cause, Ending, Split, Task
from evomesh.core.text import storable
from evomesh.data.trajectories.trajectory import Branch, Trajectory, replies_in
from evomesh.model.sampling import Turn


@dataclass
class EpisodeRecord:
    environment: str
    task: Task
    sample: int = 0  # its number among the episodes of its task
    seed: str = ""

    tools: list[Tool] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)  # of an environment's requests to the model
    messages: list[Message] = field(default_factory=list)
    prompt_length: int = 0  # the messages that it opened with
    branches: list[Branch] = field(default_factory=list)
    answer: str | None = None  # of a user's agent
    metadata: dict[str, Any] = field(default_factory=dict)

    turns: list[Turn] = field(default_factory=list)  # the sampled tokens, which an outside model does not give
    prompts: list[tuple[list[Message], list[Tool]]] = field(default_factory=list)  # what each turn answered
    constraints: list[dict[str, Any]] = field(default_factory=list)  # see CONSTRAINTS
    replies: int = 0
    prompt_tokens: int = 0  # of all its calls, as the model reports them
    completion_tokens: int = 0
    cut_off: int = 0  # replies that reached max_new_tokens
    unclosed: int = 0  # replies that the model ended itself, with their reasoning still open
    unfinished: bool = False  # the reply to judge was cut off, or its reasoning never closed

    turn_rewards: list[float] = field(default_factory=list)
    reward_parts: dict[str, float] = field(default_factory=dict)  # summed over the turns, unweighted
    has_rewards: bool = True  # False where only a judge can say how good it is
    success: bool = False
    states_success: bool = False  # the environment says itself what a success is
    ending: Ending = "horizon"
    error: str | None = None
    cause: Cause | None = None  # of the error
    started_at: datetime = field(default_factory=now)
    elapsed: float = 0.0
    reply_seconds: list[float] = field(default_factory=list)  # in a batch, this includes waiting for the others

    @property
    def is_lost(self) -> bool:
        """It ended in an error that is not known to be the model's doing, so it has no result."""
        return self.cause in ("outage", "unclear")

    @property
    def is_worth_imitating(self) -> bool:
        """Where rewards are graded and nothing says what a success is, even a solution may get less than 1."""
        if not self.has_rewards:
            return self.ending == "done" and not self.unfinished
        if self.success or self.states_success:
            return self.success
        return self.ending == "done" and self.reward_parts.get(SUCCESS, sum(self.turn_rewards)) > 0

    @property
    def reward(self) -> float | None:
        return None if self.is_lost else sum(self.turn_rewards)

    @property
    def final_output(self) -> str | None:
        if self.answer is not None:
            return self.answer
        replies = self.reply_indices()
        return self.messages[replies[-1]]["content"] if replies else None

    def reply_indices(self) -> list[int]:
        return replies_in(self.messages, self.prompt_length)

    def add_completion(self, request: ChatRequest, completion: Completion) -> None:
        self.add_constraints(request)
        if completion.tokens:
            self.turns.append(completion.tokens)
            self.prompts.append((request.messages, request.tools))
        self.replies += 1
        self.prompt_tokens += completion.prompt_tokens
        self.completion_tokens += completion.completion_tokens
        if completion.cut_off:
            self.cut_off += 1
        elif completion.unclosed:
            self.unclosed += 1

    def add_constraints(self, request: ChatRequest) -> None:
        """Note what a request that was answered has forced on its reply."""
        constraint = {}
        if request.forced_tools:
            constraint["tool_choice"] = request.parameters["tool_choice"]
        elif request.reply_schema is not None:
            constraint["response_format"] = request.parameters["response_format"]
        if constraint and constraint not in self.constraints:
            self.constraints.append(constraint)

    def fail(self, ending: Ending, error: str, cause: Cause) -> None:
        """An error before the first reply is never the model's."""
        self.ending = ending
        self.error = error
        self.cause = cause if self.reply_indices() else "outage"
        self.success = False

    def set_success(self, stated: bool | None) -> None:
        """Unless the environment states it, a success is a `task_success` of 1 or more."""
        if stated is None:
            self.success = self.reward_parts.get(SUCCESS, 0) >= 1 - 1e-9
        else:
            self.success = bool(stated)
            self.states_success = True

    def unplayed(self) -> "EpisodeRecord":
        """An empty record for playing the same episode again."""
        return EpisodeRecord(self.environment, self.task, self.sample, self.seed)

    def without_tokens(self) -> "EpisodeRecord":
        return replace(self, turns=[], prompts=[])

    @staticmethod
    def from_trajectory(environment: str, task: Task, stored: Trajectory) -> "EpisodeRecord":
        """Of an episode that ended without an error. It has no tokens."""
        return EpisodeRecord(
            environment,
            task,
            tools=stored.tools,
            messages=stored.messages,
            prompt_length=stored.prompt_length,
            branches=stored.branches,
            answer=stored.final_output,
            metadata=stored.metadata,
            replies=len(stored.reply_indices()),
            turn_rewards=stored.turn_rewards,
            reward_parts=stored.reward_parts,
            success=bool(stored.success),
            ending=stored.ending or "done",
            started_at=stored.started_at or now(),
            elapsed=stored.elapsed or 0.0,
        )

    def to_trajectory(self, id: UUID, run_id: str, split: Split, step: int, *, has_success: bool) -> Trajectory:
        metadata = dict(self.metadata)
        if self.constraints:
            metadata[CONSTRAINTS] = storable(self.constraints)
        return Trajectory(
            id=id,
            run_id=run_id,
            environment=self.environment,
            split=split,
            step=step,
            task_id=self.task.id,
            task=storable(self.task.data),
            sample=self.sample,
            tools=storable(self.tools),
            messages=storable(self.messages),
            prompt_length=self.prompt_length,
            branches=self.branches,
            final_output=self.final_output,
            reward=self.reward,
            turn_rewards=self.turn_rewards,
            reward_parts=self.reward_parts,
            success=self.success if has_success and not self.is_lost else None,
            ending=self.ending,
            error=storable(self.error),
            sampled_ids=[turn.sampled for turn in self.turns],
            logprobs=[turn.logprobs for turn in self.turns],
            started_at=self.started_at,
            elapsed=self.elapsed,
            metadata=metadata,
        )
