"""An agent that is a program: the task goes to its standard input, and its result is its last line of output."""

import asyncio
import json
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from evomesh.contracts.rollouts import MAX_PAYLOAD_BYTES
from evomesh.core.errors import Fault, Invalid, Outage
from evomesh.core.text import shorten
from evomesh.sdk.interface import Context
from evomesh.sdk.results import Printed

_KEPT_BYTES = 10 * MAX_PAYLOAD_BYTES  # of its output's end, which may hold many spans
_KEYS_TO_THE_MESH = ("EVOMESH_API_TOKEN", "NATS_URL", "NATS_TOKEN", "NATS_PASSWORD", "NATS_CREDS", "NATS_KEY")
# openai-agents would send every trace to OpenAI, under the attempt's key.
_NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "true"}
_FORMS = 'a reward such as 1, an answer such as "Oslo" in quotes, or {"reward": …, "answer": …}'


class Command:
    def __init__(self, words: Sequence[str]) -> None:
        if shutil.which(words[0]) is None:
            raise Invalid(f"There is no program {words[0]!r} that can be run.")
        self._words = words

    async def __call__(self, task: Any, context: Context) -> Any:
        variables = {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), context.base_url),  # LiteLLM reads the second
            "OPENAI_API_KEY": context.api_key,
            "EVOMESH_RESOURCES": json.dumps(dict(context.resources), ensure_ascii=False, separators=(",", ":")),
        }
        inherited = {name: value for name, value in os.environ.items() if name not in _KEYS_TO_THE_MESH}
        pipe = asyncio.subprocess.PIPE
        start = asyncio.get_running_loop().subprocess_exec(
            _Process,
            *self._words,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=_NO_TRACING | inherited | variables,
            start_new_session=True,
        )
        starting = asyncio.ensure_future(start)
        try:
            transport, process = await asyncio.shield(starting)
        except asyncio.CancelledError:  # asyncio would kill the command, and leave its children
            transport, _ = await starting
            _kill_group(transport.get_pid())
            transport.close()
            raise
        try:
            feed: Any = transport.get_pipe_transport(0)
            feed.write(json.dumps(task, ensure_ascii=False).encode() + b"\n")
            feed.write_eof()
            await process.exited.wait()
            _kill_group(transport.get_pid())  # what it has left running would hold its output open
            await process.drained.wait()
        finally:
            _kill_group(transport.get_pid())
            transport.close()
        if code := transport.get_returncode():
            how = f"signal {-code}" if code < 0 else f"status {code}"
            kind = Outage if code == os.EX_TEMPFAIL else Fault
            raise kind(f"the command ended with {how}. {process.tail(2)[-500:]}".strip())
        return _result_in(process.tail(1))


class _Process(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.exited, self.drained = asyncio.Event(), asyncio.Event()
        self._written = {1: bytearray(), 2: bytearray()}

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._written[fd] += data
        del self._written[fd][:-_KEPT_BYTES]
        if fd == 2:
            _pass_on(data, sys.stderr)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    def tail(self, fd: int) -> str:
        return self._written[fd].decode("utf-8-sig", errors="replace").strip()


def _pass_on(data: bytes, stream: IO[str]) -> None:
    with suppress(OSError):
        print(data.decode(errors="replace"), end="", file=stream, flush=True)


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _result_in(output: str) -> Any:
    """Bare text is refused, so that a program does not come to print the model's words as they are."""
    last = output.rpartition("\n")[2]
    for text in (last, output):  # the whole may be one indented value
        with suppress(ValueError, RecursionError):
            value = json.loads(text or "null")
            return Printed(value, text.strip()) if isinstance(value, int | float) else value
    raise Invalid(f"the command's last line must be JSON: {_FORMS}. It is {shorten(last, 100)!r}")
