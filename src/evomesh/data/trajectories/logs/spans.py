"""Conversations from OpenTelemetry's GenAI spans: in OTLP's JSON, or one span to a row, as an SDK prints them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from evomesh.chat.messages import JsonObject, parse_if_json, read_objects, read_tools
from evomesh.core.errors import Invalid
from evomesh.core.messages import SYSTEM_ROLES, Message, Tool
from evomesh.data.formats import Row
from evomesh.data.trajectories.conversations import group_into_branches
from evomesh.data.trajectories.logs.dialects import read_conversation

_INPUT = "gen_ai.input.messages"
_OUTPUT = "gen_ai.output.messages"
_SYSTEM = "gen_ai.system_instructions"
_NO_MODEL_CALLS = ("invoke_agent", "invoke_workflow", "execute_tool")  # these repeat what their children hold
_OLDER_PREFIXES = ("gen_ai.prompt.0.", "llm.input_messages.")

_Call = tuple[list[Message], list[Tool], Message]


def holds_spans(row: Row) -> bool:
    match row.get("resourceSpans") or row.get("batches"):
        case [{"scopeSpans": _}, *_]:
            return True
    return "attributes" in row and "name" in row and not row.keys().isdisjoint(("context", "traceId", "trace_id"))


def rows_of_spans(row: Row) -> Iterator[Row]:
    """One for each conversation of each trace. A call that failed has no reply, and is left out."""
    calls_by_trace: dict[str, list[_Call]] = defaultdict(list)
    for span in sorted(_spans(row), key=_start):
        calls_by_trace[_trace_id(span)] += _calls(span)
    for trace_id, calls in calls_by_trace.items():
        for branch in group_into_branches(calls):
            yield branch.model_dump(exclude={"turns"}) | ({"trace_id": trace_id} if trace_id else {})


def _spans(row: Row) -> Iterator[JsonObject]:
    if "attributes" in row:
        yield row
    for resource in read_objects(row.get("resourceSpans") or row.get("batches"), "resourceSpans"):
        for scope in read_objects(resource.get("scopeSpans"), "scopeSpans"):
            yield from read_objects(scope.get("spans"), "spans")


def _start(span: JsonObject) -> str:
    return str(span.get("startTimeUnixNano") or "").zfill(20)


def _trace_id(span: JsonObject) -> str:
    context = span.get("context")
    holder = context if isinstance(context, dict) else span
    return str(holder.get("traceId") or holder.get("trace_id") or "")


def _calls(span: JsonObject) -> list[_Call]:
    """Each output message is one of the call's choices."""
    attributes = _attributes(span.get("attributes"))
    for event in read_objects(span.get("events"), "events"):  # the content may be in an event of the span
        attributes = _attributes(event.get("attributes")) | attributes
    if _INPUT not in attributes and any(name.startswith(_OLDER_PREFIXES) for name in attributes):
        raise Invalid(f"a span has its messages in another convention than OpenTelemetry's `{_INPUT}`")
    if _INPUT not in attributes or attributes.get("gen_ai.operation.name") in _NO_MODEL_CALLS:
        return []

    messages = read_conversation(attributes[_INPUT], _INPUT)
    instructions = parse_if_json(attributes.get(_SYSTEM))
    if instructions:
        content_key = "content" if isinstance(instructions, str) else "parts"
        system = read_conversation([{"role": "system", content_key: instructions}], _SYSTEM)
        if system[0] not in messages:
            own_system = int(bool(messages) and messages[0]["role"] in SYSTEM_ROLES)
            messages[own_system:own_system] = system
    tools = read_tools(attributes.get("gen_ai.tool.definitions"))
    return [(messages, tools, reply) for reply in read_conversation(attributes.get(_OUTPUT), _OUTPUT)]


def _attributes(given: object) -> JsonObject:
    if isinstance(given, dict):
        return given
    return {str(pair.get("key")): _value(pair.get("value")) for pair in read_objects(given, "attributes")}


def _value(typed: object) -> Any:
    """OTLP wraps each value in an object that names its type."""
    match typed:
        case {"arrayValue": dict(array)}:
            return [_value(item) for item in read_objects(array.get("values"), "arrayValue")]
        case {"kvlistValue": dict(pairs)}:
            return _attributes(pairs.get("values"))
        case {"intValue": str(digits)} if digits.removeprefix("-").isdecimal():
            return int(digits)
        case dict():
            return next(iter(typed.values()), None)
    return typed
