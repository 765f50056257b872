"""Describing a model and this machine to the planner, without loading the model's weights."""

import time
from collections.abc import Sequence
from functools import cache

import torch
from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer

from evomesh.core.errors import EvomeshError
from evomesh.core.messages import Message, Tool
from evomesh.model import hardware
from evomesh.model.base_models import BaseModelFiles, context_limit
from evomesh.model.construction import skeleton
from evomesh.model.engines.frozen import product
from evomesh.model.kernels import product as product_kernel
from evomesh.model.profile import ModelProfile
from evomesh.model.renderer import ChatRenderer

_TIMING_SECONDS = 0.3
_MIN_TIMINGS = 3


def profile_model(base: BaseModelFiles, *, thinking: bool) -> ModelProfile:
    model_config = AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False)
    renderer = ChatRenderer(tokenizer, {tokenizer.eos_token_id}, thinking=thinking)

    def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode(messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        try:
            return renderer.encode(messages, tools)
        except (TemplateError, TypeError, ValueError, EvomeshError):  # the run itself says what is wrong
            return []

    return ModelProfile(
        name=base.name,
        parameters=skeleton(model_config).num_parameters(),
        hidden_size=model_config.get_text_config().hidden_size,
        context_limit=context_limit(model_config),
        reasons=renderer.reasons and renderer.can_reason,
        encode=encode,
        count_tokens=count_tokens,
        hardware=_hardware_name(),
        flops=_measure_flops(),
        in_bf16=hardware.precision() == torch.bfloat16,
        multiplies_by_kernels=product_kernel.suits(
            torch.empty(0, device=hardware.device(), dtype=hardware.precision())
        ),
    )


def _hardware_name() -> str:
    if hardware.on_gpu():
        return torch.cuda.get_device_name()
    threads = torch.get_num_threads()
    return "1 CPU core" if threads == 1 else f"{threads} CPU cores"


@cache
def _measure_flops() -> float:
    """From the fastest of many products: the first wait for memory and threads, and other programs delay some."""
    size = 4096 if hardware.on_gpu() else 768
    square = torch.ones(size, size, device=hardware.device(), dtype=hardware.precision())
    timings: list[float] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(timings) < _MIN_TIMINGS or time.perf_counter() <= deadline:
        started = time.perf_counter()
        product(square, square)[0, 0].item()  # reading a value waits for a GPU
        timings.append(time.perf_counter() - started)
    return 2 * size**3 / min(timings)
