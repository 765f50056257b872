"""How a run trains. This one model gives the request's fields, the command line's flags and the trainer's settings."""

from typing import Literal

from pydantic import Field

from evomesh.validation import Strict


class Recipe(Strict):
    algorithm: Literal["grpo"] = Field(default="grpo", description="The RL algorithm.")
    steps: int = Field(default=24, ge=1, le=100_000, description="Training steps.")
    batch_size: int = Field(default=4, ge=1, le=1024, description="Tasks a step.")
    group_size: int = Field(default=8, ge=2, le=256, description="Episodes for each task, compared with one another.")
    horizon: int = Field(default=10, ge=1, le=1000, description="The most turns in an episode.")
    learning_rate: float = Field(default=4e-4, gt=0, le=1, description="AdamW's rate, after three warm-up steps.")
    kl_coef: float = Field(default=0.0, ge=0, le=100, description="Weight of the KL penalty to the starting model.")
    temperature: float = Field(default=1.0, ge=0.01, le=10, description="For training. Tests are played greedily.")
    max_new_tokens: int | None = Field(
        default=None, ge=1, le=32_768, description="The most tokens in a reply. By default the environment decides."
    )
    lora_rank: int = Field(default=8, ge=1, le=512, description="Rank of the adapter, on every linear layer.")
    seed: int = Field(default=0, ge=0, le=2**53 - 1, description="All of a run's randomness derives from it.")
    eval_tasks: int = Field(default=64, ge=1, le=10_000, description="Held-out tasks, played before and after.")
