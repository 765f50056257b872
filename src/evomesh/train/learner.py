"""The loss and the update: turns with advantages in, changed weights out. It owns the optimiser and the value head."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from evomesh.contracts.events.fields import Metrics
from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.model import hardware, memory
from evomesh.model.policy import Policy
from evomesh.model.ranks import Ranks
from evomesh.model.sampling import Diverged, Turn
from evomesh.model.token_meter import TokenMeter

log = logging.getLogger(__name__)

_MAX_IMPORTANCE_WEIGHT = 2.0
_SUMS_OVER_TRAINED_TOKENS = {"sampler_gap_mean", "importance_clipped_share"}  # which `update` turns into means


@dataclass
class Example:
    turn: Turn
    advantage: float | None  # None for a turn to imitate
    value_target: float | None = None  # what the value head should have said, if it is trained
    weight: float = 1.0  # of a turn to imitate. A negative one makes the turn less likely
    teacher_T: Tensor | None = None  # a teacher's log-probabilities, which give each token its own advantage
    old_T: Tensor | None = None  # log-probabilities before this step's first update
    reference_T: Tensor | None = None  # and under the starting model


class Learner:
    def __init__(
        self,
        policy: Policy,
        config: RunConfig,
        ranks: Ranks,
        check_cancelled: Callable[[], None],
        meter: TokenMeter | None = None,
    ) -> None:
        self.config = config
        self._meter = meter or TokenMeter()
        self._policy = policy
        self._engine = policy.engine
        self._ranks = ranks
        self._check_cancelled = check_cancelled
        width = policy.model.get_output_embeddings().in_features
        # Weights, then a bias.
        self._value_D = nn.Parameter(torch.zeros(width + 1, dtype=torch.float32, device=hardware.device()))
        self._parameters = policy.parameters | {"value_head": self._value_D}
        # Adam moves each weight by about its rate, so the value head's rate moves the value by at most 0.2 a step.
        groups = [{"params": list(policy.parameters.values())}, {"params": [self._value_D], "lr": 0.2 / width}]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0, fused=True)

    @property
    def _sampler_is_exact(self) -> bool:
        return self._policy.sampler is self._engine and hardware.precision() == torch.float32

    def update(self, examples: Sequence[Example], tokens: int, learning_rate: float) -> Metrics:
        """One pass and one step of the optimiser. The loss is a mean over `tokens`, however the batch is cut."""
        self._meter.add((example.turn for example in examples), passes=3 if self.config.kl_coef else 2)
        by_rank = self._ranks.each(lambda: self._gradients(self._ranks.share(examples), tokens, len(examples)))
        self._ranks.sum_gradients(self._parameters.values())
        metrics = {}
        for name in sorted(set().union(*by_rank)):
            values = [rank_metrics[name] for rank_metrics in by_rank]
            metrics[name] = max(values) if name == "sampler_gap" else sum(values)
        for name in metrics.keys() & _SUMS_OVER_TRAINED_TOKENS:
            metrics[name] /= sum(len(example.turn.sampled) for example in examples)
        return self._ranks.on_all(lambda: self._step_optimizer(metrics, learning_rate))

    def _gradients(self, examples: Sequence[Example], tokens: int, turns: int) -> Metrics:
        """Accumulate them chunk by chunk. `tokens` and `turns` are those of all ranks."""
        while True:
            metrics: defaultdict[str, float] = defaultdict(float)
            try:
                for chunk in self._engine.chunks([example.turn for example in examples]):
                    self._check_cancelled()
                    self._loss(examples[chunk], tokens, turns, metrics).backward()
            except (RuntimeError, MemoryError) as error:
                if not (memory.is_out_of_memory(error) and self._engine.shrink()):
                    raise
            else:
                return metrics
            log.warning("Out of memory: doing the update again in smaller chunks.")
            self._optimizer.zero_grad()
            hardware.return_freed_memory()

    def _loss(self, examples: Sequence[Example], tokens: int, turns: int, metrics: Metrics) -> Tensor:
        """One chunk's part of the loss. Its parts of the metrics are added to `metrics`."""
        config = self.config
        if config.kl_coef:
            self._note_reference_logprobs(examples)
        chunk = [example.turn for example in examples]
        scores = self._engine.score(chunk, config.temperature, entropy=bool(config.entropy_coef))
        logprobs_T = scores.logprobs_T
        _note_old_logprobs(examples, logprobs_T.detach())

        if examples[0].advantage is None:
            weights_T = logprobs_T.new_tensor([example.weight for example in examples for _ in example.turn.sampled])
            losses_T = -weights_T * logprobs_T
        else:
            old_T = torch.cat([example.old_T for example in examples if example.old_T is not None])
            advantages_T = _advantages(examples, old_T)
            if examples[0].teacher_T is not None:
                metrics["teacher_kl"] -= advantages_T.sum().item() / tokens
            ratios_T = (logprobs_T - old_T).exp()
            unclipped_T = -advantages_T * ratios_T
            clipped_T = -advantages_T * ratios_T.clamp(1 - config.clip, 1 + config.clip)
            is_clipped_T = clipped_T > unclipped_T
            losses_T = torch.where(is_clipped_T, clipped_T, unclipped_T)
            losses_T = losses_T * _importance_weights(examples, old_T, metrics, is_exact=self._sampler_is_exact)
            losses_T = losses_T - config.entropy_coef * scores.entropies_T
            metrics["clipped_share"] += is_clipped_T.sum().item() / tokens
        if config.kl_coef:
            reference_T = torch.cat([example.reference_T for example in examples if example.reference_T is not None])
            kl_T = _kl(reference_T, logprobs_T)
            losses_T = losses_T + config.kl_coef * kl_T
            metrics["kl"] += kl_T.sum().item() / tokens
        loss = losses_T.sum() / tokens
        metrics["loss"] += loss.item()

        if examples[0].value_target is not None:
            targets_U = logprobs_T.new_tensor([example.value_target for example in examples])
            value_loss = (self._value(scores.states_UD) - targets_U).square().sum() / turns
            metrics["value_loss"] += value_loss.item()
            loss = loss + value_loss
        return loss

    def _note_reference_logprobs(self, examples: Sequence[Example]) -> None:
        if all(example.reference_T is not None for example in examples):
            return
        with self._policy.reference_weights():
            scores = self._engine.score([example.turn for example in examples], self.config.temperature)
        for example, reference_T in zip(examples, _by_example(scores.logprobs_T, examples), strict=True):
            example.reference_T = reference_T

    def _step_optimizer(self, metrics: Metrics, learning_rate: float) -> Metrics:
        metrics["grad_norm"] = nn.utils.clip_grad_norm_(self._policy.parameters.values(), 1.0).item()
        if not math.isfinite(sum(metrics.values())):
            raise Diverged("The loss is not finite.")
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._engine.clear_caches()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return metrics

    @torch.no_grad()
    def values(self, turns: Sequence[Turn]) -> list[float]:
        """The reward that the value head expects from each turn on."""

        def estimate(share: Sequence[Turn]) -> list[float]:
            values: list[float] = []
            for chunk in self._engine.chunks(share):
                values += self._value(self._engine.score(share[chunk], 1.0).states_UD).tolist()
            return values

        self._meter.add(turns)
        return self._ranks.split(turns, estimate)

    def kl_from_reference(self, turns: Sequence[Turn]) -> float:
        """Between the starting model and the one that sampled these turns, for each token."""

        def sums_by_chunk(share: Sequence[Turn]) -> list[float]:
            sums = []
            for chunk in self._engine.chunks(share):
                self._check_cancelled()
                with self._policy.reference_weights():
                    reference_T = self._engine.score(share[chunk], self.config.temperature).logprobs_T
                sampled_T = reference_T.new_tensor([logprob for turn in share[chunk] for logprob in turn.logprobs])
                sums.append(_kl(reference_T, sampled_T).sum().item())
            return sums

        self._meter.add(turns)
        return sum(self._ranks.split(turns, sums_by_chunk)) / sum(len(turn.sampled) for turn in turns)

    def _value(self, states_UD: Tensor) -> Tensor:
        """The head reads the policy's state but sends no gradient into it, so a poor critic can't spoil the actor."""
        features_UD = nn.functional.layer_norm(states_UD.detach().float(), states_UD.shape[-1:])
        return features_UD @ self._value_D[:-1] + self._value_D[-1]

    def save(self, folder: Path) -> None:
        tensors = {
            json.dumps([name, kind]): value
            for name, parameter in self._parameters.items()
            for kind, value in self._optimizer.state.get(parameter, {}).items()
        }
        save_file(tensors | {"value_head": self._value_D.data}, folder / "optimizer.safetensors")

    def load(self, folder: Path) -> None:
        tensors = load_file(folder / "optimizer.safetensors")
        self._value_D.data.copy_(tensors.pop("value_head"))
        for key, value in tensors.items():
            name, kind = json.loads(key)
            if name not in self._parameters:
                raise Invalid(f"The checkpoint is of another model: this one has no {name}.")
            parameter = self._parameters[name]
            self._optimizer.state[parameter][kind] = value.to(parameter.device, copy=True)


def _advantages(examples: Sequence[Example], old_T: Tensor) -> Tensor:
    """In distillation a token's advantage is the negative of its estimate of the reverse KL from the teacher."""
    if examples[0].teacher_T is None:
        return old_T.new_tensor([example.advantage for example in examples for _ in example.turn.sampled])
    return torch.cat([example.teacher_T for example in examples if example.teacher_T is not None]).to(old_T) - old_T


def _kl(reference_T: Tensor, logprobs_T: Tensor) -> Tensor:
    """Schulman's k3, which is unbiased and never negative."""
    gaps_T = reference_T - logprobs_T
    return gaps_T.expm1() - gaps_T


def _by_example(values_T: Tensor, examples: Sequence[Example]) -> Sequence[Tensor]:
    parts: Sequence[Tensor] = values_T.split([len(example.turn.sampled) for example in examples])
    return parts


def _note_old_logprobs(examples: Sequence[Example], logprobs_T: Tensor) -> None:
    """On a step's first pass. They are not the sampler's, whose last bits depend on which turns shared a batch."""
    for example, own_T in zip(examples, _by_example(logprobs_T, examples), strict=True):
        if example.old_T is None:
            example.old_T = own_T


def _importance_weights(examples: Sequence[Example], old_T: Tensor, metrics: Metrics, *, is_exact: bool) -> Tensor:
    """For each token, how much likelier the trainer finds it than the sampler did, truncated.

    A product over a whole reply would be too noisy.
    """
    gaps_T = torch.cat(
        [
            own_T - own_T.new_tensor(example.turn.logprobs) if example.turn.logprobs else torch.zeros_like(own_T)
            for example, own_T in zip(examples, _by_example(old_T, examples), strict=True)
        ]
    )
    metrics["sampler_gap"] = max(metrics["sampler_gap"], gaps_T.abs().max().item())
    metrics["sampler_gap_mean"] += gaps_T.abs().sum().item()
    # With an exact sampler the gap is rounding that depends on timing, and would only make a run irreproducible.
    weights_T = torch.ones_like(gaps_T) if is_exact else gaps_T.exp()
    metrics["importance_clipped_share"] += (weights_T > _MAX_IMPORTANCE_WEIGHT).sum().item()
    return weights_T.clamp(max=_MAX_IMPORTANCE_WEIGHT)
