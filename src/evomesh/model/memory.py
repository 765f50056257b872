"""How much memory a run takes, and how large its caches and chunks may be to stay within its budget.

The budget is the working memory beside the weights and the optimiser. All sizes are in bytes.
"""

import time
from dataclasses import dataclass

import psutil
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from evomesh.core.run_config import RunConfig
from evomesh.model import adapters, hardware, quantization

_MIN_BUDGET = 1_800_000_000
_GPU_SHARE = 0.9  # of its free memory
_SCALE_BITS = 0.13  # for each quantised weight, with double quantisation
_MIN_GPU_CHUNK_TOKENS = 2048  # below this, larger chunks with activation checkpointing are faster
_SECONDS_BETWEEN_CHECKS = 0.01  # of the memory in use. In decoding, one for each layer would take 5% of the time.


@dataclass(frozen=True)
class Limits:
    cached_nodes: int  # tokens whose keys and values the sampler keeps
    prefill_nodes: int  # tokens in one pass of the sampler
    chunk_nodes: int  # tokens in one backward pass
    logit_rows: int  # positions whose logits exist at one time
    recompute: bool = False  # always use activation checkpointing, not only for a sequence longer than a chunk


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    linear: int  # of those, the ones in linear layers other than the output layer
    output: int = 0  # the ones in the output layer
    experts: int = 0  # and the ones in stacks of experts, which bitsandbytes does not quantise
    linear_bits: int | None = None  # if the linear layers are quantised


def weights_dtype(config: RunConfig) -> torch.dtype:
    """Weights that are trained stay in fp32, or small updates would round away."""
    return torch.float32 if config.tune == "all" else hardware.precision()


def size_of(model: PreTrainedModel, config: RunConfig) -> ModelSize:
    """Of a model that is loaded, or of its skeleton."""
    head = model.get_output_embeddings()
    linear = 0
    for module in model.modules():
        if isinstance(module, nn.Linear) and module is not head:
            linear += module.in_features * module.out_features  # a quantised weight has another shape
        elif isinstance(module, Conv1D):
            linear += module.weight.numel()
    return ModelSize(
        parameters=model.num_parameters(),
        linear=linear,
        output=sum(weight.numel() for weight in head.parameters()) if head else 0,
        experts=sum(stack.numel() for stack in adapters.stacked_experts(model).values()),
        linear_bits=quantization.linear_bits(model.config, config),
    )


def required_bytes(size: ModelSize, config: RunConfig) -> int:
    """The least memory with which a model of this size trains."""
    if config.tune == "all":
        copies = 4.0  # the weights, their gradients and Adam's two moments
        if config.needs_reference:
            copies += 1  # the reference model
        if config.validate_every and not hardware.on_gpu():
            copies += 1  # the best weights so far
    else:
        copies = 1.1
    total = int(copies * _weights_bytes(size, config)) + _min_budget(size.parameters, config)
    if config.merges_adapter and not hardware.on_gpu():
        total += merging_bytes(size)
    if config.lora_experts and not hardware.on_gpu():
        total += size.experts * hardware.precision().itemsize  # peft keeps the adapted experts for the backward pass
    return total


def merging_bytes(size: ModelSize) -> int:
    """Merging loads the base model again, in fp32 and into main memory."""
    return size.parameters * torch.float32.itemsize


def _weights_bytes(size: ModelSize, config: RunConfig) -> int:
    dtype = weights_dtype(config)
    linear_itemsize = (size.linear_bits + _SCALE_BITS) / 8 if size.linear_bits else dtype.itemsize
    others = size.parameters - size.linear
    total = int(size.linear * linear_itemsize) + others * dtype.itemsize
    if config.tune != "all" and not hardware.on_gpu():
        total += 2 * size.output  # a packed copy in 16 bits, beside the original that the embedding may share
    return total


def budget(model: PreTrainedModel, config: RunConfig) -> int:
    """The budget for a model that has just been loaded."""
    size = size_of(model, config)
    minimum = _min_budget(size.parameters, config)
    # On a CPU free memory is ignored, or a resumed run could split its batches differently, and round differently.
    if config.memory_budget_gb or not hardware.on_gpu():
        return minimum
    still_to_allocate = required_bytes(size, config) - minimum - _weights_bytes(size, config)
    return max(minimum, int(_GPU_SHARE * (hardware.free_memory() - still_to_allocate)))


def _min_budget(parameters: int, config: RunConfig) -> int:
    if config.memory_budget_gb:
        return int(config.memory_budget_gb * 1e9)
    share = 0.2 if hardware.on_gpu() else 0.5  # a GPU that is short of memory recomputes activations
    return max(_MIN_BUDGET, int(share * parameters * hardware.precision().itemsize))


def limits(model: PreTrainedModel, config: RunConfig) -> Limits:
    """Divide the budget.

    Sampling holds the key-value cache, one pass and, on a CPU, an activation cache of half a chunk.
    An update holds a chunk and logits.
    """
    shape = model.config.get_text_config()
    layers = shape.num_hidden_layers
    width = shape.hidden_size
    layer_shapes = list(shape.per_layer_config)
    mlp_width = max(map(_mlp_width, layer_shapes))

    # What one token takes.
    itemsize = hardware.precision().itemsize
    layer_bytes = (8 * width + 4 * mlp_width) * itemsize  # the activations that one layer keeps for the backward pass
    kinds = getattr(shape, "layer_types", None) or [None] * layers
    key_value_bytes = 2 * sum(map(_key_width, layer_shapes, kinds)) * itemsize
    logit_bytes = 4 * 4 * shape.vocab_size

    on_gpu = hardware.on_gpu()
    total = budget(model, config)
    cache_budget = (0.5 if on_gpu else 0.33) * total
    chunk_budget = 0.45 * total  # with more, every chunk would reach the ceiling of `hold_to_budget`
    if not on_gpu and not config.memory_budget_gb:
        chunk_budget *= 0.55 if itemsize == 2 else 1  # a CPU gains little from larger chunks, so bf16 saves memory
    is_short_of_memory = chunk_budget / (layers * layer_bytes) < _MIN_GPU_CHUNK_TOKENS
    # Without checkpointing, peft would keep a second copy of all adapted experts.
    recompute = on_gpu and (is_short_of_memory or config.lora_experts)
    activation_bytes = layers * width * itemsize + 3 * layer_bytes if recompute else layers * layer_bytes
    max_prefill_nodes = 4096 if on_gpu else 512
    max_logit_rows = 8192 if on_gpu else 128
    return Limits(
        cached_nodes=max(1, int(cache_budget / key_value_bytes)),
        prefill_nodes=max(16, min(max_prefill_nodes, int(total / 8 / layer_bytes))),
        chunk_nodes=max(1, int(chunk_budget / activation_bytes)),
        logit_rows=max(1, min(max_logit_rows, int(total / 8 / logit_bytes))),
        recompute=recompute,
    )


def _key_width(layer: PreTrainedConfig, kind: str | None) -> int:
    if kind == "linear_attention":  # it caches its inputs, and as much again in recurrent states
        return _size(layer, "hidden_size")
    heads = _size(layer, "num_attention_heads") or 1
    key_heads = _size(layer, "num_key_value_heads") or heads
    return key_heads * (_size(layer, "head_dim") or layer.hidden_size // heads)


def _mlp_width(layer: PreTrainedConfig) -> int:
    """Of all that one token passes through, in a mixture of experts."""
    dense = _size(layer, "intermediate_size") or 4 * _size(layer, "hidden_size")
    active_experts = _size(layer, "num_experts_per_tok") or _size(layer, "top_k_experts")
    expert = _size(layer, "moe_intermediate_size") or dense
    shared = _size(layer, "shared_expert_intermediate_size") or _size(layer, "shared_intermediate_size")
    # Each expert also keeps its own copy of the token's input and output.
    return max(dense, active_experts * (expert + _size(layer, "hidden_size") // 2) + shared)


def _size(config: PreTrainedConfig, name: str) -> int:
    """0 if the config has no such size, and the largest if it has one for each layer."""
    size = getattr(config, name, None) or 0
    return int(max(size) if isinstance(size, list | tuple) else size)


def hold_to_budget(model: PreTrainedModel, config: RunConfig) -> None:
    """On a CPU, return freed memory to the system before a layer would break the budget.

    The allocator keeps freed memory for reuse, but in pieces that often don't fit.
    """
    hardware.return_freed_memory()
    if model.device.type != "cpu":
        return
    process = psutil.Process()
    trained_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    # Gradients and Adam's two moments are still to come, and a layer needs some room between two checks.
    ceiling = process.memory_info().rss + 3 * trained_bytes + 0.875 * budget(model, config) - 8e7

    checked_at = 0.0

    def check(*_: object) -> None:
        nonlocal checked_at
        if time.monotonic() - checked_at < _SECONDS_BETWEEN_CHECKS:
            return
        checked_at = time.monotonic()
        if process.memory_info().rss > ceiling:
            hardware.return_freed_memory()

    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        if module in embeddings or name.endswith(("attn", "mlp")):
            module.register_forward_pre_hook(check)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
