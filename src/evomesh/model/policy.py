"""The model under training: a frozen base with a LoRA adapter, or all of its weights."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.model import hardware, memory
from evomesh.model.base_models import BaseModelFiles
from evomesh.model.engines import choose_engine
from evomesh.model.renderer import ChatRenderer

_ADAPTER = "adapter_model.safetensors"
BEST_WEIGHTS = "best.safetensors"  # in a checkpoint, if validation prefers the weights of an earlier step


class Policy:
    def __init__(self, base: BaseModelFiles, recipe: RunConfig, start: Path | None = None) -> None:
        """`start` is a checkpoint of another run, whose best weights take the place of the base model."""
        self._base, self._merge, self.name, self.inherits = base, recipe.merge, base.name, start is not None
        # cuDNN's attention builds a plan for each new shape, and under a mask its gradients can be NaN.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.model = _load(base.folder, memory.weights_dtype(recipe), hardware.device())
        tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False)
        self.chat = ChatRenderer(tokenizer, _stop_ids(base.name, self.model, tokenizer), recipe.thinking)
        self.context_limit: int | None = getattr(self.model.config, "max_position_embeddings", None)
        # Its top-k and penalties would change what is sampled.
        self._generation, self.model.generation_config = self.model.generation_config, GenerationConfig()

        torch.manual_seed(recipe.seed)
        self._adapted: Any = get_peft_model(self.model, _lora(self.model, recipe)) if recipe.tune == "lora" else None
        self.model.eval()  # dropout would set the update apart from the sampler
        self.parameters: dict[str, Tensor] = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.engine = choose_engine(self.model, memory.limits(self.model, recipe))
        if start:
            self.load(start)
        if start and (start / BEST_WEIGHTS).exists():
            self.set_weights(load_file(start / BEST_WEIGHTS))
        self.knows_its_start = bool(recipe.kl_coef or self._adapted)  # a copy of all weights is dear
        self._reference = {name: p.detach().clone() for name, p in self.parameters.items() if self.knows_its_start}
        memory.hold_to_budget(self.model, recipe)

    @contextmanager
    def as_it_started(self) -> Iterator[None]:
        """The reference of the KL penalty."""

        def swap() -> None:
            for name, parameter in self.parameters.items():
                parameter.data, self._reference[name] = self._reference[name], parameter.data

        swap()
        try:
            with torch.no_grad():
                yield
        finally:
            swap()

    def copy_weights(self) -> dict[str, Tensor]:
        """The trained weights, on the CPU."""
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters.items()}

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.engine.forget()
        for name, parameter in self.parameters.items():
            parameter.data.copy_(weights[name])

    def save(self, folder: Path) -> None:
        """The trained weights, as peft or transformers loads them."""
        if self._adapted is None:
            self.model.save_pretrained(folder)
            self._generation.to_json_file(folder / "generation_config.json")
            return
        weights = get_peft_model_state_dict(self._adapted, save_embedding_layers=False)
        save_file(weights, folder / _ADAPTER, metadata={"format": "pt"})
        config = self._adapted.peft_config["default"].to_dict() | {
            "base_model_name_or_path": self._base.name,  # never this machine's path
            "revision": self._base.revision,
            "inference_mode": True,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))

    def load(self, folder: Path) -> None:
        if self._adapted is None:
            self.model.load_state_dict(_load(folder, torch.float32, torch.device("cpu")).state_dict())
        else:
            set_peft_model_state_dict(self._adapted, load_file(folder / _ADAPTER))

    def export(self, folder: Path) -> None:
        """The weights with the tokenizer, which holds the chat template that they were trained with."""
        (self._save_merged if self._merge else self.save)(folder)
        tokenizer = self.chat.tokenizer
        # Several templates would go into a subfolder, and the store holds none.
        tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(tokenizer.chat_template, dict))

    def _save_merged(self, folder: Path) -> None:
        """Into a second copy of the base, on the CPU: the engine has taken over the layers of the first."""
        base = _load(self._base.folder, hardware.precision(), torch.device("cpu"))
        base.generation_config = GenerationConfig()  # saving refuses many that load
        with TemporaryDirectory() as adapter:
            self.save(Path(adapter))
            adapted: Any = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
        adapted.merge_and_unload().save_pretrained(folder)
        self._generation.to_json_file(folder / "generation_config.json")


def _load(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    # On a GPU transformers would by default download kernels from the Hub and run them, and fail without a network.
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=device, use_safetensors=True, trust_remote_code=False, use_kernels=False
    )


def _lora(model: Any, recipe: RunConfig) -> LoraConfig:
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_rank,
        lora_alpha=2 * recipe.lora_rank,
        target_modules="all-linear",
        # Mamba's kernels read these layers' weights themselves, and would skip an adapter.
        exclude_modules=["out_proj", "dt_proj"]
        if any(hasattr(module, "A_log") for module in model.modules())
        else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def _stop_ids(name: str, model: Any, tokenizer: Any) -> set[int]:
    if tokenizer.eos_token_id is None:
        raise Invalid(f"The model {name!r} has no end-of-sequence token, so it could never end a turn.")
    configured = model.generation_config.eos_token_id
    return {*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None}
