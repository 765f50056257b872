"""A client for OpenEnv's servers. One WebSocket is one episode."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import quote

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from evomesh.chat.messages import text_or_json
from evomesh.core.env_servers import EnvServer
from evomesh.core.errors import Invalid, Outage
from evomesh.core.messages import Message, function_tool, text_message
from evomesh.core.tasks import MAX_TASKS, SUCCESS, Split, Task
from evomesh.core.text import shorten
from evomesh.data.splits import TaskSplits, split_named
from evomesh.envs.base import CALL_A_TOOL, Episode, Feedback
from evomesh.envs.schemas import compact_schema
from evomesh.envs.servers.remote import RemoteEnvironment, ServerError, TaskNumber, numbered_tasks

_SEEDS = range(10_000)
_MAX_MESSAGE_BYTES = 64 * 2**20
_RETRY_WHEN_FULL_SECONDS = 0.2


class OpenEnv(RemoteEnvironment):
    def __init__(self, server: EnvServer) -> None:
        address = re.sub("^(http|ws)", "", server.url).removesuffix("/ws")
        super().__init__(server, f"http{address}")
        self.socket_url = f"ws{address}/ws"
        self.max_new_tokens = server.max_new_tokens or 128
        self.concurrency = server.concurrency or 1  # a server's own default

    async def open(self) -> None:
        await super().open()
        schemas = await self.request("GET", "/schema")
        self._read_action_schema(schemas["action"])
        listed = await self._listed_tasks()
        if listed and self.server.tasks:
            raise Invalid(f"The server at {self.server.place} lists its own tasks. Take `tasks` out of its entry.")
        self.splits = TaskSplits(listed or numbered_tasks(self.server.ranges or {"all": _SEEDS}))

    def episode(self, task: Task) -> Episode:
        return _OpenEnvEpisode(self, task.data)

    def _read_action_schema(self, schema: dict[str, Any]) -> None:
        """The model acts through the server's MCP tools, in plain text, or through one tool that takes the action."""
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self.action_parameters = compact_schema({**schema, "properties": fields})
        self.action_description = self.action_parameters.pop("description", "Act in the environment.")
        self.has_mcp_tools = not fields or fields.get("type", {}).get("const") == "call_tool"

        self.text_field: str | None = None  # set if the action is one free text, which is then the model's reply
        required = schema.get("required") or list(fields)
        if len(required) == 1 and not self.has_mcp_tools:
            field = fields[required[0]]
            if field.get("type") == "string" and "enum" not in field:
                self.text_field = required[0]

    async def _listed_tasks(self) -> list[tuple[TaskNumber, str, Split | None]]:
        """Only some servers list their tasks. The others' tasks are seeds."""
        try:
            environments = await self.request("GET", "/list_environments")
            environment = quote(environments[0], safe="")
            server_splits = await self.request("GET", f"/{environment}/splits")
        except ServerError as error:
            if re.search("HTTP (404|501)", str(error)):
                return []
            raise
        tasks = []
        for server_split in server_splits:
            name = server_split["name"]
            response = await self.request("POST", f"/{environment}/num_tasks", {"split": name})
            mark = None
            if len(server_splits) > 1:
                mark = split_named(name) or split_named(server_split.get("type", ""))
            for number in range(min(response["num_tasks"], MAX_TASKS)):
                tasks.append((TaskNumber(name, number), f"{name}/{number}", mark))
        return tasks


class _OpenEnvEpisode(Episode):
    def __init__(self, client: OpenEnv, task: dict[str, Any]) -> None:
        self._client = client
        self._task = task
        self._socket: ClientConnection | None = None
        self._total_reward = 0.0
        self._request_pending = False

    async def reset(self) -> list[Message]:
        client = self._client
        first = await self._connect_and_reset()
        while first is None:  # until the episode runner's timeout
            await asyncio.sleep(_RETRY_WHEN_FULL_SECONDS)
            first = await self._connect_and_reset()

        if client.has_mcp_tools:
            listing = self._observation_data(await self._exchange("step", {"type": "list_tools"}))
            self.tools = [
                function_tool(tool["name"], tool["description"], compact_schema(tool["input_schema"]))
                for tool in listing["observation"]["tools"]
            ]
        elif not client.text_field:
            self.tools = [function_tool("act", client.action_description, client.action_parameters)]

        prompt = _observation_text(first["observation"]) or _observation_text(first.get("metadata")) or "Begin."
        if client.server.instructions:
            return [text_message("system", client.server.instructions), text_message("user", prompt)]
        return [text_message("user", prompt)]

    async def step(self, reply: str) -> Feedback:
        if not self._client.text_field:
            return CALL_A_TOOL
        return await self._act({self._client.text_field: reply.strip()})

    async def call(self, name: str, arguments: dict[str, Any]) -> Feedback:
        if self._client.has_mcp_tools:
            return await self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})
        return await self._act(arguments)

    async def close(self) -> None:
        socket = self._socket
        self._socket = None
        if socket is None:
            return
        try:
            with suppress(ConnectionClosed):
                await socket.send('{"type": "close"}')
                if not self._request_pending:
                    await socket.wait_closed()  # the server frees the session's slot first
        finally:
            socket.transport.abort()

    async def _connect_and_reset(self) -> dict[str, Any] | None:
        """The first observation, or None if the server is full."""
        proxy: Literal[True] | None = None if self._client.is_local else True
        try:
            # No pings: an environment that computes in the server's loop would miss them.
            self._socket = await connect(
                self._client.socket_url, open_timeout=None, ping_interval=None, max_size=_MAX_MESSAGE_BYTES, proxy=proxy
            )
        except (OSError, WebSocketException) as error:
            raise Outage(f"/ws got no answer from the server ({error})") from error
        request = {"seed": self._task["index"]}
        if "split" in self._task:
            request |= self._task
        reply = await self._exchange("reset", request)
        if reply["data"].get("code") != "CAPACITY_REACHED":
            return self._observation_data(reply)
        await self.close()
        return None

    async def _act(self, action: dict[str, Any]) -> Feedback:
        reply = await self._exchange("step", action)
        if reply["data"].get("code") == "VALIDATION_ERROR":  # the model's mistake
            errors = reply["data"].get("errors", [])
            problems = "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors)
            return Feedback(f"That is no valid action. {problems}", understood=False)
        data = self._observation_data(reply)
        observation = data["observation"]
        reward = data.get("reward") or 0.0
        done = bool(data.get("done"))
        self._total_reward += reward
        success = None
        if self._client.server.success_at is not None:
            success = done and self._total_reward >= self._client.server.success_at
        return Feedback(
            _tool_result(observation) if self._client.has_mcp_tools else _observation_text(observation),
            reward={SUCCESS: reward} | self._client.extra_reward_parts(observation, observation.get("metadata")),
            done=done,
            success=success,
        )

    async def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        assert self._socket
        self._request_pending = True
        with suppress(ConnectionClosed):  # a server that has hung up may have said why
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        try:
            reply: dict[str, Any] = json.loads(await self._socket.recv())
        except ConnectionClosed as error:
            raise Outage(f"the server hung up during a {kind}") from error
        self._request_pending = False
        return reply

    def _observation_data(self, reply: dict[str, Any]) -> dict[str, Any]:
        data: dict[str, Any] = reply["data"]
        if reply["type"] != "observation":
            raise ServerError(f"the server gave the error {data.get('code')}: {shorten(str(data.get('message')), 200)}")
        return data


def _observation_text(observation: dict[str, Any] | None) -> str:
    """A lone text as it is, else a line for each field. Metadata is not meant for the model."""
    shown = {key: value for key, value in (observation or {}).items() if key != "metadata" and value not in (None, "")}
    match list(shown.values()):
        case [str(text)]:
            return text
    return "\n".join(f"{key}: {text_or_json(value)}" for key, value in shown.items())


def _tool_result(observation: dict[str, Any]) -> str:
    match observation:
        case {"error": {"error_type": "timeout" | "transport_error", "message": message}}:
            raise ServerError(f"a tool failed on the server: {shorten(message, 200)}")
        case {"error": {"message": message}}:
            return f"Error: {message}"
        case {"result": {"content": list(parts)}}:
            return "\n".join(part["text"] for part in parts if "text" in part)
    return _observation_text({key: value for key, value in observation.items() if key != "tool_name"})
