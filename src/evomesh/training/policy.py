"""The model under training: a frozen base with a LoRA adapter."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

from evomesh.errors import Invalid
from evomesh.training import hardware
from evomesh.training.base_models import BaseModelFiles, activation_budget
from evomesh.training.chat import Chat
from evomesh.training.engines import choose_engine

_WEIGHTS = "adapter_model.safetensors"


class Policy:
    def __init__(self, base: BaseModelFiles, lora_rank: int, seed: int) -> None:
        self._base = base
        self.chat = Chat(AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False))
        model: Any = AutoModelForCausalLM.from_pretrained(
            base.folder,
            dtype=hardware.precision(),
            device_map=hardware.device(),
            use_safetensors=True,
            trust_remote_code=False,
        )
        self.stop_ids = _stop_ids(base.name, model, self.chat.tokenizer)
        self.context_limit: int | None = getattr(model.config, "max_position_embeddings", None)
        model.generation_config = GenerationConfig()  # its penalties would change what is sampled

        torch.manual_seed(seed)
        transposed = any(isinstance(module, Conv1D) for module in model.modules())
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=lora_rank,
            lora_alpha=2 * lora_rank,
            target_modules="all-linear",
            fan_in_fan_out=transposed,
        )
        self._adapted: Any = get_peft_model(model, lora).eval()  # dropout would set the update apart from the sampler
        self.parameters = {name: p for name, p in self._adapted.named_parameters() if p.requires_grad}
        self.engine = choose_engine(model, activation_budget(model.num_parameters()) // _bytes_a_token(model))

    @contextmanager
    def as_it_started(self) -> Iterator[None]:
        with torch.no_grad(), self._adapted.disable_adapter():
            yield

    def save(self) -> dict[str, bytes]:
        """The adapter's files, as peft loads them."""
        weights = get_peft_model_state_dict(self._adapted, save_embedding_layers=False)
        config = self._adapted.peft_config["default"].to_dict() | {
            "base_model_name_or_path": self._base.name,  # never this machine's path
            "revision": self._base.revision,
            "inference_mode": True,
        }
        return {
            _WEIGHTS: safetensors.torch.save(weights, metadata={"format": "pt"}),
            "adapter_config.json": json.dumps(config, indent=2, sort_keys=True, default=sorted).encode(),
        }

    def load(self, files: dict[str, bytes]) -> None:
        set_peft_model_state_dict(self._adapted, safetensors.torch.load(files[_WEIGHTS]))
        self.engine.forget()

    def export(self) -> dict[str, bytes]:
        """The adapter with its tokenizer, which holds the chat template that it was trained with."""
        with TemporaryDirectory() as folder:
            self.chat.tokenizer.save_pretrained(folder)
            return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()} | self.save()


def _stop_ids(name: str, model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    ids = {*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None}
    if not ids:
        raise Invalid(f"The model {name!r} has no end-of-sequence token, so it could never end a turn.")
    return frozenset(ids)


def _bytes_a_token(model: Any) -> int:
    """Roughly what the backward pass keeps for each token."""
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    return int(config.num_hidden_layers * (8 * config.hidden_size + 4 * inner) * model.dtype.itemsize)
