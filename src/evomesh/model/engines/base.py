"""The base of the local engines: samplers that share the policy's weights, and also compute its gradients."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from evomesh.model.memory import Limits
from evomesh.model.sampler import Sampler
from evomesh.model.sampling import Turn


@dataclass(frozen=True)
class Scores:
    """For the sampled tokens of some turns, turn after turn."""

    logprobs_T: Tensor
    entropies_T: Tensor  # zeros unless asked for
    states_UD: Tensor  # the last hidden state before each turn's first token


class Engine(Sampler):
    """A `Sampler`, with what the learner needs on top. It also goes on with turns that are partly sampled."""

    name: str  # as the run's status shows it
    resumes_from_cache = True  # whether sampling that was interrupted goes on without reading its contexts again

    def __init__(self, model: Any, limits: Limits) -> None:
        self._model = model
        self.limits = limits
        self.weights_version = 0

    @torch.no_grad()
    def logprobs(self, turns: Sequence[Turn], check_cancelled: Callable[[], None]) -> list[Tensor]:
        logprobs: list[Tensor] = []
        for chunk in self.chunks(turns):
            check_cancelled()
            lengths = [len(turn.sampled) for turn in turns[chunk]]
            logprobs += self.score(turns[chunk], 1.0).logprobs_T.split(lengths)
        return logprobs

    def load_weights(self, version: int) -> None:
        """The learner updates the same tensors that sample, so there is nothing to copy."""
        self.clear_caches()
        self.weights_version = version

    def release_memory(self) -> None:
        """An engine need not keep anything between calls."""

    def clear_caches(self) -> None:
        """Drop all that sampling has kept. Call it before the weights change."""

    def fork(self) -> Self:
        """Another engine on the same model, with caches of its own."""
        other = copy(self)
        other.clear_caches()
        return other

    def uncached(self, tokens: Sequence[int]) -> int:
        """How many of a context's tokens could be read ahead, into the cache."""
        return 0

    @abstractmethod
    def batch_size(self, turns: Sequence[Turn]) -> int:
        """How many of the first turns fit in memory together. At least one."""

    @abstractmethod
    def chunks(self, turns: Sequence[Turn]) -> Iterator[slice]:
        """Cut the turns into micro-batches whose activations fit in memory."""

    @abstractmethod
    def shrink(self) -> bool:
        """Make chunks smaller from now on. Returns whether that was still possible."""

    @abstractmethod
    def score(self, turns: Sequence[Turn], temperature: float, *, entropy: bool = False) -> Scores:
        """Score one chunk, differentiably."""


def entropies(logprobs_RV: Tensor) -> Tensor:
    return -(logprobs_RV.exp() * logprobs_RV).sum(-1)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Activation checkpointing. transformers' own needs training mode, which would turn dropout on."""
    layers = blocks_of(model)
    for layer in layers:
        vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
