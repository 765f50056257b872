"""Writing a full model in Hugging Face's layout as one GGUF file. One tensor at a time is in memory."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from evomesh.core.errors import Invalid
from evomesh.model.exports.errors import NotExportable
from evomesh.model.exports.families import Family, add_hyperparameters, family_of, head_dim, rope_divisors
from evomesh.model.exports.vocabulary import Vocabulary
from evomesh.model.renderer import ChatRenderer
from evomesh.model.thinking import without_defaults

_TYPES = {
    "f32": (LlamaFileType.ALL_F32, GGMLQuantizationType.F32),
    "f16": (LlamaFileType.MOSTLY_F16, GGMLQuantizationType.F16),
    "q8_0": (LlamaFileType.MOSTLY_Q8_0, GGMLQuantizationType.Q8_0),
}
_PLACEHOLDER = "qq_date"
_TOWERS = ("vision_tower.", "multi_modal_projector.")


@dataclass(frozen=True)
class _Tensor:
    name: str  # llama.cpp's
    shape: tuple[int, ...]
    load: Callable[[], Tensor]


def write_gguf(folder: Path, target: Path, gguf_type: Literal["f32", "f16", "q8_0"] = "f16") -> None:
    """`folder` has a config, safetensors and a tokenizer. Raises `Invalid` for a model that is not covered."""
    model_config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = model_config.get_text_config()
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.chat_template:
        ChatRenderer(tokenizer, ())  # it gives the tokenizer the plain template that evomesh prompts with
    try:
        family = family_of(model_config)
        vocabulary = Vocabulary(tokenizer)
        tensors = list(_tensors(folder, text, family))
    except NotExportable as error:
        raise Invalid(f"The model can't be written as GGUF: {error}.") from error

    file_type, matrix_type = _TYPES[gguf_type]
    writer = GGUFWriter(target, gguf.MODEL_ARCH_NAMES[family.architecture])
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_hyperparameters(writer, text, family)
    vocabulary.add_to(writer, text.vocab_size, _stop_ids(folder))
    _add_chat_templates(writer, tokenizer)
    writer.add_sampling_temp(0.0)  # llama-server's default, so that it decodes greedily, as evomesh's tests do
    try:
        _write(writer, tensors, matrix_type)
    finally:
        writer.close()


def _write(writer: GGUFWriter, tensors: list[_Tensor], matrix_type: GGMLQuantizationType) -> None:
    """The header lists every tensor's type and size, so it is written before any tensor is read."""
    types = [_stored_type(tensor.shape, matrix_type) for tensor in tensors]
    for tensor, stored_type in zip(tensors, types, strict=True):
        size = prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored_type))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor, stored_type in zip(tensors, types, strict=True):
        writer.write_tensor_data(gguf.quantize(tensor.load().numpy(), stored_type))


def _stored_type(shape: tuple[int, ...], matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(shape) == 1:  # llama.cpp takes norms and biases only in fp32
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    return GGMLQuantizationType.F16 if shape[-1] % block_size else matrix_type


def _tensors(folder: Path, text: Any, family: Family) -> Iterator[_Tensor]:
    divisors_F = rope_divisors(text)
    if divisors_F is not None:
        yield _Tensor("rope_freqs.weight", tuple(divisors_F.shape), lambda: divisors_F)

    names = gguf.get_tensor_name_map(family.architecture, text.num_hidden_layers)
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise NotExportable("its folder has no model.safetensors")
    for file in files:
        with safe_open(file, "pt") as stored:
            shapes = {key: tuple(stored.get_slice(key).get_shape()) for key in stored.offset_keys()}
        for key, shape in shapes.items():
            if any(tower in key for tower in _TOWERS) or key.endswith("inv_freq"):
                continue
            name = names.get_name(key.replace("language_model.", ""), try_suffixes=(".weight", ".bias"))
            if name is None:
                raise NotExportable(f"llama.cpp has no place for its tensor {key}")
            yield _Tensor(name, shape, partial(_load, file, key, name, family, head_dim(text)))


def _load(file: Path, key: str, name: str, family: Family, head_size: int) -> Tensor:
    with safe_open(file, "pt") as stored:
        weights: Tensor = stored.get_tensor(key).float()
    if name.endswith("norm.weight"):
        return weights + family.norm_offset
    if family.pairs_neighbours and (".attn_q." in name or ".attn_k." in name):
        # Interleave the two halves of each head's rows.
        weights = weights.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
    return weights


def _stop_ids(folder: Path) -> list[int]:
    file = folder / "generation_config.json"
    configured = json.loads(file.read_text()).get("eos_token_id") if file.exists() else None
    if configured is None:
        return []
    return configured if isinstance(configured, list) else [configured]


def _add_chat_templates(writer: GGUFWriter, tokenizer: Any) -> None:
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):  # some tokenizers have a second one for tools
        templates = {"default": templates}
    pins = _pinned_variables(tokenizer)
    writer.add_chat_template([{"name": name, "template": pins + source} for name, source in templates.items()])


def _pinned_variables(tokenizer: Any) -> str:
    """llama-server always sets two variables of a template. These statements put the trained values back."""
    template: str = tokenizer.get_chat_template()
    render = partial(
        tokenizer.apply_chat_template, [{"role": "user", "content": "Go."}], add_generation_prompt=True, tokenize=False
    )
    prompt = render()
    pinned: dict[str, object] = {}
    if without_defaults(template) != template:  # a run has chosen whether the model thinks
        pinned["enable_thinking"] = prompt != render(enable_thinking=False)
    before, has_date, after = render(date_string=_PLACEHOLDER).partition(_PLACEHOLDER)
    if has_date:  # Llama 3 writes one into its system message
        pinned["date_string"] = prompt.removeprefix(before).removesuffix(after)
    return "".join(f"{{%- set {name} = {json.dumps(value)} %}}\n" for name, value in pinned.items())
