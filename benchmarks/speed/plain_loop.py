"""GRPO as a user would write it with transformers and peft: `generate()`, then padded micro-batches."""

import asyncio
from pathlib import Path
from random import Random

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.work import LEARNING_RATE, Noisy, Work
from evomesh.core.tasks import Task
from evomesh.model import hardware


class PlainLoop:
    """The model has no end-of-turn token, so each reply has the environment's `max_new_tokens`."""

    def __init__(self, folder: Path) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a plan for each new length, which slows decoding
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        base = AutoModelForCausalLM.from_pretrained(
            folder, dtype=hardware.precision(), device_map=hardware.device(), use_kernels=False
        )
        base.generation_config.eos_token_id = None
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
        # An adapter in the base's type is the faster choice: peft would cast each layer's input up to fp32.
        self._model = get_peft_model(base, lora, autocast_adapter_dtype=False).eval()
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)

    def step(self, work: Work, environment: Noisy, micro_batch: int) -> int:
        """Returns the number of sampled tokens."""
        self._optimizer.zero_grad()
        tasks = [task for task in environment.tasks("train", work.tasks, Random(0)) for _ in range(work.group_size)]
        ids, sampled, rewards = asyncio.run(self._play(environment, tasks))
        groups = rewards.view(work.tasks, work.group_size)
        advantages = ((groups - groups.mean(1, keepdim=True)) / groups.std(1, keepdim=True)).flatten()
        acting = sampled.nonzero().flatten() - 1
        for rows, credits in zip(ids.split(micro_batch), advantages.split(micro_batch), strict=True):
            logits = self._model(input_ids=rows, logits_to_keep=acting, use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(-1, rows[:, acting + 1, None])[..., 0]
            loss = -(credits[:, None] * logprobs).sum() / (len(ids) * len(acting))
            loss.backward()
        torch.nn.utils.clip_grad_norm_(self._optimizer.param_groups[0]["params"], 1.0)
        self._optimizer.step()
        return len(ids) * len(acting)

    async def _play(self, environment: Noisy, tasks: list[Task]) -> tuple[Tensor, Tensor, Tensor]:
        """The episodes' tokens, which positions were sampled, and the rewards. Their lengths are equal."""
        tokenizer = self._tokenizer
        device = hardware.device()
        episodes = [environment.episode(task) for task in tasks]
        openings = [await episode.reset() for episode in episodes]
        ids = torch.tensor(tokenizer.apply_chat_template(openings, add_generation_prompt=True)["input_ids"]).to(device)
        sampled = [False] * ids.shape[1]
        rewards = torch.zeros(len(tasks))
        cache = None  # kept from turn to turn, so that no history is read twice
        while True:
            output = self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                cache=cache,
                max_new_tokens=environment.max_new_tokens,
                do_sample=True,
                top_k=0,
                return_dict_in_generate=True,
            )
            replies = tokenizer.batch_decode(output.sequences[:, ids.shape[1] :])
            ids = output.sequences
            cache = output.cache
            sampled += [True] * environment.max_new_tokens
            feedbacks = [await episode.step(reply) for episode, reply in zip(episodes, replies, strict=True)]
            rewards += torch.tensor([feedback.reward["noisy"] for feedback in feedbacks])
            if feedbacks[0].done:
                return ids, torch.tensor(sampled, device=device), rewards.to(device)
            texts = [
                f"<|im_end|>\n<|im_start|>user\n{feedback.observation}<|im_end|>\n<|im_start|>assistant\n"
                for feedback in feedbacks
            ]
            observed = torch.tensor(tokenizer(texts)["input_ids"], device=device)
            ids = torch.cat([ids, observed], dim=1)
            sampled += [False] * observed.shape[1]
