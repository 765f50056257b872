"""Tiny models, made on the spot."""

import asyncio
from random import Random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from evomesh.core.run_config import RunConfig
from evomesh.envs.fetch import Fetch
from evomesh.model.base_models import BaseModelFiles
from evomesh.model.policy import Policy
from evomesh.model.quantization import import_bitsandbytes

import_bitsandbytes()  # before a test uses stock peft, whose import of it would ask the Hub for a kernel

CHATML = (
    "{% for m in messages %}<|start|>{{ m['role'] }} {{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}


async def solve(task):
    episode = Fetch().episode(task)
    messages = await episode.reset()
    for command in (f"find {task.data['thing']}", f"go {task.data['room']}", f"take {task.data['thing']}"):
        feedback = await episode.step(command)
        messages += [{"role": "assistant", "content": command}, {"role": "user", "content": feedback.observation}]
    return messages


def solved(count):
    tasks = [task for split in ("train", "validation", "test") for task in Fetch().tasks(split, count, Random(split))]

    async def solve_all():
        return [await solve(task) for task in tasks]

    return asyncio.run(solve_all())


def word_tokenizer():
    splitter = pre_tokenizers.Whitespace()
    text = " ".join(f"{message['role']} {message['content']}" for messages in solved(200) for message in messages)
    words = ["<|unk|>", "<|start|>", "<|end|>", "seek", *sorted({word for word, _ in splitter.pre_tokenize_str(text)})]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<|unk|>"))
    core.pre_tokenizer = splitter
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<|unk|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        extra_special_tokens=["<|start|>"],
        chat_template=CHATML,
    )


def random_model(folder, kind="llama", tokenizer=None, **options):
    tokenizer = tokenizer or word_tokenizer()
    ids = {"vocab_size": len(tokenizer), "eos_token_id": 2, "pad_token_id": 2, "bos_token_id": 1}
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4} if kind == "gpt2" else SIZES
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **(ids | sizes | {"initializer_range": 0.1} | options))
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def novice(folder):
    """A base model with something to learn: it knows the game, but mostly says `seek` where it must say `find`."""
    model, tokenizer = random_model(folder, "gpt2", n_layer=1, n_inner=32)
    ids = torch.tensor([tokenizer.apply_chat_template(messages[:-1])["input_ids"] for messages in solved(400)])
    replies = (ids[0] == tokenizer.convert_tokens_to_ids("assistant")).nonzero().flatten()[-3:]
    acting = torch.cat([start + torch.arange(3) for start in replies])
    find, seek = tokenizer.convert_tokens_to_ids(["find", "seek"])
    optimizer = torch.optim.AdamW(model.eval().parameters())
    steps = 300
    for step in range(steps):
        batch = ids[torch.randint(len(ids), (24,))]
        targets = torch.nn.functional.one_hot(batch[:, acting + 1], len(tokenizer)).float()
        targets[:, 0, find] = 0.35
        targets[:, 0, seek] = 0.65
        logits = model(batch, attention_mask=torch.ones_like(batch), logits_to_keep=acting).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1)).backward()
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, 4 * (1 - step / steps))
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def load_policy(folder, start=None, **settings):
    return Policy(BaseModelFiles("tiny", folder), RunConfig(**settings), start)
