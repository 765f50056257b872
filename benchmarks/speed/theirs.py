"""TRL's side: `GRPOTrainer` on the same model, adapter and tasks."""

import asyncio
import os
from contextlib import ExitStack
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.speed.side import Stopwatch
from benchmarks.speed.work import LEARNING_RATE, MODEL, Noisy, Work
from evomesh.core.tasks import Task
from evomesh.model import hardware, quantization

_MAX_STEPS = 100


class _Timing(TrainerCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._open = ExitStack()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.figures = self._open.enter_context(self._stopwatch.step())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._open.close()


def common_settings(precision: str, attention: str) -> dict[str, Any]:
    """`precision` is the type of the frozen weights, or `autocast`: bf16 for them, and for the adapter's products."""
    return {
        "use_cpu": True,
        "bf16": precision == "autocast",
        "model_init_kwargs": {
            "dtype": "bfloat16" if precision == "autocast" else precision,
            "attn_implementation": attention,
        },
        "activation_checkpointing": False,
        "learning_rate": LEARNING_RATE,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def train(work: Work, stopwatch: Stopwatch, precision: str, attention: str, micro_batch: int) -> None:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    quantization.import_bitsandbytes()  # or peft would have it ask the Hub for a kernel
    hardware.tune_process()  # as on our side: without these allocator settings TRL is much slower
    environment = Noisy(work.environment)
    timing = _Timing(stopwatch)
    rng = Random(0)
    tasks = environment.tasks("train", work.tasks * _MAX_STEPS, rng)
    episodes = work.tasks * work.group_size

    def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        played = asyncio.run(_play(trainer, environment, [tasks[int(number)] for number in prompts]))
        timing.figures["reply_tokens"] = sum(map(sum, played["env_mask"]))
        return played

    def reward(reward: list[float], **_: Any) -> list[float]:
        return reward

    with TemporaryDirectory() as output:
        config = GRPOConfig(
            output_dir=output,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=episodes // micro_batch,
            num_generations=work.group_size,
            max_completion_length=environment.max_new_tokens,
            generation_kwargs={"min_new_tokens": environment.max_new_tokens} if work.fixed_length else None,
            beta=0.0,
            max_steps=_MAX_STEPS,
            shuffle_dataset=False,
            **common_settings(precision, attention),
        )
        GRPOTrainer(
            MODEL,
            reward,
            config,
            Dataset.from_dict({"prompt": [str(number) for number in range(len(tasks))]}),
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
            rollout_func=rollout,
            callbacks=[timing],
        ).train()


async def _play(trainer: GRPOTrainer, environment: Noisy, tasks: list[Task]) -> dict[str, Any]:
    """One batch of TRL's own generation for each turn, as in its tool loop, and one sequence for each episode."""
    tokenizer = trainer.processing_class

    def render(messages: list[dict[str, Any]]) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    episodes = [environment.episode(task) for task in tasks]
    prompts = [render(await episode.reset()) for episode in episodes]
    completions = [[] for _ in tasks]
    masks = [[] for _ in tasks]
    rewards = [0.0] * len(tasks)
    live = list(range(len(tasks)))
    while live:
        replies, *_ = trainer._generate_single_turn([prompts[n] + completions[n] for n in live], None, {}, 1)
        for number, reply in zip(list(live), replies, strict=True):
            feedback = await episodes[number].step(tokenizer.decode(reply, skip_special_tokens=True))
            rewards[number] += feedback.reward["noisy"]
            observed = []
            if feedback.done:
                live.remove(number)
            else:
                end = "" if reply[-1] == tokenizer.eos_token_id else "<|im_end|>"
                text = f"{end}\n<|im_start|>user\n{feedback.observation}<|im_end|>\n<|im_start|>assistant\n"
                observed = tokenizer.encode(text, add_special_tokens=False)
            completions[number] += reply + observed
            masks[number] += [1] * len(reply) + [0] * len(observed)
    return {
        "prompt_ids": prompts,
        "completion_ids": completions,
        "logprobs": None,
        "env_mask": masks,
        "reward": rewards,
    }
