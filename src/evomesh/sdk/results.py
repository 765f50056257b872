"""What an agent has given in one attempt: its spans and rewards as it goes, and what it returns."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from evomesh.contracts.rollouts import MAX_PAYLOAD_BYTES, MAX_SPAN_BYTES, MAX_SPANS, AgentResult, Result, Reward, Span
from evomesh.core.errors import Invalid
from evomesh.core.tasks import SUCCESS
from evomesh.core.text import shorten, storable
from evomesh.core.validation import validate

_MOST_TURNS = 1000


@dataclass(frozen=True)
class Printed:
    """A command's bare number or truth value."""

    value: float
    text: str


class AttemptRecorder:
    def __init__(self, count_turns: Callable[[], int], clean: Callable[[Any], Any]) -> None:
        """`clean` takes the runner's own secrets out."""
        self._clean = clean
        self._count_turns, self._lock = count_turns, threading.Lock()
        self._turn_rewards: list[dict[str, float]] = []
        self._made = 0
        self.unsent: list[tuple[Span, int]] = []  # each with its size
        self.dropped = 0

    def add_span(self, given: Any) -> None:
        """One that is too large, or one too many, costs only itself."""
        span = validate(Span, self._clean(_plain(given)), "span")
        with self._lock:
            span.id = span.id or f"#{self._made}"
            if (size := len(to_json(span))) > MAX_SPAN_BYTES or self._made >= MAX_SPANS:
                self.dropped += 1
            else:
                self._made += 1
                self.unsent.append((span, size))

    def add_reward(self, reward: Any, turn: int | None) -> None:
        parts = _parts(validate(Result, {"reward": _plain(reward, keep_nan=True)}).reward)
        if turn is None and (turn := self._count_turns() - 1) < 0:
            raise Invalid("context.reward is for an answer of the model, and there has been none. Return the reward.")
        if not (isinstance(turn, int) and 0 <= turn < _MOST_TURNS):
            raise Invalid(f"context.reward: turn must be a whole number from 0 on, not {turn!r}")
        with self._lock:
            self._turn_rewards += [{} for _ in range(turn + 1 - len(self._turn_rewards))]
            for part, value in parts.items():
                self._turn_rewards[turn][part] = self._turn_rewards[turn].get(part, 0) + value

    def result(self, returned: Any = None) -> AgentResult:
        printed = returned.text if isinstance(returned, Printed) else None
        fields = _fields(returned.value if printed else returned)
        if not isinstance(spans := fields.pop("spans", None) or [], list):
            raise Invalid("spans: must be a list")
        for span in spans:
            self.add_span(span)
        result = validate(Result, self._clean(_plain(fields, keep_nan=True)), "its result")
        for turn, reward in enumerate(result.turn_rewards):
            self.add_reward(reward, turn)
        with self._lock:
            result.turn_rewards = [dict(parts) for parts in self._turn_rewards]
        if len(to_json(result)) > MAX_PAYLOAD_BYTES:
            raise Invalid(f"its result is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")
        return AgentResult(**dict(result), printed=printed)


def _fields(returned: Any) -> dict[str, Any]:
    match returned:
        case None:
            return {}
        case str():
            return {"answer": returned}
        case list():
            return {"spans": returned}
        case Mapping():
            return dict(returned)
        case _ if hasattr(returned, "__float__"):
            return {"reward": float(returned)}
    raise Invalid(
        f"it must return a reward, an answer, spans, a dict of these or nothing, not {shorten(repr(returned), 80)}"
    )


def _parts(reward: Reward | None) -> dict[str, float]:
    return reward if isinstance(reward, dict) else {} if reward is None else {SUCCESS: reward}


def _plain(value: Any, *, keep_nan: bool = False, depth: int = 0) -> Any:
    """What JSON can't hold goes as its `repr`."""
    if isinstance(value, float):
        return float(value) if keep_nan else storable(float(value))
    if value is None or isinstance(value, str | int):
        return storable(value)
    if depth < 20:
        if isinstance(value, Mapping):
            return {storable(str(key)): _plain(item, keep_nan=keep_nan, depth=depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return [_plain(item, keep_nan=keep_nan, depth=depth + 1) for item in value]
        for way in ("model_dump", "tolist", "isoformat", "__float__"):
            if hasattr(value, way) and not isinstance(value, type):
                return _plain(getattr(value, way)(), keep_nan=keep_nan, depth=depth + 1)
    return storable(repr(value))
