"""What the planner knows of a model. This module imports no torch, so a dry run works in the base install."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evomesh.core.messages import Message, Tool


@dataclass(frozen=True)
class ModelProfile:
    name: str
    parameters: int
    hidden_size: int
    context_limit: int | None
    reasons: bool  # before it replies
    encode: Callable[[list[Message], Sequence[Tool]], list[int]]  # a conversation, under the chat template
    count_tokens: Callable[[str], int]
    hardware: str
    flops: float  # per second, in a large matrix product on that hardware
    in_bf16: bool  # else it computes in fp32
    multiplies_by_kernels: bool = False  # our own, which take most other work out of a step too
