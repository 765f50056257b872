"""The `Sampler` of a run that samples on a vLLM server. It hands each version of the adapter over, and checks it."""

import shutil
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from random import Random
from typing import TypeVar
from uuid import uuid4

import torch
from torch import Tensor

from evomesh.chat.vllm_client import Sample, VllmClient
from evomesh.core.errors import EvomeshError, Invalid, Unavailable
from evomesh.core.messages import text_message
from evomesh.core.model_servers import VllmServer
from evomesh.core.run_config import RunConfig
from evomesh.model.policy import Policy
from evomesh.model.sampler import Sampler
from evomesh.model.sampling import SamplingParams, Turn
from evomesh.model.vllm.adapter import (
    NOT_APPLIED,
    PROBE_TEMPERATURE,
    RemoteAdapter,
    median_gap,
    run_with_client,
    with_retries,
)

T = TypeVar("T")

_PROBE_TEXT = (
    "Bring the key from the hall to the shed, and then find the lamp. A ferry leaves at 7:45 on weekdays, and takes "
    "twenty minutes. If the wind is strong, it stays in the harbour. How would you get to the island by noon?"
)
# Median gaps between log-probabilities, at the probe's temperature.
_MAX_ROUNDING = 0.125  # bf16 gives about a tenth of this
_MIN_TOLERANCE = 1e-3
_TOLERANCE_BY_ROUNDING = 5
_VISIBLE_CHANGE = 2.5e-3
_CLOSING_SECONDS = 5


def obstacle(config: RunConfig) -> str | None:
    """Why a run can't sample on a vLLM server, if it can't."""
    if config.tune == "all":
        return "all weights are tuned, and the server takes only adapters"
    if config.load_in_4bit:
        return "the base model is loaded in 4 bits, and the server's is not"
    return "the adapter covers experts" if config.lora_experts else None


class VllmSampler(Sampler):
    """For the training thread only. `pin` gives an adapter that another thread may sample with."""

    def __init__(self, server: VllmServer, policy: Policy, owner: str, check_cancelled: Callable[[], None]) -> None:
        """`owner` begins each adapter's name. What an earlier attempt left under that name is removed."""
        self._server = server
        self._policy = policy
        self._prefix = f"evomesh-{owner}-{uuid4().hex[:8]}-"  # an attempt that ends late must spare its successor's
        self._check_cancelled = check_cancelled
        self._version = 0
        self._current: RemoteAdapter | None = None  # once something is to be sampled with this version
        self._pins: Counter[RemoteAdapter] = Counter()
        self._probe_tokens = policy.chat.encode([text_message("user", _PROBE_TEXT)])

        self._remove_adapters(f"evomesh-{owner}-", self._call)
        base = next((model for model in self._call(VllmClient.models) if model.parent is None), None)
        if base is None:
            raise Invalid("The vLLM server lists no base model.")
        limits = [limit for limit in (policy.context_limit, base.max_model_len) if limit]
        policy.context_limit = min(limits, default=None)

        # The server's samples with the weights that were checked last, and our log-probabilities of them.
        self._samples = self._call(lambda client: client.probe(base.id, self._probe_tokens, PROBE_TEMPERATURE))
        with self._without_adapter():
            self._ours, rounding = self._compare(self._samples, PROBE_TEMPERATURE)
            _, gap_without_temperature = self._compare(self._samples, 1)
        if gap_without_temperature < min(rounding, _MAX_ROUNDING):
            raise Invalid(
                "The vLLM server's log-probabilities ignore the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        if rounding > _MAX_ROUNDING:
            raise Invalid(
                f"The vLLM server's model {base.id} is not {policy.name}, or another revision of it: their "
                f"log-probabilities differ by {rounding:.2g}."
            )
        self._tolerance = max(_MIN_TOLERANCE, _TOLERANCE_BY_ROUNDING * rounding)

    def sample(
        self,
        turns: Sequence[Turn],
        sampling: SamplingParams,
        check_cancelled: Callable[[], None],
        *,
        keep: bool = False,
    ) -> None:
        self._current_adapter().sample(turns, sampling, check_cancelled)

    def logprobs(self, turns: Sequence[Turn], check_cancelled: Callable[[], None]) -> list[Tensor]:
        """The worker has the same weights, and shares prefixes."""
        return self._policy.engine.logprobs(turns, check_cancelled)

    def load_weights(self, version: int) -> None:
        """They go to the server only when they are needed, which in imitation is seldom."""
        self._policy.engine.load_weights(version)
        self._version = version
        previous = self._current
        self._current = None
        if previous:
            self.unpin(previous)

    def release_memory(self) -> None:
        """The server manages its own."""

    def pin(self) -> RemoteAdapter:
        """The current weights, which stay on the server until `unpin`."""
        adapter = self._current_adapter()
        self._pins[adapter] += 1
        return adapter

    def unpin(self, adapter: RemoteAdapter) -> None:
        self._pins[adapter] -= 1
        if not self._pins[adapter]:
            del self._pins[adapter]
            self._call(lambda client: client.unload(adapter.name))
            shutil.rmtree(self._server.folder / adapter.name, ignore_errors=True)

    def close(self) -> None:
        """It does not wait for a server that is down, which will have no adapters when it is back."""

        def call_once(work: Callable[[VllmClient], Awaitable[T]]) -> T:
            return run_with_client(self._server, work, _raising_after(_CLOSING_SECONDS))

        with suppress(EvomeshError):
            self._remove_adapters(self._prefix, call_once)

    def _current_adapter(self) -> RemoteAdapter:
        if self._current is None:
            self._current = self._hand_over()
            self._pins[self._current] += 1
        return self._current

    def _hand_over(self) -> RemoteAdapter:
        """Under a name and in a folder that are new, because the server's cached prefixes go by those."""
        name = f"{self._prefix}{self._version}-{uuid4().hex[:8]}"
        folder = self._server.folder / name
        try:
            folder.mkdir(parents=True)
            self._policy.save(folder)
        except OSError as error:
            raise Invalid(f"The vLLM server's `folder` can't be written: {error.strerror}.") from error
        adapter = RemoteAdapter(self._server, name, self._version, self._probe_tokens, self._tolerance)
        adapter.checked_samples = self._call(adapter.load)
        self._check(adapter.checked_samples)
        return adapter

    def _check(self, samples: list[Sample]) -> None:
        ours, gap = self._compare(samples, PROBE_TEMPERATURE)
        if gap > self._tolerance:
            raise Invalid(
                f"With the weights of step {self._version}, the vLLM server's log-probabilities differ from the "
                f"worker's by {gap:.2g}, where rounding explains {self._tolerance:.2g}. {NOT_APPLIED}"
            )
        # One step may change less than rounding does. But a server that rounds alike each time must show some change.
        if samples != self._samples:
            self._samples = samples
            self._ours = ours
        elif median_gap(ours, self._ours) > _VISIBLE_CHANGE:
            raise Invalid(f"The weights of step {self._version} change nothing on the vLLM server. {NOT_APPLIED}")

    def _compare(self, samples: list[Sample], temperature: float) -> tuple[list[float], float]:
        """Our log-probabilities of the server's samples, and their gap to the server's."""
        turns = [Turn(self._probe_tokens, Random(0), [token for token, _ in sample]) for sample in samples]
        with torch.no_grad():
            ours = self._policy.engine.score(turns, temperature).logprobs_T.tolist()
        return ours, median_gap(ours, [logprob for sample in samples for _, logprob in sample])

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        weights = self._policy.copy_weights()
        self._policy.set_weights({name: torch.zeros_like(weight) for name, weight in weights.items()})
        try:
            yield
        finally:
            self._policy.set_weights(weights)

    def _remove_adapters(self, prefix: str, call: Callable[[Callable[[VllmClient], Awaitable[None]]], None]) -> None:
        async def unload_all(client: VllmClient) -> None:
            for model in await client.models():
                if model.id.startswith(prefix):
                    await client.unload(model.id)

        try:
            call(unload_all)
        finally:
            for folder in self._server.folder.glob(f"{prefix}*"):
                shutil.rmtree(folder, ignore_errors=True)

    def _call(self, work: Callable[[VllmClient], Awaitable[T]]) -> T:
        return run_with_client(self._server, lambda client: with_retries(partial(work, client)), self._check_cancelled)


def _raising_after(seconds: float) -> Callable[[], None]:
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise Unavailable("The vLLM server does not answer.")

    return check
