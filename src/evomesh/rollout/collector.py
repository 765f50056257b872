"""Collecting episodes: many are played side by side, and their calls to the model are answered in batches."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

from evomesh.chat.openai_client import OpenAIClient
from evomesh.core.completions import ChatModel, ChatRequest, Completion
from evomesh.core.run_config import RunConfig
from evomesh.core.run_metrics import RewardScale
from evomesh.core.tasks import SUCCESS, Task
from evomesh.core.text import shorten
from evomesh.model.policy import Policy
from evomesh.model.ranks import ALONE, Ranks
from evomesh.model.sampler import TokenSampler
from evomesh.rollout import failures
from evomesh.rollout.batcher import run_with_sampler
from evomesh.rollout.callers import Caller, in_slots, run_with_server
from evomesh.rollout.episode_runner import EpisodeRunner
from evomesh.rollout.event_loop import wait_for_all
from evomesh.rollout.mixture import EnvironmentMixture, NamedTask
from evomesh.rollout.record import EpisodeRecord

Model = Policy | OpenAIClient
Script = Callable[[Task, ChatRequest], Awaitable[Completion]]  # a function that replies in a model's place

_MAX_CONCURRENT = 64
_MAX_CONCURRENT_INSTANT = 256  # a product of so many rows nearly reaches a CPU's peak


@dataclass
class Collector:
    model: Model | Script
    mixture: EnvironmentMixture
    config: RunConfig
    _: KW_ONLY
    ranks: Ranks = ALONE
    check_cancelled: Callable[[], None] = lambda: None  # raises once the run is to stop
    reward_scale: RewardScale = field(default_factory=RewardScale)
    # Changes what the model reads, and not what is recorded.
    rewrite_request: Callable[[Task, ChatRequest], ChatRequest] = lambda _, request: request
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
            callers = in_slots([partial(ask, index) for index in range(len(requests))], _MAX_CONCURRENT)
            loop = self.mixture.loop
            if isinstance(model, OpenAIClient):
                run_with_server(model, callers, loop, temperature, None, self.check_cancelled)
            else:
                run_with_sampler(model, callers, loop, temperature, max_new_tokens, self.check_cancelled)
            return [answers[index] for index in range(len(requests))]

        return self.ranks.on_first(ask_all)

    def _play_share(
        self, episodes: Sequence[EpisodeRecord], horizon: int, temperature: float, sampler: TokenSampler | None
    ) -> list[EpisodeRecord]:
        mixture = self.mixture
        model = self.model
        local: list[Caller] = []
        on_runners: list[Caller] = []  # the runners decide how many of these are played at a time
        for episode in episodes:
            caller = partial(self._play_one, episode, horizon)
            if episode.environment in mixture.agents:
                on_runners.append(caller)
            else:
                local.append(caller)
        is_instant = isinstance(model, Policy) and all(source.is_instant for source in mixture.sources.values())
        callers = in_slots(local, _MAX_CONCURRENT_INSTANT if is_instant else _MAX_CONCURRENT) + on_runners

        mixture.begin_batch()
        if isinstance(model, OpenAIClient):
            # Only a limit that the run has set applies: one that suits a small model would cut a reasoning one short.
            max_tokens = mixture.max_new_tokens if self.config.max_new_tokens else None
            self._ignored_parameters |= run_with_server(
                model, callers, mixture.loop, temperature, max_tokens, self.check_cancelled
            )
        elif isinstance(model, Policy):
            self._ignored_parameters |= run_with_sampler(
                model,
                callers,
                mixture.loop,
                temperature,
                mixture.max_new_tokens,
                self.check_cancelled,
                calls_trickle=bool(on_runners),
                sampler=sampler,
            )
        else:
            mixture.loop.run(wait_for_all([caller(_no_model) for caller in callers]), self.check_cancelled)
        return list(episodes)

    async def _play_one(self, episode: EpisodeRecord, horizon: int, chat_model: ChatModel) -> None:
        # The mixture has made one for each environment.
        episode_runner: EpisodeRunner = self.mixture.episode_runners[episode.environment]

        async def ask(request: ChatRequest, seed: str) -> Completion:
            request = self.rewrite_request(episode.task, request)
            if isinstance(self.model, Model):
                started = time.monotonic()
                completion = await chat_model(request, seed)
                episode.reply_seconds.append(time.monotonic() - started)
                return completion
            return await episode_runner.with_timeout(self.model(episode.task, request))

        await episode_runner.play(episode, ask, horizon)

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
            has_grade = episode.has_rewards and SUCCESS in self.mixture.sources[episode.environment].reward_weights
            grade = episode.reward_parts.get(SUCCESS, 0.0) if has_grade else None
            reward = sum(episode.turn_rewards)
            self.reward_scale.note(episode.environment, reward, grade, states_success=episode.states_success)
        self.reward_scale.lacked_success = not self.reward_scale.defines_success


async def _no_model(request: ChatRequest, seed: str) -> Completion:
    raise AssertionError("a script needs no model")
