"""Playing one episode by the rules: every wait is bounded, every answer is checked, and the episode is closed."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from evomesh.chat.messages import for_template, read_messages
from evomesh.core.clock import now
from evomesh.core.errors import Fault, Invalid, Outage
from evomesh.core.messages import SYSTEM_ROLES, Message, number_calls, text_message, text_of
from evomesh.core.tasks import SUCCESS, Ending, Task
from evomesh.core.text import shorten, storable
from evomesh.envs.base import Episode, Feedback, TaskSource
from evomesh.envs.causes import cause_of
from evomesh.envs.user_errors import blame
from evomesh.rollout.event_loop import EventLoopThread, Overdue
from evomesh.rollout.transcript import Transcript

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUTS_TO_GIVE_UP = 3


Agent = Callable[[], Awaitable[Message]]  # gives the next reply, by the transcript so far


class CannotGoOn(Exception):
    """Raised by an agent that can read no more. It is no fault of the environment."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


async def _next_reply(agent: Agent) -> Message:
    try:
        return await agent()
    except CannotGoOn:
        raise
    except Exception as error:  # of the model's server, and not of a reply
        raise Outage(blame(error)) from error


class EpisodeRunner:
    def __init__(
        self,
        name: str,
        gym: TaskSource,
        stage: EventLoopThread,
        weights: Mapping[str, float],
        timeout: float,
        warn: Callable[..., None],
    ) -> None:
        self.name, self.gym, self._stage, self._timeout, self.warn = name, gym, stage, timeout, warn
        self.preamble: str | None = None
        self.resources: dict[str, Any] = {}
        self._weights = {part: weights.get(part, weight) for part, weight in gym.reward_weights.items()}
        self._seats = asyncio.Semaphore(gym.concurrency) if gym.concurrency else None
        self.examples: list[Message] = []
        self.trouble_closing: str | None = None
        self.begin_round()

    def begin_round(self) -> None:
        self._timeouts = self._finished = 0
        self._logged: set[str] = set()

    async def ask(self, answer: Awaitable[T]) -> T:
        return await self._stage.ask(self.name, answer, self._timeout)

    async def play(self, transcript: Transcript, agent: Agent, horizon: int) -> None:
        """Fill in the transcript. An error ends this episode alone."""
        started = time.monotonic()
        async with AsyncExitStack() as held:
            try:
                with self._stage.interruptible():
                    if self._seats:
                        await self._stage.ask(self.name, held.enter_async_context(self._seats), None)
                    if self._timeouts >= _TIMEOUTS_TO_GIVE_UP and not self._finished:
                        raise Overdue("not played, since every episode before it timed out")
                    transcript.started_at, started = now(), time.monotonic()
                    episode = await self.ask(self._begin(transcript.task))
                    held.push_async_callback(self._close, episode)
                    await self._turns(episode, transcript, agent, horizon)
                    self._finished += 1
            except CannotGoOn as stop:
                transcript.ending = stop.ending
            except Overdue as error:
                self._timeouts += 1
                transcript.fail("timeout", self._note(error, str(error)), "unclear")
            except (Exception, SystemExit, asyncio.CancelledError) as error:  # a plug-in may raise any of these
                if self._stage.stopping:
                    raise asyncio.CancelledError from error
                transcript.fail("error", self._note(error, blame(error)), cause_of(error))
        transcript.elapsed = time.monotonic() - started

    async def _begin(self, task: Task) -> Episode:
        return self.gym.episode(task)

    async def _close(self, episode: Episode) -> None:
        try:
            await self.ask(episode.close())
        except (Exception, SystemExit) as error:  # noqa: BLE001 (what was played still counts)
            self.trouble_closing = self._note(error, f"closing: {blame(error)}")

    async def _turns(self, episode: Episode, transcript: Transcript, agent: Agent, horizon: int) -> None:
        transcript.messages = messages = self._opening(await self.ask(episode.reset()))
        transcript.prompt_length, transcript.tools = len(messages), list(episode.tools)
        for _ in range(horizon):
            reply = number_calls(await _next_reply(agent), messages)
            messages.append(reply)
            transcript.turn_rewards.append(0.0)
            if self.gym.has_scorer and transcript.unfinished and not reply.get("tool_calls"):
                self._count(Feedback(reward=0.0), transcript)
                transcript.ending = "unfinished"
                return
            for call in reply.get("tool_calls") or [None]:
                feedback = await self._act(episode, call, reply["content"])
                self._count(feedback, transcript)
                transcript.states_success |= feedback.success is not None
                over, observation = feedback.done or feedback.success, storable(feedback.observation)
                if call:
                    answering = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                    messages.append(text_message("tool", observation) | answering)
                elif observation or not over:
                    messages.append(text_message("user", observation))
                if over:
                    transcript.settle(feedback.success)
                    transcript.ending = "done" if feedback.understood else "invalid_action"
                    return

    async def _act(self, episode: Episode, call: dict[str, Any] | None, text: str) -> Feedback:
        if call is None:
            feedback = await self.ask(episode.step(text))
        elif (name := call["function"]["name"]) in (names := [tool["function"]["name"] for tool in episode.tools]):
            arguments = json.loads(json.dumps(call["function"]["arguments"]))  # a copy: the record must stay as it is
            feedback = await self.ask(episode.call(name, arguments))
        else:
            feedback = Feedback(f"There is no tool {name}. The tools are: {', '.join(names)}.", understood=False)
        if not isinstance(feedback, Feedback):
            raise Fault(f"`step` must return a Feedback, not {shorten(repr(feedback), 80)}")
        if not isinstance(feedback.observation, str):
            raise Fault(f"an observation must be a text, not {shorten(repr(feedback.observation), 80)}")
        return feedback

    def _count(self, feedback: Feedback, transcript: Transcript, turn: int = -1) -> None:
        reward = feedback.reward
        parts = reward if isinstance(reward, Mapping) else {SUCCESS: reward}
        for part, given in parts.items():
            if not hasattr(given, "__float__") or not abs(value := float(given)) < 1e100:
                raise Fault(f"a reward must be a finite number, not {shorten(repr(given), 80)}")
            if part in self._weights:
                transcript.turn_rewards[turn] += self._weights[part] * value
                transcript.reward_parts[part] = transcript.reward_parts.get(part, 0.0) + value
            elif value or parts is reward:
                raise Fault(f"the reward part {part!r} is not among its reward_weights ({', '.join(self._weights)})")

    def _opening(self, given: Any) -> list[Message]:
        try:
            messages = [for_template(message) for message in read_messages(storable(given))]
            json.dumps(messages)
        except (Invalid, TypeError) as error:
            raise Fault(f"`reset` must return a text or chat messages, not {shorten(repr(given), 80)}") from error
        if not any(message["content"] for message in messages):
            raise Fault(f"`reset` must return a prompt, not {shorten(repr(given), 80)}")
        own = text_of(messages.pop(0)["content"]) if messages[0]["role"] in SYSTEM_ROLES else None
        system = "\n\n".join(filter(None, (self.preamble, own)))
        return [*([text_message("system", system)] if system else []), *self.examples, *messages]

    def _note(self, error: BaseException, words: str) -> str:
        if words not in self._logged:
            self._logged.add(words)
            expected = isinstance(error, Fault | Overdue)
            log.warning("An episode of %s failed: %s", self.name, words, exc_info=None if expected else error)
        return shorten(words, 1000)
