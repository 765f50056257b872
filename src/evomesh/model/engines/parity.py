"""The parity checks: whether the tree engine, and batching, give a model's plain log-probabilities."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from random import Random
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from evomesh.model import hardware
from evomesh.model.engines.attention import TREE_ATTENTION
from evomesh.model.engines.linear import FastLinears
from evomesh.model.engines.plain import PlainEngine
from evomesh.model.engines.tree import TreeEngine
from evomesh.model.memory import Limits
from evomesh.model.sampling import Diverged, SamplingParams, Turn

_TOLERANCE = 1e-3  # in a log-probability
_FAILURES = (Diverged, NotImplementedError, TypeError, ValueError, RuntimeError, LookupError, AttributeError)


def parity_problem(model: Any, linears: FastLinears, limits: Limits) -> str | None:
    """Why the tree engine can't be used, or None if it can. Either way the model is left set up for the tree."""
    try:
        gap = _largest_gap(model, linears, limits)
    except _FAILURES as error:
        detail = str(error).splitlines()[0] if str(error) else ""
        return f"the parity check of the prefix tree failed with {type(error).__name__}: {detail}"
    return None if gap <= _TOLERANCE else "the prefix tree gave different results in the parity check"


@torch.no_grad()
def batch_is_exact(model: Any, limits: Limits, lengths: Sequence[int]) -> bool:
    """Whether contexts of these lengths, sampled together by the plain engine, give what each gives alone."""
    engine = PlainEngine(model, replace(limits, cached_nodes=100), max_padded_length=math.inf)
    turns = [Turn(list(range(first, first + length)), Random(0)) for first, length in enumerate(lengths, start=3)]
    try:
        with _stock_layers(model), _in_fp32(model):
            engine.sample(turns, SamplingParams(1.0, 3, frozenset()), lambda: None)
            alone_T = engine.score(turns, 1.0).logprobs_T
    except _FAILURES:
        return False
    batched_T = alone_T.new_tensor([logprob for turn in turns for logprob in turn.logprobs])
    return (batched_T - alone_T).abs().max().item() <= _TOLERANCE


@torch.no_grad()
def _largest_gap(model: Any, linears: FastLinears, limits: Limits) -> float:
    """Between the engines' log-probabilities, on two sequences that share a prefix."""
    # The first ids are control tokens, after which a trained model can magnify rounding a hundredfold.
    first = model.get_input_embeddings().weight.shape[0] // 4
    a, b, c, d, e, f, g = range(first, first + 7)
    turns = [Turn([a, b, c], Random(), [d, e, f]), Turn([a, b, g, f], Random(), [e, c])]
    with _in_fp32(model):
        plain_T = PlainEngine(model, limits).score(turns, 1.0).logprobs_T
    model.set_attn_implementation(TREE_ATTENTION)
    if hardware.precision() == torch.float32:
        linears.pack()
        return _gap_of_tree(TreeEngine(model, linears, limits), turns, plain_T)

    # In bf16, rounding alone can move a trained model's log-probabilities by more than 1, as a fault would.
    # Packed weights can't be widened, so with them the tree only has to give finite results.
    with _in_fp32(model):
        gap = _gap_of_tree(TreeEngine(model, linears, limits), turns, plain_T)
    linears.pack()
    return gap if math.isfinite(_gap_of_tree(TreeEngine(model, linears, limits), turns, plain_T)) else math.inf


def _gap_of_tree(tree: TreeEngine, turns: list[Turn], plain_T: Tensor) -> float:
    """Score the turns. Then sample in their contexts, and score the samples."""
    sampled = [Turn(turn.context, Random(0)) for turn in turns]
    tree.sample(sampled, SamplingParams(1.0, 2, frozenset()), lambda: None, keep=True)
    reported_T = plain_T.new_tensor([logprob for turn in sampled for logprob in turn.logprobs])
    all_T = tree.score(turns + sampled, 1.0).logprobs_T
    tree_T, sampled_T = all_T.split([len(plain_T), len(reported_T)])
    with torch.enable_grad():  # as in an update, which reads the activation cache
        reused_T = tree.score(sampled, 1.0).logprobs_T
    gaps_T = torch.cat([tree_T - plain_T, reported_T - sampled_T, reused_T - sampled_T])
    return gaps_T.abs().max().item()


@contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """Each layer's weights are widened only while it runs: all at once might not fit."""
    if hardware.precision() == torch.float32:
        yield
        return
    undo_stacks: list[ExitStack] = []  # one for each module that is running

    def widen(module: nn.Module, _: object) -> None:
        undo = ExitStack()
        undo_stacks.append(undo)
        undo.enter_context(torch.autocast(model.device.type, enabled=False))
        for weight in _weights_read_by(module, model):
            if not weight.is_floating_point() or hasattr(weight, "quant_state"):
                continue  # bitsandbytes' packed weights
            undo.callback(setattr, weight, "data", weight.data)
            with torch.inference_mode(False):
                weight.data = weight.data.float()

    def restore(*_: object) -> None:
        undo_stacks.pop().close()

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def _weights_read_by(module: Any, model: Any) -> list[Tensor]:
    """Some modules read a child's weights, or cast to their type, without calling it."""
    if module is model:
        return list(model.get_output_embeddings().parameters())
    if isinstance(module, LoraLayer | GradientCheckpointingLayer) or list(module.parameters(recurse=False)):
        return list(module.parameters())
    return []


@contextmanager
def _stock_layers(model: nn.Module) -> Iterator[None]:
    """Without the engine's own forward passes, whose weights can't be widened."""
    replaced = {module: vars(module).pop("forward") for module in model.modules() if "forward" in vars(module)}
    try:
        yield
    finally:
        for module, forward in replaced.items():
            vars(module)["forward"] = forward
