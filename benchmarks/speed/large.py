"""A model of Qwen3-8B's shape with random weights, and a tokenizer for it. A step's work does not depend on values."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from evomesh.model import hardware

SHAPE = {
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": False,
}
TINY_SHAPE = SHAPE | {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 16,
    "vocab_size": 512,
}
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make(folder: Path, texts: Iterable[str], shape: dict[str, Any]) -> int:
    """Write both into the folder, and return the number of parameters."""
    tokenizer = _tokenizer(texts, shape["vocab_size"])
    tokenizer.save_pretrained(folder)
    config = Qwen3Config(**shape, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    torch.manual_seed(0)
    with hardware.device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def _tokenizer(texts: Iterable[str], size: int) -> PreTrainedTokenizerFast:
    """Each token is a word, so that a reply is read back as the tokens that were sampled."""
    splitter = pre_tokenizers.Whitespace()
    known = {word for text in (*texts, "system user assistant") for word, _ in splitter.pre_tokenize_str(text)}
    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(known)]
    words += [f"w{number}" for number in range(len(words), size)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    core.pre_tokenizer = splitter
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=_CHATML,
    )
