"""A client for OpenEnv's servers. One WebSocket is one episode."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from evomesh.core.env_servers import EnvServer
from evomesh.core.errors import Invalid, Outage
from evomesh.core.messages import Message, function_tool, text_message
from evomesh.core.tasks import MAX_TASKS, SUCCESS, Split, Task
from evomesh.core.text import shorten
from evomesh.data.splits import TaskSplits, split_named
from evomesh.envs.base import CALL_A_TOOL, Episode, Feedback
from evomesh.envs.schemas import lean
from evomesh.envs.servers.remote import RemoteEnvironment, ServerError, numbered

_SEEDS = range(10_000)
_LARGEST_MESSAGE = 64 * 2**20
_FULL_PAUSE_SECONDS = 0.2


class OpenEnv(RemoteEnvironment):
    def __init__(self, server: EnvServer) -> None:
        address = re.sub("^(http|ws)", "", server.url).removesuffix("/ws")
        super().__init__(server, f"http{address}")
        self.socket_url = f"ws{address}/ws"
        self.max_new_tokens = server.max_new_tokens or 128
        self.concurrency = server.concurrency or 1  # a server's own default

    async def open(self) -> None:
        await super().open()
        schema = (await self.request("GET", "/schema"))["action"]
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self.parameters = lean({**schema, "properties": fields})
        self.about = self.parameters.pop("description", "Act in the environment.")
        self.has_mcp_tools = not fields or fields.get("type", {}).get("const") == "call_tool"
        needed = schema.get("required") or list(fields)
        free_text = len(needed) == 1 and fields[needed[0]].get("type") == "string" and "enum" not in fields[needed[0]]
        self.text_field = needed[0] if free_text and not self.has_mcp_tools else None
        if (listed := await self._listed_tasks()) and self.server.tasks:
            raise Invalid(f"The server at {self.server.place} lists its own tasks. Take `tasks` out of its entry.")
        self.pool = TaskSplits(listed or numbered(self.server.ranges or {"all": _SEEDS}))

    def episode(self, task: Task) -> Episode:
        return _Session(self, task.data)

    async def _listed_tasks(self) -> list[tuple[tuple[str | None, int], str, Split | None]]:
        """Only some servers list their tasks. The others' tasks are seeds."""
        try:
            name = quote((await self.request("GET", "/list_environments"))[0], safe="")
            splits = await self.request("GET", f"/{name}/splits")
        except ServerError as error:
            if re.search("HTTP (404|501)", str(error)):
                return []
            raise
        listed: list[tuple[tuple[str | None, int], str, Split | None]] = []
        for split in splits:
            count = (await self.request("POST", f"/{name}/num_tasks", {"split": split["name"]}))["num_tasks"]
            mark = (split_named(split["name"]) or split_named(split.get("type", ""))) if len(splits) > 1 else None
            listed += [((split["name"], n), f"{split['name']}/{n}", mark) for n in range(min(count, MAX_TASKS))]
        return listed


class _Session(Episode):
    def __init__(self, gym: OpenEnv, task: dict[str, Any]) -> None:
        self._gym, self._task = gym, task
        self._socket: ClientConnection | None = None
        self._total, self._in_doubt = 0.0, False

    async def reset(self) -> list[Message]:
        gym = self._gym
        chosen = {"seed": self._task["index"]} | (self._task if "split" in self._task else {})
        while (first := await self._enter(chosen)) is None:
            await asyncio.sleep(_FULL_PAUSE_SECONDS)  # until the referee's timeout
        if gym.has_mcp_tools:
            listed = self._accepted(await self._exchange("step", {"type": "list_tools"}))["observation"]["tools"]
            self.tools = [function_tool(one["name"], one["description"], lean(one["input_schema"])) for one in listed]
        elif not gym.text_field:
            self.tools = [function_tool("act", gym.about, gym.parameters)]
        system = [text_message("system", gym.server.instructions)] if gym.server.instructions else []
        return [*system, text_message("user", _text(first["observation"]) or _text(first.get("metadata")) or "Begin.")]

    async def step(self, reply: str) -> Feedback:
        return await self._act({self._gym.text_field: reply.strip()}) if self._gym.text_field else CALL_A_TOOL

    async def call(self, name: str, arguments: dict[str, Any]) -> Feedback:
        mcp_call = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        return await self._act(mcp_call if self._gym.has_mcp_tools else arguments)

    async def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket is None:
            return
        try:
            with suppress(ConnectionClosed):
                await socket.send('{"type": "close"}')
                if not self._in_doubt:
                    await socket.wait_closed()  # the server frees its seat first
        finally:
            socket.transport.abort()

    async def _enter(self, chosen: dict[str, Any]) -> dict[str, Any] | None:
        """None while the server is full."""
        proxy: Any = None if self._gym.local else True
        try:
            # No pings: an environment that computes in the server's loop would miss them.
            self._socket = await connect(
                self._gym.socket_url, open_timeout=None, ping_interval=None, max_size=_LARGEST_MESSAGE, proxy=proxy
            )
        except (OSError, WebSocketException) as error:
            raise Outage(f"/ws got no answer from the server ({error})") from error
        reply = await self._exchange("reset", chosen)
        if reply["data"].get("code") != "CAPACITY_REACHED":
            return self._accepted(reply)
        await self.close()
        return None

    async def _act(self, action: dict[str, Any]) -> Feedback:
        reply = await self._exchange("step", action)
        if reply["data"].get("code") == "VALIDATION_ERROR":  # the model's mistake
            errors = reply["data"].get("errors", [])
            problems = "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in errors)
            return Feedback(f"That is no valid action. {problems}", understood=False)
        data, enough = self._accepted(reply), self._gym.server.success_at
        observation, reward, done = data["observation"], data.get("reward") or 0.0, bool(data.get("done"))
        self._total += reward
        return Feedback(
            _tool_result(observation) if self._gym.has_mcp_tools else _text(observation),
            reward={SUCCESS: reward} | self._gym.further_parts(observation, observation.get("metadata")),
            done=done,
            success=None if enough is None else done and self._total >= enough,
        )

    async def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        assert self._socket
        self._in_doubt = True
        with suppress(ConnectionClosed):  # a server that has hung up may have said why
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        try:
            reply: dict[str, Any] = json.loads(await self._socket.recv())
        except ConnectionClosed as error:
            raise Outage(f"the server hung up during a {kind}") from error
        self._in_doubt = False
        return reply

    def _accepted(self, reply: dict[str, Any]) -> dict[str, Any]:
        data: dict[str, Any] = reply["data"]
        if reply["type"] != "observation":
            raise ServerError(f"the server gave the error {data.get('code')}: {shorten(str(data.get('message')), 200)}")
        return data


def _text(observation: dict[str, Any] | None) -> str:
    """A lone text as it is, else a line for each field. Metadata is not meant for the model."""
    shown = {key: value for key, value in (observation or {}).items() if key != "metadata" and value not in (None, "")}
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in shown.items()
    }
    if len(shown) == 1 and isinstance(lone := next(iter(shown.values())), str):
        return lone
    return "\n".join(f"{key}: {text}" for key, text in texts.items())


def _tool_result(observation: dict[str, Any]) -> str:
    match observation:
        case {"error": {"error_type": "timeout" | "transport_error", "message": message}}:
            raise ServerError(f"a tool failed on the server: {shorten(message, 200)}")
        case {"error": {"message": message}}:
            return f"Error: {message}"
        case {"result": {"content": list(parts)}}:
            return "\n".join(part["text"] for part in parts if "text" in part)
    return _text({key: value for key, value in observation.items() if key != "tool_name"})
