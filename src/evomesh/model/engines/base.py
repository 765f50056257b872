"""What an engine does: token ids in; token ids and their scores out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from evomesh.model.sampling import Sampling, Turn


@dataclass(frozen=True)
class Scores:
    """For the sampled tokens of some turns, turn after turn."""

    logprobs_T: Tensor
    entropies_T: Tensor  # zeros unless asked for
    states_UD: Tensor  # the last hidden state before each turn's first token


class Engine(Protocol):
    def sample(
        self, turns: Sequence[Turn], sampling: Sampling, pulse: Callable[[], None], *, keep: bool = False
    ) -> None:
        """Fill in each turn's tokens, and `keep` what would speed up their update.

        `pulse` is called between passes, and may raise to give up.
        """

    def rest(self) -> None:
        """Drop what only more sampling would need."""

    def forget(self) -> None:
        """Drop all that sampling has kept. Call it before the weights change."""

    def chunks(self, turns: Sequence[Turn]) -> Iterator[slice]:
        """Cut the turns into runs whose activations fit in memory together."""

    def shrink(self) -> bool:
        """Make chunks smaller from now on, if that is still possible."""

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
