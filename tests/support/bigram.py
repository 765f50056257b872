"""A model whose next token depends only on its last one, so that a test knows what it will say.

Its template ends the prompt with another token for each situation. It then calls `get_weather`, or reasons, or says
that it is sunny. After any other token it is unsure, but tends to close a string or a bracket.
"""

from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

ANSWER = "It is sunny in Tromsø."
REASONING = "Hm, so."
END = "<|end|>"
_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if messages[-1].content == 'Go on.' %}<|endless|>"
    "{% elif tools and messages[-1].role != 'tool' %}<|use|>"
    "{% elif enable_thinking %}<|reason|>{% else %}<|answer|>{% endif %}{% endif %}"
)
_SPECIAL = ["<|start|>", "<|use|>", "<|reason|>", "<|answer|>", "<|endless|>", "<tool_call>", "</tool_call>"]
_CHAINS = [
    ["<|use|>", "<tool_call>", b'{"name": "get_weather", "arguments": {"city": "Oslo"}}', "</tool_call>", END],
    ["<|reason|>", b"<think>", b"Hm,", b" so.", b"</think>", b"It"],
    ["<|answer|>", b"It", b" is", b" sunny", b" in Troms\xc3", b"\xb8.", END],  # a character in two tokens
    ["<|endless|>", b" on", b" and", b" on"],
]
_CERTAIN = 40
_LIKELY = 6


def bigram_model(folder):
    tokenizer = _tokenizer()
    width = 320
    sizes = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 100_000}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes, **heads, **ids))

    logits = torch.zeros(len(tokenizer), width)  # of the next token, by the last one
    logits[:, len(tokenizer) :].normal_(std=4)  # spare features, by which an adapter can steer it
    logits[256:, : len(tokenizer)] = -_CERTAIN  # all but the single bytes
    logits[tokenizer.convert_tokens_to_ids(list('"},]'))] = _LIKELY
    for chain in _CHAINS:
        for last, following in pairwise(tokenizer.convert_tokens_to_ids([_spelling(token) for token in chain])):
            logits[following, last] = _CERTAIN
    model.model.embed_tokens.weight.data = torch.eye(len(tokenizer), width)
    model.lm_head.weight.data = logits / width**0.5  # the last norm scales a unit vector by that
    model.model.layers[0].self_attn.o_proj.weight.data.zero_()
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _tokenizer():
    words = [_spelling(token) for chain in _CHAINS for token in chain if isinstance(token, bytes)]
    vocabulary = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END, extra_special_tokens=_SPECIAL, chat_template=_TEMPLATE
    )


def _spelling(token):
    """A byte-level vocabulary writes a space as Ġ, and the other bytes here as in Latin-1."""
    return token.decode("latin-1").replace(" ", "Ġ") if isinstance(token, bytes) else token
