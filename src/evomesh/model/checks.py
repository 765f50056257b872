"""Whether a model can be trained here, judged without its weights."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil
from jinja2 import TemplateError, TemplateSyntaxError
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.model import adapters, hardware, memory, quantization
from evomesh.model.construction import skeleton
from evomesh.model.exports.chat_format import find_chat_format
from evomesh.model.exports.errors import NotExportable
from evomesh.model.exports.families import family_of
from evomesh.model.exports.vocabulary import Vocabulary
from evomesh.model.renderer import ChatRenderer

WEIGHTS_INDEX = "model.safetensors.index.json"

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_OTHER_HEADS = ("ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


class ModelTooLarge(Invalid):
    """The model does not fit in this worker's free memory. It might fit later, or on another worker."""


def require_trainable(name: str, folder: Path, config: RunConfig, example: str) -> None:
    """It reads only config.json. `example` is a small model to suggest."""
    not_causal = Invalid(
        f"The model {name!r} is no causal language model that transformers can load without remote code. Name "
        f"one that is, such as {example}."
    )
    try:
        model_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = skeleton(model_config)
    except ImportError as error:
        raise Invalid(f"The model {name!r} needs a package that this worker lacks: {_one_line(error)}") from error
    except Exception as error:  # a config that is wrong can raise anything
        raise not_causal from error
    # transformers would load these with a random output layer, or without their encoder.
    has_other_head = any(architecture.endswith(_OTHER_HEADS) for architecture in model_config.architectures or [])
    if has_other_head or model_config.is_encoder_decoder:
        raise not_causal
    quantization.require_trainable(name, model_config, config)
    if config.lora_experts and not adapters.has_experts(model):
        raise Invalid(f"The model {name!r} has no experts that an adapter can cover. Leave out lora_experts.")
    _require_fit(name, model, config, example)


def _require_fit(name: str, model: PreTrainedModel, config: RunConfig, example: str) -> None:
    size = memory.size_of(model, config)
    needed = memory.required_bytes(size, config)
    free = hardware.free_memory()
    if needed > free:
        raise ModelTooLarge(
            f"The model {name!r} has {size.parameters / 1e9:.1f} billion parameters and needs about "
            f"{needed / 1e9:.1f} GB to train, but this worker has {free / 1e9:.1f} GB free ({hardware.device().type}). "
            f"{_advice(model, config, free)}, name a smaller base_model, such as {example}, or give the worker more "
            "memory."
        )
    merging = memory.merging_bytes(size)
    if config.merges_adapter and hardware.on_gpu() and merging > psutil.virtual_memory().available:
        raise ModelTooLarge(
            f"Merging an adapter into {name!r} needs about {merging / 1e9:.1f} GB of main memory, which this worker "
            "does not have free. Leave out merge and gguf, or give the worker more memory."
        )


def _advice(model: PreTrainedModel, config: RunConfig, free: int) -> str:
    if config.tune == "all":
        return "Tune an adapter"
    if not config.load_in_4bit and quantization.stored_format(model.config) is None:
        in_4_bits = config.model_copy(update={"load_in_4bit": True, "merge": False, "gguf": False})
        needed = memory.required_bytes(memory.size_of(model, in_4_bits), in_4_bits)
        if needed <= free:
            in_the_way = " and ".join(setting for setting in ("merge", "gguf") if getattr(config, setting))
            without = f" without {in_the_way}" if in_the_way else ""
            return f"Set load_in_4bit{without}, which needs {needed / 1e9:.1f} GB"
    return "Lower memory_budget_gb"


def require_whole_weights(name: str, folder: Path, files: Collection[str]) -> None:
    if "model.safetensors" in files:
        return
    try:
        missing = set(weight_files(folder)) - set(files)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Invalid(f"The model {name!r} has a {WEIGHTS_INDEX} that can't be read.") from error
    if missing:
        raise Invalid(f"The model {name!r} lacks {min(missing)}, so its weights are incomplete.")


def weight_files(folder: Path) -> list[str]:
    index = folder / WEIGHTS_INDEX
    return list(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]


def require_tokenizer(name: str, folder: Path) -> None:
    has_usual_files = any((folder / file).exists() for file in _VOCABULARIES)
    no_tokenizer = Invalid(f"The model {name!r} has no tokenizer: it needs one of {', '.join(_VOCABULARIES)}.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises a bare Exception
        if not has_usual_files:
            raise no_tokenizer from error
        raise Invalid(f"The tokenizer of {name!r} can't be loaded without remote code: {_one_line(error)}") from error
    # Without a vocabulary, transformers makes a tokenizer that knows little more than the special tokens.
    if not has_usual_files and not str(tokenizer.decode(tokenizer.encode("a"), skip_special_tokens=True)).strip():
        raise no_tokenizer
    if tokenizer.eos_token_id is None:
        raise Invalid(f"The model {name!r} has no end-of-sequence token, so it could never end a turn.")
    # Any other error may depend on the messages. A model without a template gets a plain one.
    with suppress(TemplateError, TypeError, ValueError):
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
        except TemplateSyntaxError as error:
            raise Invalid(f"The chat template of {name!r} is not valid Jinja: {error}") from error


def require_exportable(name: str, folder: Path, config: RunConfig) -> None:
    """Refuse a run that asks for GGUF, if its model's weights, tokenizer or chat template can't be written so."""
    if not config.gguf:
        return
    model_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    chat = ChatRenderer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), (), config.thinking)
    try:
        family_of(model_config)
        stored_format = quantization.stored_format(model_config)
        if stored_format and not quantization.dequantized_format(model_config):
            raise NotExportable(f"it is quantised with {stored_format}")
        find_chat_format(chat, adds_bos=Vocabulary(chat.tokenizer).adds_bos)
    except NotExportable as error:
        raise Invalid(
            f"The model {name!r} can't be published as GGUF: {error}. Leave out gguf, or name another base_model."
        ) from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
