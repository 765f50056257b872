"""Building a model's modules, which only one thread may do at a time.

While transformers builds a model, it changes torch's default dtype and turns weight tying off, for the whole process.
Two threads at once would restore each other's values, and leave them changed for good.
For the same reason, code that makes a float tensor always names its dtype.
"""

from pathlib import Path
from threading import RLock
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from evomesh.model import quantization

BUILDING = RLock()


def skeleton(model_config: PreTrainedConfig) -> PreTrainedModel:
    """The model's modules, with weights that take no memory."""
    with BUILDING, torch.device("meta"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            model_config, dtype=torch.float32, trust_remote_code=False
        )
    return model


def load_model(folder: Path, dtype: torch.dtype, device: torch.device, *, load_in_4bit: bool = False) -> Any:
    quantization.import_bitsandbytes()
    model_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with BUILDING:
        model = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU the default is to download kernels from the Hub, and fail without a network
            **quantization.loading_options(model_config, load_in_4bit=load_in_4bit),
        )
    quantization.prepare_layers(model)
    return model
