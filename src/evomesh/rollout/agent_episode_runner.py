"""Playing an episode that a user's agent drives: answering its calls, and recording the attempt that counts."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from evomesh.contracts.rollouts import Result, Reward, RolloutOutcome, RolloutSettings
from evomesh.core.completions import CONTEXT_FULL, HORIZON, ChatModel, ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Fault
from evomesh.core.tasks import SUCCESS, Cause, Ending, Resources
from evomesh.data.trajectories.conversations import group_into_branches
from evomesh.envs.agent_env import AgentEnvironment, Runners
from evomesh.envs.causes import OUTAGE_STATUSES
from evomesh.rollout.episode_runner import EpisodeRunner
from evomesh.rollout.event_loop import EnvironmentTimeout, EventLoopThread
from evomesh.rollout.record import EpisodeRecord

_LIMIT_ENDINGS: dict[str | None, Ending] = {HORIZON: "horizon", CONTEXT_FULL: "context_full"}

_Call = tuple[ChatRequest, Completion]


class _AttemptFailed(Fault):
    def __init__(self, reason: str | None, cause: Cause) -> None:
        super().__init__(reason)
        self.cause = cause


@dataclass
class _AttemptCalls:
    """The calls that one attempt has made to the model."""

    answered: list[_Call] = field(default_factory=list)
    latest: dict[str, asyncio.Task[Completion]] = field(default_factory=dict)  # by the request's digest
    repeats: Counter[str] = field(default_factory=Counter)  # likewise
    admitted: dict[str, bool] = field(default_factory=dict)  # by the request's id: all of its choices, or none
    turns_used: int = 0  # answered, or being answered


class AgentEpisodeRunner(EpisodeRunner):
    source: AgentEnvironment

    def __init__(
        self,
        name: str,
        source: AgentEnvironment,
        loop: EventLoopThread,
        reward_weights: Mapping[str, float],
        timeout: float,
        runners: Runners | None,
        warn: Callable[..., None],
    ) -> None:
        super().__init__(name, source, loop, reward_weights, timeout)
        self.resources: Resources = {}
        self.has_judge = False
        self._runners = runners
        self._warn = warn

    async def play(self, episode: EpisodeRecord, model: ChatModel, horizon: int) -> None:
        started = time.monotonic()
        try:
            outcome, calls = await self._run_rollout(episode, model, horizon)
        except Fault as error:
            self._fail(episode, error, "outage")
            return
        episode.elapsed = time.monotonic() - started
        self._record(episode, calls, outcome)
        try:
            with self._loop.interruptible():
                await self._judge(episode, outcome)
        except _AttemptFailed as error:
            self._fail(episode, error, error.cause)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (a plug-in scorer may raise anything)
            self._fail(episode, error)

    async def _run_rollout(
        self, episode: EpisodeRecord, model: ChatModel, horizon: int
    ) -> tuple[RolloutOutcome, list[_Call]]:
        """Returns how the rollout ended, and the calls whose answers reached its last attempt."""
        assert self._runners
        attempts: defaultdict[int, _AttemptCalls] = defaultdict(_AttemptCalls)
        answering: list[asyncio.Task[Completion]] = []

        async def answer(attempt: int, request: ChatRequest) -> Completion:
            calls = attempts[attempt]
            request = request.with_system_prompt(self.system_prompt)
            digest = request.digest()
            earlier = calls.latest.get(digest)
            can_repeat = earlier is not None and not (earlier.done() and earlier.exception())
            # An answer that got lost on its way is given again, so that no turn is trained which the agent never saw.
            if not (request.again and can_repeat):
                calls.latest[digest] = asyncio.create_task(_complete(calls, request, model, episode.seed, horizon))
                answering.append(calls.latest[digest])
            return await asyncio.shield(calls.latest[digest])

        settings = RolloutSettings(
            agent=self.name,
            resources=self.resources,
            timeout=self._timeout,
            attempts=self.source.spec.attempts,
            retry_on=self.source.spec.retry_on,
        )
        try:
            with self._loop.interruptible():
                rollout = self._runners.run(settings, episode.task.id, self.source.task_for_agent(episode.task), answer)
                outcome = await self._loop.wait_for(self.name, rollout, None)
        finally:
            for task in answering:
                if not task.done():
                    task.cancel()
                elif not task.cancelled():
                    task.exception()  # or asyncio logs that nobody looked at it
        return outcome, [attempts[outcome.attempt].answered[turn] for turn in outcome.delivered]

    def _record(self, episode: EpisodeRecord, calls: list[_Call], outcome: RolloutOutcome) -> None:
        conversations = group_into_branches(
            (request.messages, request.tools, completion.message) for request, completion in calls
        )
        if conversations:
            episode.messages = conversations[0].messages
            episode.tools = conversations[0].tools
            episode.prompt_length = conversations[0].prompt_length
            episode.branches = conversations[1:]
        for request, completion in calls:
            episode.add_completion(request, completion)
        completions = [completion for _, completion in calls]

        result = outcome.result
        if self.source.scorer and result.printed:  # or a model whose words are printed would write its own reward
            result.answer = result.printed
            result.reward = None
        episode.answer = result.answer
        if completions:
            if episode.answer is None:
                episode.answer = completions[-1].message["content"]
            episode.unfinished = _source_of(episode.answer or "", completions).unfinished
        episode.turn_rewards = [0.0] * max(1, len(calls))
        episode.metadata = {"rollout_id": outcome.id} | outcome.model_dump(include={"attempt", "resources", "spans"})

    async def _judge(self, episode: EpisodeRecord, outcome: RolloutOutcome) -> None:
        result = outcome.result
        limit = self._limit_reached(outcome)
        turns = len(episode.turn_rewards)
        if len(result.turn_rewards) > turns:
            raise Fault(f"it gave rewards for {len(result.turn_rewards)} turns, and called the model in {turns}")
        for turn, reward in enumerate(result.turn_rewards):
            self._add_reward(episode, reward, turn)
        if outcome.status == "succeeded":
            self._add_reward(episode, await self._final_reward(episode, result))
        else:
            episode.metadata["failed_at_limit"] = True

        episode.set_success(result.success)
        episode.ending = "done"
        scorer_decides = self.source.scorer and result.reward is None and result.success is None
        if not episode.success and limit:
            episode.ending = limit
        elif not episode.success and scorer_decides and episode.unfinished:
            episode.ending = "unfinished"

    def _limit_reached(self, outcome: RolloutOutcome) -> Ending | None:
        """Running out of turns or context is the model's doing, and counts. Any other failure is raised."""
        refusal = outcome.refusal
        limit = _LIMIT_ENDINGS.get(refusal.code) if refusal else None
        if refusal and not limit:  # even if the agent caught it, and gave a reward
            raise _AttemptFailed(refusal.message, "outage" if refusal.status in OUTAGE_STATUSES else "unclear")
        if outcome.status == "timeout" and not limit:
            raise EnvironmentTimeout(outcome.error)
        if outcome.status == "failed" and not limit:
            raise _AttemptFailed(outcome.error, outcome.result.cause or "unclear")
        if outcome.status not in ("succeeded", "failed", "timeout"):  # it lost its runner
            raise _AttemptFailed(outcome.error, "outage")
        if (
            refusal
            and outcome.error
            and str(refusal.code) not in outcome.error
            and refusal.message not in outcome.error
        ):
            self._warn(
                f"{self.name} failed after running out of turns or context, and that is no fault. The first time: ",
                outcome.error,
            )
        return limit

    async def _final_reward(self, episode: EpisodeRecord, result: Result) -> Reward:
        if result.reward is not None:
            if self.source.scorer and isinstance(result.reward, float) and abs(result.reward) > 1:
                self._warn(f"{self.name} returned a number, which is its reward. To have it scored, return it as text.")
            return result.reward
        if result.success is not None:
            return float(result.success) if SUCCESS in self._weights else 0.0
        if self.source.scorer and episode.unfinished:
            return 0.0
        if self.source.scorer:
            return await self.with_timeout(self.source.score(episode.answer or "", episode.task))
        if not result.turn_rewards and self.has_judge:
            episode.has_rewards = False
        elif not result.turn_rewards:
            self._warn(f"{self.name} returned no reward, and its tasks have no scorer. That counts as 0.")
        return 0.0


async def _complete(
    calls: _AttemptCalls, request: ChatRequest, model: ChatModel, episode_seed: str, horizon: int
) -> Completion:
    """Answer one call of an attempt, if the horizon leaves room for it."""
    if request.choices > horizon:
        raise ChatRequestError(
            f"n is {request.choices}, and each choice is a turn. Raise the run's horizon ({horizon}).", param="n"
        )
    if request.request not in calls.admitted:
        fits = calls.turns_used + request.choices <= horizon
        calls.admitted[request.request] = fits
        if fits:
            calls.turns_used += request.choices
    if not calls.admitted[request.request]:
        raise ChatRequestError(f"An attempt may have {horizon} answers from the model (horizon).", code=HORIZON)

    # The seed goes by what is asked, and not by when: calls that are made side by side arrive in any order.
    digest = request.digest()
    calls.repeats[digest] += 1
    seed = f"{digest}/{calls.repeats[digest]}"
    try:
        completion = await model(request, f"{episode_seed}/{seed}")
    except ChatRequestError:
        calls.turns_used -= 1
        raise
    completion.name_calls(seed)
    completion.turn = len(calls.answered)
    calls.answered.append((request, completion))
    return completion


def _source_of(answer: str, completions: list[Completion]) -> Completion:
    """The reply that an agent's answer came from: the latest that equals it, or holds it, or else the last."""
    answer = answer.strip()
    equal = [completion for completion in completions if completion.message["content"].strip() == answer]
    holding = [completion for completion in completions if answer in completion.message["content"]]
    return (equal or holding or completions)[-1]
