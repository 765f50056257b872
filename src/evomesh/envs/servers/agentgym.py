"""One client for all of AgentGym's servers."""

import asyncio
import re
from contextlib import suppress
from types import UnionType
from typing import Any

from evomesh.core.env_dialects import DIALECTS
from evomesh.core.env_servers import EnvServer
from evomesh.core.errors import Fault, Outage
from evomesh.core.messages import Message, text_message
from evomesh.core.tasks import SUCCESS, Task
from evomesh.core.text import shorten
from evomesh.data.splits import TaskSplits
from evomesh.envs.base import Episode, Feedback
from evomesh.envs.servers.remote import RemoteEnvironment, ServerError, numbered_tasks

_DEFAULT_CONCURRENCY = 16
_EMPHASIS = re.compile(r"\**Action\**:\**")
_NO_ACTION = Feedback("Give exactly one action, on a line that starts with `Action:`.", understood=False)


Handle = int | str  # a server's id for one instance of its environment


class AgentGym(RemoteEnvironment):
    def __init__(self, server: EnvServer) -> None:
        dialect = DIALECTS[server.dialect]
        super().__init__(server, server.url.removesuffix(dialect.prefix) + dialect.prefix)
        self.dialect = dialect
        self.splits = TaskSplits(numbered_tasks(server.ranges or dialect.tasks, dialect.period))
        self.max_new_tokens = server.max_new_tokens or dialect.max_new_tokens
        self.concurrency = server.concurrency or _DEFAULT_CONCURRENCY
        self.holders: dict[Handle, _AgentGymEpisode] = {}
        self.idle: list[Handle] = []  # instances that can't be closed are used again

    def episode(self, task: Task) -> Episode:
        return _AgentGymEpisode(self, task.data["index"])


class _AgentGymEpisode(Episode):
    def __init__(self, client: AgentGym, index: int) -> None:
        self._client = client
        self._dialect = client.dialect
        self._index = index
        self._handle: Handle | None = None
        self._creating: asyncio.Task[None] | None = None
        self._request_pending = False  # the server may still be working on a request to this instance
        self._score = 0.0

    async def reset(self) -> list[Message]:
        dialect = self._dialect
        response = await self._reset_instance()
        if isinstance(response, list) and response:
            response = response[0]
        if isinstance(response, str):
            parts = [response]
        else:
            parts = [self._field(response, key, str) for key in dialect.opening]
        if dialect.listing:
            words = await self._client.request("GET", dialect.listing, id=self._handle)
            parts.insert(0, " ".join(words))
        if dialect.running_sum and isinstance(response, dict):
            self._score = response.get(dialect.reward) or 0.0
        return [
            text_message("system", self._client.server.instructions or dialect.instructions),
            text_message("user", "\n".join(parts)),
        ]

    async def step(self, reply: str) -> Feedback:
        dialect = self._dialect
        action = dialect.action(_EMPHASIS.sub("Action:", reply))
        if not action:
            return _NO_ACTION
        response = await self._post("/step", action=action)
        score = self._field(response, dialect.reward, int | float)
        gain = score - self._score if dialect.running_sum else float(score)
        self._score = score

        done = bool(self._field(response, "done", int))
        if (dialect.ends_on_reward and gain > 0) or dialect.is_last(action):
            done = True
        success_at = self._client.server.success_at
        if success_at is None:
            success_at = dialect.success_at
        return Feedback(
            self._field(response, dialect.observation, str),
            reward={SUCCESS: gain * dialect.scale} | self._client.extra_reward_parts(response, response.get("info")),
            done=done,
            success=done and score >= success_at,
        )

    async def close(self) -> None:
        if self._creating:
            with suppress(Fault):  # then there is nothing to close
                await self._creating
        handle = self._release()
        if handle is None:
            return
        if self._dialect.closes:
            body = {self._dialect.handle: handle}
            try:
                await self._client.request("POST", "/close", body)
            except Fault:  # closing twice is harmless
                await self._client.request("POST", "/close", body)
        elif not self._request_pending:
            self._client.idle.append(handle)

    async def _reset_instance(self) -> Any:
        """Reset an idle instance to the task, or else a new one."""
        body = {self._dialect.task_key: self._index}
        if self._client.idle:
            self._hold(self._client.idle.pop())
            try:
                return await self._post("/reset", **body)
            except ServerError:  # the server has restarted since
                self._release()
        # Shielded: once the request is out, only its response tells us what to close.
        self._creating = asyncio.create_task(self._create())
        await asyncio.shield(self._creating)
        return await self._post("/reset", **body)

    async def _create(self) -> None:
        bodies = {"nothing": None, "object": {}, "task": {"id": self._index}}
        response = await self._client.request("POST", "/create", bodies[self._dialect.create])
        handle = response if isinstance(response, int) else self._field(response, self._dialect.handle, Handle)
        if handle in self._client.holders or handle in self._client.idle:
            # A restarted server gives out the same handles again, so the earlier holder loses this one.
            self._client.holders.pop(handle, None)
            self._client.idle.clear()
        self._hold(handle)

    def _hold(self, handle: Handle) -> None:
        self._handle = handle
        self._client.holders[handle] = self

    def _release(self) -> Handle | None:
        """Return the handle, if this episode still held it."""
        handle = self._handle
        self._handle = None
        if handle is None or self._client.holders.get(handle) is not self:
            return None
        del self._client.holders[handle]
        return handle

    async def _post(self, path: str, **body: object) -> Any:
        if self._handle is None or self._client.holders.get(self._handle) is not self:
            raise Outage("the server gave this episode's handle to another, so it has restarted")
        self._request_pending = True
        try:
            response = await self._client.request("POST", path, {self._dialect.handle: self._handle, **body})
        except ServerError:  # after any other error, or a cancellation, the request is still pending
            self._request_pending = False
            raise
        self._request_pending = False
        return response

    def _field(self, response: object, key: str, expected: type | UnionType) -> Any:
        if isinstance(response, dict) and isinstance(response.get(key), expected):
            return response[key]
        raise Fault(
            f"the server's reply has no usable `{key}`. Does it speak {self._client.server.dialect}? "
            f"It said {shorten(repr(response), 200)}"
        )
