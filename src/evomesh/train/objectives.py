"""The losses of the offline algorithms: imitation, DPO, KTO and that for feedback.

All but the first depend on whole replies, which need not fit in one chunk. So the replies are first scored without
gradients. The loss's slope in each reply's log-probability then weighs that reply in an ordinary update.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import exp, inf, log

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from evomesh.contracts.events.fields import Metrics
from evomesh.data.trajectories.offline import OfflineExample
from evomesh.model.sampling import Turn
from evomesh.train.context import RunContext
from evomesh.train.imitation import reply_tokens
from evomesh.train.learner import Example

Demonstration = OfflineExample[list[Turn]]

# Of a bad reply. Near certainty its odds magnify rounding, and near 0 its gradient is not worth a backward pass.
_MAX_PROBABILITY = 0.99
_MIN_WEIGHT = 0.01
LOWEST_GOOD_RATING = 0.5


@dataclass(frozen=True, kw_only=True)
class WrongChoice(Demonstration):
    """A bad reply of an agent that chooses among known replies. `bad` is empty if it was none of them."""

    next_choice: Turn  # the model's best other known reply. Like `bad`, it is masked to the known replies


@dataclass(frozen=True)
class WeightedBatch:
    """Its gradient is that of the examples' weighted log-probabilities, over `divisor`."""

    examples: list[Example]
    divisor: int
    metrics: Metrics = field(default_factory=dict)
    loss_offset: float = 0.0  # from those weighted log-probabilities to the objective's own loss


Objective = Callable[[Sequence[Demonstration], RunContext], WeightedBatch]


def imitation(batch: Sequence[Demonstration], context: RunContext) -> WeightedBatch:
    turns = [turn for demonstration in batch for turn in demonstration.good or ()]
    return WeightedBatch([Example(turn, advantage=None) for turn in turns], reply_tokens(turns))


def dpo(batch: Sequence[Demonstration], context: RunContext) -> WeightedBatch:
    """Rafailov et al., 2023, equation 7."""
    episodes = [side for pair in batch for side in pair.sides]
    ratios_E = _log_ratios(episodes, context)
    margins_P = context.config.beta * (ratios_E[::2] - ratios_E[1::2])
    loss = -logsigmoid(margins_P).mean()
    return _weighted(episodes, ratios_E, loss, {"reward_margin": margins_P.mean().item()})


def kto(batch: Sequence[Demonstration], context: RunContext) -> WeightedBatch:
    """Ethayarajh et al., 2024. The rarer kind of rating weighs more, so that both kinds weigh the same in all."""
    episodes = [side for rated in batch for side in rated.sides]
    ratios_E = _log_ratios(episodes, context)
    kl = _kl_estimate(episodes, context)
    good_weight, bad_weight = context.rating_weights
    signs_E = ratios_E.new_tensor([1 if rated.good else -1 for rated in batch])
    weights_E = ratios_E.new_tensor([good_weight if rated.good else bad_weight for rated in batch])
    loss = (weights_E * (1 - torch.sigmoid(context.config.beta * signs_E * (ratios_E - kl)))).mean()
    return _weighted(episodes, ratios_E, loss, {"kl": kl})


def rated_likelihood(batch: Sequence[Demonstration], context: RunContext) -> WeightedBatch:
    """The cross-entropy of each rating r with the reply's probability p: -r log p - (1 - r) log (1 - p).

    It is the likelihood of the ratings given the replies, so it needs no correction for the model that logged them.

    A wrong choice adds log q - log p of its next choice, where q is p under the masks. That moves probability from
    unknown replies to known ones. Imitating the next choice would also prefer it to the rest, and it is mostly wrong.
    """
    by_turn = iter(context.logprob_sums([turn for rated in batch for turn in rated.bad or ()]))
    examples = []
    offset = 0.0
    for rated in batch:
        weight = rated.rating
        if rated.bad:
            logprob = sum(islice(by_turn, len(rated.bad)))
            probability = min(exp(logprob), _MAX_PROBABILITY)
            weight -= (1 - rated.rating) * probability / (1 - probability)
            if rated.rating < LOWEST_GOOD_RATING:  # a long reply is always less likely than its rating
                weight = min(weight, 0)
            weight = weight if abs(weight) >= _MIN_WEIGHT else 0
            offset += (weight - rated.rating) * logprob - (1 - rated.rating) * log(1 - probability)
        if weight:
            examples += [Example(turn, advantage=None, weight=weight) for turn in rated.sides[0]]
    choices = [rated.next_choice for rated in batch if isinstance(rated, WrongChoice)]
    for choice in choices:
        examples += [Example(replace(choice, masks=[]), advantage=None), Example(choice, advantage=None, weight=-1)]
    tokens = reply_tokens([turn for rated in batch for turn in rated.sides[0]] + choices)
    return WeightedBatch(examples, tokens, loss_offset=offset / tokens)


def _kl_estimate(episodes: Sequence[list[Turn]], context: RunContext) -> float:
    """From each prompt with the reply of the episode before it. It gets no gradient."""
    others = [episodes[-1], *episodes[:-1]]
    turns = [Turn(own[0].context, own[0].rng, other[0].sampled) for own, other in zip(episodes, others, strict=True)]
    fitting = [[turn] for turn in turns if len(turn.inputs) <= (context.policy.context_limit or inf)]
    if len(episodes) < 2 or not fitting:
        return 0.0
    return max(0.0, _log_ratios(fitting, context).mean().item())


def _log_ratios(episodes: Sequence[list[Turn]], context: RunContext) -> Tensor:
    return torch.tensor(context.log_ratios(episodes), dtype=torch.float64, requires_grad=True)


def _weighted(episodes: Sequence[list[Turn]], ratios_E: Tensor, loss: Tensor, metrics: Metrics) -> WeightedBatch:
    (slopes_E,) = torch.autograd.grad(loss, ratios_E)
    examples = [
        Example(turn, advantage=None, weight=-slope)
        for turns, slope in zip(episodes, slopes_E.tolist(), strict=True)
        for turn in turns
    ]
    return WeightedBatch(examples, 1, metrics | {"loss": loss.item()})
