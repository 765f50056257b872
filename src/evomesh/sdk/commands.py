"""An agent that is a program: the task goes to its standard input, and its result is its last line of output."""

import asyncio
import json
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from evomesh.contracts.rollouts import MAX_PAYLOAD_BYTES
from evomesh.core.errors import Fault, Invalid, Outage
from evomesh.core.text import shorten
from evomesh.sdk.interface import Context
from evomesh.sdk.results import PrintedNumber

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_MAX_OUTPUT_BYTES = 10 * MAX_PAYLOAD_BYTES  # the end of the output is kept, and may hold many spans
_MESH_CREDENTIALS = ("EVOMESH_API_TOKEN", "NATS_URL", "NATS_TOKEN", "NATS_PASSWORD", "NATS_CREDS", "NATS_KEY")
# openai-agents would send every trace to OpenAI, under the attempt's key.
_NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "true"}
_RESULT_FORMS = 'a reward such as 1, an answer such as "Oslo" in quotes, or {"reward": …, "answer": …}'


class CommandAgent:
    def __init__(self, command: Sequence[str]) -> None:
        if shutil.which(command[0]) is None:
            raise Invalid(f"There is no program {command[0]!r} that can be run.")
        self._command = command

    async def __call__(self, task: Any, context: Context) -> Any:
        transport, process = await self._start(context)
        try:
            stdin = cast(asyncio.WriteTransport, transport.get_pipe_transport(_STDIN))
            stdin.write(json.dumps(task, ensure_ascii=False).encode() + b"\n")
            stdin.write_eof()
            await process.exited.wait()
            _kill_group(transport.get_pid())  # children that it left running would hold its output open
            await process.output_closed.wait()
        finally:
            _kill_group(transport.get_pid())
            transport.close()

        exit_code = transport.get_returncode()
        if exit_code:
            ending = f"signal {-exit_code}" if exit_code < 0 else f"status {exit_code}"
            error_type = Outage if exit_code == os.EX_TEMPFAIL else Fault
            raise error_type(f"the command ended with {ending}. {process.output(_STDERR)[-500:]}".strip())
        return _parse_result(process.output(_STDOUT))

    async def _start(self, context: Context) -> tuple[asyncio.SubprocessTransport, "_Process"]:
        """All three standard streams are pipes."""
        start = asyncio.get_running_loop().subprocess_exec(
            _Process, *self._command, env=_environment_variables(context), start_new_session=True
        )
        starting = asyncio.ensure_future(start)
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:  # asyncio would kill the command, and leave its children
            transport, _ = await starting
            _kill_group(transport.get_pid())
            transport.close()
            raise


class _Process(asyncio.SubprocessProtocol):
    """Keeps the end of a command's output, and copies its standard error to ours."""

    def __init__(self) -> None:
        self.exited = asyncio.Event()
        self.output_closed = asyncio.Event()
        self._output = {_STDOUT: bytearray(), _STDERR: bytearray()}

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output[fd] += data
        del self._output[fd][:-_MAX_OUTPUT_BYTES]
        if fd == _STDERR:
            with suppress(OSError):
                print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.output_closed.set()

    def output(self, fd: int) -> str:
        return self._output[fd].decode("utf-8-sig", errors="replace").strip()


def _environment_variables(context: Context) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _MESH_CREDENTIALS}
    return {
        **_NO_TRACING,
        **inherited,
        "OPENAI_BASE_URL": context.base_url,
        "OPENAI_API_BASE": context.base_url,  # for LiteLLM
        "OPENAI_API_KEY": context.api_key,
        "EVOMESH_RESOURCES": json.dumps(dict(context.resources), ensure_ascii=False, separators=(",", ":")),
    }


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _parse_result(output: str) -> Any:
    """Bare text is refused, so that no program comes to print the model's reply unquoted."""
    last_line = output.rpartition("\n")[2]
    for text in (last_line, output):  # the whole output may be one indented value
        try:
            value = json.loads(text or "null")
        except (ValueError, RecursionError):
            continue
        if isinstance(value, int | float):
            return PrintedNumber(value, text.strip())
        return value
    raise Invalid(f"the command's last line must be JSON: {_RESULT_FORMS}. It is {shorten(last_line, 100)!r}")
