"""An agent that is a Python function: loading it, and calling it where it can't block the runner."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from evomesh.core.concurrency import in_thread
from evomesh.core.errors import Invalid
from evomesh.envs.user_errors import describe_error
from evomesh.sdk.interface import AGENT_MARK, Context

# If an agent's code raised one of these unchecked, it would end more than its own attempt.
_EXITS = (SystemExit, KeyboardInterrupt, asyncio.CancelledError)


class FunctionAgent:
    def __init__(self, target: str) -> None:
        """`target` is FILE.py:FUNCTION or MODULE:FUNCTION. A file with one agent needs no function's name."""
        location, name = _split_target(target)
        function = _find_function(_load_module(location), name, location)
        try:
            inspect.signature(function).bind("task", "context")
        except TypeError as error:
            raise Invalid(f"{target} must take two arguments: a task and a context.") from error
        self._function = function

        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        defaults = {"name": name or function.__name__, "description": summary[:200]}
        self.declared: dict[str, Any] = defaults | getattr(function, AGENT_MARK, {})

        # All attempts use one event loop, so that they can share a client. It is not the runner's own,
        # so that heartbeats still go out if an attempt blocks it.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="agents", daemon=True).start()

    async def __call__(self, task: Any, context: Context) -> Any:
        call = partial(self._function, task, context)
        if inspect.iscoroutinefunction(self._function):
            returned = call()
        else:
            returned = await in_thread(partial(_call_guarded, call))
        if not inspect.isawaitable(returned):
            return returned
        future = asyncio.run_coroutine_threadsafe(_await_guarded(returned), self._loop)
        return await asyncio.wrap_future(future)


def _call_guarded(call: Callable[[], object]) -> object:
    try:
        return call()
    except (*_EXITS, StopIteration) as error:  # a future can't carry StopIteration
        raise Invalid(describe_error(error)) from error


async def _await_guarded(work: Awaitable[object]) -> object:
    try:
        return await work
    except _EXITS as error:
        raise Invalid(describe_error(error)) from error


def _split_target(target: str) -> tuple[str, str]:
    """The file or module, and the function's name, which may be empty."""
    if ":" not in target or target.endswith(".py"):
        return target, ""
    location, _, name = target.rpartition(":")
    return location, name


def _load_module(location: str) -> ModuleType:
    file = Path(location)
    if location.endswith(".py") and not file.is_file():
        raise Invalid(f"There is no file {location}.")
    try:
        folder = file.resolve().parent if file.is_file() else Path.cwd()
        sys.path.insert(0, str(folder))  # as `python` would
        if not file.is_file():
            return import_module(location)
        spec = spec_from_file_location("evomesh_agent", file)
        if spec is None or spec.loader is None:
            raise Invalid("It is no Python file. To run a command, write it after `--`.")
        module = module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise Invalid(f"{location} can't be loaded. {describe_error(error)}") from error
    return module


def _find_function(module: ModuleType, name: str, location: str) -> Callable[..., Any]:
    """The function with this name. Without a name, the only one that is marked with @agent."""
    marked = [key for key, value in vars(module).items() if inspect.isfunction(value) and hasattr(value, AGENT_MARK)]
    if not name and len(marked) == 1:
        name = marked[0]
    function: Callable[..., Any] | None = getattr(module, name, None)
    if callable(function):
        return function
    problem = f"{location} has no function {name!r}." if name else f"Name the function, as in {location}:FUNCTION."
    raise Invalid(f"{problem} Marked with @agent: {', '.join(marked) or 'none'}.")
