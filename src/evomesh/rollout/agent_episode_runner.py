"""One rollout of an outside agent: answering its calls, and making a transcript of the attempt that counts."""

import asyncio
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from evomesh.contracts.rollouts import Result, Reward, RolloutOutcome, RolloutSettings
from evomesh.core.completions import CONTEXT_FULL, HORIZON, ChatModel, ChatRequest, ChatRequestError, Completion
from evomesh.core.errors import Fault
from evomesh.core.tasks import SUCCESS, Cause, Ending
from evomesh.data.trajectories.conversations import threads
from evomesh.envs.agent_env import AgentEnvironment, Runners
from evomesh.envs.base import Feedback
from evomesh.envs.causes import OUTAGE_STATUSES, cause_of
from evomesh.envs.user_errors import blame
from evomesh.rollout.episode_runner import EpisodeRunner
from evomesh.rollout.event_loop import Overdue
from evomesh.rollout.transcript import Transcript

_LIMITS: dict[str | None, Ending] = {HORIZON: "horizon", CONTEXT_FULL: "context_full"}


class _AttemptFailed(Fault):
    def __init__(self, words: str | None, cause: Cause) -> None:
        super().__init__(words)
        self.cause = cause


@dataclass
class _Calls:
    """Those of one attempt."""

    answered: list[tuple[ChatRequest, Completion]] = field(default_factory=list)
    latest: dict[str, asyncio.Task[Completion]] = field(default_factory=dict)  # by the question's digest
    repeats: Counter[str] = field(default_factory=Counter)
    admitted: dict[str, bool] = field(default_factory=dict)  # by request: all of its choices, or none
    seated: int = 0  # answered, or being answered


class AgentEpisodeRunner(EpisodeRunner):
    gym: AgentEnvironment

    async def oversee(
        self, transcript: Transcript, runners: Runners, model: ChatModel, horizon: int
    ) -> list[Completion]:
        """Fill in the transcript, and return the answers that it was made of."""
        attempts, running = defaultdict[int, _Calls](_Calls), set[asyncio.Task[Completion]]()

        async def answer(attempt: int, question: ChatRequest) -> Completion:
            calls, question = attempts[attempt], question.dressed(self.preamble)
            earlier = calls.latest.get(key := question.digest())
            # An answer that got lost on its way is given again, so that no turn is trained which the agent never saw.
            if not (question.again and earlier and not (earlier.done() and earlier.exception())):
                calls.latest[key] = asyncio.create_task(self._answer(calls, question, model, horizon))
                running.add(calls.latest[key])
            return await asyncio.shield(calls.latest[key])

        spec, task, started = self.gym.spec, transcript.task, time.monotonic()
        retries = {"attempts": spec.attempts, "retry_on": spec.retry_on}
        terms = RolloutSettings(agent=self.name, resources=self.resources, timeout=self._timeout, **retries)
        try:
            with self._stage.interruptible():
                outcome = await self._stage.ask(
                    self.name, runners.run(terms, task.id, self.gym.given(task), answer), None
                )
        except Fault as error:
            transcript.fail("error", self._note(error, str(error)), "outage")
            return []
        finally:
            for call in running:
                call.cancel() or call.cancelled() or call.exception()
        answered = [attempts[outcome.attempt].answered[turn] for turn in outcome.delivered]
        transcript.elapsed = time.monotonic() - started
        self._transcribe(transcript, answered, outcome)
        try:
            with self._stage.interruptible():
                await self._judge(transcript, outcome)
        except Overdue as error:
            transcript.fail("timeout", self._note(error, str(error)), "unclear")
        except _AttemptFailed as error:
            transcript.fail("error", self._note(error, str(error)), error.cause)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (a plug-in scorer may raise anything)
            transcript.fail("error", self._note(error, blame(error)), cause_of(error))
        return [answer for _, answer in answered]

    async def _answer(self, calls: _Calls, question: ChatRequest, model: ChatModel, horizon: int) -> Completion:
        if question.choices > horizon:
            raise ChatRequestError(
                f"n is {question.choices}, and each choice is a turn. Raise the run's horizon ({horizon}).", param="n"
            )
        if question.request not in calls.admitted:
            calls.admitted[question.request] = fits = calls.seated + question.choices <= horizon
            calls.seated += question.choices * fits
        if not calls.admitted[question.request]:
            raise ChatRequestError(f"An attempt may have {horizon} answers from the model (horizon).", code=HORIZON)
        calls.repeats[key := question.digest()] += 1
        try:
            # By what is asked, and not by when: calls that are made side by side arrive in any order.
            answer = await model(question, seed := f"{key}/{calls.repeats[key]}")
        except ChatRequestError:
            calls.seated -= 1
            raise
        answer.name_calls(seed)
        answer.turn = len(calls.answered)
        calls.answered.append((question, answer))
        return answer

    def _transcribe(
        self, transcript: Transcript, answered: list[tuple[ChatRequest, Completion]], outcome: RolloutOutcome
    ) -> None:
        if found := threads((asked.messages, asked.tools, answer.message) for asked, answer in answered):
            first, *transcript.branches = found
            transcript.messages, transcript.tools = first.messages, first.tools
            transcript.prompt_length = first.prompt_length
        if self.gym.scorer and outcome.result.printed:  # or a model whose words are printed would write its own reward
            outcome.result.answer, outcome.result.reward = outcome.result.printed, None
        last = answered[-1][1].message["content"] if answered else None
        transcript.answer = last if outcome.result.answer is None else outcome.result.answer
        if answered:
            transcript.unfinished = _source_of(transcript.answer or "", [answer for _, answer in answered]).unfinished
        transcript.turn_rewards = [0.0] * max(1, len(answered))
        transcript.metadata = {"rollout_id": outcome.id} | outcome.model_dump(include={"attempt", "resources", "spans"})

    async def _judge(self, transcript: Transcript, outcome: RolloutOutcome) -> None:
        """Running out of turns or context is the model's doing, and counts. Any other trouble is an error."""
        refusal, result = outcome.refusal, outcome.result
        limit = _LIMITS.get(refusal.code) if refusal else None
        if refusal and not limit:  # even if the agent caught it, and gave a reward
            raise _AttemptFailed(refusal.message, "outage" if refusal.status in OUTAGE_STATUSES else "unclear")
        if outcome.status != "succeeded" and not (limit and outcome.status in ("failed", "timeout")):
            if outcome.status == "timeout":
                raise Overdue(outcome.error)
            lost_its_runner = outcome.status != "failed"
            raise _AttemptFailed(outcome.error, "outage" if lost_its_runner else result.cause or "unclear")
        if (
            refusal
            and outcome.error
            and not any(str(sign) in outcome.error for sign in (refusal.code, refusal.message))
        ):
            words = f"{self.name} failed after running out of turns or context, and that is no fault. The first time: "
            self.warn(words, outcome.error)
        if len(result.turn_rewards) > len(transcript.turn_rewards):
            turns = len(transcript.turn_rewards)
            raise Fault(f"it gave rewards for {len(result.turn_rewards)} turns, and called the model in {turns}")
        for turn, reward in enumerate(result.turn_rewards):
            self._count(Feedback(reward=reward), transcript, turn)
        if outcome.status == "succeeded":
            self._count(Feedback(reward=await self._final_reward(transcript, result)), transcript)
        else:
            transcript.metadata["failed_at_limit"] = True
        transcript.settle(result.success)
        transcript.ending = "done"
        scorer_decides = self.gym.scorer and result.reward is None and result.success is None
        if not transcript.success and limit:
            transcript.ending = limit
        elif not transcript.success and scorer_decides and transcript.unfinished:
            transcript.ending = "unfinished"

    async def _final_reward(self, transcript: Transcript, result: Result) -> Reward:
        if result.reward is not None:
            if self.gym.scorer and isinstance(result.reward, float) and abs(result.reward) > 1:
                self.warn(f"{self.name} returned a number, which is its reward. To have it scored, return it as text.")
            return result.reward
        if result.success is not None:
            return float(result.success) if SUCCESS in self._weights else 0.0
        if self.gym.scorer and transcript.unfinished:
            return 0.0
        if self.gym.scorer:
            return await self.ask(self.gym.score(transcript.answer or "", transcript.task))
        if not result.turn_rewards:
            self.warn(f"{self.name} returned no reward, and its tasks have no scorer. That counts as 0.")
        return 0.0


def _source_of(given: str, answers: list[Completion]) -> Completion:
    """The model's reply that an agent's answer came from: the latest that is it, or holds it, or else the last."""
    given = given.strip()
    same = [answer for answer in answers if answer.message["content"].strip() == given]
    holding = [answer for answer in answers if given in answer.message["content"]]
    return (same or holding or answers)[-1]
