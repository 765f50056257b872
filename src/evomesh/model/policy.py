"""The model under training: a frozen base with a LoRA adapter, or all of its weights."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from evomesh.contracts.exports import GGUF_TYPES, gguf_name
from evomesh.core.run_config import RunConfig
from evomesh.model import hardware, memory, quantization
from evomesh.model.adapters import ADAPTER_CONFIG, add_adapter
from evomesh.model.base_models import BaseModelFiles, context_limit
from evomesh.model.construction import BUILDING, load_model
from evomesh.model.engines import choose_engine
from evomesh.model.exports.folder import complete_folder
from evomesh.model.exports.gguf_file import write_gguf
from evomesh.model.renderer import ChatRenderer
from evomesh.model.sampler import Sampler

_ADAPTER = "adapter_model.safetensors"
BEST_WEIGHTS = "best.safetensors"  # in a checkpoint, if validation prefers the weights of an earlier step


class Policy:
    def __init__(
        self,
        base: BaseModelFiles,
        config: RunConfig,
        start: Path | None = None,
        stored_adapter: bytes | None = None,
        *,
        trains: bool = True,
    ) -> None:
        """`start` is a checkpoint of another run, whose best weights take the place of the base model.

        `stored_adapter` is the adapter's config file in a checkpoint that `load` will be given.
        A policy that is only served may share its process with others, so it has no ceiling on the process's memory.
        """
        self.name = base.name
        self.inherits_weights = start is not None
        self._base = base
        self._merge = config.merge
        self._gguf = config.gguf
        stored_config = AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
        self.dequantized_from = quantization.dequantized_format(stored_config)
        # cuDNN's attention builds a plan for each new shape, and under a mask its gradients can be NaN.
        torch.backends.cuda.enable_cudnn_sdp(False)
        dtype = memory.weights_dtype(config)
        self.model = load_model(base.folder, dtype, hardware.device(), load_in_4bit=config.load_in_4bit)
        tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False)
        self.chat = ChatRenderer(tokenizer, _stop_ids(self.model, tokenizer), config.thinking)
        self.context_limit = context_limit(self.model.config)
        # The model's own top-k and penalties would change what is sampled, so they are kept only for saving.
        self._generation_config = self.model.generation_config
        self._generation_config.eos_token_id = sorted(self.chat.stop_ids)  # a saved model stops where it did here
        self.model.generation_config = GenerationConfig()

        self._peft_model: Any = None
        if config.tune == "lora":
            if start and not stored_adapter:
                stored_adapter = (start / ADAPTER_CONFIG).read_bytes()
            with BUILDING:
                torch.manual_seed(config.seed)
                self._peft_model = add_adapter(self.model, config, stored_adapter)
        self.model.eval()  # dropout would set the update apart from the sampler
        self.parameters: dict[str, Tensor] = {
            name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad
        }
        self.engine = choose_engine(self.model, memory.limits(self.model, config))
        self.sampler: Sampler = self.engine
        if start:
            self.load(start)
            if (start / BEST_WEIGHTS).exists():
                self.set_weights(load_file(start / BEST_WEIGHTS))

        # A copy of all weights is expensive, so a full fine-tune has a reference only if it needs one.
        self.has_reference = trains and bool(config.needs_reference or self._peft_model)
        self._reference: dict[str, Tensor] = {}
        if self.has_reference:
            self._reference = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        hardware.return_freed_memory()
        if trains:
            memory.hold_to_budget(self.model, config)

    @property
    def base_folder(self) -> Path:
        return self._base.folder

    @contextmanager
    def reference_weights(self) -> Iterator[None]:
        """Compute with the weights that the run started from."""
        trained = {name: parameter.data for name, parameter in self.parameters.items()}
        for name, parameter in self.parameters.items():
            parameter.data = self._reference[name]
        try:
            with torch.no_grad():
                yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = trained[name]

    def copy_weights(self) -> dict[str, Tensor]:
        """The trained weights, on the CPU."""
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.engine.clear_caches()
        for name, parameter in self.parameters.items():
            parameter.data.copy_(weights[name])

    def save(self, folder: Path) -> None:
        """The trained weights, as peft or transformers loads them."""
        if self._peft_model is None:
            self.model.save_pretrained(folder)
            self._generation_config.to_json_file(folder / "generation_config.json")
            return
        weights = get_peft_model_state_dict(self._peft_model, save_embedding_layers=False)
        save_file(weights, folder / _ADAPTER, metadata={"format": "pt"})
        config = self._peft_model.peft_config["default"].to_dict() | {
            "base_model_name_or_path": self._base.name,  # never this machine's path
            "revision": self._base.revision,
            "inference_mode": True,
        }
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))

    def load(self, folder: Path) -> None:
        if self._peft_model is None:
            self.model.load_state_dict(load_model(folder, torch.float32, torch.device("cpu")).state_dict())
        else:
            set_peft_model_state_dict(self._peft_model, load_file(folder / _ADAPTER))

    def export(self, folder: Path) -> None:
        """What is published: the adapter or the full model, and its GGUF files if the run asks for them."""
        if self._peft_model is None or self._merge:
            self._export_full_model(folder)
            if self._gguf:
                _write_gguf_files(folder, folder)
            return

        self.save(folder)
        tokenizer = self.chat.tokenizer  # it holds the chat template that the weights were trained with
        # Several templates would go into a subfolder, and the store holds none.
        tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(tokenizer.chat_template, dict))
        if self._gguf:
            with TemporaryDirectory(dir=folder) as merged:  # the system's temporary folder may be in memory
                self._export_full_model(Path(merged))
                _write_gguf_files(Path(merged), folder)

    def _export_full_model(self, folder: Path) -> None:
        if self._peft_model is None:
            self.save(folder)
        else:
            self._save_merged(folder)
        # The template goes into tokenizer_config.json, where every runtime looks for it.
        self.chat.tokenizer.save_pretrained(folder, save_jinja_files=False)
        complete_folder(folder, self._base.folder)

    def _save_merged(self, folder: Path) -> None:
        """Into a second copy of the base, on the CPU: the engine has taken over the layers of the first.

        Always in fp32, because bf16 would round much of a small update away.
        """
        base = load_model(self._base.folder, torch.float32, torch.device("cpu"))
        base.generation_config = GenerationConfig()  # saving refuses many that load
        with TemporaryDirectory() as adapter, BUILDING:
            self.save(Path(adapter))
            adapted: Any = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
        adapted.merge_and_unload().save_pretrained(folder)
        self._generation_config.to_json_file(folder / "generation_config.json")


def _write_gguf_files(full_model: Path, folder: Path) -> None:
    for gguf_type in GGUF_TYPES:
        write_gguf(full_model, folder / gguf_name(gguf_type), gguf_type)


def _stop_ids(model: Any, tokenizer: Any) -> set[int]:
    configured = model.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return {*configured, tokenizer.eos_token_id} - {None}
