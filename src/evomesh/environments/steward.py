"""One rollout of an outside agent: answering its calls, and making a transcript of the attempt that counts."""

import asyncio
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from evomesh.completions.forms import CONTEXT_FULL, HORIZON, Answer, Model, Question, Refusal, Refused
from evomesh.environments.base import SUCCESS, Ending, Fault, Feedback
from evomesh.environments.blame import blame
from evomesh.environments.outsourced import Outsourced, Runners
from evomesh.environments.referee import Referee, Transcript
from evomesh.environments.stage import Overdue
from evomesh.rollouts import Outcome, Result, Reward, Terms
from evomesh.trajectories.threads import threads

_LIMITS: dict[str | None, Ending] = {HORIZON: "horizon", CONTEXT_FULL: "context_full"}


@dataclass
class _Calls:
    """Those of one attempt."""

    answered: list[tuple[Question, Answer]] = field(default_factory=list)
    latest: dict[str, asyncio.Task[Answer]] = field(default_factory=dict)  # by the question's digest
    repeats: Counter[str] = field(default_factory=Counter)
    seated: int = 0  # answered, or being answered
    refusal: Refusal | None = None  # of the last one


class Steward(Referee):
    gym: Outsourced

    async def oversee(self, transcript: Transcript, runners: Runners, model: Model, horizon: int) -> list[Answer]:
        """Fill in the transcript, and return the answers that it was made of."""
        attempts, running = defaultdict[int, _Calls](_Calls), set[asyncio.Task[Answer]]()

        async def answer(attempt: int, question: Question) -> Answer:
            calls, question = attempts[attempt], question.dressed(self.preamble)
            earlier = calls.latest.get(key := question.digest())
            # An answer that got lost on its way is given again, so that no turn is trained which the agent never saw.
            if not (question.again and earlier and not (earlier.done() and earlier.exception())):
                calls.latest[key] = asyncio.create_task(self._answer(calls, question, model, horizon))
                running.add(calls.latest[key])
            return await asyncio.shield(calls.latest[key])

        spec, task, started = self.gym.spec, transcript.task, time.monotonic()
        retries = {"attempts": spec.attempts, "retry_on": spec.retry_on}
        terms = Terms(agent=self.name, resources=self.resources, timeout=self._timeout, **retries)
        try:
            with self._stage.interruptible():
                outcome = await self._stage.ask(
                    self.name, runners.run(terms, task.id, self.gym.given(task), answer), None
                )
        except Fault as error:
            transcript.ending, transcript.error = "error", self._note(error, str(error))
            return []
        finally:
            for call in running:
                call.cancel() or call.cancelled() or call.exception()
        calls, transcript.elapsed = attempts[outcome.attempt], time.monotonic() - started
        self._transcribe(transcript, calls, outcome)
        try:
            with self._stage.interruptible():
                await self._judge(transcript, calls.refusal, outcome)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (a plug-in scorer may raise anything)
            transcript.ending = "timeout" if isinstance(error, Overdue) else "error"
            transcript.error = self._note(error, str(error) if isinstance(error, Overdue) else blame(error))
        return [answer for _, answer in calls.answered]

    async def _answer(self, calls: _Calls, question: Question, model: Model, horizon: int) -> Answer:
        key = question.digest()
        calls.seated += 1
        calls.repeats[key] += 1
        try:
            if calls.seated > horizon:
                raise Refused(f"This attempt has made its {horizon} calls to the model (horizon).", code=HORIZON)
            # By what is asked, and not by when: calls that are made side by side arrive in any order.
            answer = await model(question, seed := f"{key}/{calls.repeats[key]}")
        except Refused as error:
            calls.seated, calls.refusal = calls.seated - 1, error.refusal
            raise
        answer.name_calls(seed)
        answer.turn = len(calls.answered)
        calls.answered.append((question, answer))
        if calls.refusal and calls.refusal.code != HORIZON:  # the agent has got over it
            calls.refusal = None
        return answer

    def _transcribe(self, transcript: Transcript, calls: _Calls, outcome: Outcome) -> None:
        if found := threads((asked.messages, asked.tools, answer.message) for asked, answer in calls.answered):
            first, *transcript.branches = found
            transcript.messages, transcript.tools = first.messages, first.tools
            transcript.prompt_length = first.prompt_length
        last = calls.answered[-1][1].message["content"] if calls.answered else None
        transcript.answer = last if outcome.result.answer is None else outcome.result.answer
        transcript.turn_rewards = [0.0] * max(1, len(calls.answered))
        transcript.metadata = {"rollout_id": outcome.id} | outcome.model_dump(include={"attempt", "resources", "spans"})

    async def _judge(self, transcript: Transcript, refusal: Refusal | None, outcome: Outcome) -> None:
        """Running out of turns or context is the model's doing, and counts. Any other trouble is a fault."""
        limit, result = _LIMITS.get(refusal.code) if refusal else None, outcome.result
        if refusal and not limit:  # even if the agent caught it, and gave a reward
            raise Fault(refusal.message)
        if outcome.status != "succeeded" and not (limit and outcome.status in ("failed", "timeout")):
            raise (Overdue if outcome.status == "timeout" else Fault)(outcome.error)
        if len(result.turn_rewards) > len(transcript.turn_rewards):
            turns = len(transcript.turn_rewards)
            raise Fault(f"it gave rewards for {len(result.turn_rewards)} turns, and called the model in {turns}")
        for turn, reward in enumerate(result.turn_rewards):
            self._count(Feedback(reward=reward), transcript, turn)
        if outcome.status == "succeeded":
            self._count(Feedback(reward=await self._final_reward(transcript, result)), transcript)
        transcript.settle(result.success)
        transcript.ending = limit if limit and not transcript.success else "done"

    async def _final_reward(self, transcript: Transcript, result: Result) -> Reward:
        if result.reward is not None:
            return result.reward
        if result.success is not None:
            return float(result.success) if SUCCESS in self._weights else 0.0
        if self.gym.scorer:
            return await self.ask(self.gym.score(transcript.answer or "", transcript.task))
        if not result.turn_rewards:
            self.warn(f"{self.name} returned no reward, and its tasks have no scorer. That counts as 0.")
        return 0.0
