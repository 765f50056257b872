"""Multi-turn GRPO: play a group of episodes for each task, and move toward the ones that did better."""

import json
import math
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from random import Random
from statistics import fmean, pstdev

import safetensors.torch
import torch

from evomesh.environments.base import Environment, Split
from evomesh.errors import EvomeshError, Invalid
from evomesh.recipe import Recipe
from evomesh.training.advantages import group_advantages
from evomesh.training.policy import Policy
from evomesh.training.rollout import Rollout, play
from evomesh.training.sampling import Sampling, Turn

_CHECKPOINT_FORMAT = 1
_WARM_UP_STEPS = 3


class Trainer:
    """All randomness derives from the seed and the step, so weights and optimiser are the whole state."""

    def __init__(
        self, policy: Policy, environment: Environment, recipe: Recipe, pulse: Callable[[], None] = lambda: None
    ) -> None:
        self.policy, self._environment, self._recipe, self._pulse = policy, environment, recipe, pulse
        self.max_new_tokens = recipe.max_new_tokens or environment.max_new_tokens
        self._optimizer = torch.optim.AdamW(policy.parameters.values(), betas=(0.9, 0.99), weight_decay=0, fused=True)

    def step(self, number: int) -> tuple[list[Rollout], dict[str, float]]:
        """Take the step with this number, counted from 1. Returns its episodes and metrics."""
        recipe, started = self._recipe, time.monotonic()
        rollouts = self._play("train", f"{recipe.seed}/{number}", recipe.batch_size, recipe.group_size)

        weighted: list[tuple[Turn, float]] = []
        for _, members in groupby(rollouts, key=lambda rollout: rollout.task.id):
            group = list(members)
            for rollout, advantage in zip(group, group_advantages([rollout.reward for rollout in group]), strict=True):
                if rollout.reward is not None and (advantage or recipe.kl_coef):
                    weighted += [(turn, advantage) for turn in rollout.turns]

        learning_rate = recipe.learning_rate * min(1.0, number / _WARM_UP_STEPS)
        tokens = sum(len(turn.sampled) for rollout in rollouts for turn in rollout.turns)
        metrics = summarize(rollouts) | {"learning_rate": learning_rate, "sampled_tokens": tokens}
        if weighted:
            metrics |= self._update(weighted, tokens, learning_rate)
        return rollouts, metrics | {"seconds": time.monotonic() - started}

    def _update(self, weighted: list[tuple[Turn, float]], tokens: int, learning_rate: float) -> dict[str, float]:
        recipe, engine = self._recipe, self.policy.engine
        loss = kl = gap = 0.0
        for chunk in engine.chunks([turn for turn, _ in weighted]):
            self._pulse()
            turns = [weighted[index][0] for index in chunk]
            if recipe.kl_coef:
                with self.policy.as_it_started():
                    reference_T = engine.logprobs(turns, recipe.temperature)
            logprobs_T = engine.logprobs(turns, recipe.temperature)
            sampler_T = logprobs_T.new_tensor([logprob for turn in turns for logprob in turn.logprobs])
            advantages_T = logprobs_T.new_tensor([weighted[i][1] for i in chunk for _ in weighted[i][0].sampled])

            # One pass over fresh samples: the ratio is 1 up to rounding, so there is nothing to clip.
            losses_T = -advantages_T * (logprobs_T - sampler_T).exp()
            if recipe.kl_coef:
                kl_T = (reference_T - logprobs_T).expm1() - (reference_T - logprobs_T)
                losses_T = losses_T + recipe.kl_coef * kl_T
                kl += kl_T.sum().item() / tokens
            share = losses_T.sum() / tokens
            share.backward()
            loss += share.item()
            gap = max(gap, (logprobs_T - sampler_T).abs().max().item())

        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters.values(), 1.0).item()
        if not math.isfinite(loss + norm):
            raise EvomeshError("The loss or its gradient is not finite. Try a lower learning_rate.")
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {"loss": loss, "grad_norm": norm, "sampler_gap": gap} | ({"kl": kl} if recipe.kl_coef else {})

    def evaluate(self) -> list[Rollout]:
        """Play the test tasks greedily. They are the same for every run, so scores can be compared."""
        return self._play("test", "test", self._recipe.eval_tasks, 1)

    def _play(self, split: Split, seed: str, tasks: int, samples: int) -> list[Rollout]:
        rollouts = [
            Rollout(task, sample, f"{seed}/{task.id}/{sample}")
            for task in self._environment.tasks(split, tasks, Random(seed))
            for sample in range(samples)
        ]
        temperature = self._recipe.temperature if split == "train" else 0.0
        sampling = Sampling(temperature, self.max_new_tokens, self.policy.stop_ids)
        play(self.policy, self._environment, rollouts, sampling, self._recipe.horizon, self._pulse)
        if all(rollout.error for rollout in rollouts):
            raise EvomeshError(f"Every episode failed, the first with {rollouts[0].error}")
        if not any(rollout.turns for rollout in rollouts):
            raise Invalid(
                f"The prompts and max_new_tokens ({self.max_new_tokens}) don't fit in the model's context of "
                f"{self.policy.context_limit} tokens. Lower max_new_tokens, or name another base_model."
            )
        return rollouts

    def checkpoint(self) -> dict[str, bytes]:
        moments = {
            f"{name}/{kind}": value
            for name, parameter in self.policy.parameters.items()
            for kind, value in self._optimizer.state.get(parameter, {}).items()
        }
        return self.policy.save() | {
            "optimizer.safetensors": safetensors.torch.save(moments),
            "checkpoint.json": json.dumps({"format": _CHECKPOINT_FORMAT}).encode(),
        }

    def restore(self, files: dict[str, bytes]) -> None:
        found = json.loads(files["checkpoint.json"])["format"]
        if found > _CHECKPOINT_FORMAT:
            raise Invalid(f"The checkpoint has format {found}, from a newer evomesh. Upgrade this worker.")
        self.policy.load(files)
        for key, value in safetensors.torch.load(files["optimizer.safetensors"]).items():
            name, kind = key.rsplit("/", 1)
            parameter = self.policy.parameters[name]
            self._optimizer.state[parameter][kind] = value.to(parameter.device, copy=True)


def summarize(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The metrics of a batch in which at least one episode was scored."""
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    return {
        "mean_reward": fmean(rewards),
        "std_reward": pstdev(rewards),
        "success_rate": sum(rollout.success for rollout in rollouts) / len(rewards),
        "invalid_action_rate": sum(rollout.ending == "invalid_action" for rollout in rollouts) / len(rewards),
        "episodes": len(rollouts),
        "episode_errors": len(rollouts) - len(rewards),
    }
