"""Playing a user's `Environment`."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from random import Random
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_json

from evomesh.core.concurrency import maybe_await
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import Message, function_tool, text_message
from evomesh.core.names import Name
from evomesh.core.tasks import MAX_TASKS, Action, Split, Task
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.data.splits import TaskSplits
from evomesh.envs.base import Episode, Feedback, TaskSource
from evomesh.envs.interface import TOOL_MARK, Environment
from evomesh.envs.schemas import lean


class _Declared(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    max_new_tokens: int = Field(ge=1, le=32_768)
    reward_weights: dict[Name, float] = Field(min_length=1)
    concurrency: Annotated[int, Field(ge=1)] | None


class PythonEnvironment(TaskSource):
    def __init__(self, kind: type[Environment]) -> None:
        self._kind, self._sample = kind, kind()
        declared = validate(_Declared, {name: getattr(self._sample, name) for name in _Declared.model_fields})
        self.max_new_tokens, self.concurrency = declared.max_new_tokens, declared.concurrency
        self.reward_weights, self._toolbox = declared.reward_weights, Toolbox(kind)
        if kind.step is Environment.step and not self._toolbox.tools:
            raise Invalid("It has neither a `step` method nor one marked with @tool.")
        self._tasks: dict[str, Any] = {}  # as they were given, tuples and all
        self._pool = TaskSplits(self._listed(self._sample.tasks()))

    def sizes(self) -> dict[Split, int]:
        return self._pool.sizes()

    def tasks(self, split: Split, count: int, rng: Random) -> list[Task]:
        return [Task(name, {"task": as_plain(self._tasks[name])}) for name in self._pool.draw(split, count, rng)]

    def episode(self, task: Task) -> Episode:
        return PythonEpisode(self._kind(), self._toolbox, self._as_given(task))

    def solution(self, task: Task) -> Sequence[Action] | None:
        actions: Sequence[Action] | None = _not_async("solution", self._sample.solution(self._as_given(task)))
        return actions

    def _as_given(self, task: Task) -> Any:
        """By its content, since a mix gives its tasks other ids."""
        return deepcopy(self._tasks[digest(json.dumps(task.data["task"], sort_keys=True))])

    def _listed(self, given: Any) -> Iterator[tuple[str, str, Split | None]]:
        for task, split in each_task(given):
            content = json.dumps(as_plain(task), sort_keys=True)
            self._tasks.setdefault(name := digest(content), deepcopy(task))
            yield name, content, split


def each_task(given: Any) -> Iterator[tuple[Any, Split | None]]:
    """Of what a user's `tasks` gave."""
    if isinstance(_not_async("tasks", given), str) or not hasattr(given, "__iter__"):
        raise Invalid(f"`tasks` must return or yield the tasks, not {type(given).__name__}.")
    if isinstance(given, Mapping) and (strange := [key for key in given if key not in get_args(Split)]):
        raise Invalid(f"`tasks` returned a mapping with the key {strange[0]!r}. Use train, test and validation.")
    for split, tasks in (given if isinstance(given, Mapping) else {None: given}).items():
        # Going through a DataFrame would give the names of its columns.
        for number, task in enumerate(tasks.to_dict("records") if hasattr(tasks, "iterrows") else tasks):
            if number == MAX_TASKS:
                raise Invalid(f"`tasks` gives over {MAX_TASKS:,} tasks. Stop it sooner.")
            yield task, split


class Toolbox:
    """The methods of a class that are marked with @tool."""

    def __init__(self, kind: type[Environment]) -> None:
        names = dict.fromkeys(name for parent in reversed(kind.__mro__) for name in vars(parent))
        methods = {name: getattr(kind, name) for name in names if getattr(getattr(kind, name, 0), TOOL_MARK, False)}
        for name in methods.keys() & vars(Environment).keys():
            raise Invalid(f"A tool can't be named `{name}`, which evomesh calls itself. Rename it.")
        bound = {name for name in methods if inspect.isfunction(inspect.getattr_static(kind, name))}  # they take self
        self.arguments = {name: _arguments(method, name in bound) for name, method in methods.items()}
        self.tools = [
            function_tool(name, inspect.getdoc(method) or "", lean(self.arguments[name].model_json_schema()))
            for name, method in methods.items()
        ]


class PythonEpisode(Episode):
    def __init__(self, environment: Environment, toolbox: Toolbox, task: Any) -> None:
        self._environment, self._toolbox, self._task, self.tools = environment, toolbox, task, toolbox.tools

    async def reset(self) -> list[Message]:
        opening = await maybe_await(self._environment.reset(self._task))
        return [text_message("user", opening)] if isinstance(opening, str) else opening

    async def step(self, reply: str) -> Feedback:
        feedback: Feedback = await maybe_await(self._environment.step(reply))
        return feedback

    async def call(self, name: str, arguments: dict[str, Any]) -> Feedback:
        try:
            checked = validate(self._toolbox.arguments[name], arguments)
        except Invalid as error:  # the model's mistake
            return Feedback(f"Wrong arguments for {name}. {error}", understood=False)
        given = {field.alias: getattr(checked, key) for key, field in type(checked).model_fields.items() if field.alias}
        result = await maybe_await(getattr(self._environment, name)(**given))
        if isinstance(result, Feedback):
            return result
        return Feedback(result if isinstance(result, str) else to_json(result, fallback=_from_numpy).decode())

    async def close(self) -> None:
        await maybe_await(self._environment.close())


def _arguments(method: Callable[..., Any], bound: bool) -> type[BaseModel]:
    hints, fields = get_type_hints(method, include_extras=True), dict[str, Any]()
    for number, (name, parameter) in enumerate(list(inspect.signature(method).parameters.items())[bound:]):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise Invalid(f"The tool {method.__name__} takes `{parameter}`. Give each argument a name of its own.")
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, since pydantic keeps names such as `schema` and `copy` for itself.
        fields[f"argument_{number}"] = Annotated[hints.get(name, Any), Field(alias=name)], default
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return create_model(method.__name__, __config__=config, **fields)


def _not_async(method: str, result: Any) -> Any:
    if inspect.iscoroutine(result):
        result.close()
        raise Invalid(f"`{method}` must be a plain method, and not async.")
    return result


def as_plain(task: Any, what: str = "A task") -> Any:
    try:
        return json.loads(json.dumps(task, allow_nan=False, default=_from_numpy))
    except (TypeError, ValueError) as error:
        raise Invalid(f"{what} must be what JSON can hold, not {shorten(repr(task), 80)}: {error}") from error


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no {type(value).__name__}")
    return value.tolist()
