"""What an agent produces in one attempt: spans and rewards as it goes, and the value that it returns."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from evomesh.contracts.rollouts import MAX_PAYLOAD_BYTES, MAX_SPAN_BYTES, MAX_SPANS, AgentResult, Result, Reward, Span
from evomesh.core.batching import batched
from evomesh.core.errors import Invalid
from evomesh.core.tasks import SUCCESS
from evomesh.core.text import shorten, storable
from evomesh.core.validation import validate

_MAX_TURNS = 1000
_MAX_DEPTH = 20


@dataclass(frozen=True)
class PrintedNumber:
    """A command's bare number or boolean, with the text that it was printed as."""

    value: float
    text: str


class AttemptRecorder:
    """Collects one attempt's spans and rewards, from any thread."""

    def __init__(self, count_turns: Callable[[], int], redact: Callable[[Any], Any]) -> None:
        self._count_turns = count_turns
        self._redact = redact
        self._lock = threading.Lock()
        self._turn_rewards: list[dict[str, float]] = []
        self._unsent: list[Span] = []
        self._span_count = 0
        self.dropped_spans = 0

    def add_span(self, given: object) -> None:
        """A span that is too large, or one too many, is dropped, and the attempt goes on."""
        span = validate(Span, self._redact(_jsonable(given)), "span")
        with self._lock:
            span.id = span.id or f"#{self._span_count}"
            if _size(span) > MAX_SPAN_BYTES or self._span_count >= MAX_SPANS:
                self.dropped_spans += 1
            else:
                self._span_count += 1
                self._unsent.append(span)

    @property
    def has_unsent_spans(self) -> bool:
        return bool(self._unsent)

    def unsent_batches(self) -> Iterator[list[Span]]:
        """The spans that the coordinator may lack, in batches that each fit in one request."""
        return batched(self._unsent.copy(), MAX_SPANS, _size, MAX_PAYLOAD_BYTES)

    def mark_sent(self, batch: list[Span]) -> None:
        """Two requests may have carried the same batch, and only the first to end removes it."""
        if self._unsent[: len(batch)] == batch:
            del self._unsent[: len(batch)]

    def add_reward(self, reward: object, turn: int | None) -> None:
        checked = validate(Result, {"reward": _jsonable(reward, keep_nan=True)})
        if turn is None:
            turn = self._count_turns() - 1
            if turn < 0:
                raise Invalid(
                    "context.reward is for an answer of the model, and there has been none. Return the reward."
                )
        if not (isinstance(turn, int) and 0 <= turn < _MAX_TURNS):
            raise Invalid(f"context.reward: turn must be a whole number from 0 on, not {turn!r}")
        with self._lock:
            while len(self._turn_rewards) <= turn:
                self._turn_rewards.append({})
            totals = self._turn_rewards[turn]
            for part, value in _reward_parts(checked.reward).items():
                totals[part] = totals.get(part, 0) + value

    def result(self, returned: object = None) -> AgentResult:
        """Combine what the agent returned with the rewards that it gave on the way."""
        printed = None
        if isinstance(returned, PrintedNumber):
            printed = returned.text
            returned = returned.value
        fields = _result_fields(returned)

        spans = fields.pop("spans", None) or []
        if not isinstance(spans, list):
            raise Invalid("spans: must be a list")
        for span in spans:
            self.add_span(span)

        result = validate(Result, self._redact(_jsonable(fields, keep_nan=True)), "its result")
        for turn, reward in enumerate(result.turn_rewards):
            self.add_reward(reward, turn)
        with self._lock:
            result.turn_rewards = [dict(parts) for parts in self._turn_rewards]
        if len(to_json(result)) > MAX_PAYLOAD_BYTES:
            raise Invalid(f"its result is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")
        return AgentResult(**dict(result), printed=printed)


def _size(span: Span) -> int:
    return len(to_json(span))


def _result_fields(returned: object) -> dict[str, Any]:
    match returned:
        case None:
            return {}
        case str():
            return {"answer": returned}
        case list():
            return {"spans": returned}
        case Mapping():
            return dict(returned)
    if hasattr(returned, "__float__"):
        return {"reward": float(returned)}
    shown = shorten(repr(returned), 80)
    raise Invalid(f"it must return a reward, an answer, spans, a dict of these or nothing, not {shown}")


def _reward_parts(reward: Reward | None) -> dict[str, float]:
    if reward is None:
        return {}
    return reward if isinstance(reward, dict) else {SUCCESS: reward}


def _jsonable(value: object, *, keep_nan: bool = False, depth: int = 0) -> Any:
    """What JSON can't hold becomes its `repr`. A reward keeps its NaN, so that validation refuses it."""
    if isinstance(value, float):
        return float(value) if keep_nan else storable(float(value))
    if value is None or isinstance(value, str | int):
        return storable(value)
    if depth >= _MAX_DEPTH:
        return storable(repr(value))

    def convert(inner: object) -> Any:
        return _jsonable(inner, keep_nan=keep_nan, depth=depth + 1)

    if isinstance(value, Mapping):
        return {storable(str(key)): convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [convert(item) for item in value]
    for method in ("model_dump", "tolist", "isoformat", "__float__"):
        if hasattr(value, method) and not isinstance(value, type):
            return convert(getattr(value, method)())
    return storable(repr(value))
