"""An agent that is a Python function: finding it, and calling it where it can't hold up the runner."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from evomesh.core.concurrency import in_thread
from evomesh.core.errors import Invalid
from evomesh.envs.user_errors import blame
from evomesh.sdk.interface import AGENT_MARK, Context


class Function:
    def __init__(self, target: str) -> None:
        """`target` is FILE.py:FUNCTION or MODULE:FUNCTION. A file with one agent needs no function's name."""
        place, _, name = target.rpartition(":") if ":" in target and not target.endswith(".py") else (target, "", "")
        self._function = function = _function_in(_load(place), name, place)
        try:
            inspect.signature(function).bind("task", "context")
        except TypeError as error:
            raise Invalid(f"{target} must take two arguments: a task and a context.") from error
        own = {
            "name": name or function.__name__,
            "description": (inspect.getdoc(function) or "").partition("\n")[0][:200],
        }
        self.declared: dict[str, Any] = own | getattr(function, AGENT_MARK, {})
        # One loop for all attempts, so that they can share a client. If one blocks it, heartbeats still go out.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="agents", daemon=True).start()

    async def __call__(self, task: Any, context: Context) -> Any:
        call = partial(self._function, task, context)
        returned = call() if inspect.iscoroutinefunction(self._function) else await in_thread(partial(_guarded, call))
        if not inspect.isawaitable(returned):
            return returned
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_awaited(returned), self._loop))


def _guarded(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError, StopIteration) as error:  # these would end more
        raise Invalid(blame(error)) from error


async def _awaited(work: Any) -> Any:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        raise Invalid(blame(error)) from error


def _load(place: str) -> ModuleType:
    file = Path(place)
    if place.endswith(".py") and not file.is_file():
        raise Invalid(f"There is no file {place}.")
    try:
        sys.path.insert(0, str(file.resolve().parent if file.is_file() else Path.cwd()))  # as `python` would
        if not file.is_file():
            return import_module(place)
        spec = spec_from_file_location("evomesh_agent", file)
        if spec is None or spec.loader is None:
            raise Invalid("It is no Python file. To run a command, write it after `--`.")
        sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise Invalid(f"{place} can't be loaded. {blame(error)}") from error
    return module


def _function_in(module: ModuleType, name: str, place: str) -> Callable[..., Any]:
    functions = {key: value for key, value in vars(module).items() if inspect.isfunction(value)}
    marked = [key for key, value in functions.items() if hasattr(value, AGENT_MARK)]
    found = getattr(module, name, None) if name else functions[marked[0]] if len(marked) == 1 else None
    if not callable(found):
        lack = f"{place} has no function {name!r}." if name else f"Name the function, as in {place}:FUNCTION."
        raise Invalid(f"{lack} Marked with @agent: {', '.join(marked) or 'none'}.")
    function: Callable[..., Any] = found
    return function
