"""Finding out whether a tree computes a model exactly, by trying it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from random import Random
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from evomesh.model import hardware
from evomesh.model.engines.attention import TREE_ATTENTION
from evomesh.model.engines.linear import Linears
from evomesh.model.engines.plain import PlainEngine
from evomesh.model.engines.tree import TreeEngine
from evomesh.model.memory import Limits
from evomesh.model.sampling import Diverged, Sampling, Turn


def obstacle_in_trial(model: Any, linears: Linears, limits: Limits) -> str | None:
    """Leaves the model set up for the tree."""
    try:
        # In bf16, rounding alone can move a trained model's log-probabilities by more than 1, as a fault would.
        with _in_fp32(model):
            gap = _largest_gap(model, linears, limits)
    except (Diverged, NotImplementedError, TypeError, ValueError, RuntimeError, LookupError, AttributeError) as error:
        return f"a trial of the tree failed with {type(error).__name__}: {error.args[0] if error.args else ''}"
    return None if gap <= 1e-3 else "a tree gave other results in a trial"


@torch.no_grad()
def _largest_gap(model: Any, linears: Linears, limits: Limits) -> float:
    """Score two sequences that fork both ways, then sample and score again."""
    turns = [Turn([3, 4, 5], Random(), [6, 7, 8]), Turn([3, 4, 9, 8], Random(), [7, 5])]
    plain_T = PlainEngine(model, limits).score(turns, 1.0).logprobs_T
    for layer in linears.layers:
        layer.pack()
        hardware.return_freed_memory()  # or both copies of all weights would be resident
    tree, sampled = TreeEngine(model, linears, limits), [Turn(turn.context, Random(0)) for turn in turns]
    model.set_attn_implementation(TREE_ATTENTION)
    tree.sample(sampled, Sampling(1.0, 2, frozenset()), lambda: None, keep=True)
    tree_T, sampled_T = tree.score(turns + sampled, 1.0).logprobs_T.split([len(plain_T), 4])
    with torch.enable_grad():
        reused_T = tree.score(sampled, 1.0).logprobs_T
    reported_T = tree_T.new_tensor([logprob for turn in sampled for logprob in turn.logprobs])
    return torch.cat([tree_T - plain_T, reported_T - sampled_T, reused_T - sampled_T]).abs().max().item()


@contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """Each layer's weights are widened only while it runs: all at once might not fit."""
    running: list[ExitStack] = []

    def enter(module: nn.Module, _: object) -> None:
        running.append(undo := ExitStack())
        undo.enter_context(torch.autocast(model.device.type, enabled=False))
        if isinstance(module, LoraLayer) or list(module.parameters(recurse=False)):
            for weight in module.parameters():
                undo.callback(setattr, weight, "data", weight.data)
                with torch.inference_mode(False):
                    weight.data = weight.data.float()

    with ExitStack() as hooks:
        for module in model.modules() if hardware.precision() != torch.float32 else ():
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(lambda *_: running.pop().close(), always_call=True))
        yield
