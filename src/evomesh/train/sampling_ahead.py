"""Playing the episodes of later steps on a vLLM server, while the worker updates.

With a lag of k, a step is played with the weights from k updates earlier. That is fixed, and not left to timing, so a
checkpoint can hold those weights and a resumed run takes the same path.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from evomesh.core.errors import Invalid
from evomesh.model.sampler import TokenSampler
from evomesh.model.vllm.adapter import RemoteAdapter
from evomesh.model.vllm.sampler import VllmSampler
from evomesh.train.base import StepBatch
from evomesh.train.context import RunContext

_FILE_PREFIX = "ahead"


class _Closed(Exception):
    """Stops a step that will not be trained on."""


@dataclass
class _StepAhead:
    adapter: RemoteAdapter
    weights: Mapping[str, Tensor]
    lag: int
    batch: Future[StepBatch] | None = None  # once it is queued


class SamplingAhead:
    def __init__(self, context: RunContext, play: Callable[[int, TokenSampler], StepBatch]) -> None:
        sampler = context.policy.sampler
        if not isinstance(sampler, VllmSampler):
            raise Invalid("sampling_lag: it needs a vLLM server for the base model, in EVOMESH_VLLM_SERVERS.")
        if context.ranks.size > 1:
            raise Invalid("sampling_lag: not on a worker with several ranks.")
        self._sampler = sampler
        self._policy = context.policy
        self._lag = context.config.sampling_lag
        self._last_step = context.steps_before + context.config.total_steps
        self._play = play
        self._steps: dict[int, _StepAhead] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sampling ahead")

        self._is_closed = threading.Event()
        check_cancelled = context.check_cancelled

        def check_cancelled_or_closed() -> None:
            check_cancelled()
            if self._is_closed.is_set():
                raise _Closed

        context.check_cancelled = check_cancelled_or_closed

    def collect(self, step: int) -> StepBatch:
        """Queue the steps that the current weights are to play, and wait for this one."""
        for number in range(step, min(step + self._lag, self._last_step) + 1):
            if number not in self._steps:
                self._steps[number] = _StepAhead(self._sampler.pin(), self._policy.copy_weights(), lag=number - step)
            ahead = self._steps[number]
            ahead.batch = ahead.batch or self._thread.submit(copy_context().run, self._play, number, ahead.adapter)
        done = self._steps.pop(step)
        assert done.batch
        batch = done.batch.result()
        batch.sampling_lag = done.lag
        self._sampler.unpin(done.adapter)
        return batch

    def wait(self) -> None:
        """Until the environments are free for other episodes."""
        wait([ahead.batch for ahead in self._steps.values() if ahead.batch])

    def close(self) -> None:
        """Give up the steps that are still ahead."""
        self._is_closed.set()
        self._thread.shutdown(cancel_futures=True)
        self._is_closed.clear()

    def save(self, folder: Path) -> None:
        for step, ahead in self._steps.items():
            save_file(dict(ahead.weights), folder / f"{_FILE_PREFIX}-{step}-{ahead.lag}.safetensors")

    def restore(self, folder: Path) -> None:
        """The caller then tells the sampler of the policy's own version."""
        newest = self._policy.copy_weights()
        for file in sorted(folder.glob(f"{_FILE_PREFIX}-*.safetensors")):
            step, lag = map(int, file.stem.split("-")[1:])
            self._policy.set_weights(load_file(file))
            self._sampler.load_weights(step - 1 - lag)
            self._steps[step] = _StepAhead(self._sampler.pin(), self._policy.copy_weights(), lag)
        self._policy.set_weights(newest)
