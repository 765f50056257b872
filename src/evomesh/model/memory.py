"""How much memory a run takes, and how large its pieces may be to stay within its budget."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch

from evomesh.core.run_config import RunConfig
from evomesh.model import hardware

_SHARE_OF_A_GPU = 0.9  # of its free memory
_FEWEST_GPU_TOKENS = 2048  # in a backward pass. With fewer, larger chunks that are recomputed are faster.


@dataclass(frozen=True)
class Limits:
    cached_nodes: int  # tokens whose keys and values the sampler keeps
    prefill_nodes: int  # tokens in one pass of the sampler
    chunk_nodes: int  # tokens in one backward pass
    logit_rows: int  # positions whose logits exist at one time
    recompute: bool = False  # always use activation checkpointing, not only for a sequence longer than a chunk


def weights_dtype(recipe: RunConfig) -> torch.dtype:
    """Weights that are trained stay in fp32, or small updates would round away."""
    return torch.float32 if recipe.tune == "all" else hardware.precision()


def least_budget(parameters: int, recipe: RunConfig) -> int:
    if recipe.memory_budget_gb:
        return int(recipe.memory_budget_gb * 1e9)
    share = 0.2 if hardware.device().type == "cuda" else 0.5  # a GPU short of memory recomputes activations
    return max(1_800_000_000, int(share * parameters * hardware.precision().itemsize))


def budget(model: Any, recipe: RunConfig) -> int:
    """For a model that has just been loaded."""
    parameters = model.num_parameters()
    least = least_budget(parameters, recipe)
    # On a CPU free memory has no say, or a resumed run could cut its batches otherwise, and round otherwise.
    if recipe.memory_budget_gb or hardware.device().type == "cpu":
        return least
    still_to_come = needed(parameters, recipe) - least - parameters * weights_dtype(recipe).itemsize
    return max(least, int(_SHARE_OF_A_GPU * (hardware.free_memory() - still_to_come)))


def needed(parameters: int, recipe: RunConfig) -> int:
    # With all weights: those, their gradients, Adam's two moments, and the reference for the KL penalty.
    copies = 4 + bool(recipe.kl_coef) if recipe.tune == "all" else 1.1
    if hardware.device().type == "cpu" and recipe.tune == "all" and recipe.validate_every:
        copies += 1  # the best weights so far
    copies += recipe.merge and hardware.device().type == "cpu"  # merging loads the base again
    return int(copies * parameters * weights_dtype(recipe).itemsize) + least_budget(parameters, recipe)


def limits(model: Any, recipe: RunConfig) -> Limits:
    config, size = model.config.get_text_config(), hardware.precision().itemsize
    layers, width = config.num_hidden_layers, config.hidden_size
    heads = getattr(config, "num_attention_heads", 1)
    keys = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width // heads
    )
    # What the backward pass keeps of one layer, in bytes a token.
    layer = (8 * width + 4 * (getattr(config, "intermediate_size", None) or 4 * width)) * size
    total = budget(model, recipe)
    on_gpu = hardware.device().type == "cuda"
    for_a_chunk = 0.45 * total  # any more, and each chunk would reach the ceiling below
    recompute = on_gpu and for_a_chunk / (layers * layer) < _FEWEST_GPU_TOKENS
    token = layers * width * size + 3 * layer if recompute else layers * layer

    # Sampling holds the cache, a pass and, on a CPU, a memo of half a chunk. An update holds a chunk and logits.
    for_the_cache = (0.5 if on_gpu else 0.33) * total
    return Limits(
        cached_nodes=max(1, int(for_the_cache / (layers * 2 * keys * size))),
        prefill_nodes=max(16, min(4096 if on_gpu else 512, int(total / 8 / layer))),
        chunk_nodes=max(1, int(for_a_chunk / token)),
        logit_rows=max(1, int(total / 8 / (4 * 4 * config.vocab_size))),
        recompute=recompute,
    )


def hold_to_budget(model: Any, recipe: RunConfig) -> None:
    """Freed memory is kept for reuse, but in pieces that often don't fit. Give it back before it breaks the budget."""
    process, trained = psutil.Process(), sum(p.nbytes for p in model.parameters() if p.requires_grad)
    hardware.return_freed_memory()
    # Gradients and Adam's two moments are still to come, and a layer needs some room between two checks.
    ceiling = process.memory_info().rss + 3 * trained + 0.875 * budget(model, recipe) - 8e7

    def check(*_: object) -> None:
        if process.memory_info().rss > ceiling:
            hardware.return_freed_memory()

    for name, module in model.named_modules() if model.device.type == "cpu" else ():
        if module is model.get_output_embeddings() or name.endswith(("attn", "mlp")):
            module.register_forward_pre_hook(check)


def ran_out(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
