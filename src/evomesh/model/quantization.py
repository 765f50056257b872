"""Quantised base models: which of them train, and how they are loaded."""

import logging
import sys
from functools import cache
from importlib import import_module
from typing import Any

from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, PreTrainedConfig
from transformers.utils.quantization_config import Mxfp4Config

from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig

_BITSANDBYTES_BITS = {"4-bit bitsandbytes": 4, "8-bit bitsandbytes": 8}
# Their kernels come from the Hub and have no backward pass, so these are dequantised on loading.
_DEQUANTIZED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def stored_format(model_config: PreTrainedConfig) -> str | None:
    """How a checkpoint is quantised, if it is."""
    stored = getattr(model_config, "quantization_config", None)
    stored = stored or getattr(model_config.get_text_config(), "quantization_config", None)
    if not stored:
        return "MLX" if getattr(model_config, "quantization", None) else None
    fields = stored if isinstance(stored, dict) else stored.to_dict()
    if fields.get("load_in_4bit"):
        return "4-bit bitsandbytes"
    if fields.get("load_in_8bit"):
        return "8-bit bitsandbytes"
    return str(fields.get("quant_method") or "an unnamed method")


def dequantized_format(model_config: PreTrainedConfig) -> str | None:
    """The checkpoint's format, if it is one that is dequantised on loading."""
    stored = stored_format(model_config)
    return stored if stored in _DEQUANTIZED else None


def linear_bits(model_config: PreTrainedConfig, config: RunConfig) -> int | None:
    """The bits of a linear layer's weight in memory, if those weights stay quantised."""
    return 4 if config.load_in_4bit else _BITSANDBYTES_BITS.get(stored_format(model_config) or "")


def require_trainable(name: str, model_config: PreTrainedConfig, config: RunConfig) -> None:
    stored = stored_format(model_config)
    if stored is None:
        return
    quantised = f"The model {name!r} is quantised with {stored}"
    if stored not in _BITSANDBYTES_BITS and stored not in _DEQUANTIZED:
        raise Invalid(
            f"{quantised}, which evomesh can't train. Name the model that it was made from, and set load_in_4bit if "
            "memory is short."
        )
    if config.load_in_4bit and _BITSANDBYTES_BITS.get(stored) != 4:
        raise Invalid(f"{quantised}, and can't be quantised again. Leave out load_in_4bit.")
    if stored in _BITSANDBYTES_BITS and (config.tune == "all" or config.merge):
        raise Invalid(f"{quantised}, so its own weights can't change. Train an adapter, and leave out merge.")


def loading_options(model_config: PreTrainedConfig, *, load_in_4bit: bool) -> dict[str, Any]:
    """For `from_pretrained`. A model's card repeats them, in `hf_publisher/cards/usage.py`."""
    stored = stored_format(model_config)
    if stored in _DEQUANTIZED:
        return {"quantization_config": _DEQUANTIZED[stored](dequantize=True)}
    if stored is None and load_in_4bit:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        return {"quantization_config": nf4}
    return {}


def prepare_layers(model: nn.Module) -> None:
    """Make 4-bit layers behave like other linear layers."""
    bitsandbytes = import_bitsandbytes()
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            # On some CPUs the first pass without gradients would repack the weights, for a kernel with no backward.
            module.support_avx512bf16_for_cpu = False
            # Compute in the type of the inputs, and not in the one that a checkpoint names.
            module.compute_dtype = None
            module.compute_type_is_set = True


@cache
def import_bitsandbytes() -> Any:
    """Call it before peft or transformers imports it, which peft does for any model.

    On a CPU with bf16 its import downloads a kernel from the Hub and loads it, unless `kernels` can't be imported.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing `kernels`
    modules: dict[str, Any] = sys.modules
    kernels = import_module("kernels")
    modules["kernels"] = None
    try:
        return import_module("bitsandbytes")
    finally:
        modules["kernels"] = kernels
