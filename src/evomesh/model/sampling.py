"""What a sampler is given and fills in. Records of episodes hold these too, so this module loads no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from evomesh.core.completions import SamplingOptions
from evomesh.core.errors import EvomeshError

TEMPLATE_REFUSES = "chat_template_error"  # the code of a request that the chat template can't render


class Diverged(EvomeshError):
    def __str__(self) -> str:
        return f"{self.args[0]} The last good checkpoint is kept. Try a lower learning_rate."


class Constraint(Protocol):
    def mask_after(self, sampled: Sequence[int]) -> bytes:
        """One bit for each token, which is set if the token may come next."""


@dataclass
class Turn:
    """A context and the tokens sampled in it. The next turn's context need not extend this one."""

    context: list[int]
    rng: Random  # the turn's own, so that its tokens don't depend on the rest of the batch
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weights_version: int | None = None  # of the weights that sampled it
    max_new_tokens: int | None = None  # in place of the batch's, and no higher
    masks: list[bytes] = field(default_factory=list)  # under a constraint, what was allowed in each token's place
    options: SamplingOptions | None = None  # of a served request

    # Only while it is sampled.
    ends_in_stop_string: Callable[[list[int]], bool] | None = None
    constraint: Constraint | None = None
    on_token: Callable[[list[int]], None] | None = None  # gets the tokens so far

    @property
    def tokens(self) -> list[int]:
        return self.context + self.sampled

    @property
    def inputs(self) -> list[int]:
        """What the model has to read to score the sampled tokens."""
        return self.context + self.sampled[:-1]

    @property
    def mask_of_each_token(self) -> Sequence[bytes | None]:
        return self.masks or [None] * len(self.sampled)


@dataclass(frozen=True)
class SamplingParams:
    """The sampling parameters of a batch of turns."""

    temperature: float  # 0 is greedy
    max_new_tokens: int
    stop_ids: frozenset[int]

    def limit(self, turn: Turn) -> int:
        return turn.max_new_tokens or self.max_new_tokens

    def finished(self, turn: Turn) -> bool:
        return len(turn.sampled) >= self.limit(turn) or self.stopped(turn)

    def stopped(self, turn: Turn) -> bool:
        """Whether the turn ends in a stop token or a stop string."""
        if not turn.sampled:
            return False
        if turn.sampled[-1] in self.stop_ids:
            return True
        return turn.ends_in_stop_string is not None and turn.ends_in_stop_string(turn.sampled)
