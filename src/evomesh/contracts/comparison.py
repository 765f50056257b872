"""The reply of /agentgym/train/comparison."""

from pydantic import BaseModel, Field

from evomesh.core.run_metrics import Metric

MAX_COMPARED = 20


class ComparedRun(BaseModel):
    run_id: str
    model: str = Field(description="The run or the base model whose weights were tested.")
    metric: Metric
    score: float
    interval: tuple[float, float] | None = Field(description="The score's 95% interval.")
    difference: float | None = Field(description="The score, less that of the first run, if both have one metric.")
    difference_interval: tuple[float, float] | None
    latency_seconds: float | None = Field(description="The median for one reply at a time, if it was timed.")
    prompt_tokens: float | None = Field(description="The mean for a task, over all of its turns.")
    completion_tokens: float | None


class Comparison(BaseModel):
    tasks: int = Field(description="Those that all runs were tested on.")
    left_out: int = Field(description="How many more the largest test had.")
    runs: list[ComparedRun]
