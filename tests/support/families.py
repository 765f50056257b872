"""A tiny random model of each family, with all that sets the family apart. Windows are four tokens wide."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.models import SIZES, random_model, word_tokenizer

WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {"embedding_multiplier": 3, "logits_scaling": 4, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 1024,
    "final_logit_softcapping": 3.0,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
# For each text model: its `model_type`, and its options.
TEXT_MODELS = {
    "gemma3_text": ("gemma3_text", WINDOWED | {"query_pre_attn_scalar": 16}),
    "gemma4_text": ("gemma4_text", GEMMA4),
    "gemma4_moe": (
        "gemma4_text",
        WINDOWED
        | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
        | {"hidden_size_per_layer_input": 0},
    ),
    "olmo3": ("olmo3", WINDOWED),
    "granite": ("granite", GRANITE),
    "granitemoehybrid": (  # as granite-4.0-350m is, with neither Mamba layers nor experts
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64},
    ),
    "lfm2": ("lfm2", {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}),
    "gpt_oss": (
        "gpt_oss",
        WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    ),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN3_5
        | {"num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# For each multimodal `model_type`: the text model that it wraps, and its vision tower's options.
WRAPPERS = {
    "gemma3": ("gemma3_text", TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4_text", TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "qwen3_5": (
        "qwen3_5_text",
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
    ),
}
FAMILIES = [*TEXT_MODELS, *WRAPPERS]


def family_model(folder, family, tokenizer=None):
    """Saves the model and its tokenizer, and returns both."""
    tokenizer = tokenizer or word_tokenizer()
    if family in WRAPPERS:
        model = _wrapper(family, tokenizer)
        tokenizer.save_pretrained(folder)
    else:
        kind, options = TEXT_MODELS[family]
        model, _ = random_model(folder, kind, tokenizer, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, most heads forget their state within a token or two
            parameter.data.uniform_(-4, -1)
        if name.endswith(("sinks", "conv.bias")):
            parameter.data.normal_()
        if name.endswith(("conv.weight", "conv1d.weight")):
            parameter.data.normal_(std=0.5)
    model.save_pretrained(folder)
    return model, tokenizer


def _wrapper(kind, tokenizer):
    text_model, vision_config = WRAPPERS[kind]
    _, options = TEXT_MODELS[text_model]
    ids = {"vocab_size": len(tokenizer), "eos_token_id": 2, "pad_token_id": 2, "bos_token_id": 1}
    text_config = ids | SIZES | {"initializer_range": 0.1} | options
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text_config, vision_config=dict(vision_config))
    return AutoModelForImageTextToText.from_config(config)
