"""What is asked of the model in one turn, what it answered, and how a token is drawn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor

from evomesh.core.errors import EvomeshError


class Diverged(EvomeshError):
    def __str__(self) -> str:
        return f"{self.args[0]} The last good checkpoint is kept. Try a lower learning_rate."


@dataclass
class Turn:
    """A context and the tokens sampled in it. The next turn's context need not extend this one."""

    context: list[int]
    rng: Random  # the turn's own, so that its tokens don't depend on the rest of the batch
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    limit: int | None = None  # in place of the batch's max_new_tokens, and no higher
    halts: Callable[[list[int]], bool] | None = None  # whether the tokens have just spelt a stop string

    @property
    def inputs(self) -> list[int]:
        """What the model has to read to score the sampled tokens."""
        return self.context + self.sampled[:-1]


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    max_new_tokens: int
    stop_ids: frozenset[int]

    def finished(self, turn: Turn) -> bool:
        return len(turn.sampled) >= (turn.limit or self.max_new_tokens) or self.stopped(turn)

    def stopped(self, turn: Turn) -> bool:
        return bool(turn.sampled) and (
            turn.sampled[-1] in self.stop_ids or bool(turn.halts and turn.halts(turn.sampled))
        )

    def draw(self, turns: Sequence[Turn], logits_RV: Tensor, rows: Sequence[int]) -> None:
        """Give each turn its next token, by its row. From the whole vocabulary: top-k would bias the gradient."""
        logprobs_RV = (logits_RV if self.temperature in (0, 1) else logits_RV / self.temperature).log_softmax(-1)
        if self.temperature == 0:
            tokens = logprobs_RV.argmax(-1)[list(rows)].tolist()
        else:
            cumulative_RV = logprobs_RV.exp().cumsum(-1, dtype=torch.float64)
            # Each row looks up all turns' numbers: that costs less than a call for each turn, or a copy of its row.
            shares_U = cumulative_RV.new_tensor([turn.rng.random() for turn in turns])
            drawn_RU = torch.searchsorted(cumulative_RV, shares_U * cumulative_RV[:, -1:], right=True)
            tokens = drawn_RU[list(rows), range(len(turns))].clamp(max=logits_RV.shape[1] - 1).tolist()
        for turn, token, logprob in zip(turns, tokens, logprobs_RV[list(rows), tokens].tolist(), strict=True):
            if math.isnan(logprob):
                raise Diverged("The model's output is not finite.")
            turn.sampled.append(token)
            turn.logprobs.append(logprob)
