"""A user's `Environment` class, as a task source and its episodes."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_json

from evomesh.core.concurrency import maybe_await
from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.core.messages import Message, Tool, function_tool, text_message
from evomesh.core.names import Name
from evomesh.core.tasks import MAX_TASKS, Action, Split, Task
from evomesh.core.text import shorten
from evomesh.core.validation import validate
from evomesh.data.splits import TaskSplits
from evomesh.envs.base import Episode, Feedback, FiniteTaskSource
from evomesh.envs.interface import TOOL_MARK, Environment
from evomesh.envs.schemas import compact_schema


class _Attributes(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    max_new_tokens: int = Field(ge=1, le=32_768)
    reward_weights: dict[Name, float] = Field(min_length=1)
    concurrency: Annotated[int, Field(ge=1)] | None


class PythonEnvironment(FiniteTaskSource[str]):
    def __init__(self, environment_class: type[Environment]) -> None:
        self._class = environment_class
        self._instance = environment_class()  # for the tasks and solutions; each episode gets its own
        attributes = validate(_Attributes, {name: getattr(self._instance, name) for name in _Attributes.model_fields})
        self.max_new_tokens = attributes.max_new_tokens
        self.concurrency = attributes.concurrency
        self.reward_weights = attributes.reward_weights
        self._toolbox = Toolbox(environment_class)
        if environment_class.step is Environment.step and not self._toolbox.tools:
            raise Invalid("It has neither a `step` method nor one marked with @tool.")

        self._tasks: dict[str, Any] = {}  # by id, as the user gave them, with tuples and NumPy values
        to_split = []
        for task, split in each_task(self._instance.tasks()):
            content = json.dumps(as_plain(task), sort_keys=True)
            task_id = digest(content)
            self._tasks.setdefault(task_id, deepcopy(task))
            to_split.append((task_id, content, split))
        self.splits = TaskSplits(to_split)

    def task(self, task_id: str) -> Task:
        return Task(task_id, {"task": as_plain(self._tasks[task_id])})

    def episode(self, task: Task) -> Episode:
        return PythonEpisode(self._class(), self._toolbox, self._as_given(task))

    def solution(self, task: Task) -> Sequence[Action] | None:
        actions = self._instance.solution(self._as_given(task))
        _refuse_coroutine("solution", actions)
        return actions

    def _as_given(self, task: Task) -> Any:
        """Looked up by content, since a mixture gives its tasks other ids."""
        content = json.dumps(task.data["task"], sort_keys=True)
        return deepcopy(self._tasks[digest(content)])


def each_task(given: Any) -> Iterator[tuple[Any, Split | None]]:
    """Each task that a user's `tasks` returned, with its split if the user set one."""
    _refuse_coroutine("tasks", given)
    if isinstance(given, str) or not hasattr(given, "__iter__"):
        raise Invalid(f"`tasks` must return or yield the tasks, not {type(given).__name__}.")
    if isinstance(given, Mapping):
        for key in given:
            if key not in get_args(Split):
                raise Invalid(f"`tasks` returned a mapping with the key {key!r}. Use train, test and validation.")
    else:
        given = {None: given}
    for split, tasks in given.items():
        if hasattr(tasks, "iterrows"):  # iterating over a DataFrame would give the names of its columns
            tasks = tasks.to_dict("records")
        for index, task in enumerate(tasks):
            if index == MAX_TASKS:
                raise Invalid(f"`tasks` gives over {MAX_TASKS:,} tasks. Stop it sooner.")
            yield task, split


class Toolbox:
    """The methods of a class that are marked with @tool, in the order of their definition."""

    def __init__(self, environment_class: type[Environment]) -> None:
        self.tools: list[Tool] = []
        self.arguments: dict[str, type[BaseModel]] = {}  # for each tool, the model that checks its arguments
        names = dict.fromkeys(name for cls in reversed(environment_class.__mro__) for name in vars(cls))
        for name in names:
            method: Any = getattr(environment_class, name, None)
            if not getattr(method, TOOL_MARK, False):
                continue
            if name in vars(Environment):
                raise Invalid(f"A tool can't be named `{name}`, which evomesh calls itself. Rename it.")
            takes_self = inspect.isfunction(inspect.getattr_static(environment_class, name))
            self.arguments[name] = _arguments_model(method, takes_self)
            schema = compact_schema(self.arguments[name].model_json_schema())
            self.tools.append(function_tool(name, inspect.getdoc(method) or "", schema))


class PythonEpisode(Episode):
    def __init__(self, environment: Environment, toolbox: Toolbox, task: Any) -> None:
        self._environment = environment
        self._toolbox = toolbox
        self._task = task
        self.tools = toolbox.tools

    async def reset(self) -> list[Message]:
        prompt = await maybe_await(self._environment.reset(self._task))
        return [text_message("user", prompt)] if isinstance(prompt, str) else prompt

    async def step(self, reply: str) -> Feedback:
        feedback: Feedback = await maybe_await(self._environment.step(reply))
        return feedback

    async def call(self, name: str, arguments: dict[str, Any]) -> Feedback:
        try:
            checked = validate(self._toolbox.arguments[name], arguments)
        except Invalid as error:  # the model's mistake
            return Feedback(f"Wrong arguments for {name}. {error}", understood=False)
        fields = type(checked).model_fields
        keywords = {field.alias: getattr(checked, key) for key, field in fields.items() if field.alias}
        method = getattr(self._environment, name)
        result = await maybe_await(method(**keywords))
        if isinstance(result, Feedback):
            return result
        if isinstance(result, str):
            return Feedback(result)
        return Feedback(to_json(result, fallback=_from_numpy).decode())

    async def close(self) -> None:
        await maybe_await(self._environment.close())


def _arguments_model(method: Callable[..., Any], takes_self: bool) -> type[BaseModel]:
    hints = get_type_hints(method, include_extras=True)
    parameters = list(inspect.signature(method).parameters.values())
    if takes_self:
        parameters = parameters[1:]
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise Invalid(f"The tool {method.__name__} takes `{parameter}`. Give each argument a name of its own.")
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, since pydantic keeps names such as `schema` and `copy` for itself.
        annotation = Annotated[hints.get(parameter.name, Any), Field(alias=parameter.name)]  # type: ignore[valid-type]
        fields[f"argument_{index}"] = (annotation, default)
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return create_model(method.__name__, __config__=config, **fields)


def _refuse_coroutine(method: str, result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise Invalid(f"`{method}` must be a plain method, and not async.")


def as_plain(task: Any, what: str = "A task") -> Any:
    """The value as it would come back from JSON."""
    try:
        return json.loads(json.dumps(task, allow_nan=False, default=_from_numpy))
    except (TypeError, ValueError) as error:
        raise Invalid(f"{what} must be what JSON can hold, not {shorten(repr(task), 80)}: {error}") from error


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no {type(value).__name__}")
    return value.tolist()
