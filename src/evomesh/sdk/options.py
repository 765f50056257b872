"""The keyword arguments of the client, for editors and type checkers. docs/generate.py writes this file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Table = Any  # a path, `hf:OWNER/NAME`, a list of dicts, a DataFrame or a dataset


class TrainOptions(TypedDict, total=False):
    tasks: Table
    validation_file: Table
    test_file: Table
    corpus: Table
    subset: str | None
    schema: str | os.PathLike[str] | Mapping[str, Any] | None
    run_id: str | None
    scorer: str | None
    prompts_only: bool | None
    prompt_column: str | Sequence[str] | None
    answer_column: str | None
    choices_column: str | Sequence[str] | None
    schema_column: str | None
    first_choice: Literal["0", "1"] | None
    empty_answer: str | None
    header: str | None
    rows: str | None
    sheet: str | None
    encoding: str | None
    decimal_mark: Literal[".", ","] | None
    base_model: str | None
    publish: Literal["both", "model", "dataset", "none"] | None
    base_revision: str | None
    task_versions: Mapping[str, Any] | None
    algorithm: str | None
    steps: int | None
    epochs: float | None
    budget: int | None
    stages: Sequence[Any] | None
    batch_size: int | None
    group_size: int | None
    seed: int | None
    eval_tasks: int | None
    eval_split: Literal["test", "validation", "train"] | None
    timed_tasks: int | None
    validate_every: int | None
    early_stopping: int | None
    metric: str | None
    gate_level: float | None
    deadline: float | None
    device: Literal["cpu", "cuda"] | None
    mix: Mapping[str, Any] | None
    system_prompt: str | None
    thinking: bool | None
    worked_examples: int | None
    warm_start: int | None
    warm_start_batch_size: int | None
    warm_start_learning_rate: float | None
    env_timeout: float | None
    resources: Mapping[str, Any] | None
    runner_wait: float | None
    judge: str | None
    rubric: str | None
    judge_budget: int | None
    teacher: str | None
    teacher_hint: str | None
    from_run: str | None
    resume_run: str | None
    trajectories_from: str | None
    replay: Literal["solutions", "successes"] | None
    tasks_from: str | None
    tune: Literal["lora", "all"] | None
    lora_rank: int | None
    lora_experts: bool | None
    load_in_4bit: bool | None
    merge: bool | None
    gguf: bool | None
    memory_budget_gb: float | None
    horizon_schedule: Sequence[Any] | None
    horizon: int | None
    max_repeats: int | None
    temperature: float | None
    max_new_tokens: int | None
    reward_weights: Mapping[str, Any] | None
    learning_rate: float | None
    lr_schedule: Literal["constant", "linear"] | None
    passes: int | None
    clip: float | None
    kl_coef: float | None
    beta: float | None
    entropy_coef: float | None
    discount: float | None
    gae_lambda: float | None
    sampling_lag: int | None
    resample_rounds: int | None
    patience: int | None
    apo_resource: str | None
    critic_model: str | None
    beam_width: int | None
    branches: int | None
    validation_batch: int | None


class PromptOptions(TypedDict, total=False):
    prompt_column: str | Sequence[str] | None
    choices_column: str | Sequence[str] | None
    schema_column: str | None
    header: str | None
    rows: str | None
    sheet: str | None
    encoding: str | None
    schema: str | os.PathLike[str] | Mapping[str, Any] | None
    max_new_tokens: int | None
    concurrency: int | None
