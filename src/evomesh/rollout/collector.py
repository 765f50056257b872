"""Collecting episodes: many are played side by side, and their calls to the model are sampled in batches.

Episodes are coroutines on the episode thread. `_RequestBatcher` gathers their requests there, and hands each batch to
the training thread, which calls the sampler. That is the only hand-over between threads.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from evomesh.chat.openai_client import OpenAIClient
from evomesh.chat.openai_requests import sampling_parameters
from evomesh.core.completions import ChatModel, ChatRequest, Completion
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import RewardScale
from evomesh.core.tasks import SUCCESS
from evomesh.core.text import shorten
from evomesh.model.policy import Policy
from evomesh.model.ranks import ALONE, Ranks
from evomesh.model.sampler import TokenSampler, decode_completion, encode_request
from evomesh.model.sampling import SamplingParams, Turn
from evomesh.rollout import failures
from evomesh.rollout.episode_runner import EpisodeRunner
from evomesh.rollout.event_loop import POLL_SECONDS, EventLoopThread, wait_for_all
from evomesh.rollout.mixture import EnvironmentMixture, NamedTask
from evomesh.rollout.record import EpisodeRecord

Model = Policy | OpenAIClient
_Caller = Callable[[ChatModel], Awaitable[None]]  # a coroutine that calls the model, such as an episode

_MAX_CONCURRENT = 64
_MAX_CONCURRENT_INSTANT = 256  # a product of so many rows nearly reaches a CPU's peak
_FILL_SECONDS = 0.02  # how long the model waits for slow environments, to fill its batch
# Calls from agents trickle in, so the model waits until they pause, but not for ever.
_PAUSE_SECONDS = 0.05
_MAX_PAUSES = 10


@dataclass
class Collector:
    model: Model
    mixture: EnvironmentMixture
    config: RunConfig
    _: KW_ONLY
    ranks: Ranks = ALONE
    check_cancelled: Callable[[], None] = lambda: None  # raises once the run is to stop
    reward_scale: RewardScale = field(default_factory=RewardScale)
    _ignored_parameters: set[str] = field(default_factory=set, init=False)

    def play(
        self,
        tasks: Sequence[NamedTask],
        seed: str,
        *,
        samples: int = 1,
        horizon: int = 0,
        temperature: float = 0,
        held_out: bool = False,
        sampler: TokenSampler | None = None,
    ) -> list[EpisodeRecord]:
        """Play each task `samples` times. By default greedily, up to the run's horizon, with the policy's sampler."""
        horizon = horizon or self.config.horizon
        play_share = partial(self._play_share, horizon=horizon, temperature=temperature, sampler=sampler)

        def play_on_all_ranks(episodes: list[EpisodeRecord]) -> list[EpisodeRecord]:
            if self.mixture.agents:  # only the first rank reaches the runners
                return self.ranks.on_first(lambda: play_share(episodes))
            return self.ranks.split(episodes, play_share)

        unplayed = [
            EpisodeRecord(environment, task, sample, seed=f"{seed}/{task.id}/{sample}")
            for environment, task in tasks
            for sample in range(samples)
        ]
        episodes = play_on_all_ranks(unplayed)
        if held_out:
            episodes = failures.retry_held_out(episodes, play_on_all_ranks)
        else:
            failures.find_causes(episodes, play_on_all_ranks)
            self._warn_of_lost(episodes)
        self._warn_of_ignored_parameters()
        self._note_rewards(episodes)
        failures.give_lowest_reward(episodes, self.reward_scale.lowest)
        return episodes

    def complete(
        self, model: Model, requests: Sequence[ChatRequest], seed: str, temperature: float, max_new_tokens: int
    ) -> list[Completion | Exception]:
        """A model's answer to each request outside any episode, or why there is none."""
        answers: dict[int, Completion | Exception] = {}

        async def ask(index: int, chat_model: ChatModel) -> None:
            try:
                with self.mixture.loop.interruptible():
                    answers[index] = await chat_model(requests[index], f"{seed}/{index}")
            except Exception as error:  # noqa: BLE001 (the caller decides)
                answers[index] = error

        def ask_all() -> list[Completion | Exception]:
            callers = _in_slots([partial(ask, index) for index in range(len(requests))], _MAX_CONCURRENT)
            if isinstance(model, OpenAIClient):
                self._run_with_server(model, callers, temperature, max_tokens=None)
            else:
                self._run_with_sampler(model, callers, temperature, max_new_tokens, calls_trickle=False)
            return [answers[index] for index in range(len(requests))]

        return self.ranks.on_first(ask_all)

    def _play_share(
        self, episodes: Sequence[EpisodeRecord], horizon: int, temperature: float, sampler: TokenSampler | None
    ) -> list[EpisodeRecord]:
        mixture = self.mixture
        local: list[_Caller] = []
        on_runners: list[_Caller] = []  # the runners decide how many of these are played at a time
        for episode in episodes:
            # The mixture has made one for each environment.
            episode_runner: EpisodeRunner = mixture.episode_runners[episode.environment]
            caller = partial(episode_runner.play, episode, horizon=horizon)
            if episode.environment in mixture.agents:
                on_runners.append(caller)
            else:
                local.append(caller)

        mixture.begin_batch()
        if isinstance(self.model, OpenAIClient):
            # Only a limit that the run has set applies: one that suits a small model would cut a reasoning one short.
            max_tokens = mixture.max_new_tokens if self.config.max_new_tokens else None
            callers = _in_slots(local, _MAX_CONCURRENT) + on_runners
            self._run_with_server(self.model, callers, temperature, max_tokens)
        else:
            is_instant = all(source.is_instant for source in mixture.sources.values())
            callers = _in_slots(local, _MAX_CONCURRENT_INSTANT if is_instant else _MAX_CONCURRENT) + on_runners
            self._run_with_sampler(
                self.model,
                callers,
                temperature,
                mixture.max_new_tokens,
                calls_trickle=bool(on_runners),
                sampler=sampler,
            )
        return list(episodes)

    def _run_with_server(
        self, server: OpenAIClient, callers: list[_Caller], temperature: float, max_tokens: int | None
    ) -> None:
        async def ask(request: ChatRequest, seed: str) -> Completion:
            self._ignored_parameters |= request.parameters.keys() & {"temperature"}  # the others are passed on
            return await server.ask(request, temperature, max_tokens)

        self.mixture.loop.run(wait_for_all([caller(ask) for caller in callers]), self.check_cancelled)

    def _run_with_sampler(
        self,
        policy: Policy,
        callers: list[_Caller],
        temperature: float,
        max_new_tokens: int,
        *,
        calls_trickle: bool,
        sampler: TokenSampler | None = None,
    ) -> None:
        """The callers run on the episode thread, while this thread samples the batches that they ask for."""
        loop = self.mixture.loop
        sampling = SamplingParams(temperature, max_new_tokens, policy.chat.stop_ids)
        batcher = _RequestBatcher(policy, sampling, loop, self._ignored_parameters, calls_trickle=calls_trickle)
        with loop.running(batcher.run(callers)) as outcome:
            outcome.add_done_callback(lambda _: batcher.batches.put(None))
            try:
                while not outcome.done():
                    self.check_cancelled()
                    loop.raise_if_stuck()
                    batch = batcher.next_batch()
                    if batch:
                        # A result's last bits depend on its batch, so only batches that recur may reach the update.
                        keep = batch.is_reproducible and temperature > 0
                        (sampler or policy.sampler).sample(batch.turns, sampling, self.check_cancelled, keep=keep)
                        batch.sampled.set_result(None)
            finally:
                policy.sampler.release_memory()
        outcome.result()

    def _warn_of_lost(self, episodes: Sequence[EpisodeRecord]) -> None:
        for episode in episodes:
            if episode.is_lost:
                self.mixture.warn(
                    f"Some training episodes of {episode.environment} met an outage, and are neither scored nor "
                    "trained on. The first: ",
                    shorten(episode.error or "", 300),
                )

    def _warn_of_ignored_parameters(self) -> None:
        if self._ignored_parameters:
            names = shorten(", ".join(sorted(self._ignored_parameters)), 300)
            self.mixture.warn(
                "The run decides how the model samples, so these parameters of calls don't apply: ", names
            )

    def _note_rewards(self, episodes: Sequence[EpisodeRecord]) -> None:
        for episode in episodes:
            if episode.error:
                continue
            has_grade = SUCCESS in self.mixture.sources[episode.environment].reward_weights
            grade = episode.reward_parts.get(SUCCESS, 0.0) if has_grade else None
            reward = sum(episode.turn_rewards)
            self.reward_scale.note(episode.environment, reward, grade, states_success=episode.states_success)
        self.reward_scale.lacked_success = not self.reward_scale.defines_success


@dataclass
class _PendingRequest:
    seed: str
    turn: Turn
    sampled: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _TurnBatch:
    turns: list[Turn]
    is_reproducible: bool  # which turns it holds does not depend on timing
    sampled: Future[None] = field(default_factory=Future)


class _RequestBatcher:
    """A `ChatModel` that holds requests back until every caller waits, or until waiting any longer does not pay."""

    def __init__(
        self, policy: Policy, sampling: SamplingParams, loop: EventLoopThread, ignored: set[str], *, calls_trickle: bool
    ) -> None:
        """`ignored` collects the names of the requests' parameters that don't apply."""
        self.batches: SimpleQueue[_TurnBatch | None] = SimpleQueue()  # None only wakes the training thread
        self._policy = policy
        self._sampling = sampling
        self._loop = loop
        self._ignored = ignored
        self._fill_seconds = _PAUSE_SECONDS if calls_trickle else _FILL_SECONDS
        self._fill_rounds = _MAX_PAUSES if calls_trickle else 1
        self._active_callers = 0
        self._pending: list[_PendingRequest] = []
        self._changed = asyncio.Event()

    def next_batch(self) -> _TurnBatch | None:
        """For the training thread. None if no batch comes soon."""
        try:
            return self.batches.get(timeout=POLL_SECONDS)
        except Empty:
            return None

    async def run(self, callers: list[_Caller]) -> None:
        waits_before = self._loop.waits
        self._active_callers = len(callers)
        tasks = [asyncio.create_task(self._run_caller(caller)) for caller in callers]
        try:
            with self._loop.interruptible():
                while await self._fill_batch():
                    requests = sorted(self._pending, key=lambda request: request.seed)
                    self._pending = []
                    # Until an environment has had to wait, the batches don't depend on timing.
                    is_reproducible = self._loop.waits == waits_before
                    turns = [request.turn for request in requests]
                    await self._hand_to_training_thread(_TurnBatch(turns, is_reproducible))
                    for request in requests:
                        request.sampled.set()
        finally:
            await wait_for_all(tasks)

    async def _run_caller(self, caller: _Caller) -> None:
        try:
            await caller(self._complete)
        finally:
            self._active_callers -= 1
            self._changed.set()

    async def _complete(self, request: ChatRequest, seed: str) -> Completion:
        self._ignored |= sampling_parameters(request)
        pending = _PendingRequest(seed, encode_request(self._policy, request, seed, self._sampling))
        self._pending.append(pending)
        self._changed.set()
        await pending.sampled.wait()
        return decode_completion(self._policy, request, pending.turn, self._sampling)

    async def _hand_to_training_thread(self, batch: _TurnBatch) -> None:
        batch.sampled.set_running_or_notify_cancel()  # so that an interruption here can't cancel it under the sampler
        self.batches.put(batch)
        await asyncio.wrap_future(batch.sampled)

    async def _fill_batch(self) -> bool:
        """Returns False once every caller is done."""
        await self._until(lambda: bool(self._pending) or not self._active_callers)
        for _ in range(self._fill_rounds):
            before = len(self._pending)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._fill_seconds):
                    await self._until(lambda: len(self._pending) >= self._active_callers)
            if len(self._pending) == before:
                break
        return self._active_callers > 0

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


def _in_slots(callers: Sequence[_Caller], max_slots: int) -> list[_Caller]:
    """At most so many callers, which between them run the given ones in order."""
    queue = iter(callers)

    async def slot(model: ChatModel) -> None:
        for caller in queue:
            await caller(model)

    return [slot] * min(len(callers), max_slots)
