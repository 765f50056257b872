"""What is asked of the model in one turn, what it answered, and how a token is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor


@dataclass
class Turn:
    """A context and the tokens sampled in it. The next turn's context need not extend this one."""

    context: list[int]
    rng: Random  # the turn's own, so that its tokens don't depend on the rest of the batch
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Sampling:
    temperature: float  # 0 is greedy
    max_new_tokens: int
    stop_ids: frozenset[int]

    def finished(self, turn: Turn) -> bool:
        return len(turn.sampled) >= self.max_new_tokens or self.stopped(turn)

    def stopped(self, turn: Turn) -> bool:
        return bool(turn.sampled) and turn.sampled[-1] in self.stop_ids

    def draw(self, turns: Sequence[Turn], logits_RV: Tensor) -> None:
        """Give each turn its next token, from the whole vocabulary: top-k or top-p would bias the gradient."""
        logprobs_RV = (logits_RV / (self.temperature or 1.0)).log_softmax(-1)
        if self.temperature == 0:
            tokens_R1 = logprobs_RV.argmax(-1, keepdim=True)
        else:
            cumulative_RV = logprobs_RV.exp().cumsum(-1, dtype=torch.float64)
            points_R1 = cumulative_RV.new_tensor([[turn.rng.random()] for turn in turns]) * cumulative_RV[:, -1:]
            tokens_R1 = torch.searchsorted(cumulative_RV, points_R1, right=True).clamp(max=logits_RV.shape[1] - 1)
        logprobs = logprobs_RV.gather(1, tokens_R1).flatten().tolist()
        for turn, token, logprob in zip(turns, tokens_R1.flatten().tolist(), logprobs, strict=True):
            turn.sampled.append(token)
            turn.logprobs.append(logprob)
