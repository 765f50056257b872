"""Tiny random models that can be written as GGUF, each with its family's kind of tokenizer and chat template."""

import json
import shutil
import struct
from importlib.resources import files

import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GemmaTokenizer,
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from benchmarks.parts.runtimes import PROGRAMS
from tests.support.families import TOWER
from tests.support.models import SIZES

needs_runtimes = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)), reason="It needs llama-server and ollama, which conda-forge has."
)

# Each pre-tokenizer splits these differently. The tokenizers are trained on them, so a wrong split gives other tokens.
TEXTS = [
    "What's the fee?  I'LL pay 1234567 (or 20.50) by 2031-04-05.",
    '  top_up_failed:\n\n\n\tcard\'s "pending" -- since   12 March!\r\n',
    "Grüße aus Köln, 你好 and a 🙂.",
]
UNSEEN_TEXT = "Zoë's 98 πies, twice  🦉\n\nat the café"

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_WITH_DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe \"brief\".<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WITHOUT_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system.') }}"
    "{% elif m.role == 'user' %}[Q] {{ m.content }} [A]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
_CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def template_of(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def _train(texts, pre_tokenizer, alphabet, reserved=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=450,
        initial_alphabet=alphabet,
        special_tokens=list(reserved),
        max_token_length=6,
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    model = json.loads(core.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def _byte_level():
    """Its merges cross every boundary, so only the pre-tokenizer keeps words and digits apart."""
    no_split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _train(TEXTS, no_split, pre_tokenizers.ByteLevel.alphabet())


def _sentencepiece(special_tokens):
    lines = [line for text in TEXTS for line in text.split("\n")]
    ascii_characters = [chr(code) for code in range(33, 127)]
    return _train(lines, pre_tokenizers.Metaspace(), ascii_characters, [*special_tokens, *_BYTE_TOKENS])


def _from_steps(steps, *, ignore_merges=False):
    core = Tokenizer(models.BPE(**_byte_level(), ignore_merges=ignore_merges))
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    core.decoder = decoders.ByteLevel()
    return core


def gpt2_tokenizer():
    return GPT2Tokenizer(
        **_byte_level(),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=_WITH_DEFAULT_SYSTEM,
    )


def smollm_tokenizer():
    core = _from_steps(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    core.add_special_tokens(_CHATML_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=_WITH_DEFAULT_SYSTEM)


def llama3_tokenizer():
    words = pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated")
    core = _from_steps([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)], ignore_merges=True)
    bos = "<|begin_of_text|>"
    core.add_special_tokens([bos, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    core.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token="<|eot_id|>", chat_template=template_of("llama3_1")
    )


def qwen_tokenizer(template="qwen3"):
    tokenizer = Qwen2Tokenizer(
        **_byte_level(),
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=template_of(template),
    )
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer


def llama2_tokenizer():
    pieces = _sentencepiece(["<unk>", "<s>", "</s>"])
    return LlamaTokenizer(**pieces, add_bos_token=True, chat_template=_WITHOUT_SYSTEM)


def gemma_tokenizer():
    turn_marks = ["<start_of_turn>", "<end_of_turn>"]
    newlines = ["\n", "\n\n", "\n\n\n"]
    pieces = _sentencepiece(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *turn_marks, *newlines])
    tokenizer = GemmaTokenizer(
        **pieces, add_bos_token=True, extra_special_tokens=turn_marks, chat_template=template_of("gemma3")
    )
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in newlines])
    return tokenizer


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
_GEMMA = {"num_hidden_layers": 6, "sliding_window": 8, "head_dim": 32, "query_pre_attn_scalar": 32}
_GEMMA_SCALED_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
}
# For each: its `model_type`, its tokenizer, and the options of its text model.
MODELS = {
    "smollm": ("llama", smollm_tokenizer, _THETA | {"tie_word_embeddings": True}),
    "llama_gpt2": ("llama", gpt2_tokenizer, _THETA | {"attention_bias": True, "intermediate_size": 48}),
    "llama2": ("llama", llama2_tokenizer, {"rope_parameters": _GEMMA_SCALED_ROPE["full_attention"]}),
    "llama3": ("llama", llama3_tokenizer, {"rope_parameters": _LLAMA3_ROPE}),
    "qwen2": ("qwen2", lambda: qwen_tokenizer("qwen2_5"), _THETA),
    "qwen3": ("qwen3", qwen_tokenizer, _THETA | {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma3_text": ("gemma3_text", gemma_tokenizer, _GEMMA),
    "gemma3": ("gemma3", gemma_tokenizer, _GEMMA | {"rope_parameters": _GEMMA_SCALED_ROPE}),
}


def exportable_model(folder, name, **changes):
    kind, make_tokenizer, options = MODELS[name]
    tokenizer = make_tokenizer()
    turn_end = tokenizer.get_added_vocab().get("<end_of_turn>", tokenizer.eos_token_id)
    text_config = SIZES | {
        "vocab_size": len(tokenizer) + 5,  # real models pad their embeddings too
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": sorted({tokenizer.eos_token_id, turn_end}),
        "pad_token_id": None,
    }
    text_config |= json.loads(json.dumps(options)) | changes  # a copy, since transformers changes what it is given
    if kind == "gemma3":
        config = AutoConfig.for_model(
            kind, text_config=text_config, vision_config=TOWER | {"image_size": 32, "patch_size": 2}
        )
    else:
        config = AutoConfig.for_model(kind, **text_config)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = text_config["eos_token_id"]
    for parameter in model.parameters():
        if parameter.ndim == 1:  # as initialised, all norms are alike and biases are 0
            parameter.data += 0.2 * torch.randn_like(parameter)
    # A runtime holds back a token that is only a part of a character, so letters are made the likely tokens.
    for token_id, row in enumerate(model.get_output_embeddings().weight.data):
        text = tokenizer.decode([token_id]) if token_id < len(tokenizer) else ""
        if not (text.isascii() and text.isalpha()):
            row *= 0.2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if make_tokenizer in (llama2_tokenizer, gemma_tokenizer):
        (folder / "tokenizer.model").write_bytes(_sentencepiece_file(tokenizer))


def _sentencepiece_file(tokenizer):
    """The protocol buffer that such models come with: for each token its text, its score and its type."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    pieces = []
    for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer))):
        kind = 3 if token in tokenizer.all_special_tokens else 6 if token in _BYTE_TOKENS else 1
        text = token.encode()
        piece = (
            bytes([0x0A, len(text)]) + text + b"\x15" + struct.pack("<f", -ranks.get(token, 0)) + bytes([0x18, kind])
        )
        pieces.append(bytes([0x0A, len(piece)]) + piece)
    return b"".join(pieces)
