"""`@agent` and `Context`, which users write an agent with. They are public, and must stay compatible."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])

AGENT_MARK = "_evomesh_agent"


@overload
def agent(function: F, /) -> F: ...
@overload
def agent(
    *,
    name: str = ...,
    description: str = ...,
    tasks: Any = ...,
    scorer: str = ...,
    resources: Mapping[str, Any] = ...,
    reward_weights: Mapping[str, float] = ...,
    max_new_tokens: int = ...,
    attempts: int = ...,
    retry_on: Sequence[str] = ...,
) -> Callable[[F], F]: ...
def agent(function: Any = None, /, **declared: Any) -> Any:
    """Mark a function `(task, context)`, plain or async, as an agent for `evomesh runner`. It stays callable.

    It returns a reward, an answer for the tasks' scorer, a list of spans, a dict with any of these, or nothing.
    """

    def mark(function: F) -> F:
        if not callable(function):
            raise TypeError("@agent takes its settings by name, as in @agent(name=…).")
        setattr(function, AGENT_MARK, declared)
        return function

    if function is None:
        return mark
    return mark(function)


class _Recorder(Protocol):
    def add_span(self, span: dict[str, Any]) -> None: ...
    def add_reward(self, reward: Any, turn: int | None) -> None: ...


@dataclass(eq=False, repr=False)  # a repr would show the key
class Context:
    """One attempt at one task. Only the runner creates a context. Its methods may be called from any thread."""

    _recorder: _Recorder
    _: KW_ONLY
    # For an OpenAI client. They are valid while the attempt lasts.
    base_url: str
    api_key: str
    resources: Mapping[str, Any]
    run_id: str
    rollout_id: str
    attempt: int

    def reward(self, reward: float | Mapping[str, float], /, *, turn: int | None = None) -> None:
        """Add to the reward for one answer of the model: the latest, or the one with this number, counted from 0."""
        self._recorder.add_reward(reward, turn)

    def emit(self, name: str, /, **attributes: Any) -> None:
        """Record that something has happened."""
        now = time.time()
        self._recorder.add_span({"name": name, "attributes": attributes, "start_time": now, "end_time": now})

    @contextmanager
    def span(self, name: str, /, **attributes: Any) -> Iterator[dict[str, Any]]:
        """Record how long a block takes, and whether it raises. The block may add to the attributes it is given."""
        span = {"name": name, "status": "error", "attributes": attributes, "start_time": time.time()}
        try:
            yield attributes
            span["status"] = "ok"
        finally:
            self._recorder.add_span(span | {"end_time": time.time()})
