"""From logits to a token's distribution: a constraint's masks, a served request's own options, and the softmax.

A tensor's name ends in its axes: R rows, T tokens, V vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from evomesh.core.completions import SamplingOptions
from evomesh.model.kernels import library

_FORBIDDEN = -1e9  # finite, so that an entropy has no 0 times infinity
_MIN_TEMPERATURE = 0.01  # unless it is 0, which is greedy


@dataclass(frozen=True)
class Softmax:
    """The distributions of some rows of logits, before the division by their totals. It has no gradient."""

    logits_RV: Tensor
    weights_RV: Tensor  # exp(logit - largest)
    largest_R: Tensor
    totals_R: Tensor

    @classmethod
    def of(cls, logits_RV: Tensor, weights_dtype: torch.dtype = torch.float32) -> Self:
        kernels = library.load(weights_dtype) if logits_RV.is_cpu and logits_RV.dtype == torch.float32 else None
        if kernels is None:
            largest_R = logits_RV.amax(-1)
            weights_RV = (logits_RV - largest_R[:, None]).exp_()
            return cls(logits_RV, weights_RV.to(weights_dtype), largest_R, weights_RV.sum(-1))
        weights_RV = logits_RV.new_empty(logits_RV.shape, dtype=weights_dtype)
        largest_R, totals_R = logits_RV.new_empty(2, len(logits_RV))
        kernels.call("exponentiate", weights_RV, largest_R, totals_R, logits_RV.contiguous())
        return cls(logits_RV, weights_RV, largest_R, totals_R)

    def logprobs(self, rows_T: Tensor, tokens_T: Tensor) -> Tensor:
        # Relative to the likeliest token. Subtracting a log-sum-exp would round at the size of the logits.
        return (self.logits_RV[rows_T, tokens_T] - self.largest_R[rows_T]) - self.totals_R[rows_T].log()


def masked(logits_RV: Tensor, masks: Sequence[bytes | None]) -> Tensor:
    """Each row's mask has one bit for each token, which is set if the token is allowed. None allows all."""
    if not any(masks):
        return logits_RV
    forbidden_RV = np.zeros(logits_RV.shape, dtype=np.bool_)
    for row, mask in enumerate(masks):
        if mask:
            bits_V = np.unpackbits(np.frombuffer(mask, dtype=np.uint8), count=logits_RV.shape[1], bitorder="little")
            forbidden_RV[row] = bits_V == 0
    return logits_RV.masked_fill(torch.from_numpy(forbidden_RV).to(logits_RV.device), _FORBIDDEN)


def apply_options(logits_V: Tensor, options: SamplingOptions, sampled: list[int]) -> None:
    """In place, so that a draw at temperature 1 follows the options."""
    if options.logit_bias:
        logits_V[list(options.logit_bias)] += logits_V.new_tensor(list(options.logit_bias.values()))
    if sampled and (options.presence_penalty or options.frequency_penalty):
        counts_V = torch.bincount(torch.tensor(sampled, device=logits_V.device), minlength=len(logits_V))
        logits_V -= options.frequency_penalty * counts_V + options.presence_penalty * (counts_V > 0)
    if options.temperature == 0:
        best = logits_V.argmax()
        value = logits_V[best].item()  # NaN stays, and is reported
        logits_V.fill_(-torch.inf)
        logits_V[best] = value
        return
    if options.temperature != 1:
        logits_V /= max(options.temperature, _MIN_TEMPERATURE)
    if 0 < options.top_k < len(logits_V):
        logits_V.masked_fill_(logits_V < logits_V.topk(options.top_k).values[-1], -torch.inf)
    if options.top_p < 1:
        _keep_nucleus(logits_V, options.top_p)


def _keep_nucleus(logits_V: Tensor, top_p: float) -> None:
    """Keep the fewest of the likeliest tokens whose probabilities add up to `top_p`."""
    probabilities_V = logits_V.softmax(-1)
    # All rarer tokens together can't fill the rest, and sorting them would take longer than the forward pass.
    candidates = probabilities_V[probabilities_V >= (1 - top_p) / (2 * len(logits_V))].sort(descending=True).values
    is_needed = candidates.cumsum(0) - candidates < top_p
    count = max(1, int(is_needed.sum()))
    if len(candidates):  # there are none if the logits are NaN
        logits_V.masked_fill_(probabilities_V < candidates[count - 1], -torch.inf)
