"""Describing a model and this machine to the planner, without loading the model's weights."""

import time
from collections.abc import Sequence
from functools import cache
from itertools import count

import torch
from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer

from evomesh.core.errors import EvomeshError
from evomesh.core.messages import Message, Tool
from evomesh.model import hardware
from evomesh.model.base_models import BaseModelFiles, count_parameters
from evomesh.model.engines.linear import product
from evomesh.model.profile import ModelProfile
from evomesh.model.renderer import ChatRenderer

_TIMING_SECONDS = 0.3


def profile_model(base: BaseModelFiles, *, thinking: bool) -> ModelProfile:
    config = AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False)
    chat = ChatRenderer(tokenizer, {tokenizer.eos_token_id}, thinking=thinking)

    def count_tokens(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode(messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        try:
            return chat.encode(messages, tools)
        except (TemplateError, TypeError, ValueError, EvomeshError):  # the run itself says what is wrong
            return []

    on_gpu = hardware.device().type == "cuda"
    threads = torch.get_num_threads()
    return ModelProfile(
        name=base.name,
        parameters=count_parameters(config),
        hidden_size=config.get_text_config().hidden_size,
        context_limit=getattr(config, "max_position_embeddings", None),
        reasons=chat.reasons and chat.can_reason,
        encode=encode,
        count_tokens=count_tokens,
        hardware=torch.cuda.get_device_name() if on_gpu else f"{threads} CPU core{'s' if threads > 1 else ''}",
        flops=_flops(),
    )


@cache
def _flops() -> float:
    """The best of many products: the first ones wait for memory and threads, and other programs may hold up some."""
    size = 768 if hardware.device().type == "cpu" else 4096
    square = torch.ones(size, size, device=hardware.device(), dtype=hardware.precision())
    fastest = float("inf")
    deadline = time.perf_counter() + _TIMING_SECONDS
    for tried in count():
        if tried >= 3 and time.perf_counter() > deadline:
            break
        started = time.perf_counter()
        product(square, square)[0, 0].item()  # reading a value waits for a GPU
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * size**3 / fastest
