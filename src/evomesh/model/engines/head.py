"""The output layer: from last hidden states to logits, and to the log-probabilities of given tokens.

A tensor's name ends in its axes: R rows of states, T tokens, V vocabulary, D width.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from evomesh.model import hardware
from evomesh.model.engines.base import entropies
from evomesh.model.engines.frozen import FrozenWeights, packed
from evomesh.model.logits import Softmax, masked

_Masks = Sequence[bytes | None]  # for each row, the tokens that a constraint allowed there


class OutputHead:
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self._layer = model.get_output_embeddings()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._frozen: FrozenWeights | None = None

    def pack(self) -> None:
        """From now on a frozen layer is computed by hand."""
        weight_VD = self._layer.weight
        if type(self._layer) is not nn.Linear or weight_VD.requires_grad:
            return
        weights = (weight_VD.data, self._layer.bias)
        self._frozen = packed(*weights, keep_original=True) or FrozenWeights(*weights)  # the embedding may share them

    def logits(self, states_RD: Tensor) -> Tensor:
        """In fp32, as the model's own forward pass scales and caps them."""
        if self._frozen:
            apply: Callable[..., Tensor] = _FrozenFunction.apply
            logits_RV = apply(self._frozen, states_RD.to(self._frozen.dtype))
        else:
            with hardware.mixed_precision():
                logits_RV = self._layer(states_RD).float()
        if self._scale != 1:
            logits_RV = logits_RV * self._scale
        if self._softcap:
            logits_RV = (logits_RV / self._softcap).tanh() * self._softcap
        return logits_RV

    def score(
        self,
        states_RD: Tensor,
        masks: _Masks,
        rows_T: Tensor,
        tokens_T: Tensor,
        temperature: float,
        entropy: bool,
        max_rows: int,
    ) -> tuple[Tensor, Tensor]:
        """Each token's log-probability at its row, and the entropy there (or zeros). Logits exist for `max_rows`."""
        is_fused = self._frozen and not (entropy or self._softcap)
        scores_2T = torch.zeros(2, len(rows_T), dtype=torch.float32, device=states_RD.device)
        for start in range(0, len(states_RD), max_rows):
            end = start + max_rows
            places = ((start <= rows_T) & (rows_T < end)).nonzero().flatten()
            arguments = (states_RD[start:end], masks[start:end], rows_T[places] - start, tokens_T[places], temperature)
            if is_fused:
                slice_2T = self._score_fused(*arguments)
            elif end >= len(states_RD):
                slice_2T = self._score_plainly(*arguments, entropy)
            else:  # logits are large, so all but the last slice's are computed again in the backward pass
                slice_2T = checkpoint(self._score_plainly, *arguments, entropy, use_reentrant=False)
            scores_2T = scores_2T.index_copy(1, places, slice_2T)
        return scores_2T[0], scores_2T[1]

    def _score_plainly(
        self, states_RD: Tensor, masks: _Masks, rows_T: Tensor, tokens_T: Tensor, temperature: float, entropy: bool
    ) -> Tensor:
        logits_RV = masked(self.logits(states_RD), masks)
        logprobs_RV = (logits_RV if temperature == 1 else logits_RV / temperature).log_softmax(-1)
        # index_select adds up its gradients in a fixed order; indexing with two tensors does not.
        logprobs_T = logprobs_RV.flatten().index_select(0, rows_T * logprobs_RV.shape[1] + tokens_T)
        entropies_T = entropies(logprobs_RV).index_select(0, rows_T) if entropy else torch.zeros_like(logprobs_T)
        return torch.stack([logprobs_T, entropies_T])

    def _score_fused(
        self, states_RD: Tensor, masks: _Masks, rows_T: Tensor, tokens_T: Tensor, temperature: float
    ) -> Tensor:
        """Log-probabilities whose gradients are computed at once, so that no logits are kept or computed again."""
        assert self._frozen
        with torch.no_grad():
            logits_RV = masked(self.logits(states_RD), masks)
            if temperature != 1:
                logits_RV /= temperature
            softmax = Softmax.of(logits_RV, self._frozen.dtype)
            logprobs_T = softmax.logprobs(rows_T, tokens_T)
        if states_RD.requires_grad:
            slopes_TD = self._slopes(softmax, rows_T, tokens_T) * (self._scale / temperature)
            linear_T = (states_RD.float().index_select(0, rows_T) * slopes_TD).sum(-1)
            logprobs_T = logprobs_T + (linear_T - linear_T.detach())  # adds zero, with the gradient `slopes_TD`
        return torch.stack([logprobs_T, torch.zeros_like(logprobs_T)])

    def _slopes(self, softmax: Softmax, rows_T: Tensor, tokens_T: Tensor) -> Tensor:
        """For each token, its row of the weights, less the mean of all rows under the probabilities."""
        assert self._frozen
        # One token of each row is taken apart in fp32. If it is almost certain, its slope is a small difference.
        rows_R = torch.arange(len(softmax.totals_R), device=rows_T.device)
        pivots_R = torch.zeros_like(rows_R).scatter_reduce_(0, rows_T, tokens_T, "amax")
        pivot_probabilities_R1 = softmax.logprobs(rows_R, pivots_R).exp()[:, None]
        others_RV = softmax.weights_RV.scatter_(1, pivots_R[:, None], 0)

        weight_VD: Tensor = self._layer.weight
        others_RD = self._frozen.backward(others_RV) / softmax.totals_R[:, None]
        means_RD = pivot_probabilities_R1 * weight_VD[pivots_R].float() + others_RD
        return weight_VD[tokens_T].float() - means_RD[rows_T]


class _FrozenFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: FrozenWeights, inputs_RD: Tensor) -> Tensor:
        ctx.weights = weights
        return weights.forward_in_fp32(inputs_RD)

    @staticmethod
    def backward(ctx: Any, grad_outputs_RV: Tensor) -> tuple[None, Tensor]:
        return None, ctx.weights.backward(grad_outputs_RV.to(ctx.weights.dtype))
