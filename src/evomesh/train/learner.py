"""The update: turns with their advantages in, changed weights out. It owns the optimiser and PPO's value head."""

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

from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.model import hardware, memory
from evomesh.model.policy import Policy
from evomesh.model.sampling import Diverged, Turn
from evomesh.train.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass
class Example:
    turn: Turn
    advantage: float | None  # None for a turn to imitate
    target: float = 0.0  # what the value head should have said
    old_T: Tensor | None = None  # log-probabilities before this step's first update
    reference_T: Tensor | None = None  # and under the starting model


def _kl(reference_T: Tensor, logprobs_T: Tensor) -> Tensor:
    """Schulman's k3, which is unbiased and never negative."""
    gaps_T = reference_T - logprobs_T
    return gaps_T.expm1() - gaps_T


class Learner:
    def __init__(self, policy: Policy, recipe: RunConfig, ranks: Ranks, pulse: Callable[[], None]) -> None:
        self._policy, self._recipe, self._ranks, self._pulse = policy, recipe, ranks, pulse
        width = policy.model.get_output_embeddings().in_features
        self._value_D = nn.Parameter(torch.zeros(width + 1, device=hardware.device()))  # weights, then a bias
        self._parameters = policy.parameters | {"value_head": self._value_D}
        # Adam moves each weight by about its rate, so this one moves the value by at most 0.2 a step.
        groups = [{"params": list(policy.parameters.values())}, {"params": [self._value_D], "lr": 0.2 / width}]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0, fused=True)

    @torch.no_grad()
    def values(self, turns: Sequence[Turn]) -> list[float]:
        """The reward that the value head expects from each turn on."""

        def estimate(turns: Sequence[Turn]) -> list[float]:
            engine = self._policy.engine
            states = (engine.score(turns[chunk], 1.0).states_UD for chunk in engine.chunks(turns))
            return [value for states_UD in states for value in self._value(states_UD).tolist()]

        return self._ranks.split(turns, estimate)

    def divergence(self, turns: Sequence[Turn]) -> float:
        """From the starting model to the one that sampled these turns, for each token."""

        def estimate(turns: Sequence[Turn]) -> list[float]:
            engine, sums = self._policy.engine, []
            for chunk in engine.chunks(turns):
                self._pulse()
                with self._policy.as_it_started():
                    reference_T = engine.score(turns[chunk], self._recipe.temperature).logprobs_T
                sampled_T = reference_T.new_tensor([logprob for turn in turns[chunk] for logprob in turn.logprobs])
                sums.append(_kl(reference_T, sampled_T).sum().item())
            return sums

        return sum(self._ranks.split(turns, estimate)) / sum(len(turn.sampled) for turn in turns)

    def update(self, examples: Sequence[Example], tokens: int, learning_rate: float) -> dict[str, float]:
        """One pass and one step of the optimiser. The loss is a mean over `tokens`, however the batch is cut."""
        shares = self._ranks.each(lambda: self._gradients(self._ranks.share(examples), tokens, len(examples)))
        self._ranks.add_gradients(self._parameters.values())
        metrics = {name: sum(share[name] for share in shares) for name in sorted(set().union(*shares))}
        if "sampler_gap" in metrics:
            metrics["sampler_gap"] = max(share["sampler_gap"] for share in shares)
        return self._ranks.each(lambda: self._apply(metrics, learning_rate))[0]

    def _apply(self, metrics: dict[str, float], learning_rate: float) -> dict[str, float]:
        metrics["grad_norm"] = nn.utils.clip_grad_norm_(self._policy.parameters.values(), 1.0).item()
        if not math.isfinite(sum(metrics.values())):
            raise Diverged("The loss is not finite.")
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._policy.engine.forget()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return metrics

    def _gradients(self, examples: Sequence[Example], tokens: int, turns: int) -> dict[str, float]:
        engine = self._policy.engine
        while True:
            metrics = defaultdict[str, float](float)
            try:
                for chunk in engine.chunks([example.turn for example in examples]):
                    self._pulse()
                    self._backward(examples[chunk], tokens, turns, metrics)
            except (RuntimeError, MemoryError) as error:
                if not (memory.ran_out(error) and engine.shrink()):
                    raise
            else:
                return metrics
            log.warning("Out of memory: doing the update again in smaller chunks.")
            self._optimizer.zero_grad()
            hardware.return_freed_memory()

    def _backward(self, examples: Sequence[Example], tokens: int, all_turns: int, metrics: dict[str, float]) -> None:
        recipe, engine = self._recipe, self._policy.engine
        turns = [example.turn for example in examples]
        lengths = [len(turn.sampled) for turn in turns]
        if recipe.kl_coef and any(example.reference_T is None for example in examples):
            with self._policy.as_it_started():
                parts = engine.score(turns, recipe.temperature).logprobs_T.split(lengths)
            for example, part in zip(examples, parts, strict=True):
                example.reference_T = part

        scores = engine.score(turns, recipe.temperature, entropy=bool(recipe.entropy_coef))
        logprobs_T = scores.logprobs_T
        for example, part in zip(examples, logprobs_T.detach().split(lengths), strict=True):
            if example.old_T is None:
                # Not the sampler's numbers, whose last bits may depend on which turns happened to share a batch.
                example.old_T = part
                if example.turn.logprobs:
                    gap = (part - part.new_tensor(example.turn.logprobs)).abs().max().item()
                    metrics["sampler_gap"] = max(metrics["sampler_gap"], gap)

        imitating = examples[0].advantage is None
        if imitating:
            losses_T = -logprobs_T
        else:
            advantages_T = logprobs_T.new_tensor([one.advantage for one in examples for _ in one.turn.sampled])
            ratios_T = (logprobs_T - torch.cat([one.old_T for one in examples if one.old_T is not None])).exp()
            free_T, clipped_T = (
                -advantages_T * ratios_T,
                -advantages_T * ratios_T.clamp(1 - recipe.clip, 1 + recipe.clip),
            )
            losses_T = torch.where(clipped_T > free_T, clipped_T, free_T) - recipe.entropy_coef * scores.entropies_T
            metrics["clipped_share"] += (clipped_T > free_T).sum().item() / tokens
        if recipe.kl_coef:
            kl_T = _kl(torch.cat([one.reference_T for one in examples if one.reference_T is not None]), logprobs_T)
            losses_T = losses_T + recipe.kl_coef * kl_T
            metrics["kl"] += kl_T.sum().item() / tokens
        loss = losses_T.sum() / tokens
        metrics["loss"] += loss.item()
        if recipe.algorithm == "ppo" and not imitating:
            errors_U = self._value(scores.states_UD) - logprobs_T.new_tensor([example.target for example in examples])
            value_loss = errors_U.square().sum() / all_turns
            metrics["value_loss"] += value_loss.item()
            loss = loss + value_loss
        loss.backward()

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
