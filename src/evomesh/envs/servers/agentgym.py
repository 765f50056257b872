"""One client for all of AgentGym's servers."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from evomesh.core.env_dialects import DIALECTS
from evomesh.core.env_servers import EnvServer
from evomesh.core.errors import Fault, Outage
from evomesh.core.messages import Message, text_message
from evomesh.core.tasks import SUCCESS, Task
from evomesh.core.text import shorten
from evomesh.data.splits import TaskSplits
from evomesh.envs.base import Episode, Feedback
from evomesh.envs.servers.remote import RemoteEnvironment, ServerError, numbered

_CONCURRENCY = 16
_EMPHASIS = re.compile(r"\**Action\**:\**")
_NO_ACTION = Feedback("Give exactly one action, on a line that starts with `Action:`.", understood=False)


class AgentGym(RemoteEnvironment):
    def __init__(self, server: EnvServer) -> None:
        self.dialect = dialect = DIALECTS[server.dialect]
        super().__init__(server, server.url.removesuffix(dialect.prefix) + dialect.prefix)
        self.pool = TaskSplits(numbered(server.ranges or dialect.tasks, dialect.period))
        self.max_new_tokens = server.max_new_tokens or dialect.max_new_tokens
        self.concurrency = server.concurrency or _CONCURRENCY
        self.holders: dict[int | str, _Instance] = {}
        self.idle: list[int | str] = []  # instances that can't be closed are used again

    def episode(self, task: Task) -> Episode:
        return _Instance(self, task.data["index"])


class _Instance(Episode):
    def __init__(self, gym: AgentGym, index: int) -> None:
        self._gym, self._dialect, self._index = gym, gym.dialect, index
        self._handle: int | str | None = None
        self._creating: asyncio.Task[None] | None = None
        self._in_doubt = False  # a request may still be at work on it
        self._score = 0.0

    async def reset(self) -> list[Message]:
        gym, dialect, reply = self._gym, self._dialect, None
        if gym.idle:
            self._hold(gym.idle.pop())
            try:
                reply = await self._post("/reset", **{dialect.task_key: self._index})
            except ServerError:  # the server has restarted since
                self._release()
        if reply is None:
            # Shielded: once the request is out, only its answer tells us what to close.
            self._creating = asyncio.create_task(self._create())
            await asyncio.shield(self._creating)
            reply = await self._post("/reset", **{dialect.task_key: self._index})
        reply = reply[0] if isinstance(reply, list) and reply else reply
        parts = [reply] if isinstance(reply, str) else [self._field(reply, key, str) for key in dialect.opening]
        if dialect.listing:
            parts.insert(0, " ".join(await gym.request("GET", dialect.listing, id=self._handle)))
        if dialect.running_sum and isinstance(reply, dict):
            self._score = reply.get(dialect.reward) or 0.0
        return [
            text_message("system", gym.server.instructions or dialect.instructions),
            text_message("user", "\n".join(parts)),
        ]

    async def step(self, reply: str) -> Feedback:
        gym, dialect = self._gym, self._dialect
        if not (action := dialect.action(_EMPHASIS.sub("Action:", reply))):
            return _NO_ACTION
        answer = await self._post("/step", action=action)
        score, done = self._field(answer, dialect.reward, int | float), bool(self._field(answer, "done", int))
        gain, self._score = score - self._score * dialect.running_sum, score
        done = done or (dialect.ends_on_reward and gain > 0) or dialect.is_last(action)
        enough = dialect.success_at if gym.server.success_at is None else gym.server.success_at
        return Feedback(
            self._field(answer, dialect.observation, str),
            reward={SUCCESS: gain * dialect.scale} | gym.further_parts(answer, answer.get("info")),
            done=done,
            success=done and score >= enough,
        )

    async def close(self) -> None:
        if self._creating:
            with suppress(Fault):  # then there is nothing to close
                await self._creating
        if (handle := self._release()) is None:
            return
        if self._dialect.closes:
            try:
                await self._gym.request("POST", "/close", {self._dialect.handle: handle})
            except Fault:  # closing twice is harmless
                await self._gym.request("POST", "/close", {self._dialect.handle: handle})
        elif not self._in_doubt:
            self._gym.idle.append(handle)

    async def _create(self) -> None:
        body = {"nothing": None, "object": {}, "task": {"id": self._index}}[self._dialect.create]
        reply = await self._gym.request("POST", "/create", body)
        handle = reply if isinstance(reply, int) else self._field(reply, self._dialect.handle, int | str)
        if handle in self._gym.holders or handle in self._gym.idle:
            # Handles start again with the server, so its earlier holder must let go.
            self._gym.holders.pop(handle, None)
            self._gym.idle.clear()
        self._hold(handle)

    def _hold(self, handle: int | str) -> None:
        self._handle, self._gym.holders[handle] = handle, self

    def _release(self) -> int | str | None:
        """Returns the handle, if it was still ours."""
        handle, self._handle = self._handle, None
        if handle is None or self._gym.holders.get(handle) is not self:
            return None
        del self._gym.holders[handle]
        return handle

    async def _post(self, path: str, **body: Any) -> Any:
        if self._handle is None or self._gym.holders.get(self._handle) is not self:
            raise Outage("the server gave this episode's handle to another, so it has restarted")
        self._in_doubt = True
        try:
            reply = await self._gym.request("POST", path, {self._dialect.handle: self._handle, **body})
        except ServerError:
            self._in_doubt = False
            raise
        self._in_doubt = False
        return reply

    def _field(self, reply: Any, key: str, kind: Any) -> Any:
        if not (isinstance(reply, dict) and isinstance(reply.get(key), kind)):
            shown, dialect = shorten(repr(reply), 200), self._gym.server.dialect
            raise Fault(f"the server's reply has no usable `{key}`. Does it speak {dialect}? It said {shown}")
        return reply[key]
