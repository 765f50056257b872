"""Playing one episode: every wait is bounded, every answer is checked, and the episode is always closed."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from evomesh.chat.messages import for_template, read_messages
from evomesh.core.clock import now
from evomesh.core.completions import CONTEXT_FULL, ChatModel, ChatRequest, ChatRequestError
from evomesh.core.errors import Fault, Invalid, Outage
from evomesh.core.messages import SYSTEM_ROLES, Message, number_calls, text_message, text_of
from evomesh.core.tasks import SUCCESS, Cause, Ending, Task
from evomesh.core.text import shorten, storable
from evomesh.envs.base import Episode, Feedback, TaskSource
from evomesh.envs.causes import cause_of
from evomesh.envs.user_errors import describe_error
from evomesh.model.sampling import TEMPLATE_REFUSES
from evomesh.rollout.event_loop import EnvironmentTimeout, EventLoopThread
from evomesh.rollout.record import EpisodeRecord

log = logging.getLogger(__name__)

T = TypeVar("T")
_NextReply = Callable[[], Awaitable[Message]]

_TIMEOUTS_TO_GIVE_UP = 3


class _ModelCannotContinue(Exception):
    """The model can't read the conversation any more. That is no fault of the environment."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class EpisodeRunner:
    """Plays the episodes of one environment. Its coroutines run on the episode thread."""

    def __init__(
        self,
        name: str,
        source: TaskSource,
        loop: EventLoopThread,
        reward_weights: Mapping[str, float],
        timeout: float,
    ) -> None:
        self.name = name
        self.source = source
        self.system_prompt: str | None = None
        self.max_repeats: int | None = None
        self.worked_examples: list[Message] = []
        self.close_error: str | None = None
        self._loop = loop
        self._timeout = timeout
        self._slots = asyncio.Semaphore(source.concurrency) if source.concurrency else None
        self.set_reward_weights(reward_weights)
        self.begin_batch()

    def set_reward_weights(self, weights: Mapping[str, float]) -> None:
        self._weights = {part: weights.get(part, default) for part, default in self.source.reward_weights.items()}

    def begin_batch(self) -> None:
        self._timeouts = 0
        self._finished = 0
        self._logged: set[str] = set()

    async def play(self, episode: EpisodeRecord, model: ChatModel, horizon: int) -> None:
        """Have the model play for up to `horizon` turns, and fill in the record. An error ends this episode alone."""
        await self._run(episode, partial(_ask_model, model, episode, self.source), horizon)

    async def replay(self, episode: EpisodeRecord, replies: Sequence[Message]) -> None:
        """The same, with replies that are written already."""
        remaining = iter(replies)

        async def next_reply() -> Message:
            return next(remaining)

        await self._run(episode, next_reply, len(replies))

    async def with_timeout(self, answer: Awaitable[T]) -> T:
        return await self._loop.wait_for(self.name, answer, self._timeout)

    async def _run(self, episode: EpisodeRecord, next_reply: _NextReply, horizon: int) -> None:
        started = time.monotonic()
        async with AsyncExitStack() as cleanup:
            try:
                with self._loop.interruptible():
                    if self._slots:
                        await self._loop.wait_for(self.name, cleanup.enter_async_context(self._slots), None)
                    if self._timeouts >= _TIMEOUTS_TO_GIVE_UP and not self._finished:
                        raise EnvironmentTimeout("not played, since every episode before it timed out")
                    episode.started_at = now()
                    started = time.monotonic()
                    env = await self.with_timeout(self._open(episode.task))
                    cleanup.push_async_callback(self._close, env)
                    await self._take_turns(env, episode, next_reply, horizon)
                    self._finished += 1
            except _ModelCannotContinue as stop:
                episode.ending = stop.ending
            except EnvironmentTimeout as error:
                self._timeouts += 1
                self._fail(episode, error)
            except (Exception, SystemExit, asyncio.CancelledError) as error:  # a plug-in may raise any of these
                if self._loop.stopping:
                    raise asyncio.CancelledError from error
                self._fail(episode, error)
        episode.elapsed = time.monotonic() - started

    async def _open(self, task: Task) -> Episode:
        """A coroutine, so that a constructor which blocks is noticed like any other call."""
        return self.source.episode(task)

    async def _close(self, env: Episode) -> None:
        try:
            await self.with_timeout(env.close())
        except (Exception, SystemExit) as error:  # noqa: BLE001 (what was played still counts)
            self.close_error = self._log_once(error, f"closing: {describe_error(error)}")

    async def _take_turns(self, env: Episode, episode: EpisodeRecord, next_reply: _NextReply, horizon: int) -> None:
        episode.messages = self._prompt(await self.with_timeout(env.reset()))
        if env.response_format:
            episode.parameters = {"response_format": env.response_format}
            # The schema enters the prompt just as it does for a caller of the endpoint.
            episode.messages = _request(episode).with_system_prompt(None).messages
        episode.prompt_length = len(episode.messages)
        episode.tools = list(env.tools)
        episode.has_rewards = bool(self._weights)
        turns: list[list[object]] = []
        for _ in range(horizon):
            if self.max_repeats and turns and turns[-self.max_repeats :] == turns[-1:] * self.max_repeats:
                episode.ending = "repeating"
                return
            reply = number_calls(await next_reply(), episode.messages)
            turns.append([reply["content"], *(call["function"] for call in reply.get("tool_calls") or ())])
            episode.messages.append(reply)
            episode.turn_rewards.append(0.0)
            if self.source.has_scorer and episode.unfinished and not reply.get("tool_calls"):
                self._add_reward(episode, 0.0)
                episode.ending = "unfinished"
                return
            for call in reply.get("tool_calls") or [None]:
                feedback = await self._act(env, call, reply["content"])
                self._add_reward(episode, feedback.reward)
                episode.states_success |= feedback.success is not None
                is_over = feedback.done or feedback.success
                observation = storable(feedback.observation)
                turns[-1].append(observation)
                if call:
                    answering = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                    episode.messages.append(text_message("tool", observation) | answering)
                elif observation or not is_over:
                    episode.messages.append(text_message("user", observation))
                if is_over:
                    episode.set_success(feedback.success)
                    episode.ending = "done" if feedback.understood else "invalid_action"
                    return

    async def _act(self, env: Episode, call: dict[str, Any] | None, text: str) -> Feedback:
        if call is None:
            feedback = await self.with_timeout(env.step(text))
        else:
            name = call["function"]["name"]
            names = [tool["function"]["name"] for tool in env.tools]
            if name not in names:
                return Feedback(f"There is no tool {name}. The tools are: {', '.join(names)}.", understood=False)
            arguments = json.loads(json.dumps(call["function"]["arguments"]))  # a copy: the record must stay as it is
            feedback = await self.with_timeout(env.call(name, arguments))
        if not isinstance(feedback, Feedback):
            raise Fault(f"`step` must return a Feedback, not {_brief(feedback)}")
        if not isinstance(feedback.observation, str):
            raise Fault(f"an observation must be a text, not {_brief(feedback.observation)}")
        return feedback

    def _add_reward(self, episode: EpisodeRecord, reward: float | Mapping[str, float], turn: int = -1) -> None:
        parts = reward if isinstance(reward, Mapping) else {SUCCESS: reward}
        for part, given in parts.items():
            is_finite = hasattr(given, "__float__") and abs(float(given)) < 1e100
            if not is_finite:
                raise Fault(f"a reward must be a finite number, not {_brief(given)}")
            value = float(given)
            if part in self._weights:
                episode.turn_rewards[turn] += self._weights[part] * value
                episode.reward_parts[part] = episode.reward_parts.get(part, 0.0) + value
            elif value or isinstance(reward, Mapping):  # a bare 0 is the default, and names no part
                raise Fault(f"the reward part {part!r} is not among its reward_weights ({', '.join(self._weights)})")

    def _prompt(self, given: object) -> list[Message]:
        """What `reset` gave, with the run's system prompt and worked examples."""
        try:
            messages = [for_template(message) for message in read_messages(storable(given))]
            json.dumps(messages)
        except (Invalid, TypeError) as error:
            raise Fault(f"`reset` must return a text or chat messages, not {_brief(given)}") from error
        if not any(message["content"] for message in messages):
            raise Fault(f"`reset` must return a prompt, not {_brief(given)}")
        instructions = [self.system_prompt]
        if messages[0]["role"] in SYSTEM_ROLES:
            instructions.append(text_of(messages.pop(0)["content"]))
        system_prompt = "\n\n".join(filter(None, instructions))
        opening = [text_message("system", system_prompt)] if system_prompt else []
        return [*opening, *self.worked_examples, *messages]

    def _fail(self, episode: EpisodeRecord, error: BaseException, cause: Cause | None = None) -> None:
        """End the episode in an error. Unless its cause is given, the error's type decides."""
        if isinstance(error, EnvironmentTimeout):
            episode.fail("timeout", self._log_once(error, str(error)), "unclear")
        else:
            episode.fail("error", self._log_once(error, describe_error(error)), cause or cause_of(error))

    def _log_once(self, error: BaseException, description: str) -> str:
        """Returns the description, short enough for the record."""
        if description not in self._logged:
            self._logged.add(description)
            expected = isinstance(error, Fault | EnvironmentTimeout)
            log.warning("An episode of %s failed: %s", self.name, description, exc_info=None if expected else error)
        return shorten(description, 1000)


def _request(episode: EpisodeRecord) -> ChatRequest:
    return ChatRequest(messages=episode.messages, tools=episode.tools, parameters=episode.parameters)


async def _ask_model(model: ChatModel, episode: EpisodeRecord, source: TaskSource) -> Message:
    try:
        request = _request(episode)
        completion = await model(request, f"{episode.seed}/{episode.replies}")
    except Exception as error:
        code = error.refusal.code if isinstance(error, ChatRequestError) else None
        if code == CONTEXT_FULL:
            raise _ModelCannotContinue("context_full") from error
        if code == TEMPLATE_REFUSES and (episode.replies or source.has_foreign_prompts):  # such as two calls at once
            raise _ModelCannotContinue("invalid_action") from error
        raise Outage(describe_error(error)) from error  # the model's server failed, and not a reply
    episode.add_completion(request, completion)
    episode.unfinished = completion.unfinished
    return completion.message


def _brief(value: object) -> str:
    return shorten(repr(value), 80)
