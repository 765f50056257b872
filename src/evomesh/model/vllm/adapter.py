"""One version of the weights on a vLLM server, and sampling with it. Any one thread at a time may use it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from evomesh.chat.messages import JsonObject
from evomesh.chat.vllm_client import Sample, VllmClient
from evomesh.core.concurrency import race
from evomesh.core.errors import Invalid, NotFound, Unavailable
from evomesh.core.model_servers import VllmServer
from evomesh.model.constraints import GrammarConstraint
from evomesh.model.sampling import SamplingParams, Turn

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_FOR_SECONDS = 600  # a large model takes minutes to load again
_POLL_SECONDS = 0.2
PROBE_TEMPERATURE = 2  # not 1, to see if the server applies it, and high, so that few tokens are certain
NOT_APPLIED = "It has a stale adapter or prefix cache, or ignores some of the adapter's layers."


def median_gap(first: Sequence[float], second: Sequence[float]) -> float:
    """In bf16 a few tokens differ widely by rounding alone, so a mean would raise false alarms."""
    return median(abs(one - other) for one, other in zip(first, second, strict=True))


def run_with_client(
    server: VllmServer, work: Callable[[VllmClient], Awaitable[T]], check_cancelled: Callable[[], None]
) -> T:
    """It blocks, and looks up now and then to see if it is cancelled."""
    results: list[T] = []

    async def run() -> None:
        async with VllmClient.connect(server) as client:
            results.append(await work(client))

    async def watch() -> None:
        while True:
            check_cancelled()
            await asyncio.sleep(_POLL_SECONDS)

    asyncio.run(race(run, watch))
    return results[0]


async def with_retries(work: Callable[[], Awaitable[T]], progress: Callable[[], int] = lambda: 0) -> T:
    """For as long as a server may take to restart, from the first failure since the work's `progress` last changed."""
    first_failures: dict[int, float] = {}  # by progress

    def has_failed_too_long(_: RetryCallState) -> bool:
        now = time.monotonic()
        return now - first_failures.setdefault(progress(), now) > _RETRY_FOR_SECONDS

    def log_first(state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            log.warning("%s Trying again.", state.outcome.exception())

    async def attempt() -> T:
        return await work()

    retrying = AsyncRetrying(
        retry=retry_if_exception_type(Unavailable),
        wait=wait_exponential(multiplier=0.1, max=5),
        stop=has_failed_too_long,
        before_sleep=log_first,
        reraise=True,
    )
    return await retrying(attempt)


@dataclass(eq=False)
class RemoteAdapter:
    server: VllmServer
    name: str  # on the server, and of its folder
    version: int
    probe_prompt: list[int]
    tolerance: float
    checked_samples: list[Sample] = field(default_factory=list)  # of the probe, which our own engine agreed with

    async def load(self, client: VllmClient) -> list[Sample]:
        """Returns the server's samples of the probe."""
        await client.load(self.name, self.name)
        try:
            return await client.probe(self.name, self.probe_prompt, PROBE_TEMPERATURE)
        except NotFound as error:  # it has restarted since
            raise Unavailable(str(error)) from error

    async def _load_again(self, client: VllmClient) -> None:
        """The engine may be busy or have newer weights, so the server is compared with its own earlier samples."""
        gaps = []
        for before, now in zip(self.checked_samples, await self.load(client), strict=True):
            for (token, logprob), (new_token, new_logprob) in zip(before, now, strict=True):
                if new_token != token:  # now and then, rounding alone does that
                    break
                gaps.append(abs(new_logprob - logprob))
        if not gaps or median(gaps) > self.tolerance:
            raise Invalid(
                f"After a failure, the vLLM server samples differently with the weights of step {self.version}. It "
                "has come back with another model or other flags."
            )

    def sample(
        self,
        turns: Sequence[Turn],
        sampling: SamplingParams,
        check_cancelled: Callable[[], None],
        *,
        keep: bool = False,
    ) -> None:
        run_with_client(self.server, partial(self._sample_all, turns, sampling), check_cancelled)

    async def _sample_all(self, turns: Sequence[Turn], sampling: SamplingParams, client: VllmClient) -> None:
        seeds = [turn.rng.getrandbits(63) for turn in turns]
        slots = asyncio.Semaphore(self.server.concurrency)
        is_in_doubt = False

        async def sample_in_slot(turn: Turn, seed: int) -> None:
            async with slots:
                await self._sample(client, turn, sampling, seed)

        async def sample_unfinished() -> None:
            """After any failure the server may have restarted, without the adapter or with another model."""
            nonlocal is_in_doubt
            if is_in_doubt:
                await self._load_again(client)
            is_in_doubt = True
            try:
                async with asyncio.TaskGroup() as group:
                    for turn, seed in zip(turns, seeds, strict=True):
                        if not sampling.finished(turn):
                            group.create_task(sample_in_slot(turn, seed))
            except ExceptionGroup as errors:
                error = errors.exceptions[0]
                raise Unavailable(str(error)) if isinstance(error, NotFound) else error from None

        await with_retries(sample_unfinished, lambda: sum(map(sampling.finished, turns)))
        for turn in turns:
            turn.weights_version = self.version
            _record_masks(turn)

    async def _sample(self, client: VllmClient, turn: Turn, sampling: SamplingParams, seed: int) -> None:
        options: JsonObject = {
            "temperature": sampling.temperature,
            "max_tokens": sampling.limit(turn),
            "seed": seed,
            "stop_token_ids": sorted(sampling.stop_ids),
            "ignore_eos": True,  # only our stop tokens count
        }
        if turn.constraint:
            assert isinstance(turn.constraint, GrammarConstraint)
            options["structured_outputs"] = {"grammar": turn.constraint.grammar}
        turn.sampled.clear()
        turn.logprobs.clear()
        async with aclosing(client.generate(self.name, turn.context, options)) as tokens:
            async for token, logprob in tokens:
                turn.sampled.append(token)
                turn.logprobs.append(logprob)
                if turn.on_token:
                    turn.on_token(turn.sampled)
                if sampling.finished(turn):  # also at a stop string, which the server does not know of
                    return
        raise Unavailable("The vLLM server ended a reply early.")


def _record_masks(turn: Turn) -> None:
    if turn.constraint is None:
        return
    turn.masks = [turn.constraint.mask_after(turn.sampled[:length]) for length in range(len(turn.sampled))]
    for token, mask in zip(turn.sampled, turn.masks, strict=True):
        if not int.from_bytes(mask[token // 8 : token // 8 + 1]) >> token % 8 & 1:
            raise Invalid(
                "The vLLM server sampled a token that the reply's schema forbids. Start it with "
                "--structured-outputs-config.backend guidance."
            )
