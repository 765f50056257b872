"""The model families that can be written as GGUF, and the hyperparameters that llama.cpp reads for each."""

from dataclasses import dataclass
from typing import Any

import torch
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from evomesh.model.exports.errors import NotExportable


@dataclass(frozen=True)
class Family:
    architecture: MODEL_ARCH
    activation: str = "silu"
    rope_types: tuple[str, ...] = ("default", "linear")
    pairs_neighbours: bool = False  # llama.cpp's RoPE rotates dimension 2i with 2i + 1, and not i with i + half
    norm_offset: float = 0.0  # transformers adds it to a norm's weights in each pass, and llama.cpp does not
    takes_biases: bool = False


# By the `model_type` of the text model.
_FAMILIES = {
    "llama": Family(
        MODEL_ARCH.LLAMA, rope_types=("default", "linear", "llama3"), pairs_neighbours=True, takes_biases=True
    ),
    "qwen2": Family(MODEL_ARCH.QWEN2, takes_biases=True),
    "qwen3": Family(MODEL_ARCH.QWEN3),
    "gemma3_text": Family(MODEL_ARCH.GEMMA3, activation="gelu_pytorch_tanh", norm_offset=1.0),
}
_WRAPPERS = ("gemma3",)  # they have a vision tower beside the text model, and the tower is left out
_FAMILY_NAMES = "Llama, Qwen2, Qwen3 and Gemma 3"

# llama.cpp and Ollama have these built in for Gemma 3.
_GEMMA_GLOBAL_LAYER_EVERY = 6
_GEMMA_LOCAL_ROPE = {"rope_type": "default", "rope_theta": 10_000}
_GEMMA_27B_LAYERS = 62


def family_of(model_config: PreTrainedConfig) -> Family:
    """Raises `NotExportable` unless llama.cpp computes this model as transformers does."""
    text: Any = model_config.get_text_config()
    family = _FAMILIES.get(text.model_type)
    if family is None or model_config.model_type not in (*_FAMILIES, *_WRAPPERS):
        raise NotExportable(f"it is of the family {model_config.model_type}, and only {_FAMILY_NAMES} are covered")

    activation = getattr(text, "hidden_activation", None) or text.hidden_act
    if activation != family.activation:
        raise NotExportable(f"its activation is {activation}, and llama.cpp would use {family.activation}")
    rope_type = _global_rope(text)["rope_type"]
    if rope_type not in family.rope_types:
        raise NotExportable(f"its RoPE scaling is {rope_type}, which is not covered")
    if getattr(text, "attention_bias", False) and not family.takes_biases:
        raise NotExportable("its attention has biases, which llama.cpp does not read for this family")
    if family.architecture == MODEL_ARCH.GEMMA3:
        _require_usual_gemma(text)
    elif "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        raise NotExportable("it has a sliding window, which llama.cpp does not apply for this family")
    return family


def _require_usual_gemma(text: Any) -> None:
    for number, kind in enumerate(text.layer_types, start=1):
        if (kind == "full_attention") != (number % _GEMMA_GLOBAL_LAYER_EVERY == 0):
            raise NotExportable("its layers of full attention are not every sixth, as llama.cpp assumes")
    if text.rope_parameters["sliding_attention"] != _GEMMA_LOCAL_ROPE:
        raise NotExportable("its sliding layers have another RoPE than llama.cpp assumes")
    is_27b = text.num_hidden_layers == _GEMMA_27B_LAYERS
    assumed_scalar = text.hidden_size // text.num_attention_heads if is_27b else text.head_dim
    if text.query_pre_attn_scalar != assumed_scalar:
        raise NotExportable(f"its query_pre_attn_scalar is not {assumed_scalar}, as llama.cpp assumes")
    if text.use_bidirectional_attention:
        raise NotExportable("its attention is bidirectional")


def add_hyperparameters(writer: GGUFWriter, text: Any, family: Family) -> None:
    """`text` is the config of the text model."""
    writer.add_vocab_size(text.vocab_size)
    writer.add_context_length(text.max_position_embeddings)
    writer.add_block_count(text.num_hidden_layers)
    writer.add_embedding_length(text.hidden_size)
    writer.add_feed_forward_length(text.intermediate_size)
    writer.add_head_count(text.num_attention_heads)
    writer.add_head_count_kv(text.num_key_value_heads)
    writer.add_key_length(head_dim(text))
    writer.add_value_length(head_dim(text))
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)

    rope = _global_rope(text)
    writer.add_rope_dimension_count(head_dim(text))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])

    if family.architecture == MODEL_ARCH.GEMMA3:
        writer.add_sliding_window(text.sliding_window)
        if text.final_logit_softcapping:
            writer.add_final_logit_softcapping(text.final_logit_softcapping)


def rope_divisors(text: Any) -> Tensor | None:
    """Llama 3's RoPE scaling, as llama.cpp takes it: the number that each frequency is divided by."""
    rope = _global_rope(text)
    if rope["rope_type"] != "llama3":
        return None
    scaled_F, _ = ROPE_INIT_FUNCTIONS["llama3"](text, torch.device("cpu"))
    exponents_F = torch.arange(0, head_dim(text), 2) / head_dim(text)
    unscaled_F: Tensor = rope["rope_theta"] ** -exponents_F
    return unscaled_F / scaled_F


def head_dim(text: Any) -> int:
    return int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)


def _global_rope(text: Any) -> dict[str, Any]:
    rope: dict[str, Any] = text.rope_parameters.get("full_attention", text.rope_parameters)
    return rope
