"""TRL's side of imitation: `SFTTrainer` on the same model, adapter and rows."""

from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback, TrainerState
from trl import SFTConfig, SFTTrainer

from benchmarks.speed.sft_work import BATCH_SIZE, LORA_RANK, SftWork
from benchmarks.speed.side import Stopwatch
from benchmarks.speed.theirs import common_settings
from benchmarks.speed.work import MODEL
from evomesh.model import hardware, quantization

# Four packed sequences of this length hold about as many rows as one of evomesh's batches.
_BATCHING = {
    "packing": {"packing": True, "max_length": 224, "per_device_train_batch_size": 4},
    "length_grouping": {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": BATCH_SIZE},
}


class _Timing(TrainerCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._open = ExitStack()

    def on_epoch_begin(self, _: SFTConfig, state: TrainerState, *__: Any, **___: Any) -> None:
        self._figures = self._open.enter_context(self._stopwatch.step())
        self._updates_before = state.global_step

    def on_epoch_end(self, _: SFTConfig, state: TrainerState, *__: Any, **___: Any) -> None:
        self._figures["updates"] = state.global_step - self._updates_before
        self._open.close()


def train(work: SftWork, stopwatch: Stopwatch, precision: str, attention: str, batching: str) -> None:
    quantization.import_bitsandbytes()  # or peft would have it ask the Hub for a kernel
    hardware.tune_process()
    rows = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": intent}]}
        for question, intent in work.rows
    ]
    with TemporaryDirectory() as output:
        SFTTrainer(
            MODEL,
            SFTConfig(
                output_dir=output, num_train_epochs=100, **common_settings(precision, attention), **_BATCHING[batching]
            ),
            train_dataset=Dataset.from_list(rows),
            peft_config=LoraConfig(
                task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"
            ),
            callbacks=[_Timing(stopwatch)],
        ).train()
